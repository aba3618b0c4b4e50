//! The body of `/metrics`. It is made afresh for each scrape, so what has left the config leaves the metrics.

use std::fmt::Write;

use prometheus::{Registry, TextEncoder};

use super::status::{PoolStatus, State, Status, TargetStatus};
use crate::control::{Gateway, LimitStatus, Snapshot, TenantStatus};
use crate::observe::{Labels, Row, Tokens};

/// A name, its help, and how to read it. One that ends in `_total` is a counter.
type Family<T> = (&'static str, &'static str, fn(&T) -> f64);

const OF_GATEWAY: &[Family<Status>] = &[
    ("open_requests", "Requests that have arrived and not ended.", |status| status.open_requests as f64),
    ("buffered_bytes", "Request bodies in memory.", |status| status.buffered_bytes as f64),
    ("config_ok", "Whether the files on disk are the ones in force.", |status| status.reloads.error.is_none().into()),
    ("needs_restart", "Whether the file's [server] differs from the one in force.", |status| {
        status.needs_restart.into()
    }),
    ("uptime_seconds", "Time since the process started.", |status| status.uptime_seconds),
];

const OF_POOL: &[Family<PoolStatus>] = &[
    ("pool_ready", "Whether the pool has a worker up, or a whole pair.", |pool| pool.ready.into()),
    ("queued_requests", "Requests in the queue behind `hold`.", |pool| pool.queued as f64),
    ("waiting_for_room_requests", "Queued requests for whose sessions no cache has room.", |pool| {
        pool.waiting_for_room as f64
    }),
    ("discovery_errors", "Sources of workers that have a fault.", |pool| pool.discovery_errors.len() as f64),
    ("prefix_blocks", "Entries in the prefix index.", |pool| pool.prefix_blocks as f64),
    ("pool_gateways", "Gateways that share it, this one included; 0 if their store is out of reach.", |pool| {
        pool.gateways.unwrap_or(1) as f64
    }),
    ("cache_event_ranks", "Targets whose cache events are coming in.", |pool| pool.cache_event_ranks as f64),
    ("script_errors_total", "Decisions in which the script failed.", |pool| pool.script_errors as f64),
];

const OF_TARGET: &[Family<TargetStatus>] = &[
    ("target_up", "Whether it passes its health check and is not ejected.", |target| target.is_up.into()),
    ("target_draining", "Whether it is set to drain.", |target| target.state.drains().into()),
    ("target_drained", "Whether it is set to drain and has no request left.", |target| {
        (target.state == State::Drained).into()
    }),
    ("target_inflight", "Open requests from this gateway.", |target| target.inflight.into()),
    ("target_outside_requests", "Open requests from elsewhere.", |target| target.outside),
    ("target_queued_tokens", "Prompt tokens still to prefill.", |target| target.queued_tokens),
    ("target_kv_usage_ratio", "The part of the KV cache in use.", |target| target.kv_usage),
    ("target_live_context_ratio", "The part of the cache that live sessions take.", |target| target.live_share),
    ("target_prefill_tokens_per_second", "The learned prefill rate.", |target| target.prefill_rate),
    ("target_requests_total", "Requests sent.", |target| target.totals.requests as f64),
    ("target_failures_total", "Failures held against it.", |target| target.totals.failures as f64),
    ("target_ejections_total", "Times that it was ejected.", |target| target.totals.ejections as f64),
    ("target_estimated_tokens_total", "Prompt tokens sent, by our estimate.", |target| {
        target.totals.prompt_tokens as f64
    }),
    ("target_predicted_cached_tokens_total", "Those that the prefix index expected to be cached.", |target| {
        target.totals.predicted_cached_tokens as f64
    }),
    ("target_reported_tokens_total", "Prompt tokens of the answers that say how many were cached.", |target| {
        target.totals.reported_tokens as f64
    }),
    ("target_reported_cached_tokens_total", "Those that the engine says were cached.", |target| {
        target.totals.reported_cached_tokens as f64
    }),
];

const OF_TENANT: &[Family<TenantStatus>] =
    &[("tenant_open_requests", "The tenant's open requests at this gateway.", |tenant| tenant.open_requests as f64)];

const OF_LIMIT: &[Family<LimitStatus>] = &[
    ("tenant_limit", "What the tenant's limit allows.", |limit| limit.limit as f64),
    ("tenant_limit_used", "What counts against it now, at all gateways.", |limit| limit.used as f64),
];

const OF_TOKENS: &[Family<Tokens>] = &[
    ("prompt_tokens_total", "Prompt tokens.", |tokens| tokens.prompt as f64),
    ("cached_tokens_total", "Prompt tokens that the engine reports as cached.", |tokens| tokens.cached as f64),
    ("output_tokens_total", "Generated tokens.", |tokens| tokens.output as f64),
];

const REQUESTS: &[Family<u64>] =
    &[("requests_total", "Requests that have ended; 499 if the client left.", |count| *count as f64)];
const FALLBACKS: &[Family<u64>] =
    &[("fallbacks_total", "Requests that have left the pool for a fallback.", |count| *count as f64)];
const RELOADS: &[Family<u64>] = &[("reloads_total", "Reloads, by result.", |count| *count as f64)];
const BUILD: &[Family<()>] = &[("build_info", "Always 1, with the version as a label.", |()| 1.0)];

pub fn render(gateway: &Gateway, snapshot: &Snapshot) -> Vec<u8> {
    let registry = Registry::new();
    let pools = snapshot.pools.iter().flat_map(|served| served.metrics.collectors());
    for collector in pools.chain([Box::new(gateway.unrouted.errors.clone()) as _]) {
        registry.register(collector).expect("distinct series");
    }
    let mut text = TextEncoder::new().encode_to_string(&registry.gather()).expect("writing to memory");

    write_ledgers(&mut text, gateway, snapshot);

    let status = Status::of(gateway, snapshot);
    let reloads = [("success", &status.reloads.succeeded), ("failure", &status.reloads.failed)];
    let targets = status.pools.iter().flat_map(|pool| {
        pool.targets.iter().map(|target| {
            let rank = target.rank.to_string();
            (labels([("pool", &pool.name), ("rank", &rank), ("role", &target.role), ("worker", &target.url)]), target)
        })
    });
    write(&mut text, BUILD, [(labels([("version", &status.version)]), &())]);
    write(&mut text, OF_GATEWAY, [(String::new(), &status)]);
    write(&mut text, RELOADS, reloads.map(|(result, count)| (labels([("result", result)]), count)));
    write(&mut text, OF_POOL, status.pools.iter().map(|pool| (labels([("pool", &pool.name)]), pool)));
    write(&mut text, OF_TARGET, targets);
    write(&mut text, OF_TENANT, status.tenants.iter().map(|tenant| (labels([("tenant", &tenant.name)]), tenant)));
    let limits = status.tenants.iter().flat_map(|tenant| {
        tenant.limits.iter().map(|limit| (labels([("limit", &*limit.name), ("tenant", &tenant.name)]), limit))
    });
    write(&mut text, OF_LIMIT, limits);
    text.into()
}

fn write_ledgers(text: &mut String, gateway: &Gateway, snapshot: &Snapshot) {
    let pools = snapshot.pools.iter().map(|served| (&*served.pool.name, &served.metrics));
    let mut rows = Vec::new();
    for (pool, metrics) in pools.chain([("", &gateway.unrouted)]) {
        let own = metrics.ledger.rows(|tenant| snapshot.settings.config.tenants.contains_key(tenant));
        // A pool has its counters from the start.
        let blank = (own.is_empty() && !pool.is_empty()).then(<(Labels, Row)>::default);
        rows.extend(own.into_iter().chain(blank).map(|(labels, row)| (pool, labels, row)));
    }
    let (mut requests, mut fallbacks, mut tokens) = (Vec::new(), Vec::new(), Vec::new());
    for (pool, Labels { tenant, model, tag }, row) in &rows {
        let with = |more: &[(&str, &str)]| {
            let stated = [("model", model), ("tag", tag), ("tenant", tenant)];
            let stated = stated.into_iter().filter_map(|(name, value)| Some((name, value.as_deref()?)));
            let mut pairs = Vec::from_iter(stated.chain([("pool", *pool)]).chain(more.iter().copied()));
            pairs.sort_unstable();
            labels(pairs)
        };
        for ((route, status), count) in &row.requests {
            requests.push((with(&[("route", route), ("code", status.as_str())]), count));
        }
        fallbacks.extend(row.fallbacks.iter().map(|(cause, count)| (with(&[("cause", cause)]), count)));
        tokens.extend((!pool.is_empty()).then(|| (with(&[]), &row.reported)));
        tokens.extend((row.estimated != Tokens::default()).then(|| (with(&[("estimated", "true")]), &row.estimated)));
    }
    write(text, REQUESTS, requests);
    write(text, FALLBACKS, fallbacks);
    write(text, OF_TOKENS, tokens);
}

fn labels<'a, T: AsRef<str> + ?Sized + 'a>(pairs: impl IntoIterator<Item = (&'a str, &'a T)>) -> String {
    let escape = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    let pairs = pairs.into_iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value.as_ref())));
    format!("{{{}}}", Vec::from_iter(pairs).join(","))
}

/// Straight to text: a registry would hash, copy and sort each target's labels once for every family.
fn write<'a, T: 'a>(text: &mut String, families: &[Family<T>], items: impl IntoIterator<Item = (String, &'a T)>) {
    let items = Vec::from_iter(items);
    for (name, help, read) in families {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        _ = writeln!(text, "# HELP shunter_{name} {help}\n# TYPE shunter_{name} {kind}");
        for (labels, item) in &items {
            _ = writeln!(text, "shunter_{name}{labels} {}", read(item));
        }
    }
}
