//! The names by which an image may ask for this board.

use anyhow::Result;

use crate::fault::fail;

#[derive(Clone, Debug, Default, Hash)]
pub struct BoardNames {
    /// `compatible` in the configuration.
    pub configured: Option<String>,
    /// The device tree's `compatible`, which counts only if no name is configured.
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

    /// Whether an image that is for this board, or for any, may be installed.
    pub fn admit(&self, image_board: Option<&str>) -> bool {
        image_board.is_none_or(|name| self.all().iter().any(|ours| ours == name))
    }

    pub fn check(&self, image_board: Option<&str>) -> Result<()> {
        let Some(its) = image_board.filter(|_| !self.admit(image_board)) else {
            return Ok(());
        };
        match &self.configured {
            Some(ours) => fail!(
                IncompatibleImage,
                symptom = its,
                "the image is for the board {its:?}, and this one is {ours:?}"
            ),
            None => fail!(
                IncompatibleImage,
                symptom = its,
                "the image is for the board {its:?}, and neither the configuration nor the device \
                 tree gives this board that name; if it is one, put `compatible: {its:?}` in \
                 /etc/slotup/config.yaml"
            ),
        }
    }
}
