//! Signs an image's metadata with Ed25519 keys in the format that OpenSSL writes.

use std::path::Path;

use anyhow::{Context, Result};
use ring::signature::{Ed25519KeyPair, KeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::pki_types::pem::PemObject;

use super::arguments::ImageArguments;
use crate::fault::{Because, Reason, fail};
use crate::release::{ImageMetadata, PublicKey, Signature};
use crate::text;

/// The keys of `--key`, and the signatures of `--signature`.
pub struct Signers {
    keys: Vec<Ed25519KeyPair>,
    made_elsewhere: Vec<Signature>,
}

impl Signers {
    pub fn read(arguments: &ImageArguments) -> Result<Self> {
        let keys = arguments.key.iter().map(|path| read_key(path));
        Ok(Self {
            keys: keys.collect::<Result<_>>().because(Reason::InvalidConfig)?,
            made_elsewhere: arguments.signature.clone(),
        })
    }

    /// Adds to `metadata` the signatures that it lacks, after those that it has.
    pub fn sign(&self, metadata: &mut ImageMetadata) -> Result<()> {
        for key in &self.keys {
            let signature = key.sign(metadata.statement().as_bytes());
            let public = PublicKey(key.public_key().as_ref().try_into()?);
            add_once(
                &mut metadata.signatures,
                Signature(signature.as_ref().try_into()?),
            );
            add_once(&mut metadata.signers, public);
        }
        for &signature in &self.made_elsewhere {
            add_once(&mut metadata.signatures, signature);
        }
        check_count(metadata)
    }
}

/// Adds to `metadata` the signatures of the `earlier` packing of its image, if they are still valid.
pub fn keep_signatures(earlier: &ImageMetadata, metadata: &mut ImageMetadata) -> Result<()> {
    if metadata.statement() == earlier.statement() {
        for &signature in &earlier.signatures {
            add_once(&mut metadata.signatures, signature);
        }
        for &key in &earlier.signers {
            add_once(&mut metadata.signers, key);
        }
    }
    check_count(metadata)
}

fn check_count(metadata: &ImageMetadata) -> Result<()> {
    if metadata.signatures.len().max(metadata.signers.len()) > Signature::MOST {
        fail!(
            InvalidConfig,
            "an image has at most {} signatures",
            Signature::MOST
        );
    }
    Ok(())
}

fn add_once<T: PartialEq>(list: &mut Vec<T>, item: T) {
    if !list.contains(&item) {
        list.push(item);
    }
}

/// Reads a PKCS #8 key in PEM. It drops the parsers' own errors, because they could quote the key.
fn read_key(path: &Path) -> Result<Ed25519KeyPair> {
    let der = PrivatePkcs8KeyDer::from_pem_slice(text::read_file(path)?.as_bytes()).ok();
    der.and_then(|der| Ed25519KeyPair::from_pkcs8_maybe_unchecked(der.secret_pkcs8_der()).ok())
        .context("it is not an unencrypted Ed25519 private key in PEM")
        .with_context(|| path.display().to_string())
}
