//! Makes a worker of each rank of a server that has a listener for each.

use std::collections::HashSet;
use std::sync::Arc;

use crate::config::WorkerConfig;
use crate::fleet::Worker;

/// The listeners that `workers` name and that are not among them. Each has the settings of the worker that named it.
pub fn siblings(workers: &[Arc<Worker>]) -> Vec<WorkerConfig> {
    let mut known = HashSet::new();
    for worker in workers {
        known.insert(&worker.config.url);
        // The config may spell a listener's address otherwise than its server does.
        known.extend(worker.listeners.get(&worker.first_engine_rank));
    }
    let mut siblings = Vec::new();
    for worker in workers {
        for (rank, url) in worker.listeners.iter().filter(|(_, url)| known.insert(*url)) {
            let renumber = |stated: u32| stated.saturating_add(*rank).saturating_sub(worker.first_engine_rank);
            let dp_start_rank = worker.config.dp_start_rank.map(renumber);
            siblings.push(WorkerConfig { url: url.clone(), dp_size: None, dp_start_rank, ..worker.config.clone() });
        }
    }
    siblings
}
