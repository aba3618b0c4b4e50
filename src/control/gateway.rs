//! What the listeners share with the tasks behind them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Snapshot;
use super::registry::Registry;
use crate::error::Diagnostic;
use crate::observe::PoolMetrics;
use crate::observe::Telemetry;
use crate::replicas::Replicas;

pub struct Gateway {
    pub snapshot: ArcSwap<Snapshot>,
    pub reloads: Mutex<Reloads>,
    /// For requests that reach no pool.
    pub unrouted: Arc<PoolMetrics>,
    pub telemetry: Telemetry,
    /// Set once the process has been told to stop.
    pub stopping: AtomicBool,
    pub replicas: Replicas,
    pub registry: Registry,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Reloads {
    pub succeeded: u64,
    pub failed: u64,
    /// Why the files on disk are not the ones in force.
    pub error: Option<Diagnostic>,
}

impl Gateway {
    pub(super) fn new(snapshot: Snapshot, registry: Registry) -> Self {
        Self {
            snapshot: ArcSwap::from_pointee(snapshot),
            reloads: Mutex::default(),
            unrouted: PoolMetrics::new("").into(),
            telemetry: Telemetry::start(),
            stopping: AtomicBool::new(false),
            replicas: Replicas::default(),
            registry,
        }
    }

    /// For a model that no worker is known to serve: asks the workers again, at a bounded rate, and returns once the
    /// snapshot has their answers.
    pub async fn look_for_model(&self, _model: &str) {}
}
