//! Keeps the snapshot current.
//!
//! `watch` notices an edit, `source` loads it, and `publisher` makes the next `snapshot` of it. The publisher also
//! takes workers from `discovery` and the `registry`, and what each is and how it fares from its `monitor`.

mod broadcast;
mod checker;
mod client;
mod discovery;
mod failures;
mod gateway;
mod hook;
mod listeners;
mod lookup;
mod monitor;
mod names;
mod own_address;
mod prober;
mod publisher;
mod queue;
mod rate_limit;
mod registry;
mod retry_budget;
mod self_test;
mod settings;
mod snapshot;
mod source;
mod tenants;
mod tls;
mod unserved;
mod warnings;
mod watch;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinHandle;

pub use broadcast::{broadcast, is_trainer_route};
pub use client::ControlRequest;
pub use gateway::{Gateway, Reloads};
pub use names::{Destination, PublicModel};
pub use registry::STATE_FOLDER_VARIABLE;
pub use settings::{ADMIN_TOKEN_VARIABLE, Settings};
pub use snapshot::{Metering, ServedPool, Snapshot, unknown_model};
pub use source::ConfigSource;
pub use tenants::{LimitStatus, Tenant, TenantStatus};
pub use unserved::Offers;
pub use warnings::policy_warnings;
pub use watch::Reread;

use self::publisher::Publisher;
use self::registry::Registry;
use crate::config::Files;
use crate::supervise::supervise;

/// The parser of vLLM's metrics, under the path by which it is fuzzed.
pub mod readings {
    pub use crate::engine::vllm::load::parse as vllm;
}

/// Publishes the first snapshot and starts the tasks that renew it. The handle ends only if they have failed.
pub fn start(
    source: ConfigSource,
    files: Files,
    settings: Settings,
    listen: SocketAddr,
) -> Result<(Arc<Gateway>, Reread, JoinHandle<()>)> {
    let settings = Arc::new(settings);
    let changed = Arc::new(Notify::new());
    let registry = Registry::open(changed.clone())?;
    let gateway = Arc::new(Gateway::new(Snapshot::new(settings.clone(), Vec::new()), registry, listen));
    let save = |gateway: Arc<Gateway>| async move { gateway.registry.keep_saved().await };
    supervise("saving the registered workers", gateway.clone(), save).detach();
    let (loaded, versions) = mpsc::unbounded_channel();
    let renewal = tokio::spawn(Publisher::new(gateway.clone(), settings.clone(), changed).run(versions));
    Ok((gateway, watch::spawn(source, files, settings, loaded)?, renewal))
}
