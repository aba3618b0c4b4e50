//! Tries a script on made-up requests before any real one depends on it.

use std::num::NonZeroU16;
use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue};
use serde_json::{Value, json};

use super::pool::{Pool, PoolState};
use crate::config::{Config, Engine, PoolConfig, Role, WorkerConfig};
use crate::error::Diagnostic;
use crate::fleet::{Target, Worker};
use crate::policy::{Conditions, Hook, HookStop, Policy};
use crate::request::{RANK_HEADER, Request, route};

/// Fails only if the script fails on every sample, since it may rightly count on what the real clients send and on
/// what the real workers turn out to be.
pub fn try_out(policy: &Arc<Policy>, config: &Config, stated: &PoolConfig) -> Result<(), Diagnostic> {
    if let Some(hook) = &policy.request_hook {
        try_hook(hook, config)?;
    }
    let states_roles = stated.workers.iter().any(|worker| worker.role.is_some());
    let role_sets = [[Role::Regular; 2], [Role::Prefill, Role::Decode]];
    let mut first_error = None;
    for roles in &role_sets[..if states_roles { 1 } else { 2 }] {
        let pool = Pool::new("trial", (config, stated), policy.clone(), workers(stated, *roles), PoolState::default());
        let main = pool.targets.iter().find(|target| target.worker.role != Role::Prefill);
        let names = [Vec::from_iter(policy.literals("field")), Vec::from_iter(policy.literals("header"))];
        for request in samples(&names, main.map_or(0, Target::rank), config) {
            let routing = pool.routing(Arc::new(request), 0.0);
            let Ok(picks) = pool.consult(&routing, &Conditions::default(), 0.0) else { continue };
            match picks.iter().find_map(|picked| picked.error.clone()) {
                Some(error) => _ = first_error.get_or_insert(error),
                None => return Ok(()),
            }
        }
    }
    first_error.map_or(Ok(()), Err)
}

/// Fails only if the hook fails on every sample.
pub fn try_hook(hook: &Hook, config: &Config) -> Result<(), Diagnostic> {
    let names = [Vec::from_iter(hook.literals("field")), Vec::from_iter(hook.literals("header"))];
    let mut first_error = None;
    for request in samples(&names, 0, config) {
        match hook.run(request, None).result {
            Err(HookStop::Failed(error)) => _ = first_error.get_or_insert(error),
            Ok(()) | Err(HookStop::Rejected(_)) => return Ok(()),
        }
    }
    first_error.map_or(Ok(()), Err)
}

fn workers(stated: &PoolConfig, roles: [Role; 2]) -> Vec<Arc<Worker>> {
    let made_up = (1..=8).map(|port| WorkerConfig::new(format!("http://trial:{port}").parse().expect("a URL"), None));
    let configs = if stated.workers.is_empty() { made_up.collect() } else { stated.workers.clone() };
    let assume = |(config, role): (WorkerConfig, Role)| {
        let (role, dp_size) = (config.role.or(Some(role)), config.dp_size.or(NonZeroU16::new(8)));
        Arc::new(Worker::assumed(
            WorkerConfig { role, dp_size, drain: false, ..config },
            stated.engine.unwrap_or(Engine::Vllm),
        ))
    };
    configs.into_iter().zip(roles.into_iter().cycle()).map(assume).collect()
}

/// `names` are those of the fields and of the headers that the script reads.
fn samples(names: &[Vec<&str>; 2], rank: i64, config: &Config) -> [Request; 3] {
    [None, Some(json!(1)), Some(json!("1"))].map(|filler| sample(names, rank, config, filler))
}

/// A bare chat, or one that has `filler` in all that is optional.
fn sample([fields, header_names]: &[Vec<&str>; 2], rank: i64, config: &Config, filler: Option<Value>) -> Request {
    let mut body = json!({"model": "m", "messages": [{"role": "user", "content": "Hello"}]});
    let (mut headers, mut tenant) = (HeaderMap::new(), None);
    if let Some(filler) = filler {
        for name in fields.iter().copied().chain(["max_tokens", "session_id"]) {
            body.as_object_mut().and_then(|fields| fields.insert(name.into(), filler.clone()));
        }
        body["model"] = "m".into();
        let names = header_names.iter().filter_map(|name| HeaderName::try_from(*name).ok());
        headers.extend(names.chain([HeaderName::from_static("x-session-id")]).map(|name| (name, HeaderValue::from(1))));
        headers.insert(RANK_HEADER, rank.into());
        tenant = Some(config.tenants.keys().next().map_or("tenant", String::as_str).into());
    }
    Request::parse(route::CHAT, headers, body.to_string().into(), tenant).expect("a valid request")
}
