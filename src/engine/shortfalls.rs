//! What a worker's release cannot do of what its pool would ask, in words for the log, the status and clients.

use super::version::Version;
use super::{sglang, vllm};
use crate::config::{Config, Connector, Engine, PoolConfig, Role, RouteCapabilities};
use crate::error::Refusal;
use crate::fleet::{Status, Target, Worker};
use crate::request::Request;

pub fn shortfalls(worker: &Worker, pool: &PoolConfig, config: &Config) -> Vec<String> {
    let is_split = worker.role != Role::Regular;
    let oldest = match worker.engine {
        _ if worker.status != Status::Up => return Vec::new(),
        Engine::Sglang => sglang::version::OLDEST,
        Engine::Vllm => vllm::version::OLDEST,
        Engine::Openai if is_split => {
            return vec!["its engine is unknown, and so is how it splits prefill and decode; set `engine`".into()];
        }
        Engine::Openai => return Vec::new(),
    };
    let capabilities = &worker.capabilities;
    let on_routes = |what: &str, lacks: fn(RouteCapabilities) -> bool| {
        let paths: Vec<_> = capabilities.routes().filter(|(_, route)| lacks(*route)).map(|(path, _)| path).collect();
        (!paths.is_empty()).then(|| format!("cannot {what} on {}", paths.join(", ")))
    };

    let mut found = Vec::new();
    if Version::of(worker.version.as_deref()) < oldest {
        found.push(format!("is older than {oldest}, the oldest that is supported"));
    }
    if worker.dp_size > 1 {
        found.extend(on_routes("be told a rank", |route| route.rank.is_none()));
    }
    if is_split {
        found.extend(on_routes("split prefill and decode", |route| !route.splits));
    }
    if worker.role == Role::Decode && worker.dp_size > 1 && !capabilities.ranks_legs_apart {
        found.push("cannot be told a decode rank apart from prefill's".into());
    }
    if is_split && pool.connector == Some(Connector::Mooncake) && !capabilities.takes_transfer_id {
        found.push("cannot hand over its cache by Mooncake".into());
    }
    if config.separates_caches() {
        found.extend(on_routes("keep tenants' caches apart", |route| route.salt_field.is_none()));
    }
    found.iter().map(|shortfall| format!("{} {shortfall}", release(worker))).collect()
}

/// Refuses a request that these targets would serve otherwise than it asks, or never answer.
pub(super) fn check(
    request: &Request,
    connector: Connector,
    prefill: Option<&Target>,
    main: &Target,
) -> Result<(), Refusal> {
    let path = request.route.path;
    let refuse = |worker, what: &str| {
        let message = format!("{} cannot {what}.", release(worker));
        Err(Refusal { code: "unsupported_by_engine", ..Refusal::invalid(message) })
    };
    let route = |worker: &Worker| worker.capabilities.route(path);
    let ignores_rank = |worker: &Worker| worker.dp_size > 1 && route(worker).is_some_and(|route| route.rank.is_none());
    let workers = || prefill.into_iter().chain([main]).map(|target| &*target.worker);

    let worker = &*main.worker;
    if request.rank.is_some() && request.route.generates() {
        if ignores_rank(worker) {
            return refuse(worker, &format!("be told a rank on {path}; upgrade it, or name no rank"));
        }
        if worker.role == Role::Decode && worker.dp_size > 1 && !worker.capabilities.ranks_legs_apart {
            return refuse(worker, "be told a decode rank apart from prefill's; upgrade it, or name no rank");
        }
    }
    if request.needs_salt
        && let Some(worker) = workers().find(|worker| route(worker).is_some_and(|route| route.salt_field.is_none()))
    {
        let remedy = "upgrade it, or give all tenants one `cache_group`";
        return refuse(worker, &format!("keep tenants' caches apart on {path}; {remedy}"));
    }
    if let Some(Target { worker: prefill, .. }) = prefill
        && (prefill.engine, connector) == (Engine::Vllm, Connector::Mooncake)
    {
        if let Some(worker) = workers().find(|worker| !worker.capabilities.takes_transfer_id) {
            return refuse(worker, "hand over its cache by Mooncake; upgrade it, or use NIXL");
        }
        // Decode would ask one rank for a cache that another has computed.
        if ignores_rank(prefill) {
            return refuse(prefill, &format!("be told a rank on {path}, which Mooncake needs; upgrade it"));
        }
    }
    Ok(())
}

fn release(worker: &Worker) -> String {
    let name = match worker.engine {
        Engine::Sglang => "SGLang",
        Engine::Vllm => "vLLM",
        Engine::Openai => "An engine",
    };
    format!("{name} {}", worker.version.as_deref().unwrap_or("of an unknown version"))
}
