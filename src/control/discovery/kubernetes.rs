//! Lists pods, then watches them. After any failure it lists them again, so nothing is ever missed.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::api_server::{ApiError, ApiServer, GONE};
use super::findings::{Findings, Workers};
use super::pod;
use crate::config::{Kubernetes, Pods, WorkerConfig};
use crate::control::own_address::is_own;

/// Few enough that parsing a page holds up no stream.
const PAGE: &str = "100";
const MAX_ANSWER: usize = 64 << 20;
const MIN_PAUSE: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_secs(8);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);
const SILENT: &str = "the API server is silent";

/// `listen` is where the gateway itself listens.
pub(super) async fn follow(pods: Pods, cluster: Kubernetes, listen: SocketAddr, findings: Arc<Findings>) {
    let mut watch = PodWatch {
        pods,
        cluster,
        listen,
        findings,
        left_out: BTreeMap::new(),
        own_workload: None,
        version: String::new(),
        pause: MIN_PAUSE,
    };
    loop {
        if let Err(error) = watch.run().await {
            watch.findings.fail(format!("{error:#}"));
            if let Some(ApiError { retry_after: Some(pause), .. }) = error.downcast_ref() {
                sleep(MAX_RETRY_AFTER.min(*pause)).await;
            }
        }
        // Jitter keeps replicas from returning to a restarted server together.
        sleep(watch.pause.mul_f64(0.5 + fastrand::f64())).await;
        watch.pause = MAX_PAUSE.min(watch.pause * 2);
    }
}

enum WatchEnd {
    /// Another watch can take up where this one ended.
    Resumable,
    /// The pods must be listed again.
    Expired,
}

struct PodWatch {
    pods: Pods,
    cluster: Kubernetes,
    listen: SocketAddr,
    findings: Arc<Findings>,
    /// By name: what is wrong with a pod.
    left_out: BTreeMap<String, String>,
    /// The workload of the gateway's own pod, if the selector matches that.
    own_workload: Option<String>,
    /// The `resourceVersion` that the findings reflect.
    version: String,
    /// Before the next list.
    pause: Duration,
}

impl PodWatch {
    /// Ends well when its version has expired, which is routine.
    async fn run(&mut self) -> Result<()> {
        let server = ApiServer::new(&self.cluster, &self.pods)?;
        let own_workload = self.own_workload.clone();
        let mut workers = self.list(&server).await?;
        // Replicas that were listed before the gateway's own pod have passed for workers.
        if self.own_workload != own_workload {
            workers = self.list(&server).await?;
        }
        self.findings.set_all(workers);
        // A quiet cluster and a dead connection look alike, so the server is told to end each watch in good time.
        let seconds = (self.cluster.timeout.0.as_secs() / 2).max(1);
        loop {
            let watch = timeout(Duration::from_secs(2 * seconds), self.watch(&server, seconds));
            if let WatchEnd::Expired = watch.await.ok().context(SILENT)?? {
                return Ok(());
            }
            self.pause = MIN_PAUSE;
            // A server that ends each watch at once must not make this spin.
            sleep(MIN_PAUSE / 5).await;
        }
    }

    async fn list(&mut self, server: &ApiServer) -> Result<Workers> {
        self.left_out.clear();
        let mut workers = Workers::new();
        let mut next = String::new();
        loop {
            let page = async {
                let reply = server.get(&[("limit", PAGE), ("continue", &next)]).await?;
                let body = reply.context("the API server answered 410 to a list")?.collect(MAX_ANSWER).await?;
                anyhow::Ok(serde_json::from_slice::<Value>(&body).unwrap_or_default())
            };
            let page = timeout(self.cluster.timeout.0, page).await.ok().context(SILENT)??;
            ensure!(page["kind"] == "PodList", "the answer is not a list of pods");
            let pods = page["items"].as_array().into_iter().flatten();
            workers.extend(pods.filter_map(|pod| Some((name(pod), self.worker(pod)?))));
            next = text(&page["metadata"]["continue"]);
            if next.is_empty() {
                self.version = text(&page["metadata"]["resourceVersion"]);
                return Ok(workers);
            }
        }
    }

    async fn watch(&mut self, server: &ApiServer, seconds: u64) -> Result<WatchEnd> {
        let query = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", &self.version),
            ("timeoutSeconds", &seconds.to_string()),
        ];
        let Some(mut reply) = server.get(&query).await? else { return Ok(WatchEnd::Expired) };
        let mut unread = Vec::new();
        loop {
            self.findings.confirm();
            self.findings.set_problem(self.left_out.values().next().cloned());
            let chunk = reply.next().await.context("the watch broke")?;
            if chunk.is_empty() {
                return Ok(WatchEnd::Resumable);
            }
            unread.extend_from_slice(&chunk);
            ensure!(unread.len() <= MAX_ANSWER, "an event of over {MAX_ANSWER} bytes");
            let Some(last) = memchr::memrchr(b'\n', &chunk) else { continue };
            let lines = unread.drain(..unread.len() - chunk.len() + last + 1);
            for event in serde_json::Deserializer::from_slice(lines.as_slice()).into_iter::<Value>() {
                let event = event.context("a malformed event")?;
                let object = &event["object"];
                match (event["type"].as_str(), object["code"].as_u64().unwrap_or_default()) {
                    (Some("ADDED" | "MODIFIED"), _) => {
                        let own_workload = self.own_workload.clone();
                        let worker = self.worker(object);
                        // The gateway's own pod has got its address, so its replicas can be told now.
                        if self.own_workload != own_workload {
                            return Ok(WatchEnd::Expired);
                        }
                        self.findings.set(name(object), worker);
                    }
                    (Some("DELETED"), _) => {
                        self.left_out.remove(&name(object));
                        self.findings.set(name(object), None);
                    }
                    (Some("BOOKMARK"), _) => {}
                    (_, GONE) => return Ok(WatchEnd::Expired),
                    (_, code) => bail!(ApiError::new(code, object)),
                }
                self.version = text(&object["metadata"]["resourceVersion"]);
            }
        }
    }

    /// The pod as a worker. If something is wrong with it, that is noted instead.
    fn worker(&mut self, pod: &Value) -> Option<WorkerConfig> {
        let name = name(pod);
        self.left_out.remove(&name);
        self.read_pod(pod).unwrap_or_else(|error| {
            self.left_out.insert(name.clone(), format!("{name} is left out: {error:#}"));
            None
        })
    }

    fn read_pod(&mut self, pod: &Value) -> Result<Option<WorkerConfig>> {
        let Some(address) = pod::address(pod, &self.pods)? else { return Ok(None) };
        let workload = pod::workload(pod);
        if is_own(address, self.listen) {
            self.own_workload = workload;
            bail!("it is this gateway; narrow the selector");
        }
        let is_replica = workload.is_some() && workload == self.own_workload;
        ensure!(!is_replica, "it is a replica of this gateway; narrow the selector");
        pod::worker(pod, address, &self.pods).map(Some)
    }
}

fn name(pod: &Value) -> String {
    text(&pod["metadata"]["name"])
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}
