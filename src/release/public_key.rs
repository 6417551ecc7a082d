//! Reads Ed25519 public keys as OpenSSL writes them, and verifies signatures with them.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use ring::signature::{ED25519, UnparsedPublicKey};
use rustls::pki_types::SubjectPublicKeyInfoDer;
use rustls::pki_types::pem::PemObject;
use x509_cert::spki::{ObjectIdentifier, SubjectPublicKeyInfoRef};

use super::Signature;

/// The identifier of the Ed25519 algorithm, as RFC 8410 defines it.
const ED25519_OID: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.101.112");

/// The base64 with which every Ed25519 public key begins in a PEM file.
const PREFIX: &str = "MCowBQYDK2VwAyEA";

/// An Ed25519 public key, with which a board verifies the signatures of images. As text it is the
/// one line of base64 that its PEM file has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PublicKey(pub [u8; 32]);

impl PublicKey {
    /// Parses all public keys in a PEM file. Fails if there is none, if one is not Ed25519, or if
    /// the file holds a private key.
    pub fn parse_all(pem: &str) -> Result<Vec<Self>> {
        ensure!(
            !pem.contains("PRIVATE KEY"),
            "it holds a private key; give a board only the public key, which \
             `openssl pkey -pubout` prints"
        );
        let key = |der: Result<SubjectPublicKeyInfoDer, _>| {
            let der = der.ok().context("it is not valid PEM")?;
            let info = SubjectPublicKeyInfoRef::try_from(&der[..]).ok();
            let info = info.filter(|info| info.algorithm.oid == ED25519_OID);
            let key = info.and_then(|info| info.subject_public_key.as_bytes()?.try_into().ok());
            key.map(Self).context("it holds a key that is not Ed25519")
        };
        let keys = SubjectPublicKeyInfoDer::pem_slice_iter(pem.as_bytes()).map(key);
        let keys = keys.collect::<Result<Vec<_>>>()?;
        ensure!(!keys.is_empty(), "it holds no PEM public key");
        Ok(keys)
    }

    /// Whether `signature` was made with this key over an image's `statement`.
    pub fn has_signed(&self, statement: &str, signature: &Signature) -> bool {
        let key = UnparsedPublicKey::new(&ED25519, &self.0);
        key.verify(statement.as_bytes(), &signature.0).is_ok()
    }
}

impl FromStr for PublicKey {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = text.strip_prefix(PREFIX);
        let bytes = bytes.and_then(|rest| BASE64_STANDARD.decode(rest).ok()?.try_into().ok());
        bytes
            .map(Self)
            .context("it is not an Ed25519 public key in base64")
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{PREFIX}{}", BASE64_STANDARD.encode(self.0))
    }
}
