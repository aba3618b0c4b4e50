//! Notices that the config's files have changed, however they were saved, and loads them once they are still.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use super::settings::Settings;
use super::source::ConfigSource;
use crate::config::Files;
use crate::error::Diagnostic;

/// Long enough for an editor or a copy to finish writing.
const SETTLE: Duration = Duration::from_millis(100);
/// For file systems that send no events, such as NFS.
const POLL: Duration = Duration::from_secs(2);

/// With very many files, the pause grows to this many times what reading them takes. A read that stalls must not put
/// off the next for long, since a key may have been withdrawn.
const POLL_PER_READ: u32 = 500;
const MAX_POLL: Duration = Duration::from_secs(30);

pub type Loaded = Result<Arc<Settings>, Diagnostic>;

/// What a look at the files found. Dropping it tells those who asked for the look that it has had its effect.
pub struct Look {
    /// `None` if the files are the ones in force.
    pub loaded: Option<Loaded>,
    _askers: Vec<oneshot::Sender<()>>,
}

/// Has the files looked at now, and a refused version tried again, since the cause may have lain outside its files.
/// The result ends once they are in force or refused.
pub type Reread = Arc<dyn Fn() -> oneshot::Receiver<()> + Send + Sync>;

/// Starts a thread that sends each new version, good or bad.
pub fn spawn(
    source: ConfigSource,
    mut files: Files,
    mut running: Arc<Settings>,
    looks: UnboundedSender<Look>,
) -> std::io::Result<Reread> {
    let (nudge, nudges) = mpsc::sync_channel(1);
    let (ask, asks) = mpsc::channel();
    let watcher = |kinds| {
        let nudge = nudge.clone();
        let config = notify::Config::default().with_event_kinds(kinds);
        let watcher = RecommendedWatcher::new(move |_| _ = nudge.try_send(()), config);
        watcher.inspect_err(|error| log::warn!("cannot watch files, so they are polled: {error}")).ok()
    };
    let names = watcher(EventKindMask::CREATE | EventKindMask::REMOVE | EventKindMask::MODIFY_NAME);
    let contents = watcher(EventKindMask::MODIFY_DATA | EventKindMask::MODIFY_META);
    let mut watch = FileWatch { names, contents, nudges, asks };
    let mut was_refused = false;
    std::thread::Builder::new().name("reload".into()).spawn(move || {
        loop {
            let Wakeup { has_changed, askers } = watch.wait(&files);
            let loaded = (has_changed || was_refused).then(|| {
                let (read, loaded) = source.load(Some(&running));
                files = read;
                was_refused = loaded.is_err();
                running = Arc::new(loaded?);
                Ok(running.clone())
            });
            _ = looks.send(Look { loaded, _askers: askers });
        }
    })?;
    Ok(Arc::new(move || {
        let (asker, done) = oneshot::channel();
        _ = ask.send(asker);
        _ = nudge.try_send(());
        done
    }))
}

/// Why the watch has woken: the files have changed, or someone has asked for a look.
struct Wakeup {
    has_changed: bool,
    askers: Vec<oneshot::Sender<()>>,
}

/// Folders are watched for their names alone, so that a log that grows beside the config wakes nobody.
struct FileWatch {
    names: Option<RecommendedWatcher>,
    contents: Option<RecommendedWatcher>,
    nudges: Receiver<()>,
    asks: Receiver<oneshot::Sender<()>>,
}

impl FileWatch {
    /// Events only say when to look. What counts is content, so a touch is no reload and no way of saving is missed.
    fn wait(&mut self, loaded: &Files) -> Wakeup {
        let mut askers = Vec::new();
        let mut is_nudged = true;
        loop {
            askers.extend(self.asks.try_iter());
            if is_nudged {
                self.follow(loaded);
            }
            let started = Instant::now();
            let seen = loaded.reread();
            let poll = (POLL_PER_READ * started.elapsed()).clamp(POLL, MAX_POLL);
            let is_quiet = seen == *loaded && askers.is_empty();
            if is_nudged || !is_quiet {
                std::thread::sleep(SETTLE);
            }
            if is_quiet {
                is_nudged = self.nudges.recv_timeout(poll).is_ok();
            } else if seen == loaded.reread() {
                return Wakeup { has_changed: seen != *loaded, askers };
            }
        }
    }

    /// Saving often replaces a file or repoints a symlink, so this is done after each event.
    fn follow(&mut self, files: &Files) {
        let (Some(names), Some(contents)) = (&mut self.names, &mut self.contents) else { return };
        // What is missing is left to the polling.
        let mut folders = BTreeSet::new();
        for path in files.paths() {
            _ = contents.watch(path, RecursiveMode::NonRecursive);
            let places = [std::path::absolute(path), path.canonicalize()];
            folders.extend(places.iter().flatten().filter_map(|place| place.parent()).map(Path::to_owned));
        }
        for folder in folders {
            _ = names.watch(&folder, RecursiveMode::NonRecursive);
        }
    }
}
