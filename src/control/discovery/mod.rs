//! Follows the DNS names and Kubernetes pods that supply a pool's workers.

mod api_server;
mod dns;
mod findings;
mod kubernetes;
mod pod;

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use self::findings::Findings;
use super::settings::Settings;
use crate::clock::{self, Seconds};
use crate::config::{Kubernetes, Pods, WorkerConfig, WorkerUrl};
use crate::fleet::Worker;
use crate::supervise::supervise;

/// One pool's sources.
#[derive(Default)]
pub struct Discovery {
    followers: Vec<Follower>,
    /// Workers that went in the reload that brought a new source. They serve until it has answered.
    outgoing: Vec<WorkerConfig>,
}

#[derive(Clone, PartialEq)]
enum WorkerSource {
    Dns(WorkerConfig),
    Pods(Pods, Kubernetes),
}

struct Follower {
    source: WorkerSource,
    findings: Arc<Findings>,
    _task: AbortOnDropHandle<()>,
}

impl Discovery {
    /// Follows the sources that `settings` give the pool, and leaves running those that have not changed.
    pub fn follow(
        &mut self,
        settings: &Settings,
        pool: &str,
        former: &[Arc<Worker>],
        listen: SocketAddr,
        changed: &Arc<Notify>,
    ) {
        let stated = &settings.config.pools[pool];
        let names = stated.dns.iter().cloned().map(WorkerSource::Dns);
        let pods = stated.kubernetes.iter().map(|pods| WorkerSource::Pods(pods.clone(), settings.cluster.clone()));
        let mut running = std::mem::take(&mut self.followers);
        let mut has_new_source = false;
        for source in names.chain(pods) {
            let kept = running.extract_if(.., |follower| follower.source == source).next();
            has_new_source |= kept.is_none();
            self.followers.push(kept.unwrap_or_else(|| Follower::start(source, pool, listen, changed)));
        }
        if has_new_source {
            self.outgoing = former.iter().map(|worker| worker.config.clone()).collect();
        }
    }

    /// Whether a source has yet to answer or fail.
    pub fn is_waiting(&self) -> bool {
        self.findings().any(|findings| !findings.has_answered() && findings.problem().is_none())
    }

    /// The `listed` workers, then those that are found. Where a URL comes twice, the first wins. `is_in_doubt` tells
    /// whether a worker is down, or has been gone at any time since the given one.
    pub fn workers(
        &mut self,
        listed: impl Iterator<Item = WorkerConfig>,
        is_in_doubt: impl Fn(&WorkerUrl, Seconds) -> bool,
    ) -> Vec<WorkerConfig> {
        // While a source fails, nothing tells us that a worker's address has passed to another server, which must get
        // no prompts or keys.
        for findings in self.findings() {
            findings.forget_unconfirmed(&is_in_doubt);
        }
        let all_answered = self.findings().all(Findings::has_answered);
        let mut urls = HashSet::new();
        let all = listed.chain(self.findings().flat_map(Findings::workers));
        let workers = Vec::from_iter(all.filter(|worker| urls.insert(worker.url.clone())));
        self.outgoing
            .retain(|worker| !(all_answered || urls.contains(&worker.url) || is_in_doubt(&worker.url, clock::now())));
        workers.into_iter().chain(self.outgoing.clone()).collect()
    }

    pub fn problems(&self) -> Vec<String> {
        self.findings().filter_map(Findings::problem).collect()
    }

    fn findings(&self) -> impl Iterator<Item = &Findings> {
        self.followers.iter().map(|follower| &*follower.findings)
    }
}

impl Follower {
    fn start(source: WorkerSource, pool: &str, listen: SocketAddr, changed: &Arc<Notify>) -> Self {
        let subject = match &source {
            WorkerSource::Dns(named) => format!("the name `{}`", named.url.host()),
            WorkerSource::Pods(pods, _) => format!("the pods `{}`", pods.selector),
        };
        let name = format!("pool {pool}: following {subject}");
        let findings = Arc::new(Findings::new(pool, subject, changed.clone()));
        let task = supervise(name, (source.clone(), findings.clone()), move |(source, findings)| async move {
            match source {
                WorkerSource::Dns(named) => dns::follow(named, findings).await,
                WorkerSource::Pods(pods, cluster) => kubernetes::follow(pods, cluster, listen, findings).await,
            }
        });
        Self { source, findings, _task: task }
    }
}
