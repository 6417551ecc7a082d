//! Whether a server's certificate is trusted. webpki decides, except for the kinds
//! that it refuses and that curl and kubectl take.

use std::env;
use std::ffi::OsString;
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
use super::certificate::{Algorithms, Certificate};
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

/// What a server has sent, and the listed roots that it is held to.
struct Chain<'a> {
    der: &'a CertificateDer<'a>,
    server: Certificate<'a>,
    intermediates: Vec<Certificate<'a>>,
    roots: Vec<(&'a CertificateDer<'a>, Certificate<'a>)>,
    now: UnixTime,
}

impl<'a> Chain<'a> {
    /// webpki would let any root that is listed issue others, even a server's own certificate.
    fn is_fit(&self, root: &Certificate) -> bool {
        root.may_issue() && root.check_fit_for_server(self.now).is_ok()
    }

    fn names_as_issuer(&self, ca: &Certificate) -> bool {
        let mut links = self.intermediates.iter().chain([&self.server]);
        links.any(|link| link.issuer == ca.subject)
    }

    fn roots(&self) -> impl Iterator<Item = &Certificate<'a>> {
        self.roots.iter().map(|(_, root)| root)
    }

    /// Whether the server's certificate is listed itself, or a listed root has signed it.
    fn is_short_and_trusted(&self, known: Algorithms) -> bool {
        self.roots.iter().any(|&(der, ref root)| {
            let may_vouch = self.is_fit(root) && !root.has_name_constraints();
            der == self.der || may_vouch && self.server.is_signed_by(root, known)
        })
    }

    /// Puts webpki's `error` in words that say what to do.
    fn explain(&self, error: Error) -> Error {
        let server = &self.server;
        match self.roots().find(|root| self.names_as_issuer(root)) {
            Some(root) if !self.is_fit(root) => {
                refusal("its CA is out of date, or is no CA for servers")
            }
            _ if server.issuer == server.subject => CertificateError::UnknownIssuer.into(),
            _ if server.is_version_1 || server.may_issue() => refusal(
                "it is of version 1 or calls itself a CA, so it or its issuer has to be listed",
            ),
            _ => error,
        }
    }

    fn check_name(&self, name: &ServerName, manner: Manner) -> Result<(), Error> {
        if self.server.has_alternative_names() {
            return verify_server_name(&ParsedCertificate::try_from(self.der)?, name);
        }
        // webpki holds only the alternative names to a CA's constraints.
        let mut cas = self.intermediates.iter().chain(self.roots());
        let is_constrained = cas.any(|ca| self.names_as_issuer(ca) && ca.has_name_constraints());
        match self.server.common_name() {
            _ if manner == Manner::Kubectl || is_constrained => {
                Err(refusal("it has no subjectAltName"))
            }
            Some(its) if covers(its, name) => Ok(()),
            _ => Err(CertificateError::NotValidForName.into()),
        }
    }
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
        let system;
        let listed = match &self.roots {
            Roots::Unchecked => return Ok(ServerCertVerified::assertion()),
            Roots::Only(listed) => Some(listed),
            Roots::System => {
                system = system_roots(|name| env::var_os(name), &SYSTEM_BUNDLES, self.manner);
                system.as_ref()
            }
        };
        let (listed, built_in) = match listed {
            Some(listed) => (&listed[..], &[][..]),
            None => (&[][..], webpki_roots::TLS_SERVER_ROOTS),
        };
        let with_fields = |der| Some((der, parse(der).ok()?));
        let chain = Chain {
            der,
            server: parse(der)?,
            intermediates: intermediates.iter().flat_map(parse).collect(),
            roots: listed.iter().filter_map(with_fields).collect(),
            now,
        };
        let mut store = RootCertStore::from_iter(built_in.iter().cloned());
        let fit = chain.roots.iter().filter(|(_, root)| chain.is_fit(root));
        store.add_parsable_certificates(fit.map(|&(der, _)| der.clone()));

        let (modern, known) = (ParsedCertificate::try_from(der), self.algorithms.all);
        let is_readable = modern.is_ok() || chain.server.is_version_1;
        let chained = modern.and_then(|modern| {
            verify_server_cert_signed_by_trust_anchor(&modern, &store, intermediates, now, known)
        });
        // It may be listed itself, call itself a CA, or be of version 1.
        if let Err(error) = chained {
            chain.server.check_fit_for_server(now)?;
            if !chain.is_short_and_trusted(known) {
                return Err(chain.explain(error));
            }
            if !is_readable {
                return Err(error);
            }
        }
        chain.check_name(name, self.manner)?;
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
/// Returns `None` if the system has none. Roots that a variable names are all that count, even
/// if they cannot be read.
fn system_roots(
    variable: impl Fn(&str) -> Option<OsString>,
    bundles: &[&str],
    manner: Manner,
) -> Option<Vec<CertificateDer<'static>>> {
    let variable = |name| variable(name).filter(|value| !value.is_empty());
    let curls_own = variable("CURL_CA_BUNDLE").filter(|_| manner == Manner::Curl);
    let bundle = curls_own.or(variable("SSL_CERT_FILE")).map(PathBuf::from);
    let usual = bundles.iter().map(Path::new).find(|it| it.exists());
    let is_chosen = bundle.is_some() || variable("SSL_CERT_DIR").is_some();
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
    (is_chosen || !roots.is_empty()).then_some(roots)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_built_in_roots_count_only_where_the_system_has_none() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let ca = rcgen::generate_simple_self_signed(["ca".into()]).unwrap();
        std::fs::write(&file, ca.cert.pem()).unwrap();
        let bundle = file.path().to_str().unwrap();
        let count = |set: (&str, &str), bundles: &[&str]| {
            let variable = |name: &str| (name == set.0).then(|| set.1.into());
            system_roots(variable, bundles, Manner::Curl).map(|roots| roots.len())
        };
        assert_eq!(count(("", ""), &["/absent"]), None);
        assert_eq!(count(("", ""), &[bundle]), Some(1));
        assert_eq!(count(("SSL_CERT_FILE", bundle), &[]), Some(1));
        for name in ["SSL_CERT_FILE", "CURL_CA_BUNDLE", "SSL_CERT_DIR"] {
            assert_eq!(count((name, "/absent"), &[]), Some(0), "{name}");
        }
    }
}
