//! What is wrong with a gateway, worst first. The page and `shunter status` both begin with this list.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use serde::Serialize;

use super::reading::{LATE, Outcomes};
use super::status::{DestinationStatus, ModelStatus, PoolStatus, State, Status, has_limits};
use crate::control::TenantStatus;
use crate::error::Diagnostic;

/// The share of server errors from which they are critical, as in the shipped alert.
const CRITICAL_SHARE: f64 = 0.05;
/// The share of late first tokens from which they are trouble.
const LATE_SHARE: f64 = 0.05;
/// Clients' own mistakes are trouble only if there are this many, and they are most of the requests.
const MANY_MISTAKES: u64 = 10;
/// The workers that are named in one sentence.
const NAMED: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Requests are failing or would fail, or the files on disk are not in force.
    Critical,
    Warning,
}

#[derive(Serialize)]
pub struct Trouble {
    pub severity: Severity,
    pub pool: Option<String>,
    /// What is wrong, in a sentence.
    pub title: String,
    pub cause: String,
    /// The mistake for which a reload was refused.
    pub mistake: Option<Diagnostic>,
}

impl Trouble {
    pub fn all(status: &Status) -> Vec<Self> {
        let mut troubles = of_gateway(status);
        for pool in &status.pools {
            troubles.extend(of_pool(pool).into_iter().map(|it| Self { pool: Some(pool.name.clone()), ..it }));
        }
        troubles.extend(status.models.iter().filter_map(|model| of_model(model, status)));
        troubles.extend(status.tenants.iter().filter_map(|tenant| of_tenant(tenant, status)));
        if !is_all_over_limits(&status.unrouted_last_minute, &status.tenants) {
            troubles.extend(errors(&status.unrouted_last_minute, None));
        }
        troubles.extend(status.unserved.iter().map(|sentence| warning("A model is not served.", sentence)));
        troubles.sort_by_key(|trouble| trouble.severity);
        troubles
    }
}

fn warning(title: impl Display, cause: impl Display) -> Trouble {
    Trouble {
        severity: Severity::Warning,
        pool: None,
        title: title.to_string(),
        cause: cause.to_string(),
        mistake: None,
    }
}

fn critical(title: impl Display, cause: impl Display) -> Trouble {
    Trouble { severity: Severity::Critical, ..warning(title, cause) }
}

fn of_gateway(status: &Status) -> Vec<Trouble> {
    let mut troubles = Vec::new();
    if status.stopping {
        troubles.push(critical("The gateway is stopping.", "It exits once its open requests have ended."));
    }
    if let Some(error) = &status.reloads.error {
        let title = "The last reload was refused, so the files on disk are not in force.";
        troubles.push(Trouble { mistake: Some(error.clone()), ..critical(title, error) });
    }
    if status.needs_restart {
        troubles.push(warning("[server] has changed.", "That takes a restart. The rest is in force."));
    }
    if status.is_cut_off() {
        troubles.push(warning("The replicas' store is out of reach.", "This gateway routes by what it sees itself."));
    }
    troubles
}

fn of_pool(pool: &PoolStatus) -> Vec<Trouble> {
    let name = &pool.name;
    let mut troubles = Vec::from_iter(lost_workers(pool));
    if let Some(mut outage) = outage(pool) {
        // The workers that it has lost are the cause, and are told with it.
        for lost in troubles.drain(..) {
            outage.cause += &format!(" {}", lost.cause);
        }
        troubles.push(outage);
    }
    if let Some(error) = &pool.last_script_error {
        troubles.push(match pool.last_minute.script_errors {
            0 => warning(format!("A script of pool {name} has failed, though not in the last minute."), error),
            _ => critical(format!("A script of pool {name} is failing."), error),
        });
    }
    troubles.extend(errors(&pool.last_minute, Some(name)));
    troubles.extend(slowness(&pool.last_minute, name, pool.queued));
    let fallbacks = &pool.last_minute.fallbacks;
    if !fallbacks.is_empty() {
        let requests = several(fallbacks.values().sum(), "request");
        let title = format!("{requests} left pool {name} for a fallback in the last minute.");
        troubles.push(warning(title, format!("Causes: {}.", tally(fallbacks))));
    }
    if pool.waiting_for_room > 0 {
        let waiting = several(pool.waiting_for_room as u64, "request");
        let cause = format!("Waiting for room: {waiting}. More workers would let them in.");
        troubles.push(warning(format!("The caches of pool {name} are full."), cause));
    }
    for fault in &pool.discovery_errors {
        troubles.push(warning(format!("Discovery has a fault in pool {name}."), fault));
    }
    for shortfall in BTreeSet::from_iter(pool.targets.iter().flat_map(|target| &target.shortfalls)) {
        troubles.push(warning(format!("An engine's version limits pool {name}."), shortfall));
    }
    troubles
}

/// Why a pool has nowhere good to send a request.
fn outage(pool: &PoolStatus) -> Option<Trouble> {
    let name = &pool.name;
    let any = |state| pool.targets.iter().any(|target| target.state == state);
    if pool.ready {
        let title = format!("Every target of pool {name} is failing.");
        return (!any(State::Up)).then(|| critical(title, "Requests still go to those that are ejected."));
    }
    if any(State::Probing) {
        return Some(warning(format!("Pool {name} is starting."), "Its workers have not yet answered a health check."));
    }
    if is_scaled_to_zero(pool) {
        let cause = format!("Waiting for one: {}.", several(pool.queued as u64, "request"));
        return (pool.queued > 0).then(|| warning(format!("Pool {name} has no worker yet."), cause));
    }
    let cause = if pool.targets.is_empty() {
        "It has no workers."
    } else if pool.targets.iter().all(|target| target.state.drains()) {
        "All its workers are set to drain."
    } else if any(State::Up) || any(State::Ejected) {
        "It needs both a prefill worker and a decode worker up."
    } else {
        "None of its workers is up."
    };
    Some(critical(format!("Pool {name} cannot serve."), cause))
}

/// Such a pool is meant to be empty while nobody asks for it.
fn is_scaled_to_zero(pool: &PoolStatus) -> bool {
    pool.waits_for_worker && pool.targets.iter().all(|target| target.state.drains())
}

/// The workers that are down or have a rank ejected, in one trouble for each cause.
fn lost_workers(pool: &PoolStatus) -> impl Iterator<Item = Trouble> {
    let mut by_cause = BTreeMap::<_, BTreeSet<_>>::new();
    for target in &pool.targets {
        let (state, name) = match target.state {
            State::Down => ("down", target.url.clone()),
            State::Ejected => ("ejected", format!("{} rank {}", target.url, target.rank)),
            State::Probing | State::Up | State::Draining | State::Drained => continue,
        };
        by_cause.entry((state, target.cause.as_deref().unwrap_or_default())).or_default().insert(name);
    }
    by_cause.into_iter().map(|((state, cause), names)| {
        let subject = several(names.len() as u64, if state == "down" { "worker" } else { "target" });
        let verb = if names.len() == 1 { "is" } else { "are" };
        let mut named = Vec::from_iter(names.iter().take(NAMED).cloned()).join(", ");
        if names.len() > NAMED {
            named += &format!(" and {} more", names.len() - NAMED);
        }
        let cause = format!("{named}: {}.", cause.trim_end_matches('.'));
        warning(format!("{subject} of pool {} {verb} {state}.", pool.name), cause)
    })
}

/// The errors that clients got from a pool, or before their requests reached one.
fn errors(outcomes: &Outcomes, pool: Option<&str>) -> Option<Trouble> {
    let count = |is_wanted: fn(u16) -> bool| -> u64 {
        outcomes.errors().filter(|(status, _)| is_wanted(*status)).map(|(_, count)| count).sum()
    };
    let (failed, ended) = (outcomes.failed(), outcomes.ended());
    let are_mistakes_rife = failed >= MANY_MISTAKES && 2 * failed > ended;
    let server_errors = count(|status| status >= 500);
    if server_errors + count(|status| status == 429) == 0 && !are_mistakes_rife {
        return None;
    }
    let title = match pool {
        Some(name) => format!("{failed} of {} to pool {name} failed in the last minute.", several(ended, "request")),
        None => format!("{} failed before reaching a pool in the last minute.", several(failed, "request")),
    };
    let mut cause = Vec::from_iter(outcomes.errors().map(|(status, count)| format!("{count} got {status}"))).join(", ");
    let mut causes = outcomes.causes.clone();
    let relayed = failed.saturating_sub(causes.values().sum());
    if relayed > 0 && pool.is_some() {
        causes.insert("the worker's own answer".into(), relayed);
    }
    if !causes.is_empty() {
        cause += &format!(". Causes: {}", tally(&causes));
    }
    let is_critical = pool.is_some() && server_errors as f64 >= CRITICAL_SHARE * ended as f64;
    Some(if is_critical { critical(title, cause + ".") } else { warning(title, cause + ".") })
}

fn slowness(Outcomes { streams, late_streams, .. }: &Outcomes, pool: &str, held: usize) -> Option<Trouble> {
    let cause = format!(
        "{late_streams} of {} waited over {LATE} s for a first token in the last minute. Held in its queue now: {held}.",
        several(*streams, "stream")
    );
    (*late_streams as f64 > LATE_SHARE * *streams as f64).then(|| warning(format!("Pool {pool} is slow."), cause))
}

fn of_model(ModelStatus { name, routes, fallbacks }: &ModelStatus, status: &Status) -> Option<Trouble> {
    let place = |it: &DestinationStatus| format!("{} in pool {}", it.model, it.pool);
    let in_use = || routes.iter().filter(|route| route.share > 0.0);
    let is_asleep = |name: &str| status.pools.iter().any(|pool| pool.name == name && is_scaled_to_zero(pool));
    let lost = Vec::from_iter(in_use().filter(|route| !route.ready && !is_asleep(&route.pool)).map(place));
    if lost.is_empty() {
        return None;
    }
    let cause = format!("No worker is up for {}.", lost.join(" or "));
    Some(match fallbacks.iter().chain(in_use()).find(|it| it.ready) {
        Some(other) => warning(format!("Model {name} is falling back to {}.", place(other)), cause),
        None => critical(format!("Model {name} has nowhere to go."), cause),
    })
}

fn of_tenant(tenant: &TenantStatus, status: &Status) -> Option<Trouble> {
    // Without limits of its own, its 429s are a pool's trouble.
    if !has_limits(tenant) {
        return None;
    }
    let name = &tenant.name;
    let use_of = |name: &str, used, limit| format!("{used} of {limit} {}", name.replace('_', " "));
    let mut uses = Vec::from_iter(tenant.limits.iter().map(|it| use_of(&it.name, it.used, it.limit)));
    uses.extend(tenant.max_concurrent.map(|most| use_of("open_requests", tenant.open_requests as u64, most as u64)));
    let cause = format!("It has used {}.", uses.join(", "));
    match status.limited_last_minute(name) {
        0 if tenant.limits.iter().all(|it| it.used < it.limit) => None,
        0 => Some(warning(format!("Tenant {name} is at its limit."), cause)),
        count => {
            Some(warning(format!("Tenant {name} got 429 for {} in the last minute.", several(count, "request")), cause))
        }
    }
}

/// Whether every error is a 429 for a tenant that has limits, which that tenant's own trouble tells of.
fn is_all_over_limits(outcomes: &Outcomes, tenants: &[TenantStatus]) -> bool {
    let limited = tenants.iter().filter(|tenant| has_limits(tenant));
    limited.filter_map(|tenant| outcomes.limited_tenants.get(&*tenant.name)).sum::<u64>() == outcomes.failed()
}

fn several(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Each name with its count, the commonest first.
fn tally(counts: &BTreeMap<String, u64>) -> String {
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    Vec::from_iter(counts.iter().map(|(name, count)| format!("{name} ({count})"))).join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admin::reading::Reading;
    use crate::observe::PoolMetrics;

    #[test]
    fn a_pool_is_slow_once_over_one_stream_in_twenty_is_late() {
        let metrics = PoolMetrics::new("main");
        let cause = || slowness(&Reading::of_metrics(&metrics).outcomes, "main", 3).map(|trouble| trouble.cause);
        assert_eq!(cause(), None);
        for seconds in [9.9; 20].into_iter().chain([10.1]) {
            metrics.first_token.observe(seconds);
        }
        assert_eq!(cause(), None);
        metrics.first_token.observe(60.0);
        assert!(cause().unwrap().starts_with("2 of 22 streams waited over 10 s"));
    }
}
