//! Tests images of several parts, on a board whose partitions are files.

use serde_json::{Value, json};

use crate::rig::{Board, Image, SLOT_SIZE, Server, upgrade};

/// The size of the partitions `boot.a` and `boot.b`.
const BOOT_SIZE: usize = 2 << 20;

/// A root and a part `boot`, whose sizes are no multiples of a sector.
struct TwoParts {
    root: Image,
    boot: Vec<u8>,
}

impl TwoParts {
    fn new(version: &str) -> Self {
        let boot = Image::sized(&format!("{version}-boot"), 1_200_007).bytes;
        let root = Image::new(version);
        Self { root, boot }
    }

    /// Returns the next release, in which the bytes of both parts have moved.
    fn followed_by(&self, version: &str) -> Self {
        let mut root = Image::sized(version, 777);
        root.bytes.extend(&self.root.bytes);
        let boot = [&[7; 333], &self.boot[..]].concat();
        Self { root, boot }
    }

    /// Packs the image into the file that is named for its version, and returns its catalog entry.
    fn pack(&self, board: &Board, more: &[&str]) -> Value {
        let version = &self.root.version;
        let (root, output) = (board.write("root", &self.root.bytes), board.path(version));
        let part = format!("--part=boot={}", board.write("part", &self.boot));
        let arguments = [
            "pack",
            &root,
            &part,
            "--level=1",
            "--version",
            version,
            "--output",
            &output,
        ];
        serde_norway::from_str(&board.slotup(&[&arguments, more].concat()).ok().text()).unwrap()
    }

    /// Whether `slot` holds both parts, and its partition `boot` is as it was behind its part.
    fn is_in(&self, board: &Board, slot: &str) -> bool {
        let partition = board.read(&format!("boot.{slot}"));
        let rest = partition.strip_prefix(&self.boot[..]);
        board.holds(slot, &self.root) && rest.is_some_and(|rest| rest.ends_with(&[0xee; 800_000]))
    }
}

fn board() -> Board {
    Board::new().with_boot_scr().with_boot_partitions(BOOT_SIZE)
}

/// Serves the board's files by their names, with ranges.
fn serve(board: &Board) -> Server {
    let folder = board.path("");
    Server::new(move |request, reply| {
        reply.range(
            &std::fs::read(folder.clone() + &request.path).unwrap(),
            request,
        )
    })
}

#[test]
fn both_parts_are_installed_and_verified_as_one_image_with_either_script() {
    for board in [board(), Board::new().with_boot_partitions(BOOT_SIZE)] {
        let image = TwoParts::new("v1.32.1");
        let entry = image.pack(&board, &[]);
        let raw = image.root.with_boot_part(&image.boot);
        assert_eq!(entry["checksum"], format!("sha256:{}", raw.sha256()));
        assert!(zstd::decode_all(&board.read("v1.32.1")[..]).unwrap() == raw.bytes);

        board.slotup(&["install", &board.path("v1.32.1")]).ok();
        assert!(image.is_in(&board, "b"));
        assert_eq!(board.read("boot.a"), vec![0xee; BOOT_SIZE]);
        board.slotup(&["verify", "b"]).exits(0, "intact");
        board.overwrite("boot.b", image.boot.len() - 1, b"!");
        board.slotup(&["verify", "b"]).exits(1, "did not verify");

        // The raw image carries its own table.
        board.install(&raw).ok();
        assert!(image.is_in(&board, "b"));
        board.boot();
        _ = board.slotup(&["run", "--wait=0s"]);
        assert_eq!(board.slot_states(), "running b, next b; a good, b good");
    }
}

#[test]
fn a_delta_patches_both_parts_and_an_interrupted_install_resumes_in_both() {
    let (board, old) = (board(), TwoParts::new("v1.32.1"));
    let (new, server) = (old.followed_by("v1.32.2"), serve(&board));
    old.pack(&board, &[]);
    board.slotup(&["install", &board.path("v1.32.1")]).ok();
    board.boot();
    board.slotup(&["confirm"]).ok();

    let url = server.url("/v1.32.2");
    let mut entry = new.pack(&board, &["--from", &board.path("v1.32.1"), "--url", &url]);
    board.ask(&upgrade(&[entry.clone()]));
    assert!(
        board
            .run()
            .ok()
            .log()
            .contains("using the delta from v1.32.1")
    );
    assert!(new.is_in(&board, "a"));
    let whole = board.read("v1.32.2").len();
    assert!(server.bytes_sent() < whole / 20, "{}", server.bytes_sent());

    // Without the delta, only the frames that the slot lacks are fetched.
    board.slotup(&["rollback"]).ok();
    board.overwrite("boot.a", 300_000, &[0; 100]);
    board.overwrite("slot-a", 600_000, &[0; 100]);
    let before = server.bytes_sent();
    board.slotup(&["install", &url]).ok();
    assert!(new.is_in(&board, "a"));
    assert!(server.bytes_sent() - before < whole / 3);

    // A slot that holds the image already is only read.
    board.slotup(&["rollback"]).ok();
    entry["url"] = "absent".into();
    for nonce in ["1", "2"] {
        let mut document = upgrade(&[entry.clone()]);
        document["spec"]["retryNonce"] = nonce.into();
        board.ask(&document);
        _ = board.run();
    }
    assert_eq!(board.slot_states(), "running b, next a; a trial, b good");
    board.slotup(&["verify", "a"]).exits(0, "intact");
}

#[test]
fn the_parts_together_may_be_larger_than_the_roots_partition() {
    let (board, mut image) = (board(), TwoParts::new("v1.32.1"));
    (image.root, image.boot) = (Image::sized("v1.32.1", SLOT_SIZE), vec![0; BOOT_SIZE]);
    board.ask(&upgrade(&[image.pack(&board, &[])]));
    board.run().ok();
    assert!(board.holds("b", &image.root) && board.read("boot.b") == image.boot);
}

#[test]
fn a_board_whose_partitions_do_not_suit_the_image_refuses_it_before_it_writes() {
    let refuses = |board: &Board, image: &TwoParts, words| {
        image.pack(board, &[]);
        let before = board.read("boot.b");
        board.untouched_by(|| {
            board
                .slotup(&["install", &board.path("v1.32.1")])
                .exits(1, words)
        });
        assert!(board.read("boot.b") == before);
    };
    let mut image = TwoParts::new("v1.32.1");
    refuses(&Board::new(), &image, "no partition boot.b");
    let lopsided = board();
    std::fs::remove_file(lopsided.path("boot.a")).unwrap();
    refuses(&lopsided, &image, "no partition boot.a");
    let aliased = board();
    std::fs::remove_file(aliased.path("boot.b")).unwrap();
    std::os::unix::fs::symlink("slot-a", aliased.path("boot.b")).unwrap();
    refuses(&aliased, &image, "overlaps");

    // boot.scr would start this root with the kernel of an earlier image.
    let board = board();
    board.untouched_by(|| board.install(&image.root).exits(1, "has no part boot"));
    image.root = Image::sized("v1.32.1", SLOT_SIZE + 1);
    refuses(&board, &image, "its root's size");
    image.boot.resize(BOOT_SIZE + 1, 0);
    refuses(&board, &image, "its part boot");
}

#[test]
fn a_header_that_lists_other_parts_than_the_image_writes_nothing() {
    for (board, old, new) in [
        (board(), b"1200007", b"1200009"),
        (Board::new(), b"parts=b", b"qarts=b"),
    ] {
        let mut image = TwoParts::new("v1.32.1");
        image.root = Image::sized("v1.32.1", 4096);
        image.pack(&board, &[]);
        let mut packed = board.read("v1.32.1");
        let at = packed.windows(7).position(|it| it == old).unwrap();
        packed[at..at + 7].copy_from_slice(new);
        for source in [board.write("forged", &packed), Server::of(packed).url("/")] {
            board.untouched_by(|| board.slotup(&["install", &source]).exits(1, "other parts"));
        }
    }
}

#[test]
fn the_signature_covers_every_part() {
    let (board, mut image) = (board(), TwoParts::new("v1.32.1"));
    let keys = "cd $0; mkdir etc/slotup/keys; openssl genpkey -algorithm ed25519 -out key
        openssl pkey -in key -pubout -out etc/slotup/keys/vendor.pem";
    crate::rig::tool("sh", &["-ec", keys, &board.path("")]);
    let entry = image.pack(&board, &["--key", &board.path("key")]);
    board.slotup(&["install", &board.path("v1.32.1")]).ok();
    image.boot[0] ^= 1;
    image.pack(
        &board,
        &["--signature", entry["signature"].as_str().unwrap()],
    );
    board.untouched_by(|| {
        board
            .slotup(&["install", &board.path("v1.32.1")])
            .exits(1, "no key")
    });
}

#[test]
fn an_image_that_has_lost_the_spare_slots_partition_fails_its_trial() {
    let board = board();
    board.configure(json!({"health": {"timeout": "0s"}}));
    board.ask(&upgrade(&[TwoParts::new("v1.32.1").pack(&board, &[])]));
    board.run().ok();
    board.boot();
    std::fs::remove_file(board.path("boot.a")).unwrap();
    board.run().exits(1, "no partition boot.a");
    assert_eq!(board.boot(), "a");
}

#[test]
fn pack_keeps_the_parts_of_a_packed_image_and_names_each_mistake() {
    let (board, image) = (board(), TwoParts::new("v1.32.1"));
    image.pack(&board, &[]);
    let [root, part, packed, output] = ["root", "part", "v1.32.1", "out"].map(|it| board.path(it));
    let pack = |image: &str, parts: &[String], output: &str| {
        let mut arguments = vec![
            "pack",
            image,
            "--version=v1.32.1",
            "--level=1",
            "--output",
            output,
        ];
        parts
            .iter()
            .for_each(|part| arguments.extend(["--part", part]));
        board.slotup(&arguments)
    };
    pack(&packed, &[], &output).ok();
    assert!(board.read("out") == board.read("v1.32.1"));
    let compressed = board.write("part.zst", zstd::encode_all(&image.boot[..], 1).unwrap());
    pack(&root, &[format!("boot={compressed}")], &output).ok();
    assert!(board.read("out") == board.read("v1.32.1"));

    let (boot, empty) = (format!("boot={part}"), board.write("empty", ""));
    for (image, parts, output, status, words) in [
        (
            &root,
            vec![boot.clone(), boot.clone()],
            &output,
            2,
            "given twice",
        ),
        (&root, vec![boot.clone()], &part, 2, "one of the inputs"),
        (
            &packed,
            vec![format!("more={part}")],
            &output,
            2,
            "several parts already",
        ),
        (&root, vec![format!("boot={empty}")], &output, 1, "is empty"),
        (&root, vec!["boot=absent".into()], &output, 1, "cannot read"),
        (&board.path("etc"), vec![], &output, 1, "mke2fs"),
    ] {
        pack(image, &parts, output).exits(status, words);
    }
    for text in ["boot", "Boot=x", "rootfs=x", "../a=x"] {
        assert_eq!(pack(&root, &[text.into()], &output).status, Some(2));
    }
    assert!(board.read("part") == image.boot && board.read("out") == board.read("v1.32.1"));
}
