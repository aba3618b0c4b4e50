//! Notices that the config's files have changed, however they were saved, and loads them once they are still.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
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

/// Starts a thread that sends each new version, good or bad. A message to the result makes it look at once.
pub fn spawn(
    origin: Origin,
    mut files: Files,
    mut running: Arc<Settings>,
    versions: UnboundedSender<Loaded>,
) -> std::io::Result<SyncSender<()>> {
    let (nudge, nudges) = mpsc::sync_channel(1);
    let watcher = |kinds| {
        let (nudge, config) = (nudge.clone(), notify::Config::default().with_event_kinds(kinds));
        let watcher = RecommendedWatcher::new(move |_| _ = nudge.try_send(()), config);
        watcher.inspect_err(|error| log::warn!("cannot watch files, so they are polled: {error}")).ok()
    };
    let names = watcher(EventKindMask::CREATE | EventKindMask::REMOVE | EventKindMask::MODIFY_NAME);
    let contents = watcher(EventKindMask::MODIFY_DATA | EventKindMask::MODIFY_META);
    let mut watch = Watch { names, contents, nudges };
    std::thread::Builder::new().name("reload".into()).spawn(move || {
        loop {
            watch.wait_for_change(&files);
            let (read, loaded) = origin.load(Some(&running));
            files = read;
            _ = versions.send(loaded.map(Arc::new).inspect(|settings| running = settings.clone()));
        }
    })?;
    Ok(nudge)
}

/// Folders are watched for their names alone, so that a log that grows beside the config wakes nobody.
struct Watch {
    names: Option<RecommendedWatcher>,
    contents: Option<RecommendedWatcher>,
    nudges: Receiver<()>,
}

impl Watch {
    /// Events only say when to look. What counts is content, so a touch is no reload and no way of saving is missed.
    fn wait_for_change(&mut self, loaded: &Files) {
        loop {
            self.follow(loaded);
            let seen = loaded.reread();
            std::thread::sleep(SETTLE);
            if seen == *loaded {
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
