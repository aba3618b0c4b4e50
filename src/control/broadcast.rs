//! Gives a trainer's command to every worker of a pool.

use std::time::Duration;

use futures::{StreamExt, stream};
use http::Method;

use super::client::ControlRequest;
use super::gateway::Gateway;
use super::snapshot::{ServedPool, Snapshot};
use crate::engine::call;
use crate::engine::command::{Action, Command};
use crate::engine::pages::Page;
use crate::fleet::{Status, Worker};
use crate::upstream;

const ASKED_AT_ONCE: usize = 256;
/// A pause ends only when the worker's requests have.
const TIMEOUT: Duration = Duration::from_secs(120);
/// How long workers that have been told to continue get to pass a check.
const RETURN_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ANSWER: usize = 1 << 20;

pub fn is_trainer_route(path: &str) -> bool {
    path == "/workers" || path.starts_with("/workers/") || Action::at(path).is_some()
}

/// Gives each worker's result, in the pool's order. Workers that are down are told too, as a paused one counts as down.
pub async fn broadcast(gateway: &Gateway, served: &ServedPool, command: &Command) -> Vec<Result<(), String>> {
    let admin_key = gateway.snapshot.load().settings.admin_keys.get(&*served.pool.name).cloned();
    let key = admin_key.as_deref().or(served.key.as_deref());
    let calls = Vec::from_iter(served.pool.workers.iter().map(|worker| tell(served, worker, key, command)));
    let results: Vec<_> = stream::iter(calls).buffered(ASKED_AT_ONCE).collect().await;
    if command.action == Action::Continue {
        // The trainer's next request must find them up.
        let continued = served.pool.workers.iter().zip(&results).filter(|(_, result)| result.is_ok());
        let urls = Vec::from_iter(continued.map(|(worker, _)| worker.url()));
        let are_back = |snapshot: &Snapshot| {
            let Some(served) = snapshot.pool(&served.pool.name) else { return true };
            urls.iter().flat_map(|url| served.pool.targets_of(url)).all(|target| target.worker.status == Status::Up)
        };
        _ = tokio::time::timeout(RETURN_TIMEOUT, gateway.wait_until(are_back)).await;
    }
    results
}

async fn tell(served: &ServedPool, worker: &Worker, key: Option<&str>, command: &Command) -> Result<(), String> {
    let call = call::of(worker.engine, command)?;
    let exchange = async {
        let request = ControlRequest::new(Method::POST, &call.target).bearer(key);
        let mut reply = request.body(call.body.as_bytes()).send(&worker.endpoint, &served.dialer).await?;
        Ok::<_, upstream::Error>(Page { status: reply.status, body: reply.collect(MAX_ANSWER).await? })
    };
    let timeout = TIMEOUT + Duration::from_secs_f64(command.timeout.unwrap_or(0.0));
    let answer = tokio::time::timeout(timeout, exchange).await.map_err(|_| "no answer in time")?;
    if let Some(cause) = call::failure(worker.engine, &answer.map_err(|error| error.to_string())?) {
        return Err(cause);
    }
    if call.empties_cache {
        for target in served.pool.targets_of(worker.url()) {
            served.pool.state.fleet.forget_prefixes(target.slot);
        }
    }
    Ok(())
}
