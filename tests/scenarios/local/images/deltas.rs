//! Tests deltas: how much a board fetches when it uses one, and that a wrong or missing delta never
//! spoils an install.

use std::fs;
use std::ops::Range;
use std::process::Command;

use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use crate::local::images::packed::pack;
use crate::rig::site::with_only;
use crate::rig::{Board, Image, Request, Running, Server, eventually, tool, upgrade};

const BLOCK: usize = 4096;
const FRAME: usize = 64 * BLOCK;
const SEGMENT: usize = 1 << 20;
const SIZE: usize = 6 * SEGMENT + 12_345;

/// The name that `pack` gives to the delta of a [`Release`].
pub const DELTA: &str = "packed.zst.from-v1.32.0.delta";

/// Returns an image that differs from `old` as a new build would: some code is added, some is
/// removed, and addresses have changed throughout.
fn rebuilt(old: &Image, version: &str) -> Image {
    let mut new = Image::sized(version, 777);
    new.bytes.extend(&old.bytes[500..]);
    new.bytes.drain(2 * SEGMENT..2 * SEGMENT + 1001);
    for at in (1000..new.bytes.len() - 4).step_by(251) {
        let word = new.bytes[at..].first_chunk_mut().unwrap();
        *word = (u32::from_le_bytes(*word) + 0x1230).to_le_bytes();
    }
    new.bytes[3 * SEGMENT - 5000..4 * SEGMENT + 5000].fill(0);
    new
}

/// A new image that has been packed with a delta from v1.32.0, and a board that runs v1.32.0 as its
/// factory image.
pub struct Release {
    pub board: Board,
    pub image: Image,
    /// The catalog entry that `pack` has printed.
    pub entry: Value,
    pub packed: Vec<u8>,
    pub delta: Vec<u8>,
}

impl Release {
    pub fn new() -> Self {
        Self::rebuilt(&[])
    }

    /// Returns the release that [`Self::new`] does, but packs it with `more` options.
    pub fn rebuilt(more: &[&str]) -> Self {
        Self::of(|old| rebuilt(old, "v1.32.1"), more)
    }

    /// Returns a release whose image `successor` makes from the old image.
    fn of(successor: impl Fn(&Image) -> Image, more: &[&str]) -> Self {
        let (board, old) = (Board::new(), Image::sized("v1.32.0", SIZE));
        board.write(
            "slot-a",
            [&old.bytes[..], &[0xee; SEGMENT - 12_345]].concat(),
        );
        board.write("slot-b", vec![0xee; 7 * SEGMENT]);
        let (from, image) = (pack_as(&board, &old, "old.zst"), successor(&old));
        let (packed, entry) = pack(&board, &image, &[&["--from", &from], more].concat());
        Self {
            delta: board.read(DELTA),
            board,
            image,
            entry,
            packed,
        }
    }

    /// Starts a server for the packed image, and writes an OSUpgrade that takes the image from
    /// there and its delta from `delta`. Returns the two servers in that order.
    fn serve(&self, delta: Server) -> [Server; 2] {
        let (packed, mut entry) = (Server::of(self.packed.clone()), self.entry.clone());
        entry["url"] = packed.url("/").into();
        entry["deltas"][0]["url"] = delta.url("/").into();
        self.board.ask(&upgrade(&[entry]));
        [packed, delta]
    }

    /// Runs slotup, asserts that it installs the image, and returns its log.
    pub fn installs(&self) -> String {
        let log = self.board.run().exits(0, "rebooting").log().into();
        assert!(self.board.holds("b", &self.image));
        log
    }

    /// Installs the image with this `delta`. Returns the log, and how many bytes of the packed
    /// image were fetched.
    fn installs_with(&self, delta: Vec<u8>) -> (String, usize) {
        let [packed, _] = self.serve(Server::of(delta));
        (self.installs(), packed.bytes_sent())
    }

    /// Returns roughly the size of one compressed frame of the packed image.
    fn frame(&self) -> usize {
        self.packed.len() / 20
    }

    /// Returns roughly the size of the packed image's header and index together.
    fn overhead(&self) -> usize {
        2 * BLOCK + SIZE / BLOCK * 8
    }

    /// Returns the offset of the table in the delta, and the byte range of each segment, according
    /// to the documented format.
    fn layout(&self) -> (usize, Vec<Range<usize>>) {
        let text = start_of(&self.image).len();
        let table = text + 1 + 12 * usize::from(self.delta[text]);
        let count = self.image.bytes.len().div_ceil(SEGMENT);
        let (mut end, mut places) = (table + 12 * count, Vec::new());
        for entry in self.delta[table..end].chunks(12) {
            let length = u32::from_le_bytes(*entry.first_chunk().unwrap()) as usize;
            places.push(end..end + length);
            end += length;
        }
        (table, places)
    }
}

/// Packs `image` into the board's file `name`, and returns the path of that file.
fn pack_as(board: &Board, image: &Image, name: &str) -> String {
    board.write(name, pack(board, image, &[]).0)
}

/// Returns the lines of text with which a delta for `image` begins.
fn start_of(image: &Image) -> String {
    let (size, digest) = (image.bytes.len(), image.sha256());
    format!("slotup-delta 1\nsize={size}\nsha256={digest}\n")
}

#[test]
fn a_factory_board_fetches_only_the_delta_and_the_images_header() {
    let release = Release::new();
    let old = Image::sized("v1.32.0", SIZE).sha256();
    assert_eq!(
        release.entry["deltas"],
        json!([{"from": "v1.32.0", "fromChecksum": format!("sha256:{old}"), "url": DELTA}])
    );
    assert!(release.delta.len() < release.packed.len() / 200);
    let [packed, delta] = release.serve(Server::of(release.delta.clone()));
    let log = release.installs();
    assert!(log.contains("using the delta from v1.32.0"), "{log}");
    assert_eq!(packed.bytes_sent(), BLOCK);
    assert!(delta.bytes_sent() <= release.delta.len() + 1024);
}

#[test]
fn a_delta_is_the_same_on_one_core_and_changes_nothing_of_the_packed_image() {
    let Release {
        board,
        image,
        packed,
        delta,
        ..
    } = Release::new();
    let (path, from) = (board.path("packed.zst"), board.path("old.zst"));
    let again = [
        "pack",
        &board.path("raw"),
        "--version=1.32.1",
        "--level=1",
        "--output",
        &path,
        "--from",
        &from,
        "--from",
        &from,
    ];
    let entry = board.under(&["taskset", "1"], &again).ok().text();
    assert_eq!(entry.matches("from:").count(), 1);
    assert!(board.read(DELTA) == delta && board.read("packed.zst") == packed);
    assert!(pack(&board, &image, &[]).0 == packed);
}

#[test]
fn pack_names_what_is_wrong_with_an_old_image_and_leaves_nothing_behind() {
    let (board, image) = (Board::new(), Image::new("v1.32.0"));
    let (old, raw) = (pack_as(&board, &image, "old"), board.path("raw"));
    let twin = pack_as(&board, &Image::sized("v1.32.0", 5000), "twin");
    let mut file = board.read("old");
    let cut = board.write("cut", &file[..file.len() / 2]);
    let digit = 7 + file.windows(7).position(|it| it == b"sha256=").unwrap();
    file[digit] = if file[digit] == b'0' { b'1' } else { b'0' };
    let relabelled = board.write("relabelled", file);
    fs::create_dir(board.path("out")).unwrap();
    let output = board.path("out/new");
    for (from, status, words) in [
        (&[raw.as_str()][..], 2, "is not a packed image"),
        (&["-"], 2, "a file or a URL"),
        (&[&board.path("absent")], 1, "No such file"),
        (
            &[&old, &twin],
            2,
            "are different images with the same version v1.32.0",
        ),
        (&[&cut], 1, "truncated"),
        (&[&relabelled], 1, "is damaged"),
    ] {
        let mut arguments = vec![
            "pack",
            &raw,
            "--version=1.32.1",
            "--level=1",
            "--output",
            &output,
        ];
        arguments.extend(from.iter().flat_map(|old| ["--from", old]));
        board.slotup(&arguments).exits(status, words);
        assert_eq!(fs::read_dir(board.path("out")).unwrap().count(), 0);
    }
}

/// A delta has to stay readable by later versions of slotup, so this test pins the format.
#[test]
fn a_delta_made_from_the_documented_format_alone_is_understood() {
    let release = Release::of(
        |old| {
            let mut new = Image::sized("v1.32.1", 101);
            new.bytes.extend([0; 27]);
            new.bytes.extend(&old.bytes[64..SEGMENT - 64]);
            new.bytes[130..134].copy_from_slice(&0_u32.to_le_bytes());
            new.bytes.resize(2 * SEGMENT, 0);
            new.bytes.extend([old.bytes[0], old.bytes[1] + 1]);
            new
        },
        &[],
    );
    let (old, new) = (release.board.read("slot-a"), &release.image.bytes);
    let numbers = |numbers: &[i64]| {
        let mut bytes = Vec::new();
        for &number in numbers {
            let groups = (number.max(1).ilog2() / 7) as i64;
            let byte = |it| (number >> (7 * it)) as u8 & 0x7f | u8::from(it < groups) << 7;
            bytes.extend((0..=groups).map(byte));
        }
        bytes
    };
    let signed = |number: i64| numbers(&[2 * number.abs() - i64::from(number < 0)]);
    let segment = |streams: [Vec<u8>; 5]| {
        let with_lengths = streams.map(|it| [numbers(&[it.len() as i64]), it].concat());
        zstd::bulk::compress(&with_lengths.concat(), 1).unwrap()
    };
    let word = i32::from_le_bytes(*old[66..].first_chunk().unwrap());
    let rest = SEGMENT as i64 - 128;
    let segments = [
        segment([
            numbers(&[101 * 4, 27 * 4 + 1, 10 * 4 + 2, (rest - 10) * 4 + 2]),
            [signed(-64), signed(0)].concat(),
            numbers(&[130]),
            signed(-i64::from(word)),
            new[..101].into(),
        ]),
        Vec::new(),
        segment([
            numbers(&[2 * 4 + 2]),
            signed(-2 << 20),
            numbers(&[1]),
            signed(1),
            Vec::new(),
        ]),
    ];
    let entry = |number: usize, bytes| {
        [
            &(number as u32).to_le_bytes()[..],
            &xxh3_64(bytes).to_le_bytes(),
        ]
        .concat()
    };
    let mut delta = [
        start_of(&release.image).as_bytes(),
        &[1],
        &entry(3, &old[3 * BLOCK..][..BLOCK]),
    ]
    .concat();
    for (encoded, raw) in segments.iter().zip(new.chunks(SEGMENT)) {
        delta.extend(entry(encoded.len(), raw));
    }
    let (log, of_packed) = release.installs_with([delta, segments.concat()].concat());
    assert_eq!(of_packed, BLOCK, "{log}");
}

#[test]
fn a_running_slot_that_was_written_to_costs_only_the_frames_that_come_out_wrong() {
    let release = Release::new();
    for at in [
        FRAME / 2,
        5 * SEGMENT + FRAME / 2,
        5 * SEGMENT + 3 * FRAME / 2,
    ] {
        release.board.overwrite("slot-a", at, &[7; BLOCK]);
    }
    let (log, of_packed) = release.installs_with(release.delta.clone());
    assert!(
        log.contains("does not come out right") && !log.contains("without the delta"),
        "{log}"
    );
    assert_eq!(
        (of_packed - release.overhead() / 2).div_euclid(release.frame() * 99 / 100),
        3
    );
}

#[test]
fn what_a_short_or_unreadable_running_slot_lacks_is_fetched_from_the_packed_image() {
    let release = Release::new();
    let old = release.board.read("slot-a");
    release.board.write("slot-a", &old[..SIZE - FRAME + 1]);
    let (log, of_packed) = release.installs_with(release.delta.clone());
    assert!(
        log.contains("using the delta") && of_packed < 3 * release.frame(),
        "{log}"
    );

    let release = Release::new();
    let _servers = release.serve(Server::of(release.delta.clone()));
    let run = ["run", "--from", &release.board.path("upgrade.yaml")];
    let outcome = release.board.with_a_read_error("slot-a", &run);
    assert!(outcome.ok().log().contains("does not come out right"));
    assert!(release.board.holds("b", &release.image));
}

#[test]
fn a_damaged_segment_costs_at_most_its_own_frames() {
    let release = Release::new();
    let (table, places) = release.layout();
    let mut delta = release.delta.clone();
    delta[places[1].clone()].fill(0x55);
    delta[table + 5 * 12 + 4] ^= 1;
    let (log, of_packed) = release.installs_with(delta);
    assert!(!log.contains("without the delta"), "{log}");
    assert!((3 * release.frame()..5 * release.frame()).contains(&of_packed));
}

#[test]
fn a_delta_that_is_damaged_all_through_is_given_up() {
    let release = Release::new();
    let mut delta = release.delta.clone();
    delta[release.layout().1[0].start..].fill(0);
    let (log, _) = release.installs_with(delta);
    assert!(
        log.contains("a quarter of the packed image; going on"),
        "{log}"
    );
}

#[test]
fn what_the_spare_slot_has_is_found_also_after_a_long_stretch_that_it_lacks() {
    let grown = |old: &Image| {
        let mut new = Image::sized("v1.32.1", 24 * SEGMENT);
        new.bytes[SEGMENT..][..SIZE].copy_from_slice(&old.bytes);
        new
    };
    let release = Release::of(grown, &[]);
    let mut spare = release.image.bytes.clone();
    spare[..12 * SEGMENT].fill(0xee);
    release.board.write("slot-b", spare);
    let [_, delta] = release.serve(Server::of(release.delta.clone()));
    release.installs();
    assert!(delta.bytes_sent() < release.layout().1[16].start + 2000);
}

#[test]
fn pack_warns_of_a_useless_delta_and_leaves_no_temporary_file_after_sighup() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let (file, _) = pack(&board, &Image::new("v1.32.0"), &[]);
    let (old, raw) = (board.write("old", &file), board.write("raw", image.bytes));
    let output = board.write("out/new", "");
    let pack = [
        "pack",
        &raw,
        "--version=1.32.1",
        "--level=1",
        "--output",
        &output,
        "--from",
    ];
    let names = || fs::read_dir(board.path("out")).unwrap().count();

    let stalling = Server::new(move |request, reply| match request.number {
        0 => reply.range(&file, request),
        _ => reply.stall(),
    });
    let mut env = Command::new("env");
    env.args(["--default-signal=HUP", env!("CARGO_BIN_EXE_slotup")]);
    let run = Running::start(env.args(pack).arg(stalling.url("/")));
    eventually("the old image is read", || stalling.requests().len() == 2);
    assert!(names() > 1);
    let hang_up = "for _ in $(seq 1000); do kill -HUP $0; done";
    tool("sh", &["-c", hang_up, &run.child.id().to_string()]);
    run.finish().exits(75, "signal");
    assert_eq!(names(), 1);

    let outcome = board.slotup(&[&pack[..], &[&old]].concat());
    assert!(outcome.ok().log().contains("it saves too little"));
}

#[test]
fn a_consistent_but_wrong_delta_costs_only_the_wrong_frame_and_marks_no_image_bad() {
    let other = |old: &Image| {
        let mut image = rebuilt(old, "v1.32.1");
        image.bytes[SEGMENT + 9] ^= 1;
        image
    };
    let (release, mut lie) = (Release::new(), Release::of(other, &[]).delta);
    let start = start_of(&release.image);
    lie[..start.len()].copy_from_slice(start.as_bytes());
    let (log, of_packed) = release.installs_with(lie);
    assert!(
        log.contains("going on without the delta") && !log.contains("whole file"),
        "{log}"
    );
    assert!(of_packed < release.frame() * 11 / 10 + 2 * release.overhead());
}

#[test]
fn an_image_whose_bytes_are_wrong_is_marked_bad_although_it_has_a_delta() {
    let mut release = Release::new();
    let (right, wrong) = (release.image.sha256(), "5".repeat(64));
    for file in [&mut release.packed, &mut release.delta] {
        let at = file.windows(64).position(|it| it == right.as_bytes());
        file[at.unwrap()..][..64].copy_from_slice(wrong.as_bytes());
    }
    release.entry["checksum"] = wrong.into();
    let _servers = release.serve(Server::of(release.delta.clone()));
    release.board.run().exits(1, "checksum mismatch");
    assert_eq!(
        release.board.slot_states(),
        "running a, next a; a good, b bad"
    );
}

#[test]
fn with_no_usable_delta_the_packed_image_is_used_and_the_log_says_why() {
    let release = Release::new();
    let (board, (table, _)) = (&release.board, release.layout());
    let (environment, spare) = (board.read("env"), board.read("slot-b"));
    let installs_without_delta = |words: &str| {
        let log = release.installs();
        assert!(
            log.contains(words) && log.contains("using no delta"),
            "{words}: {log}"
        );
        board.write("env", &environment);
        board.write("slot-b", &spare);
    };
    let edit = |at: usize, byte| {
        let mut delta = release.delta.clone();
        delta[at] = byte;
        Server::of(delta)
    };
    for (server, words) in [
        (Server::new(|_, reply| reply.whole(404, b"")), "404"),
        (
            Server::of(b"<html>a portal's page</html>".into()),
            "it is not a delta",
        ),
        (Server::of(release.delta[..50].into()), "ends at byte 50"),
        (
            Server::of(release.delta[..table + 200].into()),
            "but its table says",
        ),
        (edit("slotup-delta ".len(), b'2'), "newer format"),
        (
            edit("slotup-delta 1\nsize=".len(), b'0'),
            "makes another image",
        ),
        (
            edit(start_of(&release.image).len(), 255),
            "header is damaged",
        ),
        (edit(table + 3, 255), "table is damaged"),
    ] {
        let _servers = release.serve(server);
        installs_without_delta(words);
    }
    // A catalog that came over the network must not name a file on the board.
    let [packed, _] = release.serve(Server::of(Vec::new()));
    let mut entry = release.entry.clone();
    (entry["url"], entry["deltas"][0]["url"]) = (
        packed.url("/").into(),
        format!("file://{}", board.path(DELTA)).into(),
    );
    let catalog = Server::of(json!({"images": [entry]}).to_string().into());
    let mut document = upgrade(&[entry]);
    document["spec"]["catalog"] = json!({"url": catalog.url("/")});
    board.ask(&document);
    installs_without_delta("is not an http or https URL");

    let [_, delta] = release.serve(Server::of(release.delta.clone()));
    board.overwrite("slot-a", BLOCK, &vec![7; 3 * SEGMENT]);
    installs_without_delta("samples differ in the running slot");
    assert_eq!(delta.bytes_sent(), 1024);
}

#[test]
fn a_delta_that_the_catalog_lists_wrongly_spoils_nothing() {
    let mut release = Release::new();
    let listed = release.entry["deltas"].as_array_mut().unwrap();
    listed.extend([json!("word"), json!({"from": "nightly", "url": "u"})]);
    let (log, of_packed) = release.installs_with(release.delta.clone());
    assert!(
        log.contains("deltas[2].from") && of_packed == BLOCK,
        "{log}"
    );
}

#[test]
fn of_several_deltas_the_slots_bytes_choose_and_the_catalog_only_says_which_to_try_first() {
    let mut release = Release::new();
    let (board, old) = (&release.board, Image::sized("v1.32.0", SIZE));
    // This image differs from the running one in no more than a sixth of its bytes.
    let mut near = Image::sized("v1.31.9", SEGMENT);
    near.bytes.extend(&old.bytes[SEGMENT..]);
    let olds = [
        pack_as(board, &near, "near"),
        pack_as(board, &Image::sized("v1.31.1", SEGMENT), "far"),
        board.path("old.zst"),
    ];
    let root = board.path("");
    let server = Server::new(move |request: &Request, reply| {
        reply.range(&fs::read(root.clone() + &request.path).unwrap(), request)
    });
    let url = server.url("/packed.zst");
    let mut options = vec!["--url", &url];
    options.extend(olds.iter().flat_map(|old| ["--from", old]));
    release.entry = pack(board, &release.image, &options).1;
    let (environment, spare) = (board.read("env"), board.read("slot-b"));
    let tried = || {
        let paths = server.requests().into_iter().map(|it| it.path);
        paths.filter(|path| path.contains("v1.31.")).count()
    };

    for (from, others_tried) in [("v1.32.0", 0), ("v1.30.0", 2)] {
        release.entry["deltas"][2]["from"] = from.into();
        board.ask(&upgrade(&[release.entry.clone()]));
        let log = release.installs();
        assert!(
            log.contains(&format!("using the delta from {from}")),
            "{log}"
        );
        assert_eq!(tried(), others_tried);
        board.write("env", &environment);
        board.write("slot-b", &spare);
    }
}

#[test]
fn a_delta_that_is_cut_or_whose_server_is_down_does_not_hide_the_others() {
    let mut release = Release::new();
    let (file, table) = (release.delta.clone(), release.layout().0);
    let down = Server::new(|_, reply| reply.whole(500, b""));
    let cutting =
        Server::new(
            move |request, reply| match &file[..request.path[1..].parse().unwrap()] {
                [] => reply.whole(200, b""),
                start => reply.range(start, request),
            },
        );
    let lengths = [0, 300, table + 5, table + 200, release.delta.len()];
    let urls = ["/one", "/two"].map(|path| down.url(path)).into_iter();
    let urls = urls.chain(lengths.map(|length| cutting.url(&format!("/{length}"))));
    let packed = Server::of(release.packed.clone());
    release.entry["url"] = packed.url("/").into();
    release.entry["deltas"] = urls
        .map(|url| json!({"from": "v1.30.0", "url": url}))
        .collect();
    release.board.ask(&upgrade(&[release.entry.clone()]));
    let run = release.board.spawn_run(&["--wait", "0s"]);
    run.finish().exits(0, "rebooting");
    assert_eq!(packed.bytes_sent(), BLOCK);
    assert!(down.requests().iter().all(|it| it.path == "/one"));
}

#[test]
fn a_proxy_that_only_the_delta_needs_cannot_stop_the_install() {
    let release = Release::new();
    let (board, file, body) = (
        &release.board,
        release.delta.clone(),
        release.layout().1[0].start,
    );
    board.configure(json!({"download": {"giveUpAfter": "1s"}}));
    let _servers = release.serve(Server::new(move |request, reply| match request.offset() {
        Some(offset) if offset >= body => {
            reply.head(302, "Location: https://127.0.0.1:1/\r\n");
        }
        _ => reply.range(&file, request),
    }));
    let mut run = board.command(&["run", "--from", &board.path("upgrade.yaml")]);
    let outcome = Running::start(with_only(&mut run, "https_proxy=nonsense://")).finish();
    let log = outcome.exits(0, "rebooting").log().to_owned();
    assert!(
        log.contains("https_proxy") && log.contains("going on without the delta"),
        "{log}"
    );
}

/// Returns a successor of `old` in which a quarter of each segment is new, so that every segment of
/// the delta is large.
fn with_new_bytes_in_each_segment(old: &Image) -> Image {
    let mut new = Image::sized("v1.32.1", SIZE);
    for start in (0..6).map(|segment| segment * SEGMENT + FRAME) {
        let kept = start..start + 3 * FRAME;
        new.bytes[kept.clone()].copy_from_slice(&old.bytes[kept]);
    }
    new
}

#[test]
fn an_interrupted_install_resumes_even_if_a_write_was_lost() {
    let release = Release::of(with_new_bytes_in_each_segment, &[]);
    let (board, file, (_, places)) = (&release.board, release.delta.clone(), release.layout());
    let cut = places[4].end;
    let _servers = release.serve(Server::new(move |request, reply| match request.offset() {
        Some(offset) if offset >= cut => reply.stall(),
        _ => reply.range(&file, request),
    }));
    let run = board.spawn_run(&[]);
    eventually("five segments are written", || {
        board.read("slot-b")[..5 * SEGMENT] == release.image.bytes[..5 * SEGMENT]
    });
    drop(run);
    board.overwrite("slot-b", 2 * SEGMENT + 99, b"lost");
    assert_eq!(board.boot(), "a");

    let [packed, delta] = release.serve(Server::of(release.delta.clone()));
    release.installs();
    let lacking = places[2].len() + release.delta.len() - cut;
    assert!((lacking..lacking + 1200).contains(&delta.bytes_sent()));
    assert_eq!(packed.bytes_sent(), BLOCK);
}

#[test]
fn a_deltas_server_may_drop_the_link_send_no_ranges_or_go_away() {
    let release = Release::of(with_new_bytes_in_each_segment, &[]);
    let (board, middle) = (&release.board, release.layout().1[3].start);
    board.configure(json!({"download": {"giveUpAfter": "1s"}}));
    let (environment, spare) = (board.read("env"), board.read("slot-b"));
    let [one, two, three] = [(); 3].map(|()| release.delta.clone());
    for (server, words, most) in [
        (
            Server::new(move |request, reply| {
                let offset = request.offset().unwrap_or(0);
                reply.part(&one, Some(offset), offset + 100_000);
            }),
            "resuming",
            BLOCK,
        ),
        (
            Server::new(move |_, reply| reply.whole(200, &two)),
            "using the delta",
            BLOCK,
        ),
        (
            Server::new(move |request, reply| match request.offset() {
                Some(offset) if offset >= middle => reply.whole(503, b""),
                _ => reply.range(&three, request),
            }),
            "going on without the delta",
            release.packed.len() / 5,
        ),
    ] {
        let [packed, _] = release.serve(server);
        let log = release.installs();
        assert!(log.contains(words) && packed.bytes_sent() <= most, "{log}");
        board.write("env", &environment);
        board.write("slot-b", &spare);
    }
}

#[test]
fn a_signal_ends_the_wait_for_a_delta_and_a_delta_is_no_image() {
    let release = Release::new();
    let [packed, delta] = release.serve(Server::new(|_, reply| reply.stall()));
    release.board.untouched_by(|| {
        let run = release.board.spawn_run(&[]);
        eventually("the delta is asked for", || !delta.requests().is_empty());
        run.terminate().exits(75, "signal");
        let install = ["install", &release.board.path(DELTA), "--version=1.32.1"];
        release.board.slotup(&install).exits(1, "a delta");
    });
    assert_eq!(packed.requests().len(), 1);
}

#[test]
fn a_delta_that_would_read_the_running_slot_many_times_over_is_not_used() {
    let shuffled = |old: &Image| {
        let mut records: Vec<_> = old.bytes[256..].chunks_exact(256).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut records);
        let mut new = Image::sized("v1.32.1", 256);
        new.bytes.extend(records.concat());
        new
    };
    let release = Release::of(shuffled, &[]);
    assert!(release.delta.len() < release.packed.len() / 10);
    let (log, _) = release.installs_with(release.delta.clone());
    assert!(log.contains("using no delta"), "{log}");

    // `pack` has left the samples out of this delta. Another tool might include them, so one is
    // added here.
    let text = start_of(&release.image).len();
    let hash = xxh3_64(&release.board.read("slot-a")[..BLOCK]).to_le_bytes();
    let sampled = [
        &release.delta[..text],
        &[1, 0, 0, 0, 0],
        &hash,
        &release.delta[text + 1..],
    ]
    .concat();
    release.board.fw_setenv("slotup_b", "");
    release.board.fw_setenv("slot", "a");
    release.board.write("slot-b", vec![0xee; 7 * SEGMENT]);
    let (log, _) = release.installs_with(sampled);
    assert!(log.contains("too much from the running slot"), "{log}");
}
