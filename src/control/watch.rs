//! Notices that the config's files have changed, however they were saved, and loads them once they are still.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};

use super::{Gateway, Origin, Settings};
use crate::config::Files;

/// Long enough for an editor or a copy to finish writing.
const SETTLE: Duration = Duration::from_millis(100);
/// For file systems that send no events, such as NFS.
const POLL: Duration = Duration::from_secs(2);

/// Starts a thread that passes each good version to `apply`. A message to the result makes it look at once.
pub fn spawn(
    gateway: Arc<Gateway>,
    origin: Origin,
    files: Files,
    apply: impl Fn(Arc<Settings>) + Send + 'static,
) -> std::io::Result<SyncSender<()>> {
    let (nudge, nudges) = mpsc::sync_channel(1);
    let on_event = nudge.clone();
    let config = notify::Config::default().with_event_kinds(EventKindMask::CORE);
    let watcher = RecommendedWatcher::new(move |_| _ = on_event.try_send(()), config);
    let watcher = watcher.inspect_err(|error| log::warn!("cannot watch files, so they are polled: {error}")).ok();
    let mut watch = Watch { watcher, nudges, files };
    watch.follow();
    std::thread::Builder::new().name("reload".into()).spawn(move || {
        loop {
            watch.wait_for_change();
            let (files, loaded) = origin.load(Some(&gateway.snapshot.load_full().settings));
            watch.files = files;
            watch.follow();
            match loaded {
                Ok(settings) => apply(settings.into()),
                Err(error) => gateway.reloads.lock().failed(error),
            }
        }
    })?;
    Ok(nudge)
}

struct Watch {
    watcher: Option<RecommendedWatcher>,
    nudges: Receiver<()>,
    /// As last loaded, well or not.
    files: Files,
}

impl Watch {
    /// Events only say when to look. What counts is content, so a touch is no reload and no way of saving is missed.
    fn wait_for_change(&mut self) {
        let mut last = self.files.reread();
        loop {
            if last == self.files {
                self.follow();
                _ = self.nudges.recv_timeout(POLL);
            }
            let before = self.files.reread();
            std::thread::sleep(SETTLE);
            last = self.files.reread();
            if last == before && last != self.files {
                return;
            }
        }
    }

    /// Watches folders, since saving often replaces a file, and follows symlinks to where they lead now.
    fn follow(&mut self) {
        let named = self.files.paths().filter_map(|path| std::path::absolute(path).ok());
        let real = self.files.paths().filter_map(|path| path.canonicalize().ok());
        let folders: BTreeSet<PathBuf> = named.chain(real).filter_map(|path| Some(path.parent()?.into())).collect();
        if let Some(watcher) = &mut self.watcher {
            // A folder that is missing is left to the polling.
            folders.iter().for_each(|folder| _ = watcher.watch(folder, RecursiveMode::NonRecursive));
        }
    }
}
