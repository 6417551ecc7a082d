//! The TLS settings of a client: the roots that it trusts, and the certificate that it presents.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use rustls::ClientConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use super::ProxyRules;
use super::trust::{self, Roots, Verifier};

/// The settings with which a client makes its TLS connections.
#[derive(Clone, Debug)]
pub struct Tls {
    pub roots: Roots,
    /// The client certificate to present, if there is one.
    pub identity: Option<Identity>,
    /// The name to request and to check in the server's certificate, in place of the URL's host.
    pub server_name: Option<ServerName<'static>>,
}

/// A client certificate and its key.
#[derive(Clone, Debug)]
pub struct Identity(Arc<CertifiedKey>);

/// Returns the cryptography for rustls. slotup uses ring because it is half a megabyte smaller than
/// aws-lc-rs. rustls deprecates ring for lacking post-quantum key exchange.
#[allow(deprecated)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

impl Tls {
    /// Returns settings that trust `roots` and present no client certificate.
    pub fn trusting(roots: Roots) -> Self {
        Self {
            roots,
            identity: None,
            server_name: None,
        }
    }

    pub(super) fn config(&self, proxy_rules: ProxyRules) -> Result<ClientConfig, rustls::Error> {
        let provider = provider();
        let verifier = Verifier {
            roots: self.roots.clone(),
            proxy_rules,
            algorithms: provider.signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        Ok(match self.identity.clone() {
            Some(Identity(pair)) => {
                builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(pair)))
            }
            None => builder.with_no_client_auth(),
        })
    }
}

/// Parses all certificates in a PEM file. Fails if there is none.
pub fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    let all = all.ok().context("it is not valid PEM")?;
    ensure!(!all.is_empty(), "it holds no PEM certificate");
    Ok(all)
}

impl Identity {
    /// Parses a certificate chain and its private key, and checks that they belong together. Both
    /// arguments may be the same PEM file.
    pub fn parse(certificate_pem: &[u8], key_pem: &[u8]) -> Result<Self> {
        let chain = certificates(certificate_pem).context("the client certificate")?;
        // The parser's own message is dropped, because it could quote a line of the key.
        let key = PrivateKeyDer::from_pem_slice(key_pem)
            .map_err(|_| anyhow!("the client key is not an unencrypted PEM private key"))?;
        let key = provider().key_provider.load_private_key(key).ok().context(
            "the client key is none of RSA with 2048 to 4096 bits, P-256, P-384 and Ed25519",
        )?;
        let certified = trust::public_key(&chain[0]).ok();
        ensure!(
            certified.is_some() && certified == key.public_key(),
            "the client certificate and key are not a usable pair: the certificate is for \
             another key"
        );
        Ok(Self(Arc::new(CertifiedKey::new(chain, key))))
    }

    /// Returns the common name of the client certificate's subject.
    pub fn common_name(&self) -> Option<String> {
        trust::common_name(self.0.cert.first()?)
    }
}
