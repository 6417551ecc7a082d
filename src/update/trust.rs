//! Whether an image is signed by a key that this board trusts.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::Board;
use crate::boot::Record;
use crate::fault::{Because, Reason, fail};
use crate::release::{Label, PublicKey, Signature, Version};
use crate::{host, text};

const DEFAULT_FOLDER: &str = "/etc/slotup/keys";

/// What the catalog or the command line adds to an image's own header.
#[derive(Clone, Default)]
pub struct Voucher {
    pub signature: Option<String>,
    /// The board that the catalog lists it for.
    pub compatible: Option<String>,
    /// A person at the console, with `--allow-unsigned`.
    pub is_waived: bool,
}

pub struct Keys {
    pub folder: PathBuf,
    pub keys: Vec<PublicKey>,
}

impl Keys {
    /// Fails closed: each file that is not hidden has to hold keys.
    pub fn of(board: &Board) -> Result<Self> {
        let configured = board.config.keys.as_deref();
        let folder = board.host.path_or(configured, DEFAULT_FOLDER);
        // Only the default folder may be missing. One that is configured or linked
        // may be on a partition that is not mounted.
        let is_dangling = |path: &Path| path.is_symlink() && !path.exists();
        let may_be_absent = configured.is_none_or(|path| path == Path::new(DEFAULT_FOLDER))
            && !folder.ancestors().any(is_dangling);
        let keys = read_keys(&folder, may_be_absent).context("no signature can be checked");
        let keys = keys.because(Reason::InvalidConfig)?;
        Ok(Self { folder, keys })
    }
}

fn read_keys(folder: &Path, may_be_absent: bool) -> Result<Vec<PublicKey>> {
    let files = match host::visible_files(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound && may_be_absent => Vec::new(),
        files => files.with_context(|| format!("cannot list {}", folder.display()))?,
    };
    let mut keys = Vec::new();
    for path in files {
        let found = PublicKey::all_in(&text::read_file(&path)?);
        keys.extend(found.with_context(|| path.display().to_string())?);
    }
    Ok(keys)
}

impl Voucher {
    /// The signature is checked against what is asked for, and the request's
    /// digest then decides about the bytes. `packed` gives the label and the
    /// signature in the image, and is asked only for what is missing.
    pub fn check(
        &self,
        board: &Board,
        request: &Record,
        packed: impl FnOnce() -> Result<Option<Label>>,
    ) -> Result<()> {
        if self.is_waived {
            return Ok(());
        }
        let Keys { folder, keys } = Keys::of(board)?;
        if keys.is_empty() {
            return Ok(());
        }
        let (name, folder) = (request.name(), folder.display());
        let is_complete = self.signature.is_some() && request.size.is_some();
        let packed = if is_complete { None } else { packed()? };
        let given = self.signature.as_deref().map(str::parse::<Signature>);
        let given = given.transpose().with_context(|| name.clone());
        let given = given.because(Reason::SignatureInvalid)?;
        let Some(signature) = given.or(packed.as_ref().and_then(|label| label.signature)) else {
            fail!(
                SignatureMissing,
                "{name} is not signed, and {folder} holds a key"
            );
        };
        let size = request.size.or(packed.as_ref().map(|label| label.size));
        let (Some(version), Some(digest), Some(size)) = (&request.version, request.digest, size)
        else {
            fail!(
                SignatureInvalid,
                "the signature of {name} cannot be checked without the image's size and SHA-256"
            );
        };

        let spelling = packed.as_ref().map(|label| label.version.clone());
        // A board without a name takes an image for any board.
        let claimed = packed.and_then(|label| label.compatible);
        let boards = match board.config.compatible.clone() {
            None => vec![None, self.compatible.clone(), claimed],
            ours => vec![None, ours],
        };
        // The catalog may spell the version otherwise than the signer did.
        let spelling = spelling.filter(|its| its == version);
        let is_signed_as = |version: &Version, compatible: &Option<String>| {
            let label = Label {
                version: version.clone(),
                compatible: compatible.clone(),
                size,
                digest,
                signature: None,
            };
            keys.iter().any(|key| key.has_signed(&label, &signature))
        };
        let is_signed_for = |board| {
            spelling
                .iter()
                .chain([version])
                .any(|it| is_signed_as(it, board))
        };
        if !boards.iter().any(is_signed_for) {
            fail!(
                SignatureInvalid,
                "no key in {folder} has signed {name} with this size and SHA-256 for this board"
            );
        }
        Ok(())
    }
}
