//! Keeps the snapshot current.
//!
//! `watch` notices an edit, `source` loads it, and `publisher` makes the next `snapshot` of it. The publisher also
//! takes workers from `discovery` and the `registry`, and what each is and how it fares from its `monitor`.

mod discovery;
mod gateway;
mod monitor;
mod probe;
mod publisher;
mod queue;
pub mod readings;
mod registry;
mod retry_budget;
mod settings;
mod snapshot;
mod source;
mod tls;
mod watch;

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinHandle;

pub use gateway::{Gateway, Reloads};
pub use settings::{ADMIN_TOKEN_VARIABLE, Settings, Tenant};
pub use snapshot::{ServedPool, Snapshot};
pub use source::ConfigSource;
pub use watch::Reread;

use self::publisher::Publisher;
use self::registry::Registry;
use crate::config::Files;

/// Publishes the first snapshot and starts the tasks that renew it. The handle ends only if they have failed.
pub fn start(source: ConfigSource, files: Files, settings: Settings) -> Result<(Arc<Gateway>, Reread, JoinHandle<()>)> {
    let (settings, changed) = (Arc::new(settings), Arc::new(Notify::new()));
    let registry = Registry::open(changed.clone())?;
    let gateway = Arc::new(Gateway::new(Snapshot::new(settings.clone(), Vec::new()), registry));
    let (loaded, versions) = mpsc::unbounded_channel();
    let renewal = tokio::spawn(Publisher::new(gateway.clone(), settings.clone(), changed).run(versions));
    Ok((gateway, watch::spawn(source, files, settings, loaded)?, renewal))
}
