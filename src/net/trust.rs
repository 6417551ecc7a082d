//! Decides whether a server's certificate is trusted. rustls verifies the chain, unless the
//! server's certificate is itself listed among the roots.

use std::path::PathBuf;
use std::{env, fs};

use log::warn;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_cert::certificate::{CertificateInner, Raw, TbsCertificateInner};
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::oid::db::rfc5280::{
    ANY_EXTENDED_KEY_USAGE, ID_CE_SUBJECT_ALT_NAME, ID_KP_SERVER_AUTH,
};
use x509_cert::ext::pkix::name::DirectoryString;
use x509_cert::ext::pkix::{BasicConstraints, ExtendedKeyUsage, KeyUsage};

use super::ProxyRules;
use crate::text;

type CertificateFields = TbsCertificateInner<Raw>;

/// The root certificates that a TLS connection trusts.
#[derive(Clone, Debug)]
pub enum Roots {
    /// The system's roots are trusted, or the built-in Mozilla set if the board has none.
    System,
    /// Only these certificates are trusted. Each is a CA or a server's own certificate.
    Only(Vec<CertificateDer<'static>>),
    /// Any certificate is accepted.
    Unchecked,
}

/// The check of a server's certificate and handshake signature that rustls calls.
#[derive(Debug)]
pub(super) struct Verifier {
    pub roots: Roots,
    /// Whose conventions apply. Only curl reads `CURL_CA_BUNDLE`.
    pub proxy_rules: ProxyRules,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        server: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let listed = match &self.roots {
            Roots::Unchecked => return Ok(ServerCertVerified::assertion()),
            Roots::Only(listed) => Some(listed.clone()),
            Roots::System => system_roots(self.proxy_rules),
        };
        let mut store = RootCertStore::empty();
        match listed {
            Some(listed) if listed.contains(server) => return verify_listed(server, name, now),
            Some(listed) => {
                store.add_parsable_certificates(listed.into_iter().filter(|it| may_issue(it, now)));
            }
            None => store.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned()),
        }
        let (server, known) = (ParsedCertificate::try_from(server)?, self.algorithms.all);
        verify_server_cert_signed_by_trust_anchor(&server, &store, intermediates, now, known)?;
        verify_server_name(&server, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        server: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = public_key(server)?;
        let key =
            webpki::RawPublicKeyEntity::try_from(&key).or(Err(CertificateError::BadEncoding))?;
        let schemes = self
            .algorithms
            .mapping
            .iter()
            .filter(|(it, _)| *it == signed.scheme);
        let mut algorithms = schemes.flat_map(|(_, algorithms)| *algorithms);
        match algorithms.any(|&it| {
            key.verify_signature(it, message, signed.signature())
                .is_ok()
        }) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        server: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature_with_raw_key(message, &public_key(server)?, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Verifies a server's certificate that is itself listed among the roots. It needs no issuer, but
/// it has to be valid at this time and for this server. If it has no subjectAltName, its common
/// name is compared, because `openssl req -x509` puts the server's name only there.
fn verify_listed(
    server: &CertificateDer,
    name: &ServerName,
    now: UnixTime,
) -> Result<ServerCertVerified, Error> {
    let fields = fields(server).ok_or(CertificateError::BadEncoding)?;
    check_dates(&fields, now)?;
    if !is_for_servers(&fields) {
        return Err(CertificateError::InvalidPurpose.into());
    }
    let mut extensions = fields.extensions().into_iter().flatten();
    if extensions.any(|it| it.extn_id == ID_CE_SUBJECT_ALT_NAME) {
        verify_server_name(&ParsedCertificate::try_from(server)?, name)?;
    } else if !common_name(server).is_some_and(|its| its.eq_ignore_ascii_case(&name.to_str())) {
        return Err(CertificateError::NotValidForName.into());
    }
    Ok(ServerCertVerified::assertion())
}

/// Whether `root` is a CA that may issue server certificates at this time. rustls alone would let
/// any root issue them, even a server's own certificate or an expired CA.
fn may_issue(root: &CertificateDer, now: UnixTime) -> bool {
    fields(root).is_some_and(|fields| {
        let is_ca = match fields.get_extension::<BasicConstraints>() {
            Ok(Some((_, constraints))) => constraints.ca,
            // A certificate of version 1 has no extensions with which to say that it is a CA, so it
            // counts as one if it is its own issuer.
            _ => fields.extensions().is_none() && fields.issuer() == fields.subject(),
        };
        let usage = fields.get_extension::<KeyUsage>().ok().flatten();
        let may_sign = usage.is_none_or(|(_, usage)| usage.key_cert_sign());
        is_ca && may_sign && is_for_servers(&fields) && check_dates(&fields, now).is_ok()
    })
}

/// Whether the certificate's extended key usage, if it has one, allows server authentication.
fn is_for_servers(fields: &CertificateFields) -> bool {
    let purposes = fields.get_extension::<ExtendedKeyUsage>().ok().flatten();
    let fitting = [ID_KP_SERVER_AUTH, ANY_EXTENDED_KEY_USAGE];
    purposes.is_none_or(|(_, purposes)| purposes.0.iter().any(|it| fitting.contains(it)))
}

fn check_dates(fields: &CertificateFields, now: UnixTime) -> Result<(), CertificateError> {
    let validity = fields.validity();
    match now.as_secs() {
        now if now < validity.not_before.to_unix_duration().as_secs() => {
            Err(CertificateError::NotValidYet)
        }
        now if now > validity.not_after.to_unix_duration().as_secs() => {
            Err(CertificateError::Expired)
        }
        _ => Ok(()),
    }
}

fn fields(der: &CertificateDer) -> Option<CertificateFields> {
    let certificate = CertificateInner::<Raw>::from_der(der).ok()?;
    Some(certificate.tbs_certificate().clone())
}

/// Returns the common name of a certificate's subject. If there are several, this returns the last,
/// as Go and curl do.
pub(super) fn common_name(der: &CertificateDer) -> Option<String> {
    let fields = fields(der)?;
    let last = fields
        .subject()
        .iter()
        .filter(|it| it.oid == COMMON_NAME)
        .last()?;
    Some(DirectoryString::try_from(&last.value).ok()?.into())
}

/// Returns a certificate's public key. The certificate is read as a trust anchor, because rustls's
/// own functions would refuse one of version 1, which `openssl x509 -req` makes.
pub(super) fn public_key(der: &CertificateDer) -> Result<SubjectPublicKeyInfoDer<'static>, Error> {
    let anchor = webpki::anchor_from_trusted_cert(der).or(Err(CertificateError::BadEncoding))?;
    Ok(webpki::spki_for_anchor(&anchor))
}

/// Reads the system's root certificates, or returns `None` if it has none. If an environment
/// variable names the roots, only those count, even if they cannot be read.
///
/// The roots are read for each handshake, so that a long-running process does not keep them in
/// memory.
fn system_roots(proxy_rules: ProxyRules) -> Option<Vec<CertificateDer<'static>>> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
    let named = match variable("CURL_CA_BUNDLE").filter(|_| proxy_rules == ProxyRules::Curl) {
        Some(bundle) => vec![bundle.into()],
        None => {
            let folders = variable("SSL_CERT_DIR");
            let folders = folders.iter().flat_map(env::split_paths);
            let bundle = variable("SSL_CERT_FILE").map(PathBuf::from);
            folders.flat_map(files_in).chain(bundle).collect()
        }
    };
    let is_chosen = !named.is_empty() || variable("SSL_CERT_DIR").is_some();
    let files = match is_chosen {
        true => named,
        false => Vec::from_iter(openssl_probe::probe().cert_file),
    };
    let mut roots = Vec::new();
    for file in files {
        match text::read_file_bytes(&file) {
            Ok(pem) => roots.extend(CertificateDer::pem_slice_iter(&pem).flatten()),
            Err(error) => warn!("skipping a file of root certificates: {error:#}"),
        }
    }
    (is_chosen || !roots.is_empty()).then_some(roots)
}

fn files_in(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|it| it.is_file())
}
