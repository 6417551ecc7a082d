//! The version that the running image claims for itself.

use crate::release::{Tag, Version};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct OsRelease {
    pub version: Option<Version>,
    /// Of the version as it is written, whether or not that can be parsed.
    pub tag: Option<Tag>,
    /// It is `VERSION_ID`, which may be the distribution's.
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
        // A bare number there is that of Debian or Fedora.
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
