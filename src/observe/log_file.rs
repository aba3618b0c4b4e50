//! The files that get a line of JSON for each request.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::config::{ConfigError, Files};

const STDOUT: &str = "-";

pub fn locate(key: &str, stated: &Path, files: &Files) -> Result<PathBuf, ConfigError> {
    let path = if stated == STDOUT { stated.into() } else { files.locate(stated) };
    match path.with_file_name(".").is_dir() && !path.is_dir() {
        true => Ok(path),
        false => {
            let message = format!("{} is not a file in a folder that exists", path.display());
            Err(ConfigError::new(&["telemetry", key], message))
        }
    }
}

/// The file is opened anew for each batch, so rotating it takes no signal.
pub async fn append(path: Arc<PathBuf>, batch: Vec<impl Serialize + Send + 'static>) -> Result<()> {
    let write = move || {
        let mut lines = Vec::new();
        for entry in batch {
            serde_json::to_writer(&mut lines, &entry)?;
            lines.push(b'\n');
        }
        let written = match **path == *STDOUT {
            true => std::io::stdout().write_all(&lines),
            false => File::options().append(true).create(true).open(&*path).and_then(|mut file| file.write_all(&lines)),
        };
        written.with_context(|| format!("cannot write {}", path.display()))
    };
    tokio::task::spawn_blocking(write).await?
}
