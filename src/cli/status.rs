use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::value::RawValue;

use super::remote::{Address, Remote};
use super::terminal::{inert, print, table};
use crate::admin::status::{DestinationStatus, ModelStatus, PoolStatus, State, Status, TargetStatus};
use crate::config::WorkerUrl;
use crate::error::suggestion;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const COLUMNS: [&str; 13] =
    ["WORKER", "ROLE", "STATE", "RANK", "OPEN", "OUTSIDE", "PREFILL", "KV", "LIVE", "HITS", "SENT", "FAILED", "NOTES"];

#[derive(clap::Args)]
pub struct Options {
    /// Print one line of JSON instead of tables.
    #[arg(long)]
    json: bool,
    /// Print again each second.
    #[arg(long)]
    watch: bool,
    /// Wait until this worker, which has `drain = true`, is safe to stop.
    #[arg(long, value_name = "URL", conflicts_with_all = ["json", "watch"])]
    wait_drained: Option<WorkerUrl>,
    /// Fail if it is not drained within this time, such as 10m.
    #[arg(long, value_name = "TIME", requires = "wait_drained", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    admin: Address,
}

pub fn run(Options { json, watch, wait_drained, timeout, admin }: Options) -> Result<()> {
    let remote = Remote::new(admin)?;
    if let Some(worker) = wait_drained {
        return wait_until_drained(&remote, worker.as_str(), timeout.unwrap_or(Duration::MAX));
    }
    let report = || match json {
        true => remote.ask::<Box<RawValue>>("GET", "/status", &[]).map(|status| status.to_string()),
        false => remote.ask("GET", "/status", &[]).map(|status| inert(&describe(&status))),
    };
    let clear = if watch && !json && std::io::stdout().is_terminal() { CLEAR_SCREEN } else { "" };
    let mut outcome = Ok(report()?);
    loop {
        match outcome {
            Ok(report) if !print(&format!("{clear}{report}"))? || !watch => return Ok(()),
            Ok(_) => {}
            // A watch outlasts a restart of the gateway.
            Err(error) => eprintln!("{clear}{error:#}"),
        }
        sleep(Duration::from_secs(1));
        outcome = report();
    }
}

/// A worker that is not set to drain is waited for too, as the file may have been saved only a moment ago.
fn wait_until_drained(remote: &Remote, url: &str, timeout: Duration) -> Result<()> {
    let started = Instant::now();
    let mut last_progress = String::new();
    loop {
        let status: Status = remote.ask("GET", "/status", &[])?;
        let urls = || targets(&status).map(|target| target.url.as_str());
        ensure!(urls().any(|known| known == url), "no pool has the worker {url}{}", inert(&suggestion(url, urls())));
        let (is_drained, progress) = drain_progress(&status, url);
        if is_drained {
            return print(&progress).map(drop);
        }
        if started.elapsed() >= timeout {
            bail!("gave up after {}: {progress}", humantime::format_duration(timeout));
        }
        if progress != last_progress {
            eprintln!("{progress}");
            last_progress = progress;
        }
        sleep(Duration::from_millis(200));
    }
}

/// Whether every rank of a worker is drained, in every pool that has it, and a sentence that says how far it is.
fn drain_progress(status: &Status, url: &str) -> (bool, String) {
    let ranks = || targets(status).filter(|target| target.url == url);
    let is_drained = ranks().all(|target| target.state == State::Drained);
    let state = if is_drained {
        "drained, and safe to stop".into()
    } else if ranks().all(|target| target.state.drains()) {
        let (ours, outside): (u32, f64) = (ranks().map(|t| t.inflight).sum(), ranks().map(|t| t.outside).sum());
        let unfetched = match ranks().map(|target| target.unfetched).sum::<u32>() {
            0 => String::new(),
            count => format!(", {count} whose cache decode may still fetch"),
        };
        let unheard = if is_cut_off(status) { "; the replicas' store is out of reach" } else { "" };
        format!("draining: {ours} open from this gateway, {outside:.0} from elsewhere{unfetched}{unheard}")
    } else {
        let refused = status.reloads.error.as_ref().map(|error| format!("; the last reload was refused: {error}"));
        format!("still taking requests, without `drain = true`{}", refused.unwrap_or_default())
    };
    (is_drained, inert(&format!("{url} is {state}")))
}

fn targets(status: &Status) -> impl Iterator<Item = &TargetStatus> {
    status.pools.iter().flat_map(|pool| &pool.targets)
}

fn is_cut_off(status: &Status) -> bool {
    status.pools.iter().any(|pool| pool.gateways == Some(0))
}

fn describe(status: &Status) -> String {
    let Status { version, open_requests, reloads, .. } = status;
    let uptime = humantime::format_duration(Duration::from_secs(status.uptime_seconds as u64));
    let mut lines = vec![format!(
        "shunter {version}, up {uptime}; open requests: {open_requests}; reloads: {} applied, {} refused",
        reloads.succeeded, reloads.failed
    )];
    lines.extend(reloads.error.iter().map(|error| format!("The files on disk are not in force: {error}")));
    lines.extend(status.needs_restart.then(|| "[server] has changed, which takes a restart.".into()));
    lines.extend(is_cut_off(status).then(|| "The replicas' store is out of reach.".into()));
    lines.extend(status.stopping.then(|| "It is stopping, once its open requests have ended.".into()));
    let draining: BTreeSet<_> = targets(status).filter(|t| t.state.drains()).map(|target| &target.url).collect();
    lines.extend(draining.iter().map(|url| drain_progress(status, url).1));
    lines.extend(status.unserved.iter().map(|sentence| format!("Warning: {sentence}")));
    lines.extend(status.models.iter().map(describe_model));
    lines.extend(status.tenants.iter().filter(|tenant| !tenant.limits.is_empty()).map(ToString::to_string));
    lines.extend(status.pools.iter().map(describe_pool));
    lines.join("\n")
}

fn describe_model(ModelStatus { name, routes, fallbacks }: &ModelStatus) -> String {
    let place = |it: &DestinationStatus| {
        format!("{} in pool {}{}", it.model, it.pool, if it.ready { "" } else { " (NO WORKER)" })
    };
    let routes = Vec::from_iter(routes.iter().map(|it| format!("{:.0}% to {}", 100.0 * it.share, place(it))));
    let fallbacks: String = fallbacks.iter().map(|it| format!("; then {}", place(it))).collect();
    format!("model {name}: {}{fallbacks}", routes.join(", "))
}

fn describe_pool(pool: &PoolStatus) -> String {
    let PoolStatus { name, policy, queued, script_errors, .. } = pool;
    let (ready, models) = (if pool.ready { "ready" } else { "NOT READY" }, pool.models.join(", "));
    let models = if models.is_empty() { "none known" } else { &models };
    let failures =
        pool.last_script_error.as_ref().map(|last| format!("Script errors: {script_errors}; last: {last}\n"));
    let crowded = match pool.waiting_for_room {
        0 => String::new(),
        count => format!("The caches are full; waiting for room: {count}. More workers would let them in.\n"),
    };
    let unfound: String = pool.discovery_errors.iter().map(|error| format!("Discovery: {error}\n")).collect();
    let shortfalls: BTreeSet<_> = pool.targets.iter().flat_map(|target| &target.shortfalls).collect();
    let shortfalls: String = shortfalls.iter().map(|shortfall| format!("Version: {shortfall}\n")).collect();
    format!(
        "\npool {name}: {ready}; policy: {policy}; held: {queued}; models: {models}\n{crowded}{unfound}{shortfalls}{}{}",
        failures.unwrap_or_default(),
        table(&COLUMNS, 3..12, pool.targets.iter().map(row))
    )
}

fn row(target: &TargetStatus) -> Vec<String> {
    let totals = &target.totals;
    let percent = |part: u64, whole: u64| (100.0 * part as f64 / whole as f64).round();
    let hits = match (totals.reported_tokens, totals.predicted_cached_tokens) {
        (0, 0) => "-".into(),
        (0, predicted) => format!("~{}%", percent(predicted, totals.prompt_tokens.max(1))),
        (reported, _) => format!("{}%", percent(totals.reported_cached_tokens, reported)),
    };
    let version = target.version.iter().map(|version| format!("{} {version}", target.engine));
    let labels = target.labels.iter().map(|(name, value)| format!("{name}={value}"));
    vec![
        target.url.clone(),
        target.role.clone(),
        format!("{:?}", target.state).to_lowercase(),
        target.rank.to_string(),
        target.inflight.to_string(),
        format!("{:.0}", target.outside),
        format!("{:.0}", target.queued_tokens),
        format!("{:.0}%", 100.0 * target.kv_usage),
        format!("{:.0}%", 100.0 * target.live_share),
        hits,
        totals.requests.to_string(),
        totals.failures.to_string(),
        Vec::from_iter(version.chain(labels).chain(target.cause.clone())).join(" "),
    ]
}
