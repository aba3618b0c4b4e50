//! Reads the files that a config is made of, and remembers them so that a change can be noticed.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::error::Diagnostic;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Files {
    /// Where relative paths start.
    base: PathBuf,
    /// What each read gave, a failure included: a missing file that appears is a change too.
    seen: BTreeMap<PathBuf, Result<String, String>>,
}

impl Files {
    pub fn beside(file: &Path) -> Self {
        Self { base: file.parent().unwrap_or(file).into(), seen: BTreeMap::new() }
    }

    pub fn locate(&self, path: impl AsRef<Path>) -> PathBuf {
        self.base.join(path)
    }

    pub fn read(&mut self, path: impl AsRef<Path>) -> Result<String, Diagnostic> {
        let path = self.locate(path);
        let content = self.seen.entry(path.clone()).or_insert_with(|| read(&path));
        content.clone().map_err(|error| Diagnostic::new(path.display(), error))
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.seen.keys().map(PathBuf::as_path)
    }

    /// The same files as they are now.
    pub fn reread(&self) -> Self {
        Self { base: self.base.clone(), seen: self.paths().map(|path| (path.into(), read(path))).collect() }
    }
}

fn read(path: &Path) -> Result<String, String> {
    let text = std::fs::read_to_string(path).map_err(|error| error.to_string())?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
