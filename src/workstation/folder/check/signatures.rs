//! Verifies the signatures in a catalog and in the headers of its images. This does no I/O.
//!
//! Without `--key`, the keys are those that `pack` and `publish` have noted beside the signatures.
//! They show that a signature is intact, but not that the boards trust it.

use super::report::Report;
use crate::release::{Catalog, CatalogEntry, ImageMetadata, PublicKey, Signature};
use crate::workstation::folder::boards::describe;

/// `headers` has an item for each of the catalog's images. If there are `trusted` keys, each image
/// needs a signature by one of them. Each entry's `signers` become the keys that were verified.
pub fn check(
    catalog: &mut Catalog,
    headers: &[Option<ImageMetadata>],
    trusted: &[PublicKey],
    report: &mut Report,
) {
    let in_entries = catalog.images.iter().flat_map(|it| &it.signers);
    let in_headers = headers.iter().flatten().flat_map(|it| &it.signers);
    let mut known = trusted.to_vec();
    for &key in in_headers.chain(in_entries) {
        if !known.contains(&key) {
            known.push(key);
        }
    }
    let is_any_signed = catalog.images.iter().any(|it| !it.signatures.is_empty());
    if known.is_empty() && is_any_signed {
        report.warn("no signature was verified, since the folder names no key; add --key".into());
    }
    for (image, header) in catalog.images.iter_mut().zip(headers) {
        let name = describe(&image.version, &image.compatible);
        let Verified { signers, problem } = match verify(image, header.as_ref(), &known) {
            Ok(verified) => verified,
            Err(problem) => {
                report.fail(format!("{name}: {problem}"));
                continue;
            }
        };
        let is_trusted = signers.iter().any(|it| trusted.contains(it));
        match problem {
            // No command removes a wrong `--signature`, and a board needs only one good signature.
            Some(problem) if is_trusted && !image.are_signers_known() => {
                report.warn(format!("{name}: {problem}"))
            }
            Some(problem) => report.fail(format!("{name}: {problem}")),
            None if !trusted.is_empty() && !is_trusted => report.fail(format!(
                "{name} has no signature by a key of --key; if the keys have changed, give --key \
                 for each"
            )),
            None if signers.is_empty() && !known.is_empty() => report.warn(format!(
                "{name} is not signed, so a board with a key refuses it"
            )),
            None => {}
        }
        if !signers.is_empty() {
            image.signers = signers;
        }
    }
}

/// The result of verifying an image's signatures.
#[derive(Default)]
struct Verified {
    /// The known keys that have signed the image.
    signers: Vec<PublicKey>,
    /// A message about a signature that none of the known keys has made.
    problem: Option<String>,
}

/// Verifies the signatures of an image. Fails with a message if one of them is malformed.
fn verify(
    image: &CatalogEntry,
    header: Option<&ImageMetadata>,
    known: &[PublicKey],
) -> Result<Verified, String> {
    let listed = image.signatures.iter().map(|it| it.parse::<Signature>());
    let listed = listed
        .collect::<Result<Vec<_>, _>>()
        .map_err(|it| it.to_string())?;
    let in_header = header.map_or(&[][..], |it| &it.signatures);
    if header.is_some_and(|it| it.signatures.len() < it.signers.len()) {
        return Err("a signature in its header is damaged".into());
    }
    let size = image.size.or(header.map(|it| it.size));
    if size.is_none() && !listed.is_empty() {
        return Err("its entry has a signature, and so needs a `size`".into());
    }
    // A board also accepts a signature for any board, and one of the header's spelling.
    let mut statements = Vec::from_iter(header.cloned());
    for board in [image.compatible.clone(), None] {
        let version = image.version.clone();
        statements.push(ImageMetadata::unsigned(
            version,
            board,
            size.unwrap_or(0),
            image.checksum,
        ));
    }
    let mut verified = Verified::default();
    for (place, signatures) in [("its header", in_header), ("the catalog", &listed[..])] {
        for signature in signatures.iter().filter(|_| !known.is_empty()) {
            let mut statements = statements.iter();
            match statements.find_map(|it| it.signer_of(signature, known)) {
                Some(key) if verified.signers.contains(&key) => {}
                Some(key) => verified.signers.push(key),
                None => {
                    verified.problem = Some(format!(
                        "a signature in {place} is wrong, or is by a key that --key has to name"
                    ))
                }
            }
        }
    }
    Ok(verified)
}
