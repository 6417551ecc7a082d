//! Certificates and keys, checked here because ureq panics on a bad pair.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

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
