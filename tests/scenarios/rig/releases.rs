//! A folder of releases that `slotup publish` keeps, on a vendor's workstation.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::Value;

use super::{Board, Image, Outcome, Running, SLOT_SIZE};

pub struct Releases {
    /// The workstation's files. The folder is `releases` among them.
    pub files: Board,
    /// The path of the folder.
    pub path: String,
}

impl Releases {
    pub fn new() -> Self {
        let files = Board::new();
        let path = files.path("releases");
        Self { files, path }
    }

    /// Returns an image that differs from a new board's factory image only in its version.
    pub fn image(version: &str) -> Image {
        let mut image = Image::sized("v1.32.0", SLOT_SIZE);
        let line = format!("IMAGE_VERSION={version}\n");
        image.bytes[..line.len()].copy_from_slice(line.as_bytes());
        image.bytes.truncate(600_000);
        image.version = version.into();
        image
    }

    /// Starts `slotup publish` for `image`, with `more` arguments.
    pub fn spawn(&self, image: &Image, more: &[&str]) -> Running {
        let file = self.files.write(&image.sha256(), &image.bytes);
        let arguments = [
            "publish",
            &file,
            "--version",
            &image.version,
            "--to",
            &self.path,
            "--level",
            "1",
        ];
        self.files.spawn(&[&arguments, more].concat())
    }

    /// Publishes the [`Self::image`] of this `version`, and returns that image.
    #[track_caller]
    pub fn publish(&self, version: &str, more: &[&str]) -> Image {
        let image = Self::image(version);
        self.spawn(&image, more).finish().ok();
        image
    }

    /// Runs `slotup catalog` on the folder.
    pub fn catalog(&self, arguments: &[&str]) -> Outcome {
        self.files
            .slotup(&[&["catalog", &self.path], arguments].concat())
    }

    /// Returns the path of the folder's file with this `name`.
    pub fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.path)
    }

    pub fn text(&self) -> String {
        fs::read_to_string(self.file("catalog.yaml")).unwrap()
    }

    /// Returns the catalog as another YAML parser reads it.
    pub fn parsed(&self) -> Value {
        serde_norway::from_str(self.text().trim_start_matches('\u{feff}')).unwrap()
    }

    /// Replaces the first `old` in the catalog, as a person with an editor would.
    #[track_caller]
    pub fn edit(&self, old: &str, new: &str) {
        let text = self.text();
        assert!(text.contains(old), "{text}");
        fs::write(self.file("catalog.yaml"), text.replacen(old, new, 1)).unwrap();
    }

    /// Returns the names in the folder, without those of the two lock files. Each has values that
    /// change if the file is written or replaced.
    pub fn listing(&self) -> BTreeMap<String, (u64, i64, i64)> {
        let describe = |entry: fs::DirEntry| {
            let (name, file) = (entry.file_name(), entry.metadata().unwrap());
            (
                name.into_string().unwrap(),
                (file.ino(), file.mtime(), file.mtime_nsec()),
            )
        };
        let all = fs::read_dir(&self.path).unwrap().flatten().map(describe);
        all.filter(|(name, _)| !name.ends_with(".lock")).collect()
    }

    /// Returns the names of [`Self::listing`], with a space between them.
    pub fn names(&self) -> String {
        Vec::from_iter(self.listing().into_keys()).join(" ")
    }

    /// Checks that `action` leaves the folder as it is.
    #[track_caller]
    pub fn untouched_by<T>(&self, action: impl FnOnce() -> T) -> T {
        let (before, outcome) = (self.listing(), action());
        assert_eq!(self.listing(), before);
        outcome
    }
}
