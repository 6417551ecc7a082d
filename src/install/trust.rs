//! Checks that an image is signed by a key that this board trusts. On a board without a key, it
//! checks that the image's checksum has come by a trusted path.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::board::Board;
use crate::boot::Record;
use crate::fault::{Because, Reason, fail};
use crate::release::{BoardNames, ImageMetadata, PublicKey, Signature};
use crate::{host, text};

const DEFAULT_FOLDER: &str = "/etc/slotup/keys";

/// What the catalog or the command line says about why an image can be trusted, beyond the image's
/// own header.
#[derive(Clone, Default)]
pub struct Provenance {
    /// The signatures that the catalog or the command line gives for the image.
    pub signatures: Vec<String>,
    /// The location of the document or header that gave the checksum, unless it came by a trusted
    /// path.
    pub unprotected: Option<String>,
    /// Whether a person at the console has given `--allow-unsigned`, so that the board's keys are
    /// ignored.
    pub allows_unsigned: bool,
}

/// The public keys that this board trusts, and the folder that they were read from.
pub struct Keys {
    pub folder: PathBuf,
    pub keys: Vec<PublicKey>,
}

impl Keys {
    /// Reads the board's keys. Fails unless each file in the folder that is not hidden holds keys,
    /// so that a damaged key never turns the check of signatures off.
    pub fn of(board: &Board) -> Result<Self> {
        let folder = Self::folder_of(board);
        // Only the default folder may be missing. One that is configured may be on a partition
        // that is not mounted.
        let configured = board.config.keys.as_deref();
        let may_be_absent = configured.is_none_or(|path| path == Path::new(DEFAULT_FOLDER));
        let keys = read_keys(&folder, may_be_absent).context("no signature can be checked");
        let keys = keys.because(Reason::InvalidConfig)?;
        Ok(Self { folder, keys })
    }

    fn folder_of(board: &Board) -> PathBuf {
        board
            .host
            .path_or(board.config.keys.as_deref(), DEFAULT_FOLDER)
    }

    /// Fails if the checksum has come from an `unprotected` location, and the board has no key with
    /// which to check a signature instead.
    pub fn check_protects(&self, unprotected: Option<&str>) -> Result<()> {
        match unprotected.filter(|_| self.keys.is_empty()) {
            Some(location) => fail!(
                UntrustedChecksum,
                "the image's checksum comes from {location} without TLS, so anyone on the way \
                 could choose the image; use https, an inline catalog, a URL with @sha256: or \
                 `install --sha256`, or sign the images and put the key in {}",
                self.folder.display()
            ),
            None => Ok(()),
        }
    }

    /// Whether one of the keys has made one of the `signatures` for the image of `request`, either
    /// for one of the board's `names` or for every board.
    fn have_signed(&self, request: &Record, signatures: &[Signature], names: &BoardNames) -> bool {
        let (Some(version), Some(digest), Some(size)) =
            (&request.version, request.digest, request.size)
        else {
            return false;
        };
        let mut boards = names.all().iter().cloned().map(Some).chain([None]);
        boards.any(|board| {
            let image = ImageMetadata::unsigned(version.clone(), board, size, digest);
            let mut signatures = signatures.iter();
            signatures.any(|it| image.signer_of(it, &self.keys).is_some())
        })
    }
}

fn read_keys(folder: &Path, may_be_absent: bool) -> Result<Vec<PublicKey>> {
    let files = match may_be_absent {
        true => host::files_if_present(folder),
        false => host::visible_files(folder),
    };
    let files = files.with_context(|| format!("cannot list {}", folder.display()))?;
    if files.is_empty() {
        host::check_no_misspelling_of(folder)?;
    }
    let mut keys = Vec::new();
    for path in files {
        let found = PublicKey::parse_all(&text::read_file(&path)?);
        keys.extend(found.with_context(|| path.display().to_string())?);
    }
    Ok(keys)
}

impl Provenance {
    /// Checks the image's signature or, on a board without a key, the path by which its checksum
    /// has come.
    ///
    /// One good signature is enough, whether it was given or is in the image's header. It has to
    /// cover the version, checksum and size of `request`. The image's bytes are compared with that
    /// checksum later. `packed` reads the metadata of a packed image, and is called only if the
    /// given signatures do not suffice.
    pub fn check(
        &self,
        board: &Board,
        request: &Record,
        packed: impl FnOnce() -> Result<Option<ImageMetadata>>,
    ) -> Result<()> {
        let trusted = match self.allows_unsigned {
            true => Keys {
                folder: Keys::folder_of(board),
                keys: Vec::new(),
            },
            false => Keys::of(board)?,
        };
        trusted.check_protects(self.unprotected.as_deref())?;
        let (names, name, folder) = (board.names(), request.name(), trusted.folder.display());
        let mut signatures = Vec::from_iter(self.signatures.iter().flat_map(|it| it.parse()));
        if trusted.keys.is_empty() || trusted.have_signed(request, &signatures, &names) {
            return Ok(());
        }
        let mut request = request.clone();
        if let Some(packed) = packed()? {
            names.check(packed.compatible.as_deref())?;
            signatures.extend(packed.signatures);
            request.size.get_or_insert(packed.size);
            // The catalog may spell the version differently from the signer.
            let as_packed = Record {
                version: Some(packed.version),
                ..request.clone()
            };
            let mut spellings = [&request, &as_packed].into_iter();
            if spellings.any(|it| {
                it.version == request.version && trusted.have_signed(it, &signatures, &names)
            }) {
                return Ok(());
            }
        }
        match self.signatures.first().map(|it| it.parse::<Signature>()) {
            None if signatures.is_empty() => fail!(
                SignatureMissing,
                "{name} is not signed, and this board accepts only signed images because {folder} \
                 holds a key"
            ),
            Some(Err(error)) if signatures.is_empty() => fail!(SignatureInvalid, "{name}: {error}"),
            _ if request.digest.zip(request.size).is_none() => fail!(
                SignatureInvalid,
                "the signature of {name} cannot be checked without the image's size and SHA-256"
            ),
            _ => fail!(
                SignatureInvalid,
                "no key in {folder} has signed {name} with this size and SHA-256 for this board"
            ),
        }
    }
}
