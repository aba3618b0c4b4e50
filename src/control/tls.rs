//! PEM files, checked before Pingora sees them because it panics on a bad one.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use pingora::utils::tls::{WrappedX509, parse_x509};
use rustls::pki_types::pem::{PemObject, SectionKind};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use crate::config::{Files, Tls};
use crate::upstream::Authorities;

pub fn certificate(tls: &Tls, files: &mut Files) -> Result<Arc<CertifiedKey>> {
    let (chain, key) = (certificates(&tls.cert, files), files.read(&tls.key)?);
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes());
    let key = key.ok().with_context(|| format!("{} holds no PEM private key", tls.key.display()))?;
    let certified = CertifiedKey::new(chain?, rustls::crypto::ring::sign::any_supported_type(&key)?);
    certified.keys_match().ok().context("the certificate is not for this key")?;
    Ok(certified.into())
}

pub fn authorities(path: &Path, files: &mut Files) -> Result<Authorities> {
    let chain = certificates(path, files)?;
    let mut roots = rustls::RootCertStore::empty();
    let sections = <(SectionKind, Vec<u8>)>::pem_slice_iter(files.read(path)?.as_bytes()).count();
    anyhow::ensure!(sections == chain.len(), "{} holds more than certificates, such as a key", path.display());
    for certificate in &chain {
        roots.add(certificate.clone())?;
    }
    let wrap = || chain.iter().map(|certificate| WrappedX509::new(certificate.to_vec(), parse_x509)).collect();
    std::panic::catch_unwind(wrap).ok().with_context(|| format!("{} holds a malformed certificate", path.display()))
}

fn certificates(path: &Path, files: &mut Files) -> Result<Vec<CertificateDer<'static>>> {
    let chain: Option<Vec<_>> = CertificateDer::pem_slice_iter(files.read(path)?.as_bytes()).map(Result::ok).collect();
    chain.filter(|chain| !chain.is_empty()).with_context(|| format!("{} is not PEM certificates", path.display()))
}
