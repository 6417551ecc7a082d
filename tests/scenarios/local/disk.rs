//! Tests the file that `slotup disk` writes, by reading it with sfdisk, mtools and U-Boot's tools.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use serde_json::Value;

use crate::rig::{Board, Image, Outcome, tool};

/// A folder with the packed image `packed`, whose parts are the files `root` and `part`.
struct Workshop(Board);

impl Workshop {
    fn new() -> Self {
        let files = Board::new();
        files.write("root", Image::new("v1.32.1").bytes);
        let workshop = Self(files);
        // The appended bytes keep the part's size from being a multiple of a sector.
        workshop.shell(
            "mkdir boot; echo x >boot/Image
            mke2fs -q -t ext4 -b 4096 -O ^has_journal -d boot part 256K; echo odd >>part",
        );
        workshop
            .slotup("pack root --part boot=part --version v1.32.1 --level 1 --output packed")
            .ok();
        workshop
    }

    /// Runs slotup in the folder, with these words as its arguments.
    fn slotup(&self, words: &str) -> Outcome {
        let mut command = self.0.command(&Vec::from_iter(words.split(' ')));
        command
            .current_dir(self.0.path(""))
            .output()
            .unwrap()
            .into()
    }

    fn shell(&self, code: &str) -> String {
        tool(
            "sh",
            &["-ec", &format!("cd \"$0\"; {code}"), &self.0.path("")],
        )
    }

    /// Returns the label, the offset and the size of each partition of `disk.img`.
    fn partitions(&self) -> Vec<(String, u64, u64)> {
        let table: Value = serde_json::from_str(&self.shell("sfdisk --json disk.img")).unwrap();
        let bytes = |sectors: &Value| sectors.as_u64().unwrap() * 512;
        let all = table["partitiontable"]["partitions"]
            .as_array()
            .unwrap()
            .iter();
        all.map(|it| {
            (
                it["name"].as_str().unwrap().into(),
                bytes(&it["start"]),
                bytes(&it["size"]),
            )
        })
        .collect()
    }

    fn start_of(&self, label: &str) -> u64 {
        self.partitions()
            .into_iter()
            .find(|it| it.0 == label)
            .unwrap()
            .1
    }

    /// Whether `disk.img` has the bytes of the file `name` at `offset`.
    fn has(&self, name: &str, offset: u64) -> bool {
        let (wanted, disk) = (
            self.0.read(name),
            File::open(self.0.path("disk.img")).unwrap(),
        );
        let mut found = vec![0; wanted.len()];
        disk.read_exact_at(&mut found, offset).unwrap();
        !wanted.is_empty() && found == wanted
    }
}

#[test]
fn the_disk_is_sparse_and_has_the_table_the_script_the_state_and_slot_a() {
    let shop = Workshop::new();
    shop.0
        .write("files/overlays/A Long Name, ü.dtbo", [1; 70_000]);
    shop.0.write("files/config.txt", "kernel=u-boot.bin\r\n");
    shop.0.write("files/empty", "");
    shop.0
        .write("files/board.env", "\u{feff}# mine\r\nab_args=quiet\r\n");
    shop.slotup("disk packed --output disk.img --slot-size 1G --files files")
        .ok();

    let sizes = shop
        .partitions()
        .into_iter()
        .map(|(label, _, size)| format!("{label} {}", size >> 20));
    assert_eq!(
        Vec::from_iter(sizes).join(", "),
        "boot 64, ab-state 1, rootfs.a 1024, rootfs.b 1024, boot.a 64, boot.b 64, data 16"
    );
    assert!(shop.shell("sfdisk --verify disk.img").contains("No errors"));
    assert!(fs::metadata(shop.0.path("disk.img")).unwrap().blocks() * 512 < 3 << 20);
    assert!(
        shop.has("root", shop.start_of("rootfs.a")) && shop.has("part", shop.start_of("boot.a"))
    );

    shop.shell(
        "dd if=disk.img of=fat bs=1M skip=16 count=64 conv=sparse; fsck.vfat -n fat
        mkdir back; LC_ALL=C.UTF-8 mcopy -s -i fat :: back; diff -r -x boot.scr -x board.env files back",
    );
    assert_eq!(shop.0.text("back/board.env"), "# mine\nab_args=quiet\n");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/board/common/boot.cmd");
    shop.shell(&format!(
        "grep -v '^#' {source} >text
        SOURCE_DATE_EPOCH=0 mkimage -A arm64 -T script -C none -n 'slotup A/B boot script' -d text theirs
        cmp theirs back/boot.scr"
    ));

    let state = shop.start_of("ab-state");
    let lines = [0x8000, 0x10000].map(|at| format!("disk.img {:#x} 0x2000\n", state + at));
    shop.0.write("config", lines.concat());
    let digest = shop.shell("zstd -dc packed | sha256sum | cut -c-64");
    let variables = shop.shell("fw_printenv -c config slot slotup_a");
    assert!(variables.starts_with(&format!(
        "slot=a\nslotup_a=v1 good ver=v1.32.1 sha={digest} "
    )));
}

#[test]
fn the_same_input_gives_the_same_bytes_at_any_time() {
    let shop = Workshop::new();
    shop.shell("mkdir one two; echo 1 >one/a; echo 2 >one/b; echo 2 >two/b; echo 1 >two/a; touch -d 1999-01-01 two/a");
    shop.slotup("disk packed --output disk.img --files one")
        .ok();
    // FAT stores times in steps of two seconds.
    std::thread::sleep(std::time::Duration::from_millis(2100));
    let again = format!(
        "TZ=Asia/Kolkata {} disk packed --output again.img --files two",
        crate::rig::binary()
    );
    shop.shell(&format!("{again}; cmp disk.img again.img"));

    shop.slotup("pack part --part boot=part --version v1.32.2 --level 1 --output other")
        .ok();
    shop.slotup("disk other --output again.img").ok();
    let uuid = |disk| shop.shell(&format!("sfdisk --part-uuid {disk} 3"));
    assert_ne!(uuid("disk.img"), uuid("again.img"));
}

#[test]
fn loaders_lie_at_their_offsets_and_the_table_and_the_partitions_make_room() {
    let shop = Workshop::new();
    shop.0.write("spl", [0x11; 24 << 10]);
    shop.0.write("itb", vec![0x22; 9 << 20]);
    shop.slotup("disk packed --output disk.img --firmware spl@8K --firmware itb@8M")
        .ok();
    assert!(shop.has("spl", 8 << 10) && shop.has("itb", 8 << 20));
    assert_eq!(shop.start_of("boot"), 17 << 20);
    // sfdisk rewrites the table when it grows `data`, and has to spare the loader then too.
    shop.shell("truncate -s 1G disk.img; echo ', +' | sfdisk --quiet -N 7 disk.img");
    assert!(shop.has("spl", 8 << 10) && shop.partitions()[6].2 > 600 << 20);
}

#[test]
fn what_overlaps_does_not_fit_or_could_not_boot_is_refused_and_nothing_is_lost() {
    let shop = Workshop::new();
    shop.0.write("loader", vec![1; 1 << 20]);
    shop.0.write("disk.img", "the earlier disk");
    shop.shell(
        "mkdir -p scr ext/extlinux case colon quotes txt circle tree
        touch scr/BOOT.SCR ext/extlinux/extlinux.conf case/a case/A colon/a:b txt/board.env.txt tree/x
        echo 'ab_args=\"quiet\"' >quotes/board.env; ln -s . circle/again
        mkfs.erofs --quiet erofs tree; mke2fs -q -t ext4 -b 1024 small 1M; head -c 900000 packed >cut",
    );
    for name in ["erofs", "small"] {
        shop.slotup(&format!("pack {name} --version 1.0.0 --output {name}.zst"))
            .ok();
    }
    for (arguments, status, words) in [
        (
            "packed --firmware loader@0",
            2,
            "overlaps the partition table",
        ),
        (
            "packed --firmware loader@1K",
            2,
            "overlaps the partition table",
        ),
        (
            "packed --firmware loader@32K --firmware loader@1M",
            2,
            "overlaps loader",
        ),
        ("packed --firmware loader@1G", 2, "does not fit"),
        ("packed --firmware absent@32K", 2, "cannot read absent"),
        ("packed --slot-size 1M", 2, "rootfs does not fit"),
        ("packed --part-size boot=64K", 2, "boot does not fit"),
        ("packed --part-size bot=1G", 2, "no such part"),
        ("packed --files scr", 2, "in place of slotup's boot.scr"),
        ("packed --files ext", 2, "in place of slotup's boot.scr"),
        ("packed --files case", 2, "cannot tell its name"),
        ("packed --files colon", 2, "FAT allows none"),
        ("packed --files quotes", 2, "in quotes"),
        ("packed --files txt", 2, "name it board.env"),
        ("packed --files circle", 2, "circle?"),
        ("packed --files .", 2, "lies in the folder"),
        ("root", 2, "not a packed image"),
        ("cut", 1, "truncated"),
        ("erofs.zst", 1, "--part boot=FILE"),
        ("small.zst --sector-size 4096", 1, "blocks of 1024 bytes"),
    ] {
        shop.slotup(&format!("disk {arguments} --output disk.img"))
            .exits(status, words);
    }
    assert_eq!(shop.0.text("disk.img"), "the earlier disk");
    shop.slotup("disk packed --output packed")
        .exits(2, "one of the inputs");
    shop.slotup("disk packed --output /dev/null")
        .exits(2, "not a plain file");
    assert_eq!(shop.shell("ls -A | grep -c '^.slotup-' || true"), "0");
}

/// Checks the exit `status` and the `words` of `slotup disk` for one image. The shell `commands` run
/// first, in a folder `tree/boot` that holds `vmlinuz-1`. Then `make` has to write the file system
/// `fs`, and `slotup pack` gets `parts` as its arguments.
#[track_caller]
fn assert_disk_says(commands: &str, make: &str, parts: &str, status: i32, words: &str) {
    let shop = Workshop::new();
    shop.shell(&format!(
        r#"ext4() {{ mke2fs -q -t ext4 -b 4096 -O ^has_journal "$@" fs 1M; }}
        mkdir -p tree/boot; (cd tree/boot; echo x >vmlinuz-1; {commands}); {make}"#
    ));
    let pack = format!("pack {parts} --version 1.0.0 --level 1 --output p");
    shop.slotup(&pack).ok();
    let outcome = shop.slotup("disk p --output disk.img");
    let (log, case) = (outcome.stderr, format!("{commands}; {make}"));
    assert_eq!(outcome.status, Some(status), "{case}: {log}");
    assert!(log.contains(words), "{case}: {log}");
    assert_eq!(log.is_empty(), words.is_empty(), "{case}: {log}");
}

#[test]
fn an_image_in_which_the_script_would_find_no_kernel_is_refused() {
    const KERNEL: &str = "cp vmlinuz-1 Image;";
    for (kernel, commands, status, words) in [
        ("", "true", 1, "no kernel at /boot/Image"),
        ("", "ln -s absent Image", 1, "leads to /boot/absent"),
        ("", "ln -s Image Image", 1, "too many links"),
        ("", "ln -s /boot/vmlinuz-1 Image", 0, ""),
        ("", "ln -s ../boot/./l Image; ln -s vmlinuz-1 l", 0, ""),
        ("", "ln -s absent Image; ln -s vmlinuz-1 Image.gz", 0, ""),
        ("", "mkdir Image; touch Image.gz", 1, "Image.gz is empty"),
        ("", r"printf '\357\273\277ab_load=x\r\n' >boot.env", 0, ""),
        (KERNEL, "cd ..; mv boot b; ln -s b boot", 0, ""),
        (KERNEL, "touch boot.env", 0, ""),
        (KERNEL, "touch initrd.img-1", 0, "gets no initramfs"),
        (KERNEL, "touch initrd.img", 1, "initrd.img is empty"),
        (KERNEL, "ln -s gone initrd.img", 1, "leads to /boot/gone"),
    ] {
        let commands = format!("{kernel}{commands}");
        assert_disk_says(&commands, "ext4 -d tree", "fs", status, words);
    }
}

#[test]
fn a_boot_part_is_checked_whether_it_is_ext4_or_fat() {
    let (ext4, parts) = ("ext4 -d tree/boot", "root --part boot=fs");
    let fat = "mkfs.vfat -C fs 2048; mcopy -s -i fs tree/boot/* ::";
    for (commands, status, words) in [
        ("true", 1, "no kernel at /Image"),
        ("cp vmlinuz-1 Image.gz", 0, ""),
        ("mkdir boot; cp vmlinuz-1 boot/Image", 0, ""),
        ("cp vmlinuz-1 Image; touch initrd-1", 0, "gets no initramfs"),
        ("echo 'ab_args=\"a b\"' >boot.env", 2, "in quotes"),
    ] {
        assert_disk_says(commands, ext4, parts, status, words);
        assert_disk_says(commands, fat, parts, status, words);
    }
    let link = "ln -s /boot/vmlinuz-1 Image";
    assert_disk_says(link, ext4, parts, 1, "is not in this part");
    assert_disk_says("ln -s vmlinuz-1 Image.gz", ext4, parts, 0, "");
}

#[test]
fn a_file_system_that_u_boot_could_not_read_is_refused_and_one_that_slotup_cannot_gets_a_warning() {
    let damage = |request| format!("ext4 -d tree; debugfs -w -R '{request}' fs");
    for (make, status, words) in [
        ("cp root fs", 1, "no known file system"),
        ("ext4 -d tree -O inline_data", 1, "inline_data"),
        (&damage("clri /boot"), 1, "corrupt"),
        (&damage("clri /boot/vmlinuz-1"), 1, "corrupt"),
        (&damage("sif /boot/l size 0x10000000000"), 1, "is damaged"),
        ("ext4 -d tree -I 128", 0, "cannot check the kernel"),
        ("ext4 -d tree -O casefold", 0, "cannot check the kernel"),
    ] {
        let links = "ln -s l Image; ln -s vmlinuz-1 l";
        assert_disk_says(links, make, "fs", status, words);
    }
}

#[test]
fn the_script_calls_only_commands_that_stock_builds_of_u_boot_have() {
    let common = "setenv run test itest echo true false sleep reset load size booti part mw.b cp.b itest.b \
                  itest.w itest.l env ${devtype} if then elif else fi for do done";
    let source = include_str!("../../../board/common/boot.cmd");
    let lines = source
        .lines()
        .filter(|line| !line.starts_with('#') && !line.starts_with("\t# "));
    let commands = lines.flat_map(|line| line.split(['\'', ';', '&', '|']));
    let mut count = 0;
    for command in commands.filter(|it| !it.trim().is_empty()) {
        let mut words = command
            .split_whitespace()
            .skip_while(|it| ["if", "then", "elif", "else", "do"].contains(it));
        let Some(name) = words.next() else { continue };
        assert!(common.split(' ').any(|known| known == name), "{command}");
        assert!(name != "env" || words.next() == Some("import"), "{command}");
        count += 1;
    }
    assert!(count > 200, "{count}");
}
