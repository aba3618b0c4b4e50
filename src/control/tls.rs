//! PEM files, checked before Pingora sees them because it panics on a bad one.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use pingora::connectors::{ConnectorOptions, TransportConnector};
use rustls::pki_types::pem::{PemObject, SectionKind};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use crate::config::{Files, Tls};

pub fn certificate(tls: &Tls, files: &mut Files) -> Result<Arc<CertifiedKey>> {
    let (chain, key) = (certificates(&tls.cert, files), files.read(&tls.key)?);
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes());
    let key = key.ok().with_context(|| format!("{} holds no PEM private key", tls.key.display()))?;
    let certified = CertifiedKey::new(chain?, rustls::crypto::ring::sign::any_supported_type(&key)?);
    certified.keys_match().ok().context("the certificate is not for this key")?;
    Ok(certified.into())
}

/// Gives the path by which Pingora can load them.
pub fn authorities(path: &Path, files: &mut Files) -> Result<PathBuf> {
    let (chain, mut roots) = (certificates(path, files)?, rustls::RootCertStore::empty());
    let sections = <(SectionKind, Vec<u8>)>::pem_slice_iter(files.read(path)?.as_bytes()).count();
    anyhow::ensure!(sections == chain.len(), "{} holds more than certificates, such as a key", path.display());
    chain.into_iter().try_for_each(|certificate| roots.add(certificate))?;
    Ok(files.locate(path))
}

/// Trusts a file that `authorities` has passed, or else the system's certificates.
pub fn connector(authorities: Option<&Path>) -> Result<Arc<TransportConnector>> {
    let ca_file = authorities.map(|path| path.display().to_string());
    // Pingora reads them for itself, and by now they may be gone, or the process out of descriptors.
    let build = || TransportConnector::new(Some(ConnectorOptions { ca_file, ..ConnectorOptions::new(1) })).into();
    std::panic::catch_unwind(build).ok().context("the certificates to trust could not be read")
}

fn certificates(path: &Path, files: &mut Files) -> Result<Vec<CertificateDer<'static>>> {
    let chain: Option<Vec<_>> = CertificateDer::pem_slice_iter(files.read(path)?.as_bytes()).map(Result::ok).collect();
    chain.filter(|chain| !chain.is_empty()).with_context(|| format!("{} is not PEM certificates", path.display()))
}
