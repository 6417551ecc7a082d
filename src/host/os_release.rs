//! The version that the running image claims for itself.

use crate::release::{Tag, Version};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct OsRelease {
    pub version: Option<Version>,
    /// Of the version as it is written, whether or not that can be parsed.
    pub tag: Option<Tag>,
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
        let written = value("IMAGE_VERSION=").or_else(|| value("VERSION_ID="));
        Self {
            version: written.and_then(|text| text.parse().ok()),
            tag: written.map(Tag::of),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_image_version_goes_before_a_three_part_version_id() {
        for (text, expected) in [
            (
                "VERSION_ID=3.21.0\nIMAGE_VERSION=\"1.34.3\"",
                Some("v1.34.3"),
            ),
            ("VERSION_ID='1.2.3'", Some("v1.2.3")),
            ("VERSION_ID=\"12\"", None),
            ("VERSION_ID=3.21.0\nIMAGE_VERSION=nightly", None),
        ] {
            let version = OsRelease::parse(text).version.map(|v| v.to_string());
            assert_eq!(version.as_deref(), expected, "{text}");
        }
    }
}
