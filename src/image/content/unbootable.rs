//! Describes content that cannot boot from a slot, and what a person can do about it.

use std::borrow::Cow;

use crate::image::decode::Compression;

/// Content that was recognised as something other than the image of a root file system.
pub struct Unbootable {
    pub kind: ContentKind,
    /// What a message calls the content, such as "a tar archive".
    pub name: String,
    pub remedy: Remedy,
}

impl Unbootable {
    pub fn new(kind: ContentKind, name: &str, remedy: Remedy) -> Self {
        let name = name.into();
        Self { kind, name, remedy }
    }
}

/// The kind of some unbootable content. If the running slot holds content of an equal kind, the
/// board can evidently boot it after all.
#[derive(PartialEq, Hash)]
pub enum ContentKind {
    /// The content is still compressed after slotup has decompressed it once.
    Compressed(Compression),
    /// The content has the format in this row of `kinds::LEADING`.
    Listed(usize),
    /// The content has one of the formats in `kinds::BOOT_IMAGES`.
    BootImage,
    Iso,
    GptDisk,
    MbrDisk,
    WebPage,
    Base64,
    /// The content is a text shorter than one chunk, which begins with this excerpt.
    ShortText(String),
    LongText,
}

/// The advice that tells a person how to get the image of a root file system.
#[derive(Clone)]
pub enum Remedy {
    /// The advice has a command that reads the refused file, for whose name `FILE` stands.
    Convert(Cow<'static, str>),
    /// The advice is to take or to make another file.
    Replace(&'static str),
}

impl Remedy {
    /// Returns the advice for the file with the name `file`, which has this `compression`.
    pub fn advice(&self, file: &str, compression: Option<Compression>) -> String {
        match (self, compression.map(Compression::name)) {
            (Self::Replace(advice), _) => (*advice).into(),
            (Self::Convert(advice), None) => advice.replace("FILE", file),
            (Self::Convert(advice), Some(program)) => format!(
                "run `{program} -dc <{file} >unpacked`, then {}",
                advice.replace("FILE", "unpacked")
            ),
        }
    }
}
