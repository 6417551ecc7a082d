//! Why something did not happen, as a value that code can act on.
//!
//! Errors are plain `anyhow` errors. A [`Reason`] that is attached to one decides the exit status,
//! and becomes the `reason` of the node's progress object. The message is for people alone.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

/// One word for why a node waits, was skipped or has failed. The names are part of the interface,
/// and docs/osupgrade.md explains each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Reason {
    // Nothing is wrong.
    AlreadyNewer,
    Held,
    NotSelected,
    Paused,
    Superseded,
    // It is not this node's turn. The shipped alerts ignore any reason that begins `WaitingFor`.
    ControlPlaneNotReady,
    NodesNotReady,
    OutsideWindow,
    RolloutHalted,
    Soaking,
    VersionSkew,
    WaitingForCanary,
    WaitingForHook,
    WaitingForLock,
    WaitingForObjects,
    WaitingForOtherNodes,
    WaitingForPods,
    // The fault is transient: the same command may work later.
    ApiserverUnavailable,
    Busy,
    ClockWrong,
    DownloadFailed,
    DrainBlocked,
    Interrupted,
    KeepsChanging,
    // Something is wrong with the OSUpgrade or its catalog.
    InvalidCatalog,
    InvalidSpec,
    NoUpgradePath,
    NotInCatalog,
    ProgressConflict,
    UnknownVersion,
    VersionBlocked,
    VersionTooOld,
    // Something is wrong with the image.
    ChecksumMismatch,
    CorruptImage,
    ImageTooLarge,
    IncompatibleImage,
    RolledBack,
    SignatureInvalid,
    SignatureMissing,
    SizeMismatch,
    SoakFailed,
    SourceUnavailable,
    UnsupportedImage,
    UntrustedChecksum,
    // Something is wrong with the board.
    BootloaderIgnored,
    EnvironmentUnusable,
    HookFailed,
    InvalidConfig,
    KubeadmFailed,
    NoFallback,
    ReadBackMismatch,
    SlotUnusable,
    Unhealthy,
    /// This stands for any error that carries no other reason.
    Error,
}

/// The kinds of [`Reason`], by what slotup does about them.
#[derive(PartialEq)]
enum Kind {
    /// Nothing is wrong with the node. It waits within its pass, and goes on as soon as it may.
    Waiting,
    /// Something went wrong that may be gone at the next attempt.
    Transient,
    /// The image is marked `bad`.
    BadImage,
    /// The pass ends, and the same command would end in the same way until a person acts.
    Lasting,
}

impl Reason {
    /// Returns a [`Cause`] with this reason and the `message`.
    pub fn cause(self, message: impl fmt::Display) -> Cause {
        Cause {
            reason: self,
            message: format!("{message:#}"),
            symptom: None,
        }
    }

    /// Returns an error with this reason and the `message`.
    pub fn error(self, message: impl fmt::Display) -> anyhow::Error {
        self.cause(message).into()
    }

    /// Returns the reason that is attached to `error`, or [`Self::Error`] if it has none.
    pub fn of(error: &anyhow::Error) -> Reason {
        let cause = error.downcast_ref::<Cause>();
        cause.map_or(Self::Error, |cause| cause.reason)
    }

    fn kind(self) -> Kind {
        use Reason::*;
        match self {
            ControlPlaneNotReady | NodesNotReady | OutsideWindow | RolloutHalted | Soaking
            | VersionSkew | WaitingForCanary | WaitingForHook | WaitingForLock
            | WaitingForObjects | WaitingForOtherNodes | WaitingForPods => Kind::Waiting,
            ApiserverUnavailable | Busy | ClockWrong | DownloadFailed | DrainBlocked
            | Interrupted | KeepsChanging => Kind::Transient,
            BootloaderIgnored | ChecksumMismatch | CorruptImage | ImageTooLarge | RolledBack
            | SizeMismatch => Kind::BadImage,
            AlreadyNewer | EnvironmentUnusable | Error | Held | HookFailed | IncompatibleImage
            | InvalidCatalog | InvalidConfig | InvalidSpec | KubeadmFailed | NoFallback
            | NoUpgradePath | NotInCatalog | NotSelected | Paused | ProgressConflict
            | ReadBackMismatch | SignatureInvalid | SignatureMissing | SlotUnusable
            | SoakFailed | SourceUnavailable | Superseded | Unhealthy | UnknownVersion
            | UnsupportedImage | UntrustedChecksum | VersionBlocked | VersionTooOld => {
                Kind::Lasting
            }
        }
    }

    /// Whether the node only waits for its turn.
    pub fn is_waiting(self) -> bool {
        self.kind() == Kind::Waiting
    }

    /// Whether the same command may work later, with no change by a person.
    pub fn is_transient(self) -> bool {
        matches!(self.kind(), Kind::Waiting | Kind::Transient)
    }

    /// Whether the image is not tried again until its checksum or `retryNonce` changes.
    pub fn marks_image_bad(self) -> bool {
        self.kind() == Kind::BadImage
    }

    /// Returns the exit status of a command that has failed for this reason.
    pub fn exit_status(self) -> u8 {
        match self {
            Self::InvalidConfig => 2,
            _ if self.is_transient() => 75,
            _ => 1,
        }
    }
}

/// An error as plain data, which the pure code can keep and compare.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Cause {
    pub reason: Reason,
    /// The message says what happened, for a person. No decision depends on it.
    pub message: String,
    /// An error that blames an image says here what was seen to be wrong with it.
    pub symptom: Option<Symptom>,
}

impl Cause {
    /// Adds the values, such as a size or a digest, that show the image to be wrong.
    #[track_caller]
    pub fn with_symptom(self, observed: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        (std::panic::Location::caller(), observed).hash(&mut hasher);
        let symptom = Some(Symptom(hasher.finish()));
        Self { symptom, ..self }
    }
}

/// A hash of the check that an image has failed, and of the values that the check saw. Two
/// downloads were wrong in the same way if their symptoms are equal.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub struct Symptom(u64);

impl Symptom {
    /// Returns the symptom that is attached to `error`, if there is one.
    pub fn of(error: &anyhow::Error) -> Option<Self> {
        error.downcast_ref::<Cause>()?.symptom
    }
}

impl From<anyhow::Error> for Cause {
    fn from(error: anyhow::Error) -> Self {
        Reason::of(&error).cause(error)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Cause {}

/// Attaches a [`Reason`] to the error of a `Result`.
pub trait Because<T> {
    /// Gives the error a reason, unless it has one already.
    fn because(self, reason: Reason) -> anyhow::Result<T>;
}

impl<T> Because<T> for anyhow::Result<T> {
    fn because(self, reason: Reason) -> Self {
        self.map_err(|error| match Reason::of(&error) {
            Reason::Error => reason.error(error),
            _ => error,
        })
    }
}

/// Returns an error as `bail!` does, with a reason and optionally a symptom.
macro_rules! fail {
    ($reason:ident, symptom = $observed:expr, $($message:tt)+) => {{
        let cause = $crate::fault::Reason::$reason.cause(format!($($message)+));
        return Err(cause.with_symptom($observed).into());
    }};
    ($reason:ident, $($message:tt)+) => {
        return Err($crate::fault::Reason::$reason.error(format!($($message)+)))
    };
}
pub(crate) use fail;
