//! The binary: run once in a temporary folder, or kept serving from one.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use super::{CHAT, Engine, Raw, Request, chat, eventually, streamed_chat, within};

const CONFIG: &str = "shunter.toml";
const LOG: &str = "logs/stderr";

/// A `[pools.NAME]` table. More of its keys may be appended.
pub fn pool(name: &str, policy: &str, engines: &[&Engine]) -> String {
    pool_of(name, policy, &Vec::from_iter(engines.iter().map(|engine| engine.entry(""))))
}

/// The same, from each worker's entry.
pub fn pool_of(name: &str, policy: &str, workers: &[String]) -> String {
    format!("[pools.{name}]\npolicy = '{policy}'\nworkers = [{}]\n", workers.join(", "))
}

/// The binary's working folder and environment.
pub struct Folder {
    root: TempDir,
    env: Vec<(String, String)>,
    wrapper: Vec<String>,
}

/// A command that has ended.
#[derive(Debug)]
pub struct Run {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Folder {
    pub fn new() -> Self {
        Self { root: TempDir::new().unwrap(), env: Vec::new(), wrapper: Vec::new() }
    }

    pub fn file(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        self.write(name, contents);
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Runs the binary through a command that ends by executing its arguments.
    pub fn through(self, wrapper: &[&str]) -> Self {
        Self { wrapper: wrapper.iter().map(ToString::to_string).collect(), ..self }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// Saves by rename, so that no reader sees half a file.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let (path, draft) = (self.path(name), self.path(&format!("{name}.draft")));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&draft, contents).unwrap();
        fs::rename(draft, path).unwrap();
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut words = self.wrapper.iter().map(String::as_str).chain([env!("CARGO_BIN_EXE_shunter")]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).args(args).current_dir(&self.root).envs(self.env.clone()).stdin(Stdio::null());
        command
    }

    pub async fn run(&self, args: &[&str]) -> Run {
        let mut command = tokio::process::Command::from(self.command(args));
        let output = within("the command to end", command.kill_on_drop(true).output()).await.unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Run { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    /// Serves `config` as `shunter.toml`, once every worker has been probed.
    pub async fn start(self, config: &str) -> Gateway {
        self.file(CONFIG, config).serve(&["--config", CONFIG]).await
    }

    /// Runs `shunter serve` with these flags on free ports, and returns once every worker has been probed.
    pub async fn serve(self, flags: &[&str]) -> Gateway {
        let gateway =
            self.launch(&[&["serve", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"], flags].concat()).await;
        gateway.probed().await;
        gateway
    }

    /// Runs exactly these arguments, and returns once the process listens.
    pub async fn launch(self, args: &[&str]) -> Gateway {
        self.write(LOG, "");
        let log = File::options().append(true).open(self.path(LOG)).unwrap();
        let child = self.command(args).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let mut gateway = Gateway { folder: self, child, address: String::new(), admin_address: String::new() };
        let after = |log: &str, marker| {
            let (_, rest) = log.split_once(marker)?.1.split_once("://")?;
            Some(rest[..rest.find([',', ' ', '\n', '"'])?].to_string())
        };
        eventually("the gateway listens", async || {
            assert_eq!(gateway.child.try_wait().unwrap(), None, "the gateway ended at once");
            let log = gateway.log();
            let addresses = after(&log, "listening on ").zip(after(&log, "admin on "));
            addresses.map(|found| (gateway.address, gateway.admin_address) = found).is_some()
        })
        .await;
        gateway
    }
}

/// Killed when dropped. A failing test prints its log.
pub struct Gateway {
    pub folder: Folder,
    child: Child,
    /// As `host:port`.
    pub address: String,
    pub admin_address: String,
}

impl Gateway {
    pub async fn start(config: &str) -> Self {
        Folder::new().start(config).await
    }

    /// One round-robin pool. `more` is further keys of that pool, then further tables.
    pub async fn before(engines: &[&Engine], more: &str) -> Self {
        Self::start(&(pool("main", "round_robin", engines) + more)).await
    }

    /// The same, with `script` as `policy.rhai`.
    pub async fn scripted(script: &str, engines: &[&Engine], more: &str) -> Self {
        Folder::new().file("policy.rhai", script).start(&(pool("main", "policy.rhai", engines) + more)).await
    }

    pub fn chat(&self) -> Request {
        self.post(CHAT, chat("hi"))
    }

    pub fn streamed_chat(&self) -> Request {
        self.post(CHAT, streamed_chat("hi"))
    }

    /// The start of a chat request, up to these headers and the blank line.
    pub async fn raw_chat(&self, headers: &[&str]) -> Raw {
        let mut client = self.raw().await;
        client.send(format!("POST {CHAT} HTTP/1.1\r\nhost: gateway\r\n{}\r\n\r\n", headers.join("\r\n"))).await;
        client
    }

    pub fn request(&self, method: &str, path: &str) -> Request {
        Request::new(&self.address, method, path)
    }

    pub fn get(&self, path: &str) -> Request {
        self.request("GET", path)
    }

    pub fn post(&self, path: &str, body: impl ToString) -> Request {
        self.request("POST", path).body(body.to_string())
    }

    pub async fn raw(&self) -> Raw {
        Raw::connect(&self.address).await
    }

    /// Carries the token, if the folder's environment has one.
    pub fn admin(&self, method: &str, path: &str) -> Request {
        let tokens = self.folder.env.iter().filter(|(name, _)| name == "SHUNTER_ADMIN_TOKEN");
        tokens.fold(Request::new(&self.admin_address, method, path), |request, (_, token)| request.key(token))
    }

    pub async fn status(&self) -> Value {
        self.admin("GET", "/status").send().await.ok().json()
    }

    /// Every pool's targets, as `/status` has them.
    pub async fn targets(&self) -> Vec<Value> {
        let status = self.status().await;
        status["pools"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|pool| pool["targets"].as_array().unwrap().clone())
            .collect()
    }

    /// One field of every target.
    pub async fn column(&self, field: &str) -> Vec<Value> {
        self.targets().await.iter().map(|target| target[field].clone()).collect()
    }

    pub async fn metrics(&self) -> String {
        self.admin("GET", "/metrics").send().await.ok().text()
    }

    /// The sum of the series of this name that have all of `labels`, each written `name="value"`.
    pub async fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        let metrics = self.metrics().await;
        let series =
            metrics.lines().filter_map(|line| line.strip_prefix(name)).filter(|rest| rest.starts_with(['{', ' ']));
        let wanted = series.filter(|rest| labels.iter().all(|label| rest.contains(label)));
        wanted.map(|rest| rest.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap()).sum()
    }

    /// The failures that have been counted against all targets.
    pub async fn failures(&self) -> f64 {
        self.metric("shunter_target_failures_total", &[]).await
    }

    /// Its stdout and stderr so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path(LOG)).unwrap()).into()
    }

    /// The lines of `ACCESS_LOG`, once there are this many.
    pub async fn access_log(&self, count: usize) -> Vec<Value> {
        let read = || fs::read_to_string(self.folder.path("logs/access")).unwrap_or_default();
        eventually("the access log is written", async || read().matches('\n').count() == count).await;
        read().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub async fn logs(&self, text: &str) {
        eventually(&format!("the log has `{text}`"), async || self.log().contains(text)).await;
    }

    /// Saves a file, and returns once the gateway has taken or refused it and probed any new worker.
    pub async fn edit(&self, name: &str, contents: impl AsRef<[u8]>) {
        self.reloading(|| self.folder.write(name, contents)).await;
    }

    pub async fn reconfigure(&self, config: &str) {
        self.edit(CONFIG, config).await;
    }

    /// The same, for any other way of changing files.
    pub async fn reloading(&self, change: impl FnOnce()) {
        let before = self.metric("shunter_reloads_total", &[]).await;
        change();
        eventually("a reload is counted", async || self.metric("shunter_reloads_total", &[]).await > before).await;
        self.probed().await;
    }

    pub async fn probed(&self) {
        eventually("every worker is probed", async || {
            self.column("state").await.iter().all(|state| state != "probing")
        })
        .await;
    }

    /// Waits until the targets, in order, are in these states.
    pub async fn reaches(&self, states: &[&str]) {
        eventually(&format!("the targets are {states:?}"), async || self.column("state").await == states).await;
    }

    /// Waits until no request, body or load is counted anywhere.
    pub async fn settles(&self) {
        eventually("every count is zero", async || {
            let status = self.status().await;
            let is_idle = |target: &Value| target["inflight"] == 0 && target["queued_tokens"] == 0.0;
            let is_empty =
                |pool: &Value| pool["queued"] == 0 && pool["targets"].as_array().unwrap().iter().all(is_idle);
            status["open_requests"] == 0
                && status["buffered_bytes"] == 0
                && status["pools"].as_array().unwrap().iter().all(is_empty)
        })
        .await;
    }

    pub async fn queues(&self, count: usize) {
        let what = format!("{count} requests are queued");
        eventually(&what, async || self.metric("shunter_queued_requests", &[]).await == count as f64).await;
    }

    /// Its resident memory in KiB and its open descriptors, from Linux's /proc.
    pub fn footprint(&self) -> (usize, usize) {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let resident = status.split_once("VmRSS:").unwrap().1.split_whitespace().next().unwrap();
        (resident.parse().unwrap(), fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count())
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub async fn exit(&mut self) -> ExitStatus {
        eventually("the gateway exits", async || !self.is_running()).await;
        self.child.wait().unwrap()
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        let log = self.log();
        if std::thread::panicking() {
            eprintln!("The gateway's log:\n{log}");
        } else {
            assert!(!log.contains("panicked at"), "the gateway panicked:\n{log}");
        }
    }
}
