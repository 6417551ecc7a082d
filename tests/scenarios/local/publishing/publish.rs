//! Tests what `slotup publish` puts in a folder, and what it refuses.

use std::fs;

use serde_json::{Value, json};

use crate::local::images::signatures::new_key;
use crate::rig::{Image, Releases, binary, tool};

fn bases(entry: &Value) -> Vec<&str> {
    let deltas = entry["deltas"].as_array().into_iter().flatten();
    deltas.map(|it| it["from"].as_str().unwrap()).collect()
}

#[test]
fn a_release_gets_deltas_from_the_last_three_of_its_own_board() {
    let releases = Releases::new();
    for version in ["v1.0.0", "v1.0.1", "v1.0.2", "v1.0.10", "v2.0.0"] {
        releases.publish(version, &["--compatible", "fsl,ls1046a", "--deltas", "0"]);
    }
    releases.publish("v1.0.11", &["--compatible", "other"]);
    let image = releases.publish("v1.1.0", &["--compatible", "fsl,ls1046a", "--stable"]);

    let catalog = releases.parsed();
    let entry = &catalog["images"][6];
    assert_eq!(catalog["stable"], "v1.1.0");
    assert_eq!(entry["url"], "fsl-ls1046a-v1.1.0.img.zst");
    assert_eq!(entry["checksum"], format!("sha256:{}", image.sha256()));
    assert_eq!(bases(entry), ["v1.0.10", "v1.0.2", "v1.0.1"]);
    assert!(bases(&catalog["images"][5]).is_empty());
    let packed = fs::read(releases.file("fsl-ls1046a-v1.1.0.img.zst")).unwrap();
    assert!(zstd::decode_all(&packed[..]).unwrap() == image.bytes);
}

#[test]
fn the_same_image_again_changes_nothing_and_another_under_its_version_is_refused() {
    let releases = Releases::new();
    let key = new_key(&releases.files, "vendor", "ed25519");
    let options = ["--stable", "--required", "--key", &key, "--compatible", "a"];
    let first = releases.publish("v1.0.0", &options);
    let second = releases.publish("v1.0.1", &options);
    releases.publish("v0.9.0", &[]);
    releases.untouched_by(|| {
        for image in [&first, &second] {
            releases
                .spawn(image, &options)
                .finish()
                .exits(0, "published already");
        }
        releases
            .spawn(&second, &["--compatible", "a"])
            .finish()
            .ok();
        for (version, options) in [
            ("v1.0.1", &options[..]),
            ("1.0.1.0", &options),
            ("v1.0.1", &[]),
            ("v0.9.0", &options),
        ] {
            let other = releases.spawn(&Image::new(version), options).finish();
            other.exits(1, "is published already with another image");
        }
    });
    releases
        .spawn(&Image::new("v1.0.1"), &["--compatible", "b"])
        .finish()
        .ok();
}

#[test]
fn publishing_again_can_add_to_an_entry_and_restores_a_lost_file() {
    let releases = Releases::new();
    releases.publish("2026.10", &["--kubernetes", "1.34.0"]);
    let forgotten =
        releases.untouched_by(|| releases.spawn(&Releases::image("2026.11"), &[]).finish());
    forgotten.exits(1, "--kubernetes");
    releases.publish("2026.11", &["--kubernetes", "1.34.2"]);
    releases.publish(
        "2026.11",
        &["--required", "--stable", "--kubernetes", "1.34.3"],
    );
    let (catalog, names) = (releases.parsed(), releases.names());
    assert_eq!(catalog["stable"], "2026.11");
    assert_eq!(catalog["images"][1]["required"], true);
    assert_eq!(catalog["images"][1]["kubernetes"], "v1.34.3");
    for name in ["2026.11.img.zst", "2026.11.img.zst.from-2026.10.delta"] {
        fs::remove_file(releases.file(name)).unwrap();
        releases.publish("2026.11", &[]);
        assert_eq!(
            (releases.parsed(), releases.names()),
            (catalog.clone(), names.clone())
        );
    }
    releases.catalog(&["check"]).ok();
    releases.edit("kubernetes: v1.34.3", "");
    let report = releases.catalog(&["check"]).exits(1, "fault").text();
    assert!(report.contains("--kubernetes"), "{report}");
}

#[test]
fn restoring_a_file_keeps_the_other_files_and_the_signatures() {
    for address in [
        &[][..],
        &["--url", "https://images.invalid/os/catalog.yaml"],
    ] {
        let releases = Releases::new();
        let key = new_key(&releases.files, "vendor", "ed25519");
        for version in ["v1.0.0", "v1.0.1", "v1.0.2"] {
            releases.publish(version, &[address, &["--key", &key]].concat());
        }
        let catalog = releases.text();
        for name in ["v1.0.2.img.zst", "v1.0.2.img.zst.from-v1.0.0.delta"] {
            let bytes = fs::read(releases.file(name)).unwrap();
            fs::remove_file(releases.file(name)).unwrap();
            let others = releases.listing();
            releases.publish("v1.0.2", &[address, &["--deltas", "0"]].concat());
            assert!(fs::read(releases.file(name)).unwrap() == bytes, "{name}");
            let mut after = releases.listing();
            after.remove(name);
            assert_eq!((after, releases.text()), (others, catalog.clone()));
        }
    }
}

#[test]
fn a_lost_delta_whose_base_has_been_pruned_leaves_the_entry() {
    let releases = Releases::new();
    for version in ["v1.0.0", "v1.0.1", "v1.0.2"] {
        releases.publish(version, &[]);
    }
    releases.catalog(&["prune", "--keep", "1"]).ok();
    fs::remove_file(releases.file("v1.0.2.img.zst.from-v1.0.0.delta")).unwrap();
    releases
        .catalog(&["check"])
        .exits(1, "publish its image again");
    releases.publish("v1.0.2", &[]);
    assert_eq!(bases(&releases.parsed()["images"][0]), ["v1.0.1"]);
    releases.catalog(&["check"]).ok();
}

#[test]
fn publishing_again_with_an_address_lists_the_files_under_it() {
    let releases = Releases::new();
    releases.publish("v1.0.0", &[]);
    releases.publish("v1.0.1", &[]);
    for (address, folder) in [
        ("https://a.invalid/os/", "https://a.invalid/os/"),
        ("oci://b.invalid/os:all", "oci://b.invalid/os:all#"),
    ] {
        releases.publish("v1.0.1", &["--url", address]);
        let entry = &releases.parsed()["images"][1];
        assert_eq!(entry["url"], format!("{folder}v1.0.1.img.zst"));
        let delta = format!("{folder}v1.0.1.img.zst.from-v1.0.0.delta");
        assert_eq!(entry["deltas"][0]["url"], delta);
        releases.untouched_by(|| releases.publish("v1.0.1", &[]));
    }
}

#[test]
fn a_file_that_is_only_on_its_server_stays_listed_and_is_made_again_with_an_address() {
    let releases = Releases::new();
    let first = ["--url", "https://a.invalid/os/"];
    for version in ["v1.0.0", "v1.0.1"] {
        releases.publish(version, &first);
    }
    let (image, delta) = ("v1.0.1.img.zst", "v1.0.1.img.zst.from-v1.0.0.delta");
    for name in ["v1.0.0.img.zst", image, delta] {
        fs::remove_file(releases.file(name)).unwrap();
    }
    let catalog = releases.text();
    let again = releases.untouched_by(|| releases.spawn(&Releases::image("v1.0.1"), &[]).finish());
    assert!(again.ok().log().contains("add --url"));
    releases.publish("v1.0.1", &first);
    assert_eq!(releases.text(), catalog);

    fs::remove_file(releases.file(image)).unwrap();
    releases.publish("v1.0.1", &["--url", "https://b.invalid/"]);
    let entry = &releases.parsed()["images"][1];
    assert!(releases.listing().contains_key(image));
    assert_eq!(entry["url"], format!("https://b.invalid/{image}"));
    assert_eq!(entry["deltas"][0]["url"], format!("{}{delta}", first[1]));
}

#[test]
fn publish_takes_stable_back_only_from_a_blocked_release() {
    let releases = Releases::new();
    releases.publish("v1.1.0", &["--stable"]);
    releases.publish("v1.0.1", &["--stable"]);
    assert_eq!(releases.parsed()["stable"], "v1.1.0");
    releases.catalog(&["block", "v1.1.0"]).ok();
    releases.publish("v1.0.2", &["--stable"]);
    assert_eq!(releases.parsed()["stable"], "v1.0.2");
}

#[test]
fn a_folder_that_has_lost_its_catalog_gets_no_new_one() {
    let releases = Releases::new();
    releases.publish("v1.0.0", &[]);
    fs::remove_file(releases.file("catalog.yaml")).unwrap();
    let next = Releases::image("v1.0.1");
    releases.untouched_by(|| {
        releases
            .spawn(&next, &[])
            .finish()
            .exits(1, "restore that catalog")
    });
    releases.files.write("releases/catalog.yaml", "images: []");
    releases.spawn(&next, &[]).finish().ok();
}

#[test]
fn no_file_of_another_image_or_of_the_user_is_replaced() {
    let releases = Releases::new();
    releases.files.write("releases/v1.0.0.img.zst", "mine");
    releases.publish("v1.0.0", &[]);
    assert_eq!(releases.files.text("releases/v1.0.0.img.zst"), "mine");
    for board in ["a,b", "a/b", "A B", "../a b"] {
        releases.publish("v1.0.1", &["--compatible", board]);
    }
    for version in ["2.0+x", "2.0~x", "2.1"] {
        releases.publish(version, &[]);
    }
    releases.catalog(&["check"]).exits(0, "8 images");
    let names = releases.names().to_lowercase();
    let distinct: std::collections::HashSet<_> = names.split(' ').collect();
    assert_eq!(distinct.len(), releases.listing().len(), "{names}");
}

#[test]
fn an_earlier_image_that_is_gone_damaged_or_unlike_only_costs_its_delta() {
    let releases = Releases::new();
    for version in ["v1.0.0", "v1.0.1", "v1.0.2"] {
        releases.publish(version, &["--deltas", "0"]);
    }
    releases.spawn(&Image::new("v1.0.3"), &[]).finish().ok();
    fs::remove_file(releases.file("v1.0.2.img.zst")).unwrap();
    releases
        .files
        .overwrite("releases/v1.0.1.img.zst", 400_000, b"damage");
    releases.publish("v1.0.4", &["--deltas", "4"]);
    assert_eq!(bases(&releases.parsed()["images"][4]), ["v1.0.0"]);
    assert_eq!(releases.names().matches(".delta").count(), 1);
}

#[test]
fn a_catalog_that_a_person_wrote_keeps_its_comments_and_its_entries() {
    let releases = Releases::new();
    let old = Releases::image("v1.0.0");
    let (raw, packed) = (
        releases.files.write("raw", &old.bytes),
        releases.files.write("releases/old.zst", ""),
    );
    let url = "https://images.invalid/os/old.zst";
    let pack = [
        "pack",
        &raw,
        "--version",
        "v1.0.0",
        "--level",
        "1",
        "--output",
        &packed,
        "--url",
        url,
    ];
    let entry = releases
        .files
        .slotup(&pack)
        .ok()
        .text()
        .replace('\n', "\r\n  ");
    let text =
        format!("\u{feff}blocked: [v0.9.0] # It hangs.\r\nowner: os\r\nimages:\r\n- {entry}");
    releases.files.write("releases/catalog.yaml", text);
    let before = releases.parsed();

    releases.publish("v1.0.1", &["--url", "https://images.invalid/os"]);
    let mut after = releases.parsed();
    let added = after["images"].as_array_mut().unwrap().pop().unwrap();
    assert_eq!(after, before);
    assert!(releases.text().contains("v0.9.0 # It hangs."));
    assert_eq!(
        added["deltas"][0]["url"],
        "https://images.invalid/os/v1.0.1.img.zst.from-v1.0.0.delta"
    );
}

#[test]
fn a_mistake_is_refused_by_name_and_changes_nothing() {
    let releases = Releases::new();
    let image = releases.publish("v1.0.0", &[]);
    let key = new_key(&releases.files, "releases/vendor", "ed25519");
    let next = Releases::image("v1.0.1");
    let refused = |image, options: &[&str], status, words| {
        releases.untouched_by(|| releases.spawn(image, options).finish().exits(status, words));
    };
    refused(&next, &["--key", &key], 2, "would be served");
    refused(&next, &["--url", "images.example"], 2, "--url");
    releases.catalog(&["block", "v1.0.0"]).ok();
    refused(&image, &["--stable"], 1, "blocks v1.0.0");
    releases.edit("size: ", "size: x");
    refused(&next, &[], 1, "images[0].size");
    releases.edit("images:", "images: [");
    refused(&next, &[], 1, "bad catalog");
}

#[test]
fn publishing_into_200_releases_for_5_boards_opens_only_the_three_bases() {
    let releases = Releases::new();
    for patch in 197..200 {
        releases.publish(
            &format!("v1.34.{patch}"),
            &["--compatible", "board-3", "--deltas", "0"],
        );
    }
    let mut catalog = releases.parsed();
    let (checksum, signature) = (
        catalog["images"][0]["checksum"].clone(),
        "A".repeat(86) + "==",
    );
    for (board, patch) in (0..5).flat_map(|board| (0..200).map(move |patch| (board, patch))) {
        let url = format!("board-{board}-v1.34.{patch}.img.zst");
        if fs::exists(releases.file(&url)).unwrap() {
            continue;
        }
        fs::write(releases.file(&url), "").unwrap();
        let delta =
            json!({"from": "v1.34.0", "fromChecksum": checksum, "url": format!("{url}.delta")});
        catalog["images"].as_array_mut().unwrap().push(json!({
            "version": format!("v1.34.{patch}"), "compatible": format!("board-{board}"), "url": url,
            "checksum": checksum, "size": 1, "signature": signature, "otherSignatures": [signature],
            "kubernetes": "v1.34.0", "deltas": [delta, delta, delta],
        }));
    }
    releases
        .files
        .write("releases/catalog.yaml", catalog.to_string());

    let raw = releases
        .files
        .write("raw", Releases::image("v1.34.200").bytes);
    let trace = releases.files.path("trace");
    let publish = format!(
        "-f -e trace=open,openat -o {trace} {} publish {raw} --version v1.34.200 --to {} \
         --compatible board-3 --level 1",
        binary(),
        releases.path
    );
    tool("strace", &Vec::from_iter(publish.split(' ')));
    let trace = releases.files.text("trace");
    let opened = trace
        .split(['"', '/'])
        .filter(|it| it.starts_with("board-"));
    let expected = [199, 198, 197].map(|patch| format!("board-3-v1.34.{patch}.img.zst"));
    assert_eq!(Vec::from_iter(opened), expected);
    assert_eq!(releases.parsed()["images"].as_array().unwrap().len(), 1001);
}
