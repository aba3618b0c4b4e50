//! Follows the DNS names and Kubernetes pods that supply a pool's workers.

mod api_server;
mod dns;
mod findings;
mod kubernetes;
mod pod;

use std::collections::HashSet;
use std::sync::Arc;

use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use self::findings::Findings;
use super::Settings;
use crate::config::{Kubernetes, Pods, WorkerConfig, WorkerUrl};
use crate::fleet::Worker;

/// One pool's sources.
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

impl Discovery {
    /// Follows the sources that `settings` give the pool, and leaves running those that have not changed.
    pub fn follow(&mut self, settings: &Settings, pool: &str, former: &[Arc<Worker>], changed: &Arc<Notify>) {
        let stated = &settings.config.pools[pool];
        let names = stated.dns.iter().cloned().map(Source::Dns);
        let pods = stated.kubernetes.iter().map(|pods| Source::Pods(pods.clone(), settings.cluster.clone()));
        let (mut running, mut has_new_source) = (std::mem::take(&mut self.followers), false);
        for source in names.chain(pods) {
            let kept = running.extract_if(.., |follower| follower.source == source).next();
            has_new_source |= kept.is_none();
            self.followers.push(kept.unwrap_or_else(|| Follower::start(source, pool, changed)));
        }
        if has_new_source {
            self.outgoing = former.iter().map(|worker| worker.config.clone()).collect();
        }
    }

    /// Whether a source has yet to answer or fail.
    pub fn is_waiting(&self) -> bool {
        self.findings().any(|findings| !findings.has_answered() && findings.problem().is_none())
    }

    /// The `listed` workers, then those that are found. Where a URL comes twice, the first wins.
    pub fn workers(
        &mut self,
        listed: impl Iterator<Item = WorkerConfig>,
        is_down: impl Fn(&WorkerUrl) -> bool,
    ) -> Vec<WorkerConfig> {
        // A name that has gone for good fails like a resolver that is out of reach. Its addresses may pass to other
        // servers, which must get no prompts or keys.
        for name in self.followers.iter().filter(|follower| matches!(follower.source, Source::Dns(_))) {
            name.findings.forget_unconfirmed(|worker| is_down(&worker.url));
        }
        let (all_answered, mut urls) = (self.findings().all(Findings::has_answered), HashSet::new());
        let all = listed.chain(self.findings().flat_map(Findings::workers));
        let workers = Vec::from_iter(all.filter(|worker| urls.insert(worker.url.clone())));
        self.outgoing.retain(|worker| !(all_answered || urls.contains(&worker.url) || is_down(&worker.url)));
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
    fn start(source: Source, pool: &str, changed: &Arc<Notify>) -> Self {
        let subject = match &source {
            Source::Dns(named) => format!("the name `{}`", named.url.host()),
            Source::Pods(pods, _) => format!("the pods `{}`", pods.selector),
        };
        let findings = Arc::new(Findings::new(pool, subject, changed.clone()));
        let task = match source.clone() {
            Source::Dns(named) => tokio::spawn(dns::follow(named, findings.clone())),
            Source::Pods(pods, cluster) => tokio::spawn(kubernetes::follow(pods, cluster, findings.clone())),
        };
        Self { source, findings, _task: AbortOnDropHandle::new(task) }
    }
}
