//! Hands what the pools have learned to the next process, in a file that lasts only as long as the upgrade.

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};
use std::sync::Arc;

use anyhow::{Result, ensure};
use tempfile::NamedTempFile;

use crate::clock;
use crate::control::Gateway;
use crate::fleet::Learned;

pub const FILE_VARIABLE: &str = "SHUNTER_UPGRADE_LEARNED";
/// The file's first byte. It rises whenever `Learned` or the hashing of prompts changes.
const VERSION: u8 = 2;

/// An upgrade goes ahead without the file, since all that it holds is learned again in time.
pub async fn save(gateway: &Gateway) -> Option<NamedTempFile> {
    let snapshot = gateway.snapshot.load_full();
    let write = move || -> Result<NamedTempFile> {
        let pools = snapshot.pools.iter().map(|served| &served.pool);
        let learned = pools.map(|pool| (&pool.name, pool.state.fleet.learned(&pool.targets, clock::now())));
        let file = NamedTempFile::new()?;
        let mut writer = BufWriter::new(file.as_file());
        writer.write_all(&[VERSION])?;
        rmp_serde::encode::write(&mut writer, &BTreeMap::from_iter(learned))?;
        writer.into_inner().map_err(|error| error.into_error())?;
        Ok(file)
    };
    let saved = tokio::task::spawn_blocking(write).await.ok()?;
    saved.inspect_err(|error| log::warn!("the new process starts with nothing learned: {error:#}")).ok()
}

/// To be called once the workers have been probed, since a worker that comes up is taken to have an empty cache.
pub fn take_over(gateway: &Gateway) {
    let Some(path) = std::env::var_os(FILE_VARIABLE).filter(|path| !path.is_empty()) else { return };
    let read = || -> Result<BTreeMap<Arc<str>, Learned>> {
        let bytes = std::fs::read(path)?;
        ensure!(bytes.first() == Some(&VERSION), "it is of another release's format");
        Ok(rmp_serde::from_slice(&bytes[1..])?)
    };
    let pools = read().inspect_err(|error| log::warn!("what the old process had learned is lost: {error:#}"));
    let snapshot = gateway.snapshot.load();
    for (name, learned) in pools.unwrap_or_default() {
        if let Some(served) = snapshot.pool(&name) {
            served.pool.state.fleet.take_over(learned, &served.pool.targets, clock::now());
        }
    }
}
