//! Reports how far the work on an image has got.

/// The step of the work on an image that is under way, with the words that the progress bar shows
/// for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Activity(pub &'static str);

impl Activity {
    /// slotup is waiting for the first bytes of the image.
    pub const DOWNLOADING: Self = Self("waiting for the image");
    /// slotup is searching the slots for parts of the image that it need not fetch.
    pub const SEARCHING: Self = Self("searching a slot");
    pub const WRITING: Self = Self("writing");
    pub const VERIFYING: Self = Self("verifying");
}

/// How far the current step of the work on an image has got.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub activity: Activity,
    /// How many bytes of the raw image this step has dealt with.
    pub bytes: u64,
    /// The share of this step that is done, from 0 to 1. It is `None` if the total is not known.
    pub fraction: Option<f64>,
}

impl Progress {
    /// The progress that is reported until the first bytes of the image have arrived.
    pub const WAITING: Self = Self {
        activity: Activity::DOWNLOADING,
        bytes: 0,
        fraction: None,
    };

    pub(super) fn writing(bytes: u64, fraction: Option<f64>) -> Self {
        Self {
            activity: Activity::WRITING,
            bytes,
            fraction,
        }
    }
}

/// A function that is told of the progress. It is called on the caller's thread many times a
/// second, also while the source is silent. It cannot stop the work; only a cancellation does.
pub type Observer<'a> = &'a mut dyn FnMut(Progress);
