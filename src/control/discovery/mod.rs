//! Follows the DNS names and Kubernetes pods that supply a pool's workers.

mod api_server;
mod dns;
mod kubernetes;
mod pod;

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::{Gateway, Settings};
use crate::config::{Kubernetes, Pods, WorkerConfig};
use crate::fleet::Worker;

/// One pool's sources. A reload leaves running those that it does not change.
#[derive(Default)]
pub struct Discovery {
    followers: Vec<Follower>,
    /// Workers that went in the reload that brought a new source. They serve until it has answered.
    outgoing: Vec<WorkerConfig>,
}

#[derive(Clone, PartialEq)]
enum Source {
    Dns(WorkerConfig),
    Pods(Pods, Kubernetes),
}

struct Follower {
    source: Source,
    findings: Arc<Findings>,
    _task: AbortOnDropHandle<()>,
}

/// What a source last said.
struct Findings {
    /// `None` until its first answer.
    workers: Mutex<Option<Vec<WorkerConfig>>>,
    problem: Mutex<Option<String>>,
    pool: String,
    subject: String,
    gateway: Arc<Gateway>,
}

impl Discovery {
    /// All of a pool's workers, and whether a source has yet to answer or fail. Where a URL comes twice the file's
    /// entry wins, then the registered one.
    pub fn workers(
        &mut self,
        gateway: &Arc<Gateway>,
        settings: &Settings,
        pool: &str,
        former: &[Arc<Worker>],
    ) -> (Vec<WorkerConfig>, bool) {
        let stated = &settings.config.pools[pool];
        let names = stated.dns.iter().cloned().map(Source::Dns);
        let pods = stated.kubernetes.iter().map(|pods| Source::Pods(pods.clone(), settings.cluster.clone()));
        let (mut running, mut has_new_source) = (std::mem::take(&mut self.followers), false);
        for source in names.chain(pods) {
            let kept = running.extract_if(.., |follower| follower.source == source).next();
            has_new_source |= kept.is_none();
            self.followers.push(kept.unwrap_or_else(|| Follower::start(source, gateway, pool)));
        }

        let found: Vec<_> = self.followers.iter().map(|follower| follower.findings.workers.lock().clone()).collect();
        let all_answered = found.iter().all(Option::is_some);
        let has_failed = |follower: &Follower| follower.findings.problem.lock().is_some();
        let is_discovering = found.iter().zip(&self.followers).any(|(found, it)| found.is_none() && !has_failed(it));
        let all = [Some(stated.workers.clone()), Some(gateway.registry.workers(pool))].into_iter().chain(found);
        let mut urls = HashSet::new();
        let mut workers: Vec<_> = all.flatten().flatten().filter(|worker| urls.insert(worker.url.clone())).collect();
        if has_new_source {
            self.outgoing = former.iter().map(|worker| worker.config.clone()).collect();
        }
        self.outgoing.retain(|worker| !all_answered && !urls.contains(&worker.url));
        workers.extend_from_slice(&self.outgoing);
        (workers, is_discovering)
    }

    pub fn problems(&self) -> Vec<String> {
        self.followers.iter().filter_map(|follower| follower.findings.problem.lock().clone()).collect()
    }
}

impl Follower {
    fn start(source: Source, gateway: &Arc<Gateway>, pool: &str) -> Self {
        let subject = match &source {
            Source::Dns(named) => format!("the name `{}`", named.url.host()),
            Source::Pods(pods, _) => format!("the pods `{}`", pods.selector),
        };
        let (workers, problem) = Default::default();
        let findings = Arc::new(Findings { workers, problem, pool: pool.into(), subject, gateway: gateway.clone() });
        let task = match source.clone() {
            Source::Dns(named) => tokio::spawn(dns::follow(named, findings.clone())),
            Source::Pods(pods, cluster) => tokio::spawn(kubernetes::follow(pods, cluster, findings.clone())),
        };
        Self { source, findings, _task: AbortOnDropHandle::new(task) }
    }
}

impl Findings {
    fn set_workers(&self, workers: Vec<WorkerConfig>) {
        let (count, mut known) = (workers.len(), self.workers.lock());
        if known.as_ref() != Some(&workers) {
            if known.replace(workers).is_none_or(|former| former.len() != count) {
                log::info!("pool {}: {}: {count} found", self.pool, self.subject);
            }
            self.gateway.topology_changed.notify_one();
        }
    }

    /// Leaves the last known workers as they are.
    fn set_problem(&self, problem: Option<String>) {
        let problem = problem.map(|problem| format!("{}: {problem}", self.subject));
        if std::mem::replace(&mut *self.problem.lock(), problem.clone()) != problem {
            match problem {
                Some(problem) => log::warn!("pool {}: {problem}", self.pool),
                None => log::info!("pool {}: {}: all is well again", self.pool, self.subject),
            }
            self.gateway.topology_changed.notify_one();
        }
    }
}
