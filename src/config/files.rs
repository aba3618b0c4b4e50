//! Reads the files that a config is made of, and remembers them so that a change can be noticed.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::error::Diagnostic;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Files {
    /// Where relative paths start.
    base: PathBuf,
    /// What each read gave, a failure included: a missing file that appears is a change too.
    seen: BTreeMap<PathBuf, Result<String, String>>,
    /// When each file that is too large to compare was modified.
    dated: BTreeMap<PathBuf, Result<SystemTime, String>>,
    /// Whether there are no files but those in `seen`.
    is_sealed: bool,
}

impl Files {
    pub fn beside(file: &Path) -> Self {
        Self { base: file.parent().unwrap_or(file).into(), ..Self::default() }
    }

    /// Files that were read elsewhere, as `contents` gave them. Nothing is read from this machine's disk.
    pub fn sealed(contents: BTreeMap<PathBuf, String>) -> Self {
        let seen = contents.into_iter().map(|(path, text)| (path, Ok(text))).collect();
        Self { seen, is_sealed: true, ..Self::default() }
    }

    pub fn contents(&self) -> BTreeMap<PathBuf, String> {
        self.seen.iter().filter_map(|(path, content)| Some((path.clone(), content.clone().ok()?))).collect()
    }

    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        !self.is_sealed && self.locate(path).exists()
    }

    pub fn locate(&self, path: impl AsRef<Path>) -> PathBuf {
        self.base.join(path)
    }

    pub fn read(&mut self, path: impl AsRef<Path>) -> Result<String, Diagnostic> {
        let path = self.locate(path);
        let content = self.seen.entry(path.clone()).or_insert_with(|| match self.is_sealed {
            true => Err("no such file was sent".into()),
            false => read(&path),
        });
        content.clone().map_err(|error| Diagnostic::new(path.display(), error))
    }

    /// Has a file followed by its date, without reading it.
    pub fn date(&mut self, path: impl AsRef<Path>) -> Result<SystemTime, Diagnostic> {
        let path = self.locate(path);
        let date = self.dated.entry(path.clone()).or_insert_with(|| date(&path));
        date.clone().map_err(|error| Diagnostic::new(path.display(), error))
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.seen.keys().chain(self.dated.keys()).map(PathBuf::as_path)
    }

    /// The same files as they are now.
    pub fn reread(&self) -> Self {
        Self {
            base: self.base.clone(),
            is_sealed: self.is_sealed,
            seen: self.seen.keys().map(|path| (path.clone(), read(path))).collect(),
            dated: self.dated.keys().map(|path| (path.clone(), date(path))).collect(),
        }
    }
}

fn read(path: &Path) -> Result<String, String> {
    let text = std::fs::read_to_string(path).map_err(|error| error.to_string())?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

fn date(path: &Path) -> Result<SystemTime, String> {
    path.metadata().and_then(|file| file.modified()).map_err(|error| error.to_string())
}
