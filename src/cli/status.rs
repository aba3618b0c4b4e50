use std::io::IsTerminal;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde_json::value::RawValue;

use super::remote::{Address, Remote};
use super::terminal::{inert, print, table};
use crate::admin::drain::Drain;
use crate::admin::status::{DestinationStatus, ModelStatus, PoolStatus, State, Status, TargetStatus, has_limits};
use crate::admin::trouble::{Severity, Trouble};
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
        let Some(Drain { is_safe, statement, .. }) = Drain::of(&status, url) else {
            let urls = status.pools.iter().flat_map(|pool| &pool.targets).map(|target| target.url.as_str());
            bail!("no pool has the worker {url}{}", inert(&suggestion(url, urls)));
        };
        let progress = inert(&statement);
        if is_safe {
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

fn describe(status: &Status) -> String {
    let Status { version, open_requests, reloads, .. } = status;
    let mut lines = Vec::from_iter(Trouble::all(status).iter().map(describe_trouble));
    if lines.is_empty() {
        lines.push("All is well.".into());
    }
    let drains = Drain::all(status);
    lines.extend(drains.iter().map(|drain| drain.statement.clone()));
    let uptime = humantime::format_duration(Duration::from_secs(status.uptime_seconds as u64));
    lines.push(format!(
        "\nshunter {version}, up {uptime}; open requests: {open_requests}; reloads: {} applied, {} refused",
        reloads.succeeded, reloads.failed
    ));
    lines.extend(status.models.iter().map(describe_model));
    lines.extend(status.tenants.iter().filter(|tenant| has_limits(tenant)).map(ToString::to_string));
    lines.extend(status.pools.iter().map(|pool| describe_pool(pool, &drains)));
    lines.join("\n")
}

fn describe_trouble(Trouble { severity, title, cause, .. }: &Trouble) -> String {
    let label = match severity {
        Severity::Critical => "CRITICAL",
        Severity::Warning => "WARNING",
    };
    format!("{label}: {title} {cause}")
}

fn describe_model(ModelStatus { name, routes, fallbacks }: &ModelStatus) -> String {
    let place = |it: &DestinationStatus| {
        format!("{} in pool {}{}", it.model, it.pool, if it.ready { "" } else { " (NO WORKER)" })
    };
    let routes = Vec::from_iter(routes.iter().map(|it| format!("{:.0}% to {}", 100.0 * it.share, place(it))));
    let fallbacks: String = fallbacks.iter().map(|it| format!("; then {}", place(it))).collect();
    format!("model {name}: {}{fallbacks}", routes.join(", "))
}

fn describe_pool(pool: &PoolStatus, drains: &[Drain]) -> String {
    let PoolStatus { name, policy, queued, .. } = pool;
    let ready = if pool.ready { "ready" } else { "NOT READY" };
    let models = if pool.models.is_empty() { "none known".into() } else { pool.models.join(", ") };
    let rows = pool.targets.iter().map(|target| row(target, drains));
    format!(
        "\npool {name}: {ready}; policy: {policy}; held: {queued}; models: {models}\n{}",
        table(&COLUMNS, 3..12, rows)
    )
}

fn row(target: &TargetStatus, drains: &[Drain]) -> Vec<String> {
    // An idle rank must not make a busy worker look safe to stop.
    let is_busy = target.state == State::Drained && drains.iter().any(|it| it.url == target.url && !it.is_safe);
    let state = if is_busy { State::Draining } else { target.state };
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
        format!("{state:?}").to_lowercase(),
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
