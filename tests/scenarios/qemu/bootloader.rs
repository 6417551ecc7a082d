//! Tests that slotup and the real U-Boot read an environment in the same way.

use super::appliance::{Appliance, COPIES};
use super::serial::Serial;
use crate::rig::{Board, ENV_SIZE, sweep};

/// Returns one stored copy of an environment, with random `entries` and a random flag. Its variable
/// `copy` holds `name`. One in five is damaged, as if its write had been cut short.
pub fn generate(random: &mut fastrand::Rng, name: usize, size: usize, entries: &[&str]) -> Vec<u8> {
    let mut data = format!("copy={name}\0").into_bytes();
    for _ in 0..random.usize(..8) {
        data.extend(random.choice(entries).unwrap().bytes().chain([0]));
    }
    data.extend(b"\0left=over\0");
    data.resize(size - 5, random.choice([0, 0xff]).unwrap());
    let flag = random
        .choice([0, 0, 1, 2, 127, 128, 254, 255, 255])
        .unwrap();
    let mut copy = [&crc32fast::hash(&data).to_le_bytes()[..], &[flag], &data].concat();
    if random.u8(..5) == 0 {
        copy[512 * random.usize(1..size / 512)..].fill(0x5a);
    }
    copy
}

/// Returns the test's variables as U-Boot reads them, or `None` if it uses its built-in
/// environment.
fn as_u_boot_sees_it(serial: &mut Serial) -> Option<Vec<String>> {
    // A bare `printenv` would show the values escaped again.
    let output = serial.u_boot("env load; printenv bootcmd copy left x y z zz");
    let lines = output
        .lines()
        .filter(|line| line.contains('='))
        .map(String::from);
    (!output.contains("bootcmd=")).then(|| lines.collect())
}

/// Returns the test's variables as slotup reads them, or `None` if it finds none.
///
/// slotup shows the stored bytes, as `fw_printenv` does, but U-Boot drops each backslash that has a
/// character after it. So this function drops those backslashes too.
fn as_slotup_sees_it(files: &Board) -> Option<Vec<String>> {
    // `env list` would also show the entries that U-Boot skips or takes for a deletion.
    let get = |name: &str| {
        let outcome = files.slotup(&["env", "get", name]);
        (outcome.status != Some(1)).then(|| format!("{name}={}", outcome.ok().text()))
    };
    let names = ["copy", "left", "x", "y", "z", "zz"];
    let lines: Vec<_> = names.into_iter().filter_map(get).collect();
    let unescape = |line: &String| {
        let mut rest = line.chars();
        std::iter::from_fn(|| {
            rest.next().map(|c| {
                if c == '\\' {
                    rest.next().unwrap_or(c)
                } else {
                    c
                }
            })
        })
        .collect()
    };
    (!lines.is_empty()).then(|| lines.iter().map(unescape).collect())
}

#[test]
#[ignore = "needs the QEMU board"]
fn u_boot_and_slotup_agree_on_random_environments() {
    let entries = [
        "x=1",
        "x=2",
        "x=",
        "x",
        " x=3",
        "y=a=b c",
        r"y=back\\slash",
        r"y=\a\\\b",
        r"z=ends\",
        "#z=comment",
        "z=$x;'\"",
    ];
    let entries = [&entries[..], &entries, &entries, &["=nameless"]].concat();
    let appliance = Appliance::new("");
    let files = &appliance.files;
    let mut serial = appliance.power_on();
    serial.stop_autoboot();

    let mut winners = [0; 3];
    let seeds = sweep::sample(0..300, 40);
    for &seed in &seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        for (name, offset) in COPIES.into_iter().enumerate() {
            files.overwrite(
                "disk.img",
                offset,
                &generate(&mut random, name, ENV_SIZE, &entries),
            );
        }
        let theirs = as_u_boot_sees_it(&mut serial);
        assert_eq!(as_slotup_sees_it(files), theirs, "seed {seed}");
        let Some(mut expected) = theirs else {
            winners[2] += 1;
            continue;
        };
        winners[usize::from(expected[0] == "copy=1")] += 1;

        // Each sees the other's write, and no other value changes.
        files.slotup(&["env", "set", "zz=slotup"]).ok();
        expected.push("zz=slotup".into());
        assert_eq!(
            as_u_boot_sees_it(&mut serial).as_ref(),
            Some(&expected),
            "seed {seed}"
        );
        serial.u_boot("setenv zz; saveenv");
        expected.pop();
        assert_eq!(as_slotup_sees_it(files), Some(expected), "seed {seed}");
    }
    assert!(
        winners.iter().all(|&count| count > seeds.len() / 20),
        "first, second, neither: {winners:?}"
    );
}
