//! Certificates and keys, checked here because ureq panics on a bad pair.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use der::asn1::{AnyRef, ObjectIdentifier};
use der::{Decode, SliceReader};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};
use webpki::EndEntityCert;

/// ring is half a megabyte smaller than aws-lc-rs. rustls deprecates it for
/// lacking post-quantum key exchange.
#[allow(deprecated)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Without `roots`, the bundled Mozilla set is trusted.
pub fn config(roots: Option<RootCerts>, client: Option<ClientCert>, insecure: bool) -> TlsConfig {
    TlsConfig::builder()
        .unversioned_rustls_crypto_provider(provider())
        .root_certs(roots.unwrap_or(RootCerts::WebPki))
        .client_cert(client)
        .disable_verification(insecure)
        .build()
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    let all = all.context("it is not valid PEM")?;
    ensure!(!all.is_empty(), "it holds no PEM certificate");
    Ok(all)
}

fn for_ureq(chain: &[CertificateDer]) -> Vec<Certificate<'static>> {
    chain
        .iter()
        .map(|der| Certificate::from_der(der).to_owned())
        .collect()
}

/// Every certificate of a bundle.
pub fn roots(pem: &[u8]) -> Result<RootCerts> {
    Ok(RootCerts::new_with_certs(&for_ureq(&certificates(pem)?)))
}

/// The two may be one and the same file.
pub fn client(certificate_pem: &[u8], key_pem: &[u8]) -> Result<ClientCert> {
    let chain = certificates(certificate_pem).context("the client certificate")?;
    // The parser's own message could quote a line of the key.
    let no_key = || anyhow!("the client key is not an unencrypted PEM private key");
    let key = PrivateKeyDer::from_pem_slice(key_pem).map_err(|_| no_key())?;
    CertifiedKey::from_der(chain.clone(), key, &provider()).context(
        "the client certificate and key are not a usable pair (they must match, and the \
         certificate must be X.509 version 3)",
    )?;
    let key = PrivateKey::from_pem(key_pem).map_err(|_| no_key())?;
    Ok(ClientCert::new_with_certs(&for_ureq(&chain), key))
}

/// The CN in the subject of the client's own certificate.
pub fn common_name(client: &ClientCert) -> Option<String> {
    const CN: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.4.3");
    let der = CertificateDer::from(client.certs().first()?.der());
    let certificate = EndEntityCert::try_from(&der).ok()?;
    // A subject is a row of sets, each of which holds pairs of a type and a value.
    let mut pairs = items(certificate.subject()).flat_map(|set| items(set.value()));
    pairs.find_map(|pair| match items(pair.value()).collect::<Vec<_>>()[..] {
        [kind, value] if kind.value() == CN.as_bytes() => {
            String::from_utf8(value.value().into()).ok()
        }
        _ => None,
    })
}

fn items(der: &[u8]) -> impl Iterator<Item = AnyRef<'_>> {
    let mut reader = SliceReader::new(der).ok();
    std::iter::from_fn(move || AnyRef::decode(reader.as_mut()?).ok())
}
