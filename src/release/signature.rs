//! Ed25519 keys as OpenSSL writes them, and signatures over a [`Label`].

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use ring::signature::{ED25519, UnparsedPublicKey};
use rustls::pki_types::SubjectPublicKeyInfoDer;
use rustls::pki_types::pem::PemObject;
use x509_cert::spki::{ObjectIdentifier, SubjectPublicKeyInfoRef};

use super::Label;

/// From RFC 8410.
const ED25519_OID: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.101.112");

/// Written in base64, which may be wrapped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Signature(pub [u8; 64]);

pub struct PublicKey([u8; 32]);

impl PublicKey {
    /// At least one.
    pub fn all_in(pem: &str) -> Result<Vec<Self>> {
        ensure!(
            !pem.contains("PRIVATE KEY"),
            "it holds a private key; a board gets only the result of `openssl pkey -pubout`"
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

    pub fn has_signed(&self, label: &Label, signature: &Signature) -> bool {
        let key = UnparsedPublicKey::new(&ED25519, &self.0);
        key.verify(label.statement().as_bytes(), &signature.0)
            .is_ok()
    }
}

impl FromStr for Signature {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = BASE64_STANDARD.decode(text.split_whitespace().collect::<String>());
        let bytes = bytes.ok().and_then(|bytes| bytes.try_into().ok());
        bytes
            .map(Self)
            .ok_or_else(|| anyhow!("the signature is not 64 bytes in base64"))
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&BASE64_STANDARD.encode(self.0))
    }
}
