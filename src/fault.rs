//! The one word that says why something did not happen.
//!
//! Errors are plain `anyhow` errors. A [`Reason`] attached to one decides the
//! exit status and becomes the `reason` of the node's progress object.

use std::fmt;

/// The variant names are part of the interface; docs/reasons.md lists them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
pub enum Reason {
    // Nothing is wrong.
    AlreadyNewer,
    Held,
    NotSelected,
    Paused,
    Superseded,
    // It is not this node's turn.
    ControlPlaneNotReady,
    NodesNotReady,
    OutsideWindow,
    RolloutHalted,
    Soaking,
    VersionSkew,
    WaitingForCanary,
    WaitingForLock,
    // Passing: the same command may work later.
    ApiserverUnavailable,
    Busy,
    ClockWrong,
    DownloadFailed,
    DrainBlocked,
    Interrupted,
    KeepsChanging,
    // What was asked for.
    InvalidCatalog,
    InvalidSpec,
    NoUpgradePath,
    NotInCatalog,
    ProgressConflict,
    UnknownVersion,
    VersionBlocked,
    // The image.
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
    // The board.
    BootloaderIgnored,
    EnvironmentUnusable,
    HookFailed,
    InvalidConfig,
    KubeadmFailed,
    NoFallback,
    ReadBackMismatch,
    SlotUnusable,
    Unhealthy,
    /// Any error that carries no other reason.
    Error,
}

impl Reason {
    pub fn cause(self, message: impl fmt::Display) -> Cause {
        Cause {
            reason: self,
            message: format!("{message:#}"),
        }
    }

    pub fn error(self, message: impl fmt::Display) -> anyhow::Error {
        self.cause(message).into()
    }

    pub fn of(error: &anyhow::Error) -> Reason {
        let cause = error.downcast_ref::<Cause>();
        cause.map_or(Self::Error, |cause| cause.reason)
    }

    pub fn is_waiting(self) -> bool {
        use Reason::*;
        matches!(
            self,
            ControlPlaneNotReady
                | NodesNotReady
                | OutsideWindow
                | RolloutHalted
                | Soaking
                | VersionSkew
                | WaitingForCanary
                | WaitingForLock
        )
    }

    pub fn is_passing(self) -> bool {
        use Reason::*;
        self.is_waiting()
            || matches!(
                self,
                ApiserverUnavailable
                    | Busy
                    | ClockWrong
                    | DownloadFailed
                    | DrainBlocked
                    | Interrupted
                    | KeepsChanging
            )
    }

    /// Whether the image is left alone until its checksum or `retryNonce` changes.
    pub fn condemns(self) -> bool {
        use Reason::*;
        matches!(
            self,
            BootloaderIgnored
                | ChecksumMismatch
                | CorruptImage
                | ImageTooLarge
                | RolledBack
                | SizeMismatch
        )
    }

    pub fn exit_status(self) -> u8 {
        match self {
            Self::InvalidConfig => 2,
            _ if self.is_passing() => 75,
            _ => 1,
        }
    }
}

/// An error as plain data.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Cause {
    pub reason: Reason,
    pub message: String,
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

/// `bail!` with a reason.
macro_rules! fail {
    ($reason:ident, $($message:tt)+) => {
        return Err($crate::fault::Reason::$reason.error(format!($($message)+)))
    };
}
pub(crate) use fail;
