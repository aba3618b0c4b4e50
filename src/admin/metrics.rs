//! The body of `/metrics`. A registry is made for each scrape, so what has left the config leaves the metrics.

use prometheus::core::Collector;
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};

use super::status::{PoolStatus, State, Status, TargetStatus};
use crate::control::Gateway;

/// A name, its help, and how to read it. One that ends in `_total` is a counter.
type Family<T> = (&'static str, &'static str, fn(&T) -> f64);

const OF_GATEWAY: &[Family<Status>] = &[
    ("open_requests", "Requests that have arrived and not ended.", |status| status.open_requests as f64),
    ("buffered_bytes", "Request bodies in memory.", |status| status.buffered_bytes as f64),
    ("config_ok", "Whether the files on disk are the ones in force.", |status| status.reloads.error.is_none().into()),
];

const OF_POOL: &[Family<PoolStatus>] = &[
    ("pool_ready", "Whether the pool has a worker up, or a whole pair.", |pool| pool.ready.into()),
    ("queued_requests", "Requests in the queue behind `hold`.", |pool| pool.queued as f64),
    ("prefix_blocks", "Entries in the prefix index.", |pool| pool.prefix_blocks as f64),
    ("script_errors_total", "Decisions in which the script failed.", |pool| pool.script_errors as f64),
];

const OF_TARGET: &[Family<TargetStatus>] = &[
    ("target_up", "Whether it passes its health check and is not set aside.", |target| {
        (target.cause.is_none() && !matches!(target.state, State::Probing | State::Ejected)).into()
    }),
    ("target_draining", "Whether it is set to drain.", |target| {
        matches!(target.state, State::Draining | State::Drained).into()
    }),
    ("target_inflight", "Open requests from this gateway.", |target| target.inflight.into()),
    ("target_outside_requests", "Open requests from elsewhere.", |target| target.outside),
    ("target_queued_tokens", "Prompt tokens still to prefill.", |target| target.queued_tokens),
    ("target_kv_usage_ratio", "The part of the KV cache in use.", |target| target.kv_usage),
    ("target_prefill_tokens_per_second", "The learned prefill rate.", |target| target.prefill_rate),
    ("target_requests_total", "Requests sent.", |target| target.totals.requests as f64),
    ("target_failures_total", "Failures held against it.", |target| target.totals.failures as f64),
    ("target_ejections_total", "Times that it was set aside.", |target| target.totals.ejections as f64),
    ("target_estimated_tokens_total", "Prompt tokens sent, by our estimate.", |target| {
        target.totals.prompt_tokens as f64
    }),
    ("target_predicted_cached_tokens_total", "Those that the prefix index expected to be cached.", |target| {
        target.totals.predicted_cached_tokens as f64
    }),
];

pub fn render(gateway: &Gateway) -> Vec<u8> {
    let (status, snapshot) = (Status::of(gateway), gateway.snapshot.load_full());
    let pools = status.pools.iter().map(|pool| ([pool.name.clone()], pool));
    let targets = status.pools.iter().flat_map(|pool| {
        pool.targets.iter().map(|target| {
            ([pool.name.clone(), target.url.clone(), target.rank.to_string(), target.role.clone()], target)
        })
    });
    let reloads = [(["success".into()], &status.reloads.succeeded), (["failure".into()], &status.reloads.failed)];

    let mut collectors = families(OF_GATEWAY, [], [([], &status)]);
    collectors.extend(families(
        &[("reloads_total", "Reloads, by result.", |count| *count as f64)],
        ["result"],
        reloads,
    ));
    collectors.extend(families(OF_POOL, ["pool"], pools));
    collectors.extend(families(OF_TARGET, ["pool", "worker", "rank", "role"], targets));
    collectors.extend(snapshot.pools.iter().flat_map(|served| served.metrics.collectors()));
    collectors
        .extend([&gateway.unrouted.requests, &gateway.unrouted.errors].map(|counters| Box::new(counters.clone()) as _));

    let registry = Registry::new();
    collectors.into_iter().for_each(|collector| registry.register(collector).expect("distinct series"));
    TextEncoder::new().encode_to_string(&registry.gather()).expect("writing to memory").into()
}

fn families<'a, T: 'a, const N: usize>(
    families: &[Family<T>],
    labels: [&str; N],
    items: impl IntoIterator<Item = ([String; N], &'a T)>,
) -> Vec<Box<dyn Collector>> {
    let items = Vec::from_iter(items);
    let family = |(name, help, read): &Family<T>| -> Box<dyn Collector> {
        let opts = Opts::new(*name, *help).namespace("shunter");
        if name.ends_with("_total") {
            let counters = CounterVec::new(opts, &labels).expect("valid names");
            items.iter().for_each(|(values, item)| counters.with_label_values(values).inc_by(read(item)));
            Box::new(counters)
        } else {
            let gauges = GaugeVec::new(opts, &labels).expect("valid names");
            items.iter().for_each(|(values, item)| gauges.with_label_values(values).set(read(item)));
            Box::new(gauges)
        }
    };
    families.iter().map(family).collect()
}
