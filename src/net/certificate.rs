//! The fields of an X.509 certificate. webpki reads neither version 1 nor a common
//! name, and OpenSSL's shortest recipes make just such certificates.

use der::asn1::{AnyRef, GeneralizedTime, ObjectIdentifier, UtcTime};
use der::{Decode, Reader, SliceReader};
use rustls::CertificateError;
use rustls::pki_types::{SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer, UnixTime};
use webpki::RawPublicKeyEntity;

const COMMON_NAME: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.4.3");
const ALTERNATIVE_NAMES: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.29.17");
const KEY_USAGE: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.29.15");
const BASIC_CONSTRAINTS: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.29.19");
const NAME_CONSTRAINTS: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.29.30");
const KEY_PURPOSES: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.29.37");
const SERVER_PURPOSE: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.5.5.7.3.1");

const VERSION_TAG: u8 = 0xa0;
const EXTENSIONS_TAG: u8 = 0xa3;

/// Each field is whole DER, with its tag and length.
pub struct Certificate<'a> {
    pub is_version_1: bool,
    pub issuer: &'a [u8],
    pub subject: &'a [u8],
    pub key: SubjectPublicKeyInfoDer<'a>,
    validity: &'a [u8],
    extensions: Vec<&'a [u8]>,
    signed: &'a [u8],
    algorithm: &'a [u8],
    signature: &'a [u8],
}

impl<'a> Certificate<'a> {
    pub fn parse(der: &'a [u8]) -> Option<Self> {
        let [signed, algorithm, signature] = items(der).try_into().ok()?;
        let fields = items(signed);
        let is_version_1 = fields.first()?[0] != VERSION_TAG;
        let [
            _serial,
            _,
            issuer,
            validity,
            subject,
            key,
            ref optional @ ..,
        ] = fields[usize::from(!is_version_1)..]
        else {
            return None;
        };
        let extensions = optional.iter().find(|field| field[0] == EXTENSIONS_TAG);
        Some(Self {
            is_version_1,
            issuer,
            subject,
            key: key.into(),
            validity,
            extensions: extensions.map_or(Vec::new(), |tagged| items(content(tagged))),
            signed,
            algorithm,
            signature,
        })
    }

    /// The last one, which is the most specific.
    pub fn common_name(&self) -> Option<&'a str> {
        let pairs = items(self.subject).into_iter().flat_map(items);
        str::from_utf8(value_of(COMMON_NAME, pairs)?).ok()
    }

    pub fn has_alternative_names(&self) -> bool {
        self.extension(ALTERNATIVE_NAMES).is_some()
    }

    pub fn has_name_constraints(&self) -> bool {
        self.extension(NAME_CONSTRAINTS).is_some()
    }

    /// Version 1 cannot say that it is a CA, so there a root counts as one.
    pub fn may_issue(&self) -> bool {
        const TRUE: &[u8] = &[0x01, 0x01, 0xff];
        const SIGNS_CERTIFICATES: u8 = 0x04;
        let usage = self.extension(KEY_USAGE).map(content);
        let may_sign = usage.map(|bits| bits.get(1).unwrap_or(&0) & SIGNS_CERTIFICATES != 0);
        match self.extension(BASIC_CONSTRAINTS).map(items) {
            Some(fields) => fields.first() == Some(&TRUE) && may_sign != Some(false),
            None => may_sign.unwrap_or(self.is_version_1 && self.issuer == self.subject),
        }
    }

    /// Its dates and its purposes, be it a server's own certificate or its CA's.
    pub fn check_fit_for_server(&self, now: UnixTime) -> Result<(), CertificateError> {
        let seconds = |time| {
            let short = UtcTime::from_der(time).map(|time| time.to_unix_duration());
            let long = GeneralizedTime::from_der(time).map(|time| time.to_unix_duration());
            Some(short.or(long).ok()?.as_secs())
        };
        let dates: Vec<_> = items(self.validity).into_iter().map(seconds).collect();
        let is_server = |purpose: &&[u8]| content(purpose) == SERVER_PURPOSE.as_bytes();
        let purposes = self.extension(KEY_PURPOSES).map(items);
        match dates[..] {
            _ if purposes.is_some_and(|all| !all.iter().any(is_server)) => {
                Err(CertificateError::InvalidPurpose)
            }
            [Some(first), _] if now.as_secs() < first => Err(CertificateError::NotValidYet),
            [_, Some(last)] if now.as_secs() > last => Err(CertificateError::Expired),
            // A start before 1970 cannot be read, and has passed.
            [_, Some(_)] => Ok(()),
            _ => Err(CertificateError::BadEncoding),
        }
    }

    pub fn is_signed_by(&self, issuer: &Certificate, known: Algorithms) -> bool {
        let is_named = |algorithm: &&dyn SignatureVerificationAlgorithm| {
            algorithm.signature_alg_id().as_ref() == content(self.algorithm)
        };
        let named: Vec<_> = known.iter().copied().filter(is_named).collect();
        // A string of bits begins with the count of those that are unused.
        let signature = content(self.signature).strip_prefix(&[0]);
        self.issuer == issuer.subject
            && signature.is_some_and(|signature| issuer.has_signed(self.signed, signature, &named))
    }

    pub fn has_signed(&self, message: &[u8], signature: &[u8], any_of: Algorithms) -> bool {
        RawPublicKeyEntity::try_from(&self.key).is_ok_and(|key| {
            let verifies = |&algorithm| key.verify_signature(algorithm, message, signature).is_ok();
            any_of.iter().any(verifies)
        })
    }

    fn extension(&self, id: ObjectIdentifier) -> Option<&'a [u8]> {
        value_of(id, self.extensions.iter().copied())
    }
}

pub type Algorithms<'a> = &'a [&'a dyn SignatureVerificationAlgorithm];

/// Each of the `entries` is a sequence that begins with an ID and ends with a value.
fn value_of<'a>(id: ObjectIdentifier, entries: impl Iterator<Item = &'a [u8]>) -> Option<&'a [u8]> {
    let values = entries.filter_map(|entry| match items(entry)[..] {
        [its, .., value] if content(its) == id.as_bytes() => Some(content(value)),
        _ => None,
    });
    values.last()
}

fn content(der: &[u8]) -> &[u8] {
    AnyRef::from_der(der).map_or(&[], |any| any.value())
}

/// Of a sequence or a set.
fn items(der: &[u8]) -> Vec<&[u8]> {
    let mut reader = SliceReader::new(content(der)).ok();
    std::iter::from_fn(|| reader.as_mut()?.tlv_bytes().ok()).collect()
}
