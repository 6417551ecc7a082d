//! The version that the running image states in its `os-release` file.

use crate::release::{Tag, Version};

/// What an `os-release` file says about the image's version.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct OsRelease {
    /// The version in `IMAGE_VERSION`, or else in `VERSION_ID`, if it is usable.
    pub version: Option<Version>,
    /// A tag of the version as it is written, whether or not it is usable.
    pub tag: Option<Tag>,
    /// Whether the file lacks `IMAGE_VERSION`. Any version then comes from `VERSION_ID`, and may be
    /// that of the distribution.
    pub lacks_image_version: bool,
}

impl OsRelease {
    pub fn parse(text: &str) -> Self {
        let value = |key: &str| {
            let mut values = text
                .lines()
                .filter_map(|line| line.trim().strip_prefix(key));
            let value = values.next_back()?.trim_matches(['"', '\'']);
            (!value.is_empty()).then_some(value)
        };
        let own = value("IMAGE_VERSION=");
        let written = own.or_else(|| value("VERSION_ID="));
        // A `VERSION_ID` without a dot is the release number of a distribution such as Debian or
        // Fedora.
        let usable = written.filter(|text| own.is_some() || text.contains('.'));
        Self {
            version: usable.and_then(|text| text.parse().ok()),
            lacks_image_version: own.is_none(),
            tag: written.map(Tag::of),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_image_version_goes_before_a_dotted_version_id() {
        for (text, expected) in [
            (
                "VERSION_ID=3.21.0\nIMAGE_VERSION=\"1.34.3\"",
                Some("v1.34.3"),
            ),
            ("VERSION_ID='1.2.3'", Some("v1.2.3")),
            ("VERSION_ID=2026.02", Some("2026.02")),
            ("IMAGE_VERSION=12", Some("12")),
            ("VERSION_ID=\"12\"", None),
            ("VERSION_ID=3.21.0\nIMAGE_VERSION=nightly", None),
        ] {
            let version = OsRelease::parse(text).version.map(|v| v.to_string());
            assert_eq!(version.as_deref(), expected, "{text}");
        }
    }
}
