//! Spreads independent simulations over the cores.

use std::collections::BTreeMap;

use parking_lot::Mutex;

/// The results are in the order of `jobs`.
pub fn map<Job: Sync, T: Send>(jobs: &[Job], work: impl Fn(&Job) -> T + Sync) -> Vec<T> {
    let pending = Mutex::new(jobs.iter().enumerate());
    let finished = Mutex::new(BTreeMap::new());
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from).min(jobs.len()) {
            scope.spawn(|| {
                while let Some((index, job)) = { pending.lock().next() } {
                    let result = work(job);
                    finished.lock().insert(index, result);
                }
            });
        }
    });
    finished.into_inner().into_values().collect()
}
