//! What a trainer asks of SGLang's router: `/workers`, and commands for every worker. Both listeners serve these.

use std::net::IpAddr;

use http::request::Parts;
use http::{Method, StatusCode};
use serde_json::{Value, json};

use super::workers;
use crate::config::PoolConfig;
use crate::control::{Gateway, ServedPool, broadcast};
use crate::engine::command::{Action, Command};
use crate::error::{Refusal, excerpt};

/// Who is calling, once the listener has let the call in.
#[derive(Clone, Copy)]
pub enum Caller {
    Admin,
    /// It reaches only the pools whose `trainers` have its address.
    Trainer(IpAddr),
}

impl Caller {
    pub fn may_control(self, pool: &PoolConfig) -> bool {
        match self {
            Self::Admin => true,
            Self::Trainer(address) => pool.trainers.iter().any(|network| network.contains(address)),
        }
    }
}

/// `?pool=` narrows any call to one pool.
pub async fn answer(
    gateway: &Gateway,
    caller: Caller,
    head: &Parts,
    body: &[u8],
) -> Result<(StatusCode, Value), Refusal> {
    let snapshot = gateway.snapshot.load_full();
    let parameter = |name| {
        let mut query = url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
        query.find(|(key, _)| key == name).map(|(_, value)| value)
    };
    let named = parameter("pool");
    let which = named.as_ref().map(|name| format!(" named `{}`", excerpt(name))).unwrap_or_default();
    let stated = |served: &ServedPool| &snapshot.settings.config.pools[&*served.pool.name];
    let mut pools = Vec::from_iter(snapshot.pools.iter().map(|served| &**served));
    pools.retain(|it| caller.may_control(stated(it)) && named.as_deref().is_none_or(|name| name == &*it.pool.name));

    let Some(action) = Action::at(head.uri.path()) else {
        pools.retain(|served| stated(served).registration);
        if pools.is_empty() {
            return Err(Refusal::not_found("registration_off", format!("No pool{which} has `registration = true`.")));
        }
        // The router answers 202 to a change.
        let status = if head.method == Method::GET { StatusCode::OK } else { StatusCode::ACCEPTED };
        return Ok((status, workers::answer(gateway, &pools, head, body).await?));
    };
    if head.method != Method::POST {
        let message = format!("{} takes POST.", action.path());
        return Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message));
    }
    let served = match pools[..] {
        [served] => served,
        [] => return Err(Refusal::not_found("pool_not_found", format!("There is no pool{which} for this call."))),
        _ => return Err(Refusal::invalid("There are several pools; name one with `?pool=`.")),
    };
    let command = Command::parse(action, body, parameter("timeout").as_deref())?;
    Ok(report(served, action, &broadcast(gateway, served, &command).await))
}

/// Has the shape of the router's answer to a flush.
fn report(ServedPool { pool, .. }: &ServedPool, action: Action, results: &[Result<(), String>]) -> (StatusCode, Value) {
    let mut successful = Vec::new();
    let mut failed = Vec::new();
    for (worker, result) in pool.workers.iter().zip(results) {
        match result {
            Ok(()) => successful.push(worker.url()),
            Err(cause) => failed.push(json!({"worker": worker.url(), "error": cause})),
        }
    }
    let (status, word) = match (successful.len(), failed.len()) {
        (_, 0) => (StatusCode::OK, "success"),
        (0, _) => (StatusCode::BAD_GATEWAY, "failure"),
        _ => (StatusCode::PARTIAL_CONTENT, "partial_success"),
    };
    let total = results.len();
    let message = format!("{} succeeded on {} of {total} workers", action.path(), successful.len());
    // A trainer may abort thousands of requests one by one.
    let level = if action == Action::Abort { log::Level::Debug } else { log::Level::Info };
    log::log!(level, "pool {}: {message}", pool.name);
    let mut body =
        json!({"status": word, "message": message, "total_workers": total, "successful": successful, "failed": failed});
    if action == Action::Flush {
        body["workers_flushed"] = successful.len().into();
        body["total_http_workers"] = total.into();
    }
    (status, body)
}
