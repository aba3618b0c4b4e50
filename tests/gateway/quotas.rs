//! Tenants' limits on requests and tokens: at one gateway, through a restart and an upgrade, and among replicas.
//!
//! The fake engines count 7 tokens for any prompt, and answer with `max_tokens` tokens, or else with 3.

use std::process::Stdio;
use std::time::{SystemTime, UNIX_EPOCH};

use futures::future::join_all;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};

use crate::lifecycle::Successor;
use crate::support::*;

const DAILY: &str = "tokens_per_day = 1000";

fn config(engine: &Engine, limits: &str) -> String {
    pool("main", "round_robin", &[engine])
        + &format!("[tenants.bob]\nkeys = 'kb'\n[tenants.ann]\nkeys = 'ka'\n{limits}\n")
}

/// A gateway that keeps its state in its own folder.
async fn start(config: &str) -> Gateway {
    Folder::new().env("SHUNTER_STATE_DIR", "state").start(config).await
}

async fn limited(limits: &str) -> (Engine, Gateway) {
    let engine = Engine::generic().start().await;
    let gateway = start(&config(&engine, limits)).await;
    (engine, gateway)
}

fn ask(gateway: &Gateway, fields: Value) -> Request {
    gateway.post(CHAT, with(chat("hi"), fields)).key("ka")
}

/// A request that is charged this many tokens.
fn spend(gateway: &Gateway, tokens: u64) -> Request {
    ask(gateway, json!({"max_tokens": tokens - 7}))
}

fn number(reply: &Reply, header: &str) -> u64 {
    reply.header(header).unwrap_or_else(|| panic!("no {header} in {reply:?}")).parse().unwrap()
}

async fn tokens_left(gateway: &Gateway) -> u64 {
    number(&gateway.get("/v1/models").key("ka").send().await.ok(), "x-ratelimit-remaining-tokens")
}

async fn has_left(gateway: &Gateway, tokens: u64) {
    eventually(&format!("{tokens} tokens are left"), async || tokens_left(gateway).await == tokens).await;
}

/// Sends the requests at once, and counts those that are served. The others must get 429.
async fn burst(requests: impl Iterator<Item = Request>) -> usize {
    let replies = join_all(requests.map(Request::send)).await;
    assert!(replies.iter().all(|reply| [200, 429].contains(&reply.status)), "{replies:?}");
    replies.iter().filter(|reply| reply.status == 200).count()
}

fn unix_millis() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as u64
}

#[tokio::test]
async fn a_burst_gets_one_limits_worth_and_a_wait() {
    let (engine, gateway) = limited("requests_per_minute = 10").await;
    assert_eq!(burst((0..40).map(|_| ask(&gateway, json!({})))).await, 10);
    assert_eq!(engine.count(), 10);

    let refused = ask(&gateway, json!({})).send().await.refused(429, "10 of its 10 `requests_per_minute`");
    assert_eq!(refused.json()["error"]["code"], "rate_limit_exceeded");
    assert!((30..=60).contains(&number(&refused, "retry-after")));
    assert_eq!(refused.header("x-should-retry"), None);
    assert_eq!(number(&refused, "x-ratelimit-limit-requests"), 10);
    assert_eq!(number(&refused, "x-ratelimit-remaining-requests"), 0);
    let reset = humantime::parse_duration(refused.header("x-ratelimit-reset-requests").unwrap()).unwrap();
    assert!((30..=60).contains(&reset.as_secs()));
    assert_eq!(refused.header("x-ratelimit-limit-tokens"), None);

    let other = gateway.chat().key("kb").send().await.ok();
    assert_eq!(other.header("x-ratelimit-limit-requests"), None);
}

#[tokio::test]
async fn tokens_are_reserved_and_then_settled() {
    let (engine, gateway) = limited("tokens_per_minute = 1000").await;
    let (mut call, stream) = engine.streaming(ask(&gateway, json!({"stream": true, "max_tokens": 300, "n": 2}))).await;
    assert!((350..400).contains(&tokens_left(&gateway).await));
    assert!(stream.headers.contains_key("x-ratelimit-remaining-tokens"));
    spend(&gateway, 500).send().await.refused(429, "`tokens_per_minute`");
    let sampled = json!({"text": "a", "sampling_params": {"n": 3, "max_new_tokens": 150}});
    gateway.post("/generate", sampled).key("ka").send().await.refused(429, "`tokens_per_minute`");
    let batch = json!({"model": MODEL, "prompt": ["a", "b", "c"], "max_tokens": 150});
    gateway.post("/v1/completions", batch).key("ka").send().await.refused(429, "`tokens_per_minute`");

    call.event(json!({"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 30}})).await;
    call.finish().await;
    stream.rest().await.ok();
    assert_eq!(tokens_left(&gateway).await, 960);
    spend(&gateway, 500).send().await.ok();
    assert_eq!(tokens_left(&gateway).await, 460);

    // What is assumed of an answer with no `max_tokens` is more than is left, and refuses nothing.
    let served = ask(&gateway, json!({})).send().await.ok();
    assert!((430..460).contains(&number(&served, "x-ratelimit-remaining-tokens")));
    assert_eq!(tokens_left(&gateway).await, 450);
    gateway.post("/tokenize", chat(&"word ".repeat(5000))).key("ka").send().await.ok();
    assert_eq!(tokens_left(&gateway).await, 450);
}

#[tokio::test]
async fn a_request_that_no_worker_took_costs_no_tokens() {
    let (engine, gateway) = limited("tokens_per_minute = 1000\nrequests_per_minute = 5").await;
    engine.once(Act::error(400));
    assert_eq!(spend(&gateway, 500).send().await.status, 400);
    let refused = spend(&gateway, 500).header(RANK, 9).send().await;
    assert_eq!(refused.status, 400);
    assert_eq!(number(&refused, "x-ratelimit-remaining-tokens"), 1000);
    assert_eq!(number(&refused, "x-ratelimit-remaining-requests"), 3);
}

#[tokio::test]
async fn a_cancelled_stream_pays_for_the_work_done() {
    let (engine, gateway) = limited("tokens_per_day = 10000").await;
    let body = with(streamed_chat(&"word ".repeat(400)), json!({"max_tokens": 5000}));
    let (call, stream) = engine.streaming(gateway.post(CHAT, body).key("ka")).await;
    drop(stream);
    call.closed().await;
    gateway.settles().await;
    let left = tokens_left(&gateway).await;
    assert!((9400..9600).contains(&left), "{left}");
}

#[tokio::test]
async fn what_can_never_fit_is_told_so_but_not_on_a_close_estimate() {
    let (_engine, gateway) = limited("tokens_per_minute = 1000").await;
    for request in [
        ask(&gateway, json!({"max_tokens": 1001})),
        ask(&gateway, json!({"max_tokens": 1e300, "n": 1e300})),
        gateway.post(CHAT, chat(&"word ".repeat(5000))).key("ka"),
    ] {
        let refused = request.send().await.refused(429, "can never fit");
        assert_eq!([refused.header("retry-after"), refused.header("x-should-retry")], [None, Some("false")]);
    }
    ask(&gateway, json!({"metadata": "no part of the prompt ".repeat(1000), "max_tokens": 3})).send().await.ok();

    let (_engine, gateway) = limited("tokens_per_minute = 1000").await;
    gateway.post(CHAT, chat(&"wordy ".repeat(900))).key("ka").send().await.ok();
}

#[tokio::test]
async fn a_spent_day_lasts_until_midnight_unless_open_requests_hold_it() {
    let (engine, gateway) = limited("tokens_per_day = 1000\ntokens_per_minute = 5000").await;
    let (mut call, stream) = engine.streaming(ask(&gateway, json!({"stream": true, "max_tokens": 900}))).await;
    let refused = spend(&gateway, 500).send().await.refused(429, "Open requests hold");
    assert_eq!([refused.header("retry-after"), refused.header("x-should-retry")], [Some("10"), None]);
    call.event(json!({"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 893}})).await;
    call.finish().await;
    stream.rest().await.ok();

    let refused = spend(&gateway, 500).send().await.refused(429, "00:00 UTC");
    let until_midnight = 86_400 - unix_millis() / 1000 % 86_400;
    assert!(number(&refused, "retry-after").abs_diff(until_midnight) < 30);
    assert!(refused.header("x-should-retry") == Some("false") || until_midnight < 90);
    assert_eq!(refused.json()["error"]["code"], "insufficient_quota");
    assert_eq!(number(&refused, "x-ratelimit-limit-tokens"), 1000);
    assert_eq!(number(&refused, "x-ratelimit-remaining-tokens"), 100);
}

#[tokio::test]
async fn a_passthrough_route_counts_its_requests() {
    let engine = Engine::generic().start().await;
    let more = "passthrough = ['/upload']\n[tenants.ann]\nkeys = 'ka'\nrequests_per_minute = 1";
    let gateway = Gateway::before(&[&engine], more).await;
    engine.always(Act::Reply(200, "{}".into()));
    let served = gateway.post("/upload", "x").key("ka").send().await.ok();
    assert_eq!(number(&served, "x-ratelimit-remaining-requests"), 0);
    gateway.post("/upload", "x").key("ka").send().await.refused(429, "`requests_per_minute`");
}

#[tokio::test]
async fn a_workers_own_limits_do_not_pass_for_the_tenants() {
    let (engine, gateway) = limited("requests_per_minute = 10").await;
    engine.always(Act::Step);
    for (key, expected) in [("ka", vec!["10"]), ("kb", vec![])] {
        let reply = gateway.chat().key(key).spawn();
        let theirs = "x-ratelimit-limit-requests: 5000\r\nX-RateLimit-Remaining-Tokens: 9\r\nconnection: close";
        engine.call().await.write(format!("HTTP/1.1 200 \r\n{theirs}\r\ncontent-length: 2\r\n\r\n{{}}")).await;
        let reply = reply.await.unwrap().ok();
        assert_eq!(Vec::from_iter(reply.headers.get_all("x-ratelimit-limit-requests")), expected);
        assert_eq!(reply.header("x-ratelimit-remaining-tokens"), None);
    }
}

#[tokio::test]
async fn a_reload_changes_a_limit_and_keeps_its_count() {
    let (engine, gateway) = limited(DAILY).await;
    spend(&gateway, 600).send().await.ok();
    gateway.reconfigure(&config(&engine, "tokens_per_minute = 500")).await;
    spend(&gateway, 10).send().await.refused(429, "600 of its 500");
    gateway.reconfigure(&config(&engine, "tokens_per_day = 2000")).await;
    assert_eq!(tokens_left(&gateway).await, 1400);
    gateway.reconfigure(&config(&engine, "tokens_per_day = 0")).await;
    gateway.logs("reload refused").await;
}

#[tokio::test]
async fn the_days_count_survives_a_stop_and_a_kill() {
    let engine = Engine::generic().start().await;
    for variable in ["SHUNTER_STATE_DIR", "XDG_STATE_HOME"] {
        let shared = Folder::new().file("shunter.toml", config(&engine, DAILY));
        let [state, file] = ["state", "shunter.toml"].map(|name| shared.path(name).display().to_string());
        let restart = async || Folder::new().env(variable, &state).serve(&["--config", &file]).await;

        let mut gateway = restart().await;
        spend(&gateway, 100).send().await.ok();
        gateway.signal(Signal::TERM);
        assert!(gateway.exit().await.success());

        let gateway = restart().await;
        assert_eq!(tokens_left(&gateway).await, 900);
        spend(&gateway, 250).send().await.ok();
        let entries = |folder: std::path::PathBuf| folder.read_dir().into_iter().flatten().map(|it| it.unwrap().path());
        eventually("the count is saved", async || {
            let files = entries(state.clone().into()).flat_map(entries).flat_map(entries);
            let mut files = files.chain(entries(shared.path("state/quotas"))).filter(|path| path.extension().is_some());
            files.any(|path| std::fs::read_to_string(path).is_ok_and(|text| text.contains("\"settled\":250")))
        })
        .await;
        drop(gateway);
        assert_eq!(tokens_left(&restart().await).await, 650);
    }
}

#[tokio::test]
async fn a_saved_count_opens_and_yesterdays_or_a_broken_one_does_no_harm() {
    let (engine, sample) = (Engine::generic().start().await, include_str!("../released/quotas-v1.json"));
    let dated = |time: u64| sample.replace("1798912345678", &time.to_string());
    let folder = Folder::new()
        .env("SHUNTER_STATE_DIR", "state")
        .file("state/quotas/today.json", dated(unix_millis()))
        .file("state/quotas/yesterday.json", dated(unix_millis() - 86_400_000).replace("8126", "1"))
        .file("state/quotas/later.json", r#"{"version":2}"#)
        .file("state/quotas/cut.json", &sample[..50]);
    let gateway = folder.start(&config(&engine, DAILY)).await;
    assert_eq!(tokens_left(&gateway).await, 300);
    assert!(!gateway.folder.path("state/quotas/yesterday.json").exists());
    gateway.logs("later.json are left out: it has version 2").await;
    gateway.logs("cut.json are left out").await;
}

#[tokio::test]
async fn an_upgrade_keeps_the_count_of_both_processes_with_no_file() {
    let engine = Engine::generic().start().await;
    let mut gateway = Folder::new().env("XDG_STATE_HOME", "/dev/null").start(&config(&engine, DAILY)).await;
    spend(&gateway, 100).send().await.ok();
    gateway.logs("cannot save the day's counts").await;
    upgrades_with_a_stream_open(&engine, &mut gateway).await;
}

/// Expects 100 of 1,000 tokens to have been used.
async fn upgrades_with_a_stream_open(engine: &Engine, gateway: &mut Gateway) {
    let (mut call, stream) = engine.streaming(ask(gateway, json!({"stream": true, "max_tokens": 500}))).await;
    let second = Successor::of(gateway.pid(), gateway).await;
    assert!((350..400).contains(&tokens_left(gateway).await));
    spend(gateway, 500).send().await.refused(429, "Open requests hold");
    spend(gateway, 50).send().await.ok();
    let _third = Successor::of(second.0, gateway).await;

    call.event(json!({"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 13}})).await;
    call.finish().await;
    stream.rest().await.ok();
    assert!(gateway.exit().await.success());
    has_left(gateway, 830).await;
}

/// A Valkey that speaks only TLS, and keeps nothing when it stops.
struct TlsStore {
    folder: Folder,
    port: u16,
    process: Option<Child>,
}

impl TlsStore {
    async fn new() -> Self {
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let folder = Folder::new().file("cert.pem", identity.cert.pem());
        folder.write("key.pem", identity.signing_key.serialize_pem());
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut store = Self { folder, port, process: None };
        store.start().await;
        store
    }

    async fn start(&mut self) {
        let mut command = Command::new("valkey-server");
        command.args(["--bind", "127.0.0.1", "--port", "0", "--tls-port", &self.port.to_string(), "--save", ""]);
        command.args(["--tls-cert-file", "cert.pem", "--tls-key-file", "key.pem", "--tls-auth-clients", "no"]);
        command.args(["--requirepass", "hunter2"]).current_dir(self.folder.path(""));
        self.process = Some(command.stdout(Stdio::null()).kill_on_drop(true).spawn().expect("valkey-server"));
        let listens = async || tokio::net::TcpStream::connect(("127.0.0.1", self.port)).await.is_ok();
        eventually("the store listens", listens).await;
    }

    async fn stop(&mut self) {
        self.process.take().unwrap().kill().await.unwrap();
    }

    fn freeze(&self) {
        let pid = self.process.as_ref().and_then(Child::id).and_then(|id| Pid::from_raw(id as i32));
        kill_process(pid.unwrap(), Signal::STOP).unwrap();
    }

    fn certificate(&self) -> String {
        self.folder.path("cert.pem").display().to_string()
    }

    fn table_without_ca(&self) -> String {
        format!("[replicas]\nstore = 'rediss://:hunter2@127.0.0.1:{}'\n", self.port)
    }

    fn table(&self) -> String {
        format!("{}ca = '{}'\n", self.table_without_ca(), self.certificate())
    }

    /// Returns once they have all seen each other.
    async fn three_gateways(&self, config: &str) -> [Gateway; 3] {
        let config = format!("{config}{}", self.table());
        let gateways = [start(&config).await, start(&config).await, start(&config).await];
        for gateway in &gateways {
            counts_gateways(gateway, 3).await;
        }
        gateways
    }
}

async fn counts_gateways(gateway: &Gateway, count: u32) {
    eventually("the gateways are counted", async || gateway.status().await["pools"][0]["gateways"] == count).await;
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn three_gateways_admit_one_limits_worth_of_a_burst() {
    let (engine, store) = (Engine::generic().start().await, TlsStore::new().await);
    let limits = "requests_per_minute = 50\n[tenants.cy]\nkeys = 'kc'\ntokens_per_day = 10500";
    let gateways = store.three_gateways(&config(&engine, limits)).await;
    let each = || gateways.iter().cycle().take(150);
    assert_eq!(burst(each().map(|gateway| ask(gateway, json!({})))).await, 50);
    assert_eq!(burst(each().map(|gateway| spend(gateway, 1000).key("kc"))).await, 10);
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn while_the_store_is_silent_each_gateway_takes_its_part_of_what_is_left() {
    let (engine, store) = (Engine::generic().start().await, TlsStore::new().await);
    let gateways = store.three_gateways(&config(&engine, "tokens_per_day = 10000")).await;
    for gateway in &gateways {
        spend(gateway, 1000).send().await.ok();
    }
    for gateway in &gateways {
        has_left(gateway, 7000).await;
    }
    store.freeze();
    let served = burst(gateways.iter().cycle().take(300).map(|gateway| spend(gateway, 100))).await;
    assert!((57..=72).contains(&served), "{served}");
    gateways[0].logs("taking 1/3 of each tenant's limits").await;
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn the_days_count_outlasts_a_gateway_and_the_store() {
    let (engine, mut store) = (Engine::generic().start().await, TlsStore::new().await);
    let config = config(&engine, DAILY) + &store.table();
    let mut first = start(&config).await;
    spend(&first, 600).send().await.ok();
    first.signal(Signal::TERM);
    first.exit().await;

    let second = start(&config).await;
    spend(&second, 500).send().await.refused(429, "600 of its 1000");
    store.stop().await;
    spend(&second, 100).send().await.ok();
    store.start().await;
    has_left(&start(&config).await, 300).await;
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn an_upgrade_counts_nothing_twice_with_a_store_and_files() {
    let (engine, store) = (Engine::generic().start().await, TlsStore::new().await);
    let mut gateway = start(&(config(&engine, DAILY) + &store.table())).await;
    spend(&gateway, 100).send().await.ok();
    upgrades_with_a_stream_open(&engine, &mut gateway).await;
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn the_stores_certificate_is_checked_against_the_systems_roots_or_the_stated_ones() {
    let (engine, store) = (Engine::generic().start().await, TlsStore::new().await);
    let config = pool("main", "round_robin", &[&engine]) + &store.table_without_ca();
    let wary = Gateway::start(&config).await;
    wary.logs("invalid peer certificate").await;
    assert!(!wary.log().contains("hunter2"));
    counts_gateways(&Folder::new().env("SSL_CERT_FILE", &store.certificate()).start(&config).await, 1).await;

    let with_no_roots = Folder::new().file("none.pem", "").env("SSL_CERT_FILE", "none.pem").env("SSL_CERT_DIR", ".");
    counts_gateways(&with_no_roots.start(&(pool("main", "round_robin", &[&engine]) + &store.table())).await, 1).await;
}

#[tokio::test]
async fn a_store_that_would_not_be_checked_is_a_mistake() {
    for (table, words) in [
        ("store = 'redis://127.0.0.1:1'\nca = 'ca.pem'", "starts with rediss://"),
        ("store = 'rediss://127.0.0.1:1/#insecure'", "always checked"),
        ("store = 'rediss://127.0.0.1:1'\nca = 'ca.pem'", "not PEM certificates"),
        ("store = 'rediss://127.0.0.1:1'\nca = 'missing.pem'", "missing.pem"),
    ] {
        let config = format!("[pools.main]\nregistration = true\n[replicas]\n{table}");
        let run = Folder::new().file("ca.pem", "words").file("c.toml", config).run(&["check", "c.toml"]).await;
        assert!(run.code == Some(1) && (run.stdout.clone() + &run.stderr).contains(words), "{run:?}");
    }
}
