//! Notices that the config's files have changed, however they were saved, and loads them once they are still.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::mpsc::UnboundedSender;

use super::{Origin, Settings};
use crate::config::Files;
use crate::error::Diagnostic;

/// Long enough for an editor or a copy to finish writing.
const SETTLE: Duration = Duration::from_millis(100);
/// For file systems that send no events, such as NFS.
const POLL: Duration = Duration::from_secs(2);

pub type Loaded = Result<Arc<Settings>, Diagnostic>;

/// Starts a thread that sends each new version, good or bad. Calling the result makes it look at once, and try a
/// refused version again, since the cause may have lain outside its files.
pub fn spawn(
    origin: Origin,
    mut files: Files,
    mut running: Arc<Settings>,
    versions: UnboundedSender<Loaded>,
) -> std::io::Result<impl Fn() + Send + use<>> {
    let ((nudge, nudges), is_asked) = (mpsc::sync_channel(1), Arc::new(AtomicBool::new(false)));
    let watcher = |kinds| {
        let (nudge, config) = (nudge.clone(), notify::Config::default().with_event_kinds(kinds));
        let watcher = RecommendedWatcher::new(move |_| _ = nudge.try_send(()), config);
        watcher.inspect_err(|error| log::warn!("cannot watch files, so they are polled: {error}")).ok()
    };
    let names = watcher(EventKindMask::CREATE | EventKindMask::REMOVE | EventKindMask::MODIFY_NAME);
    let contents = watcher(EventKindMask::MODIFY_DATA | EventKindMask::MODIFY_META);
    let (mut watch, mut was_refused) = (Watch { names, contents, nudges, is_asked: is_asked.clone() }, false);
    std::thread::Builder::new().name("reload".into()).spawn(move || {
        loop {
            watch.wait_for_change(&files, was_refused);
            let (read, loaded) = origin.load(Some(&running));
            (files, was_refused) = (read, loaded.is_err());
            _ = versions.send(loaded.map(Arc::new).inspect(|settings| running = settings.clone()));
        }
    })?;
    Ok(move || {
        is_asked.store(true, Ordering::Relaxed);
        _ = nudge.try_send(());
    })
}

/// Folders are watched for their names alone, so that a log that grows beside the config wakes nobody.
struct Watch {
    names: Option<RecommendedWatcher>,
    contents: Option<RecommendedWatcher>,
    nudges: Receiver<()>,
    is_asked: Arc<AtomicBool>,
}

impl Watch {
    /// Events only say when to look. What counts is content, so a touch is no reload and no way of saving is missed.
    fn wait_for_change(&mut self, loaded: &Files, was_refused: bool) {
        loop {
            let retries = self.is_asked.swap(false, Ordering::Relaxed) && was_refused;
            self.follow(loaded);
            let seen = loaded.reread();
            std::thread::sleep(SETTLE);
            if seen == *loaded && !retries {
                _ = self.nudges.recv_timeout(POLL);
            } else if seen == loaded.reread() {
                return;
            }
        }
    }

    /// Saving often replaces a file or repoints a symlink, so this is done before each look.
    fn follow(&mut self, files: &Files) {
        let (Some(names), Some(contents)) = (&mut self.names, &mut self.contents) else { return };
        // What is missing is left to the polling.
        for path in files.paths() {
            _ = contents.watch(path, RecursiveMode::NonRecursive);
            let places = [std::path::absolute(path), path.canonicalize()];
            for folder in places.iter().flatten().filter_map(|place| place.parent()) {
                _ = names.watch(folder, RecursiveMode::NonRecursive);
            }
        }
    }
}
