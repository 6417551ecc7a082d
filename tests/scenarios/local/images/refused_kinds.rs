//! Tests that slotup refuses files which people mistake for the image of a file system, such as
//! archives and whole disks, and says what they are. The real tools make each file.

use std::process::Command;

use crate::rig::{Board, Image, Outcome, Running, SLOT_SIZE, Server, sweep, tool, upgrade};

/// A script that makes the file system image `fs`, and the disks `gpt` and `mbr`, each of which has
/// `fs` in its second partition.
const SETUP: &str = r#"
mkdir -p work/tree; cd work; head -c 600000 /dev/urandom >tree/payload
mke2fs -q -t ext4 -d tree fs 2M
truncate -s 8M gpt mbr
printf 'label: gpt\nstart=2048,size=6144\nstart=8192,size=4096,name=rootfs\n' | sfdisk -q gpt
printf 'label: dos\n2048,2048,c\n8192,4096\n' | sfdisk -q mbr
for disk in gpt mbr; do dd if=fs of=$disk bs=1M seek=4 conv=notrunc; done
"#;

/// Files that wrap the image `fs`. Each pair is a shell recipe that makes the file `in`, and words
/// that slotup's refusal has to contain. The commands that slotup suggests have to recover `fs`.
#[rustfmt::skip]
const WRAPPED: &[(&str, &str)] = &[
    ("lz4 -l <fs >in", "lz4"),
    ("lz4 <fs >in", "lz4"),
    ("bzip2 <fs >in", "bzip2"),
    ("lzop <fs >in", "lzo"),
    ("lzip <fs >in", "lzip"),
    ("xz --format=lzma <fs >in", "lzma"),
    ("xz --format=lzma --lzma1=lc=0,lp=2,pb=2 <fs >in", "lzma"),
    ("zip -q in.zip fs; mv in.zip in", "zip"),
    ("7z a in.7z fs; mv in.7z in", "7z"),
    ("base64 <fs | sed 's/$/\\r/' >in", "base64"),
    ("img2simg fs in", "sparse"),
    ("img2simg fs sparse; zstd <sparse >in", "sparse image inside zstd"),
    ("gzip <fs | gzip >in", "gzip inside gzip"),
    ("lz4 <fs | xz >in", "lz4 inside xz"),
    ("gzip <fs >z; mkimage -A arm64 -T ramdisk -d z in", "uImage"),
    ("cp gpt in", "(GPT)"),
    ("gzip <mbr >in; echo '{\"metadata\": 1}' >>in", "(MBR) inside gzip"),
    ("bzip2 <gpt >in", "bzip2"),
    ("qemu-img convert -O qcow2 gpt in", "qcow2"),
    ("qemu-img convert -O vmdk gpt in", "VMDK"),
    ("qemu-img convert -O vdi gpt in", "VDI"),
    ("qemu-img convert -O vpc gpt in", "VHD"),
    ("qemu-img convert -O vhdx gpt in", "VHDX"),
];

/// Files that are not a whole image, and that slotup installs only with `--raw`. Each pair is a
/// shell recipe that makes the file `in`, and words that slotup's refusal has to contain.
#[rustfmt::skip]
const NOT_IMAGES: &[(&str, &str)] = &[
    ("tar -cf in tree", "a tar archive; unpack it with `tar -xf in`"),
    ("head -c 4M gpt >in; echo damage | dd of=in bs=512 seek=2 conv=notrunc", "(GPT); cut out the root partition"),
    ("head -c 4M gpt >in; echo damage | dd of=in bs=512 seek=1 conv=notrunc", "(GPT); cut out the root partition"),
    ("tar --format=v7 -cf in fs", "a tar archive"),
    ("tar --format=pax -cJf in tree", "a tar archive inside xz"),
    ("find tree | cpio -o -H newc | gzip >in", "a cpio archive inside gzip"),
    ("find tree | cpio -o -H odc >in", "a cpio archive"),
    ("find tree | cpio -o -H bin >in", "a cpio archive"),
    ("ar r in fs", "an ar archive"),
    ("mkfs.jffs2 -r tree -o in", "JFFS2"),
    ("mkfs.ubifs -r tree -m 2048 -e 126976 -c 30 in", "UBIFS"),
    ("printf '[v]\\nmode=ubi\\nimage=fs\\nvol_id=0\\nvol_name=v\\n' >ini; ubinize -m 2048 -p 128KiB -o in ini", "a UBI image"),
    ("openssl enc -aes-256-ctr -pbkdf2 -k x -in fs -out in", "encrypted"),
    ("cp /bin/sh in", "an ELF program"),
    ("echo >in", "only the text"),
    ("echo '\u{41d}\u{435}\u{442} \u{444}\u{430}\u{439}\u{43b}\u{430}' >in", "only the text"),
    ("mkfs.cramfs tree whole; head -c -4096 whole >in", "its cramfs file system"),
    ("sha256sum fs >in", "only the text"),
    ("printf 'two\\nlines' >in", "only the text \"two\\nlines\""),
    ("printf '404: Not Found' | gzip >in", "only the text \"404: Not Found\" inside gzip"),
    ("printf '\\377\\376n\\0o\\0\\r\\0\\n\\0' >in", "only the text \"no\""),
    ("echo '<?xml version=\"1.0\"?><Error>AccessDenied</Error>' >in", "AccessDenied"),
    ("yes '{\"spdxId\": 1},' | head -c 1M >in", "the image is text"),
    ("printf 'version https://git-lfs.github.com/spec/v1\\nsize 9\\n' >in", "git lfs pull"),
    ("head -c 1M fs >in", "truncated: it has 1048576 bytes, but its ext file system needs 2097152"),
    ("mksquashfs tree whole -quiet; head -c -8192 whole >in", "its SquashFS file system"),
    ("mkfs.erofs whole tree; head -c -4096 whole >in", "its EROFS file system"),
];

/// A board with a folder `work`, in which the recipes and slotup run.
struct Workshop(Board);

impl Workshop {
    fn new() -> Self {
        let board = Board::new();
        tool(
            "sh",
            &["-ec", &format!("cd \"$0\"{SETUP}"), &board.path("")],
        );
        Self(board)
    }

    fn shell(&self, script: &str) {
        let mut command = Command::new("sh");
        command
            .args(["-ec", script])
            .current_dir(self.0.path("work"));
        Running::start(&mut command).finish().ok();
    }

    fn make(&self, recipe: &str) {
        self.shell(&format!("rm -f in whole; {recipe}"));
    }

    fn slotup(&self, words: &str) -> Outcome {
        let mut command = self.0.command(&words.split(' ').collect::<Vec<_>>());
        Running::start(command.current_dir(self.0.path("work"))).finish()
    }

    fn install(&self) -> Outcome {
        self.slotup("install in --version 1.32.1")
    }

    /// Asserts that both `install` and `pack` refuse the file `in` with these `words`.
    fn is_refused(&self, words: &str) {
        self.0.untouched_by(|| self.install().exits(1, words));
        self.slotup("pack in --version 1.32.1 --output packed")
            .exits(1, words);
    }

    fn holds(&self, file: &str) -> bool {
        let wanted = self.0.read(&format!("work/{file}"));
        !wanted.is_empty() && self.0.read("slot-b").starts_with(&wanted)
    }
}

#[test]
fn a_wrapped_image_is_refused_with_its_format_and_the_command_that_unwraps_it() {
    let shop = Workshop::new();
    for (recipe, name) in sweep::sample(WRAPPED, WRAPPED.len()) {
        shop.0.write("slot-b", vec![0; SLOT_SIZE]);
        shop.make(recipe);
        shop.is_refused(name);
        while let Outcome {
            status: Some(1),
            stderr,
            ..
        } = shop.install()
        {
            let commands: Vec<_> = stderr.split('`').skip(1).step_by(2).collect();
            // Exit statuses are ignored, because gzip exits with a warning if data follows its
            // stream.
            shop.shell(&format!("set +e; {}; mv rootfs.img in", commands.join(";")));
        }
        assert!(shop.holds("fs"), "{recipe}");
    }
}

#[test]
fn a_file_that_is_no_whole_image_is_refused_with_its_kind_unless_raw_is_given() {
    let shop = Workshop::new();
    for (recipe, name) in NOT_IMAGES {
        shop.make(recipe);
        shop.is_refused(name);
        shop.slotup("install in --version 1.32.1 --raw").ok();
        assert!(shop.holds("in"), "{recipe}");
    }
}

#[test]
fn file_systems_and_unknown_bytes_are_images() {
    let shop = Workshop::new();
    for recipe in [
        "mke2fs -q -t ext2 -b 4096 -d tree in 3M",
        "mksquashfs tree in -quiet -comp xz -nopad",
        "mkfs.erofs in tree",
        "mkfs.cramfs tree in",
        "mkfs.vfat -C in 2048",
        "cp fs in; dd if=mbr of=in bs=512 count=1 conv=notrunc",
        "cp fs in; head -c 9999 /dev/urandom >>in",
        "head -c 1M /dev/zero >in",
        "head -c 1M /dev/zero | tr '\\0' x >in",
    ] {
        shop.make(recipe);
        shop.install().ok();
        assert!(shop.holds("in"), "{recipe}");
    }
}

#[test]
fn an_unusual_kind_of_image_is_accepted_if_the_running_slot_holds_the_same_kind() {
    let shop = Workshop::new();
    let fit = "mkimage -f auto -A arm64 -T kernel -C none -d fs in";
    shop.shell("dd if=fs of=../slot-a conv=notrunc");
    shop.make(fit);
    shop.is_refused("a FIT image");
    for recipe in [fit, "find tree | cpio -o -H newc >in"] {
        shop.make(&format!("{recipe}; dd if=in of=../slot-a conv=notrunc"));
        shop.install().ok();
    }

    // slotup does not check the kind of a packed image, because its publisher has chosen the
    // content.
    shop.make("tar -cf whole tree");
    shop.slotup("pack whole --version 1.32.1 --raw --level 1 --output in")
        .ok();
    shop.install().ok();
    assert!(shop.holds("whole"));
}

#[test]
fn a_file_system_tells_its_size_before_a_compressed_image_is_written() {
    let shop = Workshop::new();
    shop.make("mke2fs -q -t ext4 whole 5M; gzip <whole >in");
    shop.0.untouched_by(|| shop.install().exits(1, "too large"));

    shop.make("gzip <fs >in");
    let size = shop.0.read("work/in").len();
    let install = format!("install in --version 1.32.1 --size {size}");
    let words = "that is the compressed file's";
    shop.0
        .untouched_by(|| shop.slotup(&install).exits(1, words));

    shop.make("head -c 1M fs | gzip >in");
    shop.install().exits(1, "truncated");
    assert_eq!(shop.0.slot_states(), "running a, next a; a good, b bad");
}

#[test]
fn what_follows_a_complete_stream_is_ignored_when_the_checksum_is_right() {
    let shop = Workshop::new();
    let bytes = shop.0.read("work/fs");
    let version = "v1.32.1".into();
    let image = Image { version, bytes };
    for compressor in sweep::sample(["gzip", "xz -0", "zstd"], 3) {
        for (tail, needs_checksum) in [
            ("echo '{\"supported_devices\": []} FWx0'", false),
            ("head -c 1M /dev/zero | tr '\\0' '\\377'", false),
            ("head -c 777 /dev/zero", false),
            ("head -c 1M /dev/urandom", true),
            ("echo | $0 | head -c 9", true),
        ] {
            let tail = tail.replace("$0", compressor);
            shop.make(&format!("({compressor} <fs; {tail}) >in"));
            assert_eq!(shop.install().status, Some(needs_checksum.into()), "{tail}");

            let (board, server) = (Board::new(), Server::of(shop.0.read("work/in")));
            board.ask(&upgrade(&[image.entry(&server.url("/"))]));
            board.run().exits(0, "rebooting");
            assert!(board.holds("b", &image) && server.downloads() == 1);
        }
        shop.make(&format!("(head -c 9999 fs | {compressor}; tail -c +10000 fs | {compressor}; echo | {compressor}) >in"));
        let install = format!("install in --version 1.32.1 --sha256 {}", image.sha256());
        shop.slotup(&install).ok();
        assert_eq!(shop.0.status()["slots"]["b"]["size"], image.bytes.len());
    }
}

#[test]
fn the_checksum_of_the_compressed_file_is_named_as_that() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let compressed = Image {
        bytes: image.zstd(),
        ..image.clone()
    };
    let words = format!(
        "compressed file's SHA-256; give that of the raw image, which is {}",
        image.sha256()
    );
    let outcome = board.install_with(&compressed, &["--sha256", &compressed.sha256()]);
    outcome.exits(1, &words);
}
