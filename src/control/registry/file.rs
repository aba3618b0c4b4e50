//! The file by which registered workers outlast the process.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::config::{Source, WorkerConfig};

const VERSION: u32 = 1;

/// Each pool's workers, in order of arrival.
pub type Pools = BTreeMap<String, Vec<WorkerConfig>>;

#[derive(Serialize, Deserialize)]
struct Contents<P> {
    version: u32,
    pools: P,
}

pub fn read(path: &Path) -> Result<Pools> {
    let name = path.display().to_string();
    let text = match std::fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Pools::new()),
        text => text.context(name.clone())?,
    };
    let Contents::<Pools> { version, pools } = Source { name, text }.parse()?;
    ensure!(version == VERSION, "{} has version {version}, and this release reads {VERSION}", path.display());
    Ok(pools)
}

/// By rename, so that a crash leaves the old contents or the new.
pub fn write(path: &Path, pools: &Pools) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    let draft = draft(folder, pools)?;
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    Ok(())
}

/// A file that only this user can read, and that goes when it is dropped.
pub fn draft(folder: &Path, pools: &Pools) -> Result<NamedTempFile> {
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(toml::to_string(&Contents { version: VERSION, pools })?.as_bytes())?;
    Ok(file)
}
