//! Tries a script on made-up requests before any real one depends on it.

use std::num::NonZeroU16;
use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue};
use serde_json::{Value, json};

use super::pool::{Pool, PoolState};
use crate::config::{Config, Engine, PoolConfig, Role, WorkerConfig};
use crate::error::Diagnostic;
use crate::fleet::{Target, Worker};
use crate::policy::{Conditions, Hook, HookStop, Policy, RoutingRequest};
use crate::request::{RANK_HEADER, Request, route};

/// The first is bare, and the others have all that the script reads.
const SAMPLES: usize = 3;

/// Fails only if the script fails on every sample, since it may rightly count on what the real clients send and on
/// what the real workers turn out to be.
pub fn try_out(policy: &Arc<Policy>, config: &Config, stated: &PoolConfig) -> Result<(), Diagnostic> {
    if let Some(hook) = &policy.request_hook {
        try_hook(hook, config)?;
    }
    let errors = errors(policy, config, stated);
    if errors.contains(&None) { Ok(()) } else { errors.into_iter().flatten().next().map_or(Ok(()), Err) }
}

/// Fails only if the hook fails on every sample.
pub fn try_hook(hook: &Hook, config: &Config) -> Result<(), Diagnostic> {
    match hook_errors(hook, config) {
        [Some(first), Some(_), Some(_)] => Err(first),
        _ => Ok(()),
    }
}

/// What is likely to go wrong in a script that `try_out` lets pass.
pub fn weaknesses(policy: &Arc<Policy>, config: &Config, stated: &PoolConfig) -> Vec<Diagnostic> {
    let of_hook = policy.request_hook.iter().flat_map(|hook| hook_weaknesses(hook, config));
    let mut found =
        Vec::from_iter(on_bare_request(&errors(policy, config, stated)).into_iter().chain(policy.pitfalls()));
    for weakness in of_hook {
        found.extend((!found.contains(&weakness)).then_some(weakness));
    }
    found
}

pub fn hook_weaknesses(hook: &Hook, config: &Config) -> Vec<Diagnostic> {
    on_bare_request(&hook_errors(hook, config)).into_iter().chain(hook.pitfalls()).collect()
}

/// The error that a script has for a request with nothing optional, but not for one with all that it reads.
fn on_bare_request(errors: &[Option<Diagnostic>]) -> Option<Diagnostic> {
    let [Some(error), filled @ ..] = errors.get(..SAMPLES)? else { return None };
    let message = format!(
        "{}; this fails for a request that lacks the header or field, so give a default with `??`",
        error.message
    );
    filled.contains(&None).then(|| Diagnostic { message, ..error.clone() })
}

/// The script's error for each sample, before each kind of fleet that the pool may turn out to be.
fn errors(policy: &Arc<Policy>, config: &Config, stated: &PoolConfig) -> Vec<Option<Diagnostic>> {
    let states_roles = stated.workers.iter().any(|worker| worker.role.is_some());
    let role_sets = [[Role::Regular; 2], [Role::Prefill, Role::Decode]];
    let names = [Vec::from_iter(policy.literals("field")), Vec::from_iter(policy.literals("header"))];
    let mut errors = Vec::new();
    for roles in &role_sets[..if states_roles { 1 } else { 2 }] {
        let pool = Pool::new("trial", (config, stated), policy.clone(), workers(stated, *roles), PoolState::default());
        let main = pool.targets.iter().find(|target| target.worker.role != Role::Prefill);
        for request in samples(&names, main.map_or(0, Target::rank), config) {
            let routing = RoutingRequest { side: None, ..pool.routing(Arc::new(request), 0.0) };
            if let Ok(picks) = pool.consult(&routing, &Conditions::default(), 0.0) {
                errors.push(picks.iter().find_map(|picked| picked.error.clone()));
            }
        }
        if errors.contains(&None) {
            break;
        }
    }
    errors
}

fn hook_errors(hook: &Hook, config: &Config) -> [Option<Diagnostic>; SAMPLES] {
    let names = [Vec::from_iter(hook.literals("field")), Vec::from_iter(hook.literals("header"))];
    samples(&names, 0, config).map(|request| match hook.run(request, None).result {
        Err(HookStop::Failed(error)) => Some(error),
        Ok(()) | Err(HookStop::Rejected(_)) => None,
    })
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
fn samples(names: &[Vec<&str>; 2], rank: i64, config: &Config) -> [Request; SAMPLES] {
    [None, Some(json!(1)), Some(json!("1"))].map(|filler| sample(names, rank, config, filler))
}

/// A bare chat, or one that has `filler` in all that is optional.
fn sample([fields, header_names]: &[Vec<&str>; 2], rank: i64, config: &Config, filler: Option<Value>) -> Request {
    let mut body = json!({"model": "m", "messages": [{"role": "user", "content": "Hello"}]});
    let mut headers = HeaderMap::new();
    // Where there are tenants, every request has one.
    let mut tenant = config.tenants.keys().next().map(|name| name.as_str().into());
    if let Some(filler) = filler {
        for name in fields.iter().copied().chain(["max_tokens", "session_id"]) {
            body.as_object_mut().and_then(|fields| fields.insert(name.into(), filler.clone()));
        }
        body["model"] = "m".into();
        let names = header_names.iter().filter_map(|name| HeaderName::try_from(*name).ok());
        headers.extend(names.chain([HeaderName::from_static("x-session-id")]).map(|name| (name, HeaderValue::from(1))));
        headers.insert(RANK_HEADER, rank.into());
        tenant.get_or_insert_with(|| "tenant".into());
    }
    Request::parse(route::CHAT, headers, body.to_string().into(), tenant).expect("a valid request")
}
