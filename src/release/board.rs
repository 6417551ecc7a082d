//! Decides whether an image is meant for this board.

use anyhow::Result;

use crate::fault::fail;

/// The names of this board. An image that names a board is installed only if it names one of these.
#[derive(Clone, Debug, Default, Hash)]
pub struct BoardNames {
    /// The name that `compatible` gives in the configuration.
    pub configured: Option<String>,
    /// The names in the device tree's `compatible`. They count only if no name is configured.
    pub device_tree: Vec<String>,
}

impl BoardNames {
    /// Returns the names that count, the most specific first.
    pub fn all(&self) -> &[String] {
        match &self.configured {
            Some(name) => std::slice::from_ref(name),
            None => &self.device_tree,
        }
    }

    /// Whether an image for the board `image_board` may be installed on this board. An image that
    /// names no board may be installed on any.
    pub fn accepts(&self, image_board: Option<&str>) -> bool {
        image_board.is_none_or(|name| self.all().iter().any(|ours| ours == name))
    }

    /// Fails with `IncompatibleImage` if an image for the board `image_board` may not be installed
    /// on this board.
    pub fn check(&self, image_board: Option<&str>) -> Result<()> {
        let Some(wanted) = image_board.filter(|_| !self.accepts(image_board)) else {
            return Ok(());
        };
        match &self.configured {
            Some(ours) => fail!(
                IncompatibleImage,
                symptom = wanted,
                "the image is for the board {wanted:?}, and this one is {ours:?}"
            ),
            None => fail!(
                IncompatibleImage,
                symptom = wanted,
                "the image is for the board {wanted:?}, and neither the configuration nor the \
                 device tree gives this board that name; if this is such a board, \
                 put `compatible: {wanted:?}` in /etc/slotup/config.yaml"
            ),
        }
    }
}
