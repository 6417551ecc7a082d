//! Says what `slotup install` is going to write, whether its argument is an image or a catalog.

use std::time::Duration;

use crate::image::delta::DeltaOffers;
use crate::image::{ExpectedImage, Format, OpenedImage};
use crate::install::Provenance;
use crate::release::{Digest, Kubernetes, Version};
use crate::source::{Attempt, Location};

/// The timeouts of a download. A person would rather hear that the server is down than wait for it.
pub const ATTEMPT: Attempt = Attempt {
    timeout: Duration::from_secs(3),
    timeout_if_busy: Duration::from_secs(2 * 60),
    is_repeat: false,
};

/// The one image to install, and what is known about it.
pub struct InstallRequest {
    pub source: Location,
    pub format: Format,
    /// The source, if it is open already.
    pub opened: Option<OpenedImage>,
    pub version: Version,
    /// The Kubernetes version in the image, if anything says what it is.
    pub kubernetes: Option<Kubernetes>,
    pub expected: ExpectedImage,
    pub deltas: DeltaOffers,
    pub provenance: Provenance,
    /// The digest that the whole file has to have, if the checksum in its header is trusted only
    /// through that digest.
    pub file_digest: Option<Digest>,
    /// The images that have to be installed after this one, to reach the wanted version.
    pub later: Vec<Version>,
}
