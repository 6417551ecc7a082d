//! Whether a server's certificate is trusted. webpki decides, except for the kinds
//! that it refuses and that curl and kubectl take.

use std::env;
use std::path::{Path, PathBuf};

use log::warn;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, DigitallySignedStruct, Error, OtherError, RootCertStore, SignatureScheme,
};

use super::Manner;
use super::certificate::Certificate;
use crate::text;

/// Those of Debian, Buildroot and Yocto; of Fedora; of Alpine and OpenWrt.
const SYSTEM_BUNDLES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
];

#[derive(Clone, Debug)]
pub enum Roots {
    /// The system's, and the built-in Mozilla set for a board that has none.
    System,
    Only(Vec<CertificateDer<'static>>),
    /// Any certificate passes.
    Unchecked,
}

#[derive(Debug)]
pub(super) struct Verifier {
    pub roots: Roots,
    pub manner: Manner,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let (listed, built_in) = match &self.roots {
            Roots::Unchecked => return Ok(ServerCertVerified::assertion()),
            Roots::Only(listed) => (listed.clone(), &[][..]),
            Roots::System => (system_roots(self.manner), webpki_roots::TLS_SERVER_ROOTS),
        };
        let (server, all) = (parse(der)?, self.algorithms.all);
        let mut store = RootCertStore::from_iter(built_in.iter().cloned());
        // webpki would let any that is listed issue others, even a server's own.
        let is_fit =
            |root: &Certificate| root.may_issue() && root.check_fit_for_server(now).is_ok();
        let fit = listed
            .iter()
            .filter(|root| parse(root).is_ok_and(|it| is_fit(&it)));
        store.add_parsable_certificates(fit.cloned());
        let modern = ParsedCertificate::try_from(der);
        let chained = modern.as_ref().map_err(Error::clone).and_then(|modern| {
            verify_server_cert_signed_by_trust_anchor(modern, &store, intermediates, now, all)
        });

        let [roots, middle] = [&listed[..], intermediates].map(parse_all);
        let chain: Vec<_> = middle.iter().chain([&server]).collect();
        let is_issuer = |ca: &&Certificate| chain.iter().any(|link| link.issuer == ca.subject);
        if let Err(error) = chained {
            // It may be listed itself, call itself a CA, or be of version 1.
            let has_issued = |root: &Certificate| {
                is_fit(root) && !root.has_name_constraints() && server.is_signed_by(root, all)
            };
            if !listed.contains(der) && !roots.iter().any(has_issued) {
                server.check_fit_for_server(now)?;
                return Err(match roots.iter().find(is_issuer) {
                    Some(root) if !is_fit(root) => {
                        refusal("its CA is out of date, or is no CA for servers")
                    }
                    _ if server.issuer == server.subject => CertificateError::UnknownIssuer.into(),
                    _ if server.is_version_1 || server.may_issue() => refusal(
                        "it is of version 1 or calls itself a CA, so it or its issuer has to be listed",
                    ),
                    _ => error,
                });
            }
            if modern.is_err() && !server.is_version_1 {
                return Err(error);
            }
            server.check_fit_for_server(now)?;
        }

        // webpki holds only the alternative names to a CA's constraints.
        let mut issuers = middle.iter().chain(&roots).filter(is_issuer);
        let is_constrained = issuers.any(Certificate::has_name_constraints);
        if server.has_alternative_names() {
            verify_server_name(&modern?, name)?;
        } else if self.manner == Manner::Kubectl || is_constrained {
            return Err(refusal("it has no subjectAltName"));
        } else if !server.common_name().is_some_and(|its| covers(its, name)) {
            return Err(CertificateError::NotValidForName.into());
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let mut schemes = self.algorithms.mapping.iter();
        let scheme = schemes.find(|(scheme, _)| *scheme == signed.scheme);
        let any_of = scheme.map_or(&[][..], |(_, algorithms)| algorithms);
        match parse(der)?.has_signed(message, signed.signature(), any_of) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        der: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature_with_raw_key(message, &parse(der)?.key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn parse<'a>(der: &'a CertificateDer) -> Result<Certificate<'a>, Error> {
    Certificate::parse(der).ok_or(CertificateError::BadEncoding.into())
}

fn parse_all<'a>(list: &'a [CertificateDer]) -> Vec<Certificate<'a>> {
    list.iter().filter_map(|der| parse(der).ok()).collect()
}

fn refusal(why: &str) -> Error {
    let why: Box<dyn std::error::Error + Send + Sync> = why.into();
    CertificateError::Other(OtherError(why.into())).into()
}

fn covers(common_name: &str, server: &ServerName) -> bool {
    let name = server.to_str();
    let name = name.trim_end_matches('.');
    match (common_name.strip_prefix("*."), name.split_once('.'), server) {
        (Some(domain), Some((_, its)), ServerName::DnsName(_)) => {
            domain.contains('.') && domain.eq_ignore_ascii_case(its)
        }
        _ => common_name.eq_ignore_ascii_case(name),
    }
}

/// Read for each handshake, so that a resident process does not keep them in memory.
fn system_roots(manner: Manner) -> Vec<CertificateDer<'static>> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
    let curls_own = variable("CURL_CA_BUNDLE").filter(|_| manner == Manner::Curl);
    let bundle = curls_own.or(variable("SSL_CERT_FILE")).map(PathBuf::from);
    let usual = SYSTEM_BUNDLES.iter().map(Path::new).find(|it| it.exists());
    let mut files = Vec::from_iter(bundle.or(usual.map(Into::into)));
    for folder in env::split_paths(&variable("SSL_CERT_DIR").unwrap_or_default()) {
        let entries = folder.read_dir().into_iter().flatten().flatten();
        files.extend(entries.map(|it| it.path()).filter(|path| path.is_file()));
    }
    let mut roots = Vec::new();
    for file in files {
        let pem = text::read_file_bytes(&file).inspect_err(|error| warn!("{error:#}"));
        for root in CertificateDer::pem_slice_iter(&pem.unwrap_or_default()).flatten() {
            if !roots.contains(&root) {
                roots.push(root);
            }
        }
    }
    roots
}
