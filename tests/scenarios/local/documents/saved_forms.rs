//! Tests files in the forms in which editors save them, such as with CRLF or in UTF-16. Also tests
//! which commands still work while the configuration is broken.

use serde_json::json;

use crate::rig::{Board, Image, Server};

const CONFIG: &str = "etc/slotup/config.yaml";

/// Returns `text` in four forms: unchanged, with a byte order mark and CRLF, in UTF-16, and with a
/// tab after each key.
fn saved_variously(text: &str) -> Vec<Vec<u8>> {
    let crlf = text.replace('\n', "\r\n");
    let utf16 = format!("\u{feff}{crlf}");
    vec![
        text.into(),
        format!("\u{feff}{}", crlf.trim_end()).into(),
        utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        text.replace(": ", ":\t").into(),
    ]
}

#[test]
fn a_file_means_the_same_however_it_is_saved_but_yaml_indented_with_tabs_is_refused() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    board.write("image", &image.bytes);
    let server = Server::new(|_, reply| reply.whole(418, b"reached"));
    let (digest, env) = (image.sha256(), board.path("env"));
    let entry = |version: &str, digest: &str, size: &str| {
        format!(
            "stable: {version}\nimages:\n  - version: {version}\n    url: image\n    checksum: {digest}\n    size: {size}\n"
        )
    };
    let catalogs = [
        entry("v1.32.1", &format!("sha256:{digest}"), "1500003"),
        entry("\"1.32.1\"", &digest.to_uppercase(), "\"1500003\""),
    ];
    let header = "apiVersion: monok8s.io/v1alpha1\nkind: OSUpgrade\nspec:\n  version: stable\n";
    let inline = catalogs[0].replace('\n', "\n      ");
    let upgrades = [
        format!(
            "{header}  maxUnavailable: \"2\"\n  retryNonce: 2\n  catalog:\n    inline: |\n      {inline}\n"
        ),
        format!("{header}  maxUnavailable: 2\n  catalog:\n    url: catalog.yaml\n"),
    ];
    let kubeconfig = format!(
        "clusters:\n- name: c\n  cluster:\n    server: {}\ncontexts:\n- name: c\n  context:\n    cluster: c\n",
        server.url("")
    );
    let from_file = ["run", "--dry-run", "--from", &board.path("upgrade.yaml")];
    let from_cluster = ["run", "--dry-run", "--wait=0s"];
    let init = ["env", "init", "--force", &board.path("uboot.env")];
    let config = String::from_utf8(board.read(CONFIG)).unwrap();
    board.write("catalog.yaml", &catalogs[0]);
    board.write("proc/sys/kernel/hostname", "node-1");
    let would = (0, "would install v1.32.1");
    for (name, text, command, (status, words)) in [
        ("upgrade.yaml", upgrades[0].clone(), &from_file[..], would),
        ("upgrade.yaml", upgrades[1].clone(), &from_file, would),
        ("catalog.yaml", catalogs[0].clone(), &from_file, would),
        ("catalog.yaml", catalogs[1].clone(), &from_file, would),
        (
            CONFIG,
            config + "writeLimit: \"1000000\"\n",
            &from_file,
            would,
        ),
        (
            "etc/fw_env.config",
            format!("  # note\n\n{env}  0  0x4000\n{env}  0X4000  4000\n"),
            &from_file,
            would,
        ),
        (
            "etc/kubernetes/kubelet.conf",
            kubeconfig,
            &from_cluster,
            (1, "reached"),
        ),
        (
            "uboot.env",
            "# note\n  bootcmd=run x\nbootlimit=3\n".into(),
            &init,
            (0, "3 variables"),
        ),
    ] {
        for bytes in saved_variously(&text) {
            board.write(name, bytes);
            board.slotup(command).exits(status, words);
        }
        board.write(name, text.replace("  ", "\t"));
        let outcome = board.slotup(command);
        if name.ends_with(".yaml") || name.ends_with(".conf") {
            let said = outcome.stderr;
            let is_named = said.contains(" at line ") && said.contains("indent with spaces");
            assert!(outcome.status != Some(0) && is_named, "{name}: {said}");
            board.write(name, text);
        } else {
            outcome.exits(status, words);
        }
    }
    assert_eq!(
        [board.fw_printenv("bootcmd"), board.fw_printenv("bootlimit")],
        ["run x", "3"]
    );
}

#[test]
fn a_duplicate_version_or_an_unknown_key_is_named_with_its_file_and_place() {
    let board = Board::new();
    let [one, other] = [Image::new, Image::unhealthy].map(|image| image("v1.32.1").entry("image"));
    let mut document = board.ask_for(&Image::new("v1.32.1"));
    document["spec"]["catalog"] = json!({"url": "catalog.yaml"});
    board.ask(&document);
    board.write("catalog.yaml", json!({"images": [one, other]}).to_string());
    board.run().exits(
        1,
        "catalog.yaml: bad catalog: images[0] and images[1] both list v1.32.1",
    );
    board.write(CONFIG, "health:\n  timeuot: 1m\n");
    let outcome = board
        .run()
        .exits(2, "config.yaml: health: unknown field `timeuot`");
    assert!(outcome.log().contains("line 2"));
}

#[test]
fn rescue_commands_work_with_a_broken_configuration_unless_their_target_is_in_doubt() {
    let board = Board::new();
    std::fs::rename(board.path("etc/fw_env.config"), board.path("moved")).unwrap();
    board.configure(json!({"env": {"config": board.path("moved")}}));
    let good = String::from_utf8(board.read(CONFIG)).unwrap();
    for broken in [
        good.clone() + "helth: {timeout: 1m}\n",
        good.clone() + "download: {limit: [\n",
        good.clone() + "health: {}\n",
        good.clone() + "cluster: {kubeconfig: /root/.kube/config, namspace: x}\n",
        good.clone() + "\tlimit: 1\n",
        good.clone() + "@ : [ garbage",
        good.replace("slots:", "slost:"),
        json!({"env": {"config": board.path("moved")}, "writeLimit": "fast"}).to_string(),
    ] {
        board.write(CONFIG, &good);
        board.install(&Image::new("v1.32.1")).ok();
        board.write(CONFIG, &broken);
        board.untouched_by(|| {
            board
                .install(&Image::new("v1.32.2"))
                .exits(2, "config.yaml")
        });
        assert!(board.slotup(&["status"]).ok().log().contains("config.yaml"));
        board.slotup(&["rollback"]).exits(0, "disarmed");
        assert_eq!(board.slotup(&["env", "get", "slot"]).ok().text(), "a");
    }

    // If `fw_env.config` is in its default place, these commands work even when no part of the
    // configuration can be read.
    board.write("etc/fw_env.config", board.read("moved"));
    for broken in [
        "{{{{",
        "\0\0\0",
        "health:\n\ttimeout: 1m\nslots: {a: x, b: y}",
        "- a list",
        "rebootCommand: [env, reboot]\nhelth: {}",
    ] {
        board.write(CONFIG, broken);
        for command in [&["status"][..], &["hold", "off"], &["env", "get", "slot"]] {
            assert!(board.slotup(command).ok().log().contains("config.yaml"));
        }
    }

    // A broken configuration may have been meant to name another environment than the default one.
    // If it looks that way, slotup refuses to write.
    for broken in [
        good.replace("env:", "evn:"),
        good.replace("  config:", "config:"),
        good.clone() + "env: {}\n",
        format!("health: [\n{good}"),
        r#"{"env": {"config": "/moved"}, "env": {}}"#.into(),
        "env.config: /moved".into(),
        "{env.slotVariable: boot_part}".into(),
    ] {
        board.write(CONFIG, broken);
        board.untouched_by(|| {
            board
                .slotup(&["env", "set", "slot=b"])
                .exits(2, "config.yaml")
        });
    }
    board.write(CONFIG, good.replace("slots:", "slost:"));
    board.start_with("root=/dev/absent");
    let text = board.write("uboot.env", "bootcmd=x\nslot=b\n");
    for command in [&["rollback"][..], &["env", "init", "--force", &text]] {
        board.untouched_by(|| board.slotup(command).exits(2, "slost"));
    }
}

#[test]
fn a_trial_is_left_to_u_boot_if_the_name_of_its_slot_variable_cannot_be_read() {
    let board = Board::new();
    board.install(&Image::new("v1.32.1")).ok();
    board.boot();
    board.fw_setenv("boot_part", "b");
    board.fw_setenv(
        "altbootcmd",
        "if test $boot_part = a; then setenv boot_part b; else setenv boot_part a; fi; boot",
    );
    for broken in [
        "env:\n\tslotVariable: boot_part",
        "compatible: @BOARD@\nenv: {slotVariable: boot_part}",
        "env: {slotVarible: boot_part}",
    ] {
        board.write(CONFIG, broken);
        board.untouched_by(|| board.slotup(&["run"]).exits(2, "config.yaml"));
    }
    board.write(CONFIG, "env: {slotVariable: boot_part}\nhelth: {}");
    board
        .slotup(&["run", "--no-reboot"])
        .exits(1, "failed its trial");
    let chosen = board.slotup(&["env", "get", "boot_part"]).ok();
    assert_eq!(chosen.text().trim(), "a");
}
