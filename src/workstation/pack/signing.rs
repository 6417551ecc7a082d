//! Signs an image's metadata with an Ed25519 key in the format that OpenSSL writes.

use anyhow::{Context, Result};
use ring::signature::Ed25519KeyPair;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::pki_types::pem::PemObject;

use crate::release::{ImageMetadata, Signature};

/// The Ed25519 key with which `pack` signs an image.
pub struct PrivateKey(Ed25519KeyPair);

impl PrivateKey {
    /// Parses a PKCS #8 key in PEM. It drops the parsers' own errors, because they could quote the
    /// key.
    pub fn parse(pem: &str) -> Result<Self> {
        let der = PrivatePkcs8KeyDer::from_pem_slice(pem.as_bytes()).ok();
        der.and_then(|der| Ed25519KeyPair::from_pkcs8_maybe_unchecked(der.secret_pkcs8_der()).ok())
            .map(Self)
            .context("it is not an unencrypted Ed25519 private key in PEM")
    }

    pub fn sign(&self, metadata: &ImageMetadata) -> Result<Signature> {
        let signature = self.0.sign(metadata.statement().as_bytes());
        Ok(Signature(signature.as_ref().try_into()?))
    }
}
