//! Reports how far the work on an image has got.

use std::fmt;

/// The step of the work on an image that is under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImageStep {
    /// slotup is waiting for the first bytes of the image.
    Waiting,
    /// slotup is searching the slots for parts of the image that it need not fetch.
    Searching,
    Writing,
    Verifying,
    /// A workstation's command is at a step of its own, which these words describe.
    #[cfg(feature = "workstation")]
    Packing(&'static str),
}

impl fmt::Display for ImageStep {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Waiting => "waiting for the image",
            Self::Searching => "searching a slot",
            Self::Writing => "writing",
            Self::Verifying => "verifying",
            #[cfg(feature = "workstation")]
            Self::Packing(words) => words,
        })
    }
}

/// How far the current step of the work on an image has got.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub step: ImageStep,
    /// How many bytes of the raw image this step has dealt with.
    pub bytes: u64,
    /// The share of this step that is done, from 0 to 1. It is `None` if the total is not known.
    pub fraction: Option<f64>,
}

impl Progress {
    /// The progress that is reported until the first bytes of the image have arrived.
    pub const WAITING: Self = Self {
        step: ImageStep::Waiting,
        bytes: 0,
        fraction: None,
    };

    pub(super) fn writing(bytes: u64, fraction: Option<f64>) -> Self {
        Self {
            step: ImageStep::Writing,
            bytes,
            fraction,
        }
    }
}

/// A function that is told of the progress. It is called on the caller's thread many times a
/// second, also while the source is silent. It cannot stop the work; only a cancellation does.
pub type Observer<'a> = &'a mut (dyn FnMut(Progress) + Send);
