//! Works out what to install if the argument of `slotup install` is a folder or a catalog.

use anyhow::{Context, Result};

use super::request::InstallRequest;
use crate::board::Board;
use crate::cli::args::InstallArguments;
use crate::fault::{Because, Reason, fail};
use crate::image::delta::DeltaOffer;
use crate::image::{ExpectedImage, Format};
use crate::install::Provenance;
use crate::release::{Catalog, RunningImage, UpgradePath, Version, VersionRef};
use crate::source::Location;

/// What a catalog has for this board.
pub enum Choice {
    Install(Box<InstallRequest>),
    /// The board needs no image, and this sentence says why.
    Nothing(String),
}

/// Chooses the next image on the way to `--version`, or else to the catalog's `stable`, or else to
/// its newest release. With `--version`, even the running version or an earlier one is installed.
pub fn choose(
    board: &Board,
    location: &Location,
    catalog: &Catalog,
    arguments: &InstallArguments,
) -> Result<Choice> {
    if arguments.describes_an_image() {
        fail!(
            InvalidConfig,
            "{location} is a catalog; --sha256, --size, --signature and --raw are for one image"
        );
    }
    let (names, running) = (board.names(), running_image(board, arguments)?);
    let wanted = match (&arguments.version, &catalog.stable) {
        (Some(version), _) => version.clone(),
        (None, Ok(None)) => catalog.newest_for(&names)?.clone(),
        (None, _) => catalog.resolve(&VersionRef::Stable)?,
    };
    let is_named = arguments.version.is_some();
    let path = running
        .as_ref()
        .map(|it| catalog.path_to(it, &wanted, is_named));
    let path = match path.transpose()? {
        Some(UpgradePath::Images(path)) => path,
        Some(UpgradePath::Reached) if !is_named => return Ok(nothing("runs", &wanted)),
        Some(UpgradePath::AlreadyNewer) => {
            return Ok(nothing("runs a later version than", &wanted));
        }
        _ => vec![catalog.unblocked_image(&wanted, &names)?.clone()],
    };
    board.check_min_version(&wanted)?;
    let (image, locate) = (&path[0], |url: &str| location.resolve(url));
    let source = locate(&image.url).with_context(|| format!("the url of {}", image.version));
    let version = running.as_ref().map(|it| &it.version);
    let digest = running.as_ref().and_then(|it| catalog.digest_of(it));
    Ok(Choice::Install(Box::new(InstallRequest {
        source: source.because(Reason::InvalidCatalog)?,
        format: Format::Detected,
        opened: None,
        version: image.version.clone(),
        kubernetes: image.kubernetes(),
        expected: ExpectedImage {
            digest: Some(image.checksum),
            size: image.size,
        },
        deltas: DeltaOffer::all_of(image, &locate, version, digest),
        provenance: Provenance {
            signatures: image.signatures.clone(),
            unprotected: (!location.is_trusted()).then(|| location.to_string()),
            allows_unsigned: arguments.allow_unsigned,
        },
        file_digest: None,
        later: path[1..].iter().map(|it| it.version.clone()).collect(),
    })))
}

fn nothing(relation: &str, wanted: &Version) -> Choice {
    Choice::Nothing(format!(
        "nothing to install: this board {relation} {wanted}; to install it all the same, add \
         --version {wanted}"
    ))
}

/// Returns the image that an upgrade path starts from. There is none on a rescue system, or if the
/// running version is unknown and `--version` says what to install.
fn running_image(board: &Board, arguments: &InstallArguments) -> Result<Option<RunningImage>> {
    if board.layout.running()?.is_none() {
        return Ok(None);
    }
    let state = board.store.read()?;
    let (version, record) = (state.running_version(), state.running_record());
    if version.is_none() && arguments.version.is_none() {
        fail!(
            UnknownVersion,
            "nothing says which version this board runs, so slotup cannot tell which releases it \
             must not skip; name the one to install with --version"
        );
    }
    Ok(version.map(|version| RunningImage {
        version,
        digest: record.and_then(|record| record.digest),
        kubernetes: record.and_then(|record| record.kubernetes),
        kubelet: None,
        board: board.names(),
        has_kubernetes: board.clients.has_kubernetes(),
    }))
}
