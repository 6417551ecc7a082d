//! Joins a root and the files of `--part` into one raw image.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::fault::{Because, Reason, fail};
use crate::image::{ExpectedImage, Observer, OpenedImage, Stream};
use crate::release::{Part, Parts};
use crate::source::Location;
use crate::workstation::unpack::{unpack, write_sparse};

/// Writes the raw image of `root` and the further parts in `files` to the empty file `joined`.
pub fn join(
    root: OpenedImage,
    files: &[(String, PathBuf)],
    open: &dyn Fn(&Location) -> Result<OpenedImage>,
    joined: &File,
    observer: Observer,
) -> Result<()> {
    let mut files = files.to_vec();
    files.sort();
    let header = root.metadata().cloned();
    let mut root = Stream::new(root, None, observer)?;
    ExpectedImage::default().check_start(&mut root, None)?;
    check_is_one_part(&root).context("IMAGE")?;

    let (mut parts, mut start) = (Vec::new(), Parts::ALIGNMENT);
    for (name, file) in files {
        let mut copy = || {
            let opened = open(&Location::File(file.clone()))?;
            let header = opened.metadata().cloned();
            // A part may hold anything, such as a hash tree or FAT, so its kind is not checked.
            let part = Stream::new(opened, None, observer)?;
            check_is_one_part(&part)?;
            let store = |bytes: &[u8], at| write_sparse(joined, bytes, start + at);
            unpack(part, header.as_ref(), observer, store)
        };
        let size = copy().with_context(|| format!("--part {name}={}", file.display()))?;
        parts.push(Part { name, size });
        start = Parts::new(parts.clone())
            .because(Reason::InvalidConfig)?
            .root_offset();
    }
    let store = |bytes: &[u8], at| write_sparse(joined, bytes, start + at);
    let size = unpack(root, header.as_ref(), observer, store)?;
    joined.set_len(start + size)?;

    let mut table = vec![0; Parts::ALIGNMENT as usize];
    Parts::new(parts)?.read_table(&mut table, 0);
    write_sparse(joined, &table, 0)
}

fn check_is_one_part(image: &Stream) -> Result<()> {
    if !image.parts.is_empty() {
        fail!(
            InvalidConfig,
            "it has several parts already; give the file of each part by itself"
        );
    }
    Ok(())
}
