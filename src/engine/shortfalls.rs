//! What a worker's release cannot do of what its pool would ask, in words for the log and the status.

use super::version::Version;
use super::{sglang, vllm};
use crate::config::{Config, Connector, Engine, PoolConfig, Role, RouteCapabilities};
use crate::fleet::{Status, Worker};

pub fn shortfalls(worker: &Worker, pool: &PoolConfig, config: &Config) -> Vec<String> {
    let is_split = worker.role != Role::Regular;
    let (name, oldest) = match worker.engine {
        _ if worker.status != Status::Up => return Vec::new(),
        Engine::Sglang => ("SGLang", sglang::version::OLDEST),
        Engine::Vllm => ("vLLM", vllm::version::OLDEST),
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
    if config.tenants.len() > 1 {
        found.extend(on_routes("keep tenants' caches apart", |route| route.salt_field.is_none()));
    }
    let version = worker.version.as_deref().unwrap_or("of an unknown version");
    found.iter().map(|shortfall| format!("{name} {version} {shortfall}")).collect()
}
