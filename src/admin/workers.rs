//! The `/workers` API of SGLang's router, for the pools that set `registration`.

use std::collections::BTreeMap;

use http::request::Parts;
use http::{Method, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};
use twox_hash::XxHash3_64;

use crate::clock;
use crate::config::{Period, Role, WorkerConfig, WorkerUrl};
use crate::control::{Gateway, ServedPool};
use crate::error::{Refusal, excerpt};
use crate::fleet::Worker;

/// For a body, and for the labels that edits add up to: what is registered is copied into every snapshot.
const MAX_BYTES: usize = 16 << 10;

/// The router's other fields, such as its health check's, are ignored.
#[derive(Deserialize)]
struct Fields {
    url: Option<WorkerUrl>,
    model_id: Option<String>,
    api_key: Option<String>,
    worker_type: Option<Role>,
    bootstrap_port: Option<u16>,
    labels: Option<BTreeMap<String, String>>,
    priority: Option<u32>,
    cost: Option<f64>,
    /// These two are not the router's.
    drain: Option<bool>,
    drain_within: Option<Period>,
}

/// Serves a call for `pools`, which all take registrations.
pub async fn answer(
    gateway: &Gateway,
    pools: &[&ServedPool],
    Parts { method, uri, .. }: &Parts,
    body: &[u8],
) -> Result<Value, Refusal> {
    let id = uri.path().strip_prefix("/workers/").filter(|id| !id.is_empty());
    let (pool, url) = match (method, id) {
        (&Method::GET, None) => return Ok(list(pools)),
        (&Method::GET, Some(id)) => return find(pools, id).map(|(served, worker)| describe(served, worker)),
        (&Method::POST, None) => {
            let fields = Fields::parse(body)?;
            let url = fields.url.clone().ok_or_else(|| Refusal::invalid("A worker needs a `url`."))?;
            let served = choose(pools, fields.model_id.as_deref())?;
            let worker = fields.apply(WorkerConfig::new(url.clone(), None), served)?;
            gateway.registry.put(&served.pool.name, worker).await?;
            log::info!("pool {}: {url} is registered", served.pool.name);
            (&served.pool.name, url)
        }
        (&Method::PUT | &Method::PATCH | &Method::DELETE, Some(id)) => {
            let (served, worker) = find(pools, id)?;
            let (pool, url) = (&served.pool.name, worker.config.url.clone());
            let registered = gateway.registry.get(pool, &url).ok_or_else(|| {
                let message = format!("{url} comes from the config file or from discovery, so change it there.");
                Refusal::new(StatusCode::CONFLICT, "not_registered", message)
            })?;
            if method == Method::DELETE {
                gateway.registry.remove(pool, &url).await?;
                log::info!("pool {pool}: {url} is no longer registered");
            } else {
                gateway.registry.put(pool, Fields::parse(body)?.apply(registered, served)?).await?;
            }
            (pool, url)
        }
        _ => {
            let message = "/workers takes GET and POST, and /workers/ID takes GET, PUT, PATCH and DELETE.";
            return Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message));
        }
    };
    let id = worker_id(pool, &url);
    let (location, message) = (format!("/workers/{id}"), "The change is in force.");
    Ok(json!({"status": "accepted", "worker_id": id, "url": url.as_str(), "location": location, "message": message}))
}

impl Fields {
    fn parse(body: &[u8]) -> Result<Self, Refusal> {
        if body.len() > MAX_BYTES {
            return Err(Refusal::invalid(format!("A worker's description is at most {MAX_BYTES} bytes.")));
        }
        serde_json::from_slice(body).map_err(|error| Refusal::invalid(format!("The body is not a worker: {error}.")))
    }

    fn apply(self, worker: WorkerConfig, served: &ServedPool) -> Result<WorkerConfig, Refusal> {
        if self.api_key.is_some_and(|key| served.key.as_deref() != Some(&key)) {
            return Err(Refusal::invalid("A pool's workers share one key; set it as the pool's `api_key`."));
        }
        let mut labels = worker.labels;
        labels.extend(self.labels.unwrap_or_default());
        labels.extend(self.priority.map(|priority| ("priority".into(), priority.to_string())));
        labels.extend(self.cost.map(|cost| ("cost".into(), cost.to_string())));
        if labels.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > MAX_BYTES {
            return Err(Refusal::invalid(format!("A worker's labels are at most {MAX_BYTES} bytes.")));
        }
        Ok(WorkerConfig {
            role: self.worker_type.or(worker.role),
            bootstrap_port: self.bootstrap_port.or(worker.bootstrap_port),
            drain: self.drain.unwrap_or(worker.drain),
            drain_within: self.drain_within.or(worker.drain_within),
            labels,
            ..worker
        })
    }
}

fn choose<'a>(pools: &[&'a ServedPool], model: Option<&str>) -> Result<&'a ServedPool, Refusal> {
    let fits = |served: &&&ServedPool| pools.len() == 1 || model.is_some_and(|model| served.models.contains_key(model));
    let message = "Several pools take registrations; name one with `?pool=`, or send one of its models as `model_id`.";
    pools.iter().find(fits).copied().ok_or_else(|| Refusal::invalid(message))
}

/// Before 0.3, the router named a worker by its escaped URL.
fn find<'a>(pools: &[&'a ServedPool], id: &str) -> Result<(&'a ServedPool, &'a Worker), Refusal> {
    let url = percent_encoding::percent_decode_str(id).decode_utf8_lossy().parse::<WorkerUrl>().ok();
    let is_it = |(served, worker): &(&ServedPool, &Worker)| {
        url.as_ref() == Some(&worker.config.url) || worker_id(&served.pool.name, &worker.config.url) == id
    };
    let unknown = || Refusal::not_found("worker_not_found", format!("There is no worker `{}`.", excerpt(id)));
    workers(pools).find(is_it).ok_or_else(unknown)
}

fn workers<'a>(pools: &[&'a ServedPool]) -> impl Iterator<Item = (&'a ServedPool, &'a Worker)> {
    pools.iter().flat_map(|&served| served.pool.workers.iter().map(move |worker| (served, &**worker)))
}

/// Has a UUID's form, as the router's do, but is the same on every gateway and after a restart.
fn worker_id(pool: &str, url: &WorkerUrl) -> String {
    let hash = |seed| XxHash3_64::oneshot_with_seed(seed, format!("{pool} {url}").as_bytes());
    let hex = format!("{:016x}{:016x}", hash(0), hash(1));
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

fn list(pools: &[&ServedPool]) -> Value {
    let count = |role| workers(pools).filter(|(_, worker)| worker.role == role).count();
    let [prefill, decode, regular] = [Role::Prefill, Role::Decode, Role::Regular].map(count);
    json!({
        "workers": Vec::from_iter(workers(pools).map(|(served, worker)| describe(served, worker))),
        "total": prefill + decode + regular,
        "stats": {"prefill_count": prefill, "decode_count": decode, "regular_count": regular},
    })
}

fn describe(ServedPool { pool, .. }: &ServedPool, worker: &Worker) -> Value {
    let inflight = |target| {
        let load = pool.state.fleet.load(target, clock::now());
        load.own + load.mirrored
    };
    let labels = &worker.config.labels;
    json!({
        "id": worker_id(&pool.name, &worker.config.url),
        "url": worker.url(),
        "pool": pool.name,
        "model_id": worker.models.first().map_or("unknown", |model| &model.id),
        "worker_type": worker.role,
        "bootstrap_port": (worker.role == Role::Prefill).then_some(worker.bootstrap_port),
        "is_healthy": worker.takes_work(),
        "load": pool.targets_of(worker.url()).iter().map(inflight).sum::<u32>(),
        "priority": labels.get("priority").and_then(|text| text.parse().ok()).unwrap_or(50_u32),
        "cost": labels.get("cost").and_then(|text| text.parse().ok()).unwrap_or(1.0),
        "connection_mode": "Http",
        "metadata": labels,
    })
}
