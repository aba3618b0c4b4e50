//! The files by which the day's counts outlast a restart. Each process writes its own, so that the two of an upgrade
//! never overwrite each other.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tempfile::NamedTempFile;
use twox_hash::XxHash3_64;

use super::record::Record;
use crate::control::{Gateway, STATE_FOLDER_VARIABLE, Snapshot};
use crate::quota;
use crate::server::farewell::Farewell;

/// The most that a crash loses.
const SAVE_INTERVAL: Duration = Duration::from_secs(1);

/// The gateway's state folder has the files. Without one the user's has them, apart for each config.
pub fn folder(config: Option<&Path>) -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(state) = variable(STATE_FOLDER_VARIABLE) {
        return Some(state.join("quotas"));
    }
    let state = variable("XDG_STATE_HOME").or_else(|| Some(std::env::home_dir()?.join(".local/state")))?;
    // Links are not followed, since a mounted config's target changes with each edit.
    let config = std::path::absolute(config?).ok()?;
    Some(state.join(format!("shunter/quotas-{:016x}", XxHash3_64::oneshot(config.as_os_str().as_encoded_bytes()))))
}

/// Enters what the files hold, and removes those in which nothing counts any more.
pub fn load(folder: &Path, gateway: &Gateway) {
    let paths = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    for path in paths.filter(|path| path.extension().is_some_and(|extension| extension == "json")) {
        match std::fs::read(&path).map_err(Into::into).and_then(|line| Record::parse(&line)) {
            Ok(record) if record.tallies.iter().all(|(_, tally)| tally.is_spent(quota::now())) => {
                _ = std::fs::remove_file(path);
            }
            Ok(record) => record.merge_into(gateway),
            Err(error) => log::error!("the tenants' counts in {} are left out: {error}", path.display()),
        }
    }
}

/// Saves this process's tallies whenever they have changed, while a tenant has a limit for the day.
pub async fn keep_saved((gateway, folder, farewell): (Arc<Gateway>, Option<PathBuf>, Farewell)) {
    let name = format!("{:016x}.json", fastrand::u64(..));
    let mut saved = Record::new(Vec::new()).to_line();
    let mut has_failed = false;
    let mut is_last = false;
    while !is_last {
        let due = async {
            gateway.wait_until(has_daily_limit).await;
            tokio::time::sleep(SAVE_INTERVAL).await;
        };
        tokio::select! {
            () = due => {}
            () = farewell.begun() => is_last = true,
        }
        let line = own_tallies(&gateway).to_line();
        if line == saved || !has_daily_limit(&gateway.snapshot.load()) {
            continue;
        }
        let outcome = save(folder.clone(), name.clone(), line.clone()).await;
        match &outcome {
            Ok(()) => saved = line,
            Err(_) if has_failed => {}
            Err(error) => {
                log::error!("cannot save the day's counts; set {STATE_FOLDER_VARIABLE} to a writable folder: {error:#}")
            }
        }
        has_failed = outcome.is_err();
    }
}

fn has_daily_limit(snapshot: &Snapshot) -> bool {
    snapshot.settings.config.tenants.values().any(|tenant| tenant.tokens_per_day.is_some())
}

fn own_tallies(gateway: &Gateway) -> Record {
    let quotas = gateway.limited_quotas();
    let tallies = quotas.iter().filter_map(|it| Some((it.tenant.clone(), it.ledger.lock().own(quota::now())?.clone())));
    Record::new(tallies.collect())
}

/// By rename, so that a crash leaves the old contents or the new.
async fn save(folder: Option<PathBuf>, name: String, line: Vec<u8>) -> Result<()> {
    let folder = folder.context("this user has no home folder")?;
    let shown = folder.display().to_string();
    let write = move || -> Result<()> {
        std::fs::create_dir_all(&folder)?;
        let mut draft = NamedTempFile::new_in(&folder)?;
        draft.write_all(&line)?;
        draft.as_file().sync_all()?;
        draft.persist(folder.join(name))?;
        Ok(())
    };
    tokio::task::spawn_blocking(write).await?.context(shown)
}
