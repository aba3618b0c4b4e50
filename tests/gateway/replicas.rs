//! Gateways that share a fleet through a real Valkey.

use std::process::Stdio;
use std::time::Duration;

use redis::AsyncCommands;
use redis::aio::MultiplexedConnection;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::net::TcpSocket;
use tokio::process::{Child, Command};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::support::*;

/// Refuses with one fact of every target if asked to. Otherwise follows the cache and the session, or `x-to`.
const SCRIPT: &str = r#"
fn pick(req, targets) {
    if req.header("x-tell") != () {
        let facts = [];
        for t in targets {
            facts.push(switch req.header("x-tell") {
                "inflight" => t.inflight,
                "queued" => t.queued_tokens,
                "cached" => t.cached_tokens,
                "shared" => req.shared_tokens,
                "turns" => req.session_turns,
                "returns" => (100 * req.return_rate).to_int(),
                "turn" => t.turn,
                "rate" => t.prefill_rate.to_int(),
            });
        }
        return reject(418, `${facts}`);
    }
    let best = targets.min_by(targets.uncached_tokens);
    targets.sticky(req.session, if req.header("x-to") == "1" { targets[1] } else { best })
}
"#;

/// A store on a Unix socket in a folder of its own, which keeps nothing when it stops.
struct Valkey {
    folder: TempDir,
    process: Option<Child>,
}

impl Valkey {
    async fn new() -> Self {
        let mut valkey = Self { folder: TempDir::new().unwrap(), process: None };
        valkey.start().await;
        valkey
    }

    fn url(&self) -> String {
        format!("redis+unix://{}/socket?pass=hunter2", self.folder.path().display())
    }

    async fn connect(&self) -> redis::RedisResult<MultiplexedConnection> {
        redis::Client::open(self.url())?.get_multiplexed_async_connection().await
    }

    async fn start(&mut self) {
        let mut command = Command::new("valkey-server");
        command.args(["--port", "0", "--unixsocket", "socket", "--save", "", "--requirepass", "hunter2"]);
        command.current_dir(&self.folder).stdout(Stdio::null()).kill_on_drop(true);
        self.process = Some(command.spawn().expect("valkey-server is on the PATH"));
        eventually("the store answers", async || self.connect().await.is_ok()).await;
    }

    async fn stop(&mut self) {
        self.process.take().unwrap().kill().await.unwrap();
    }

    fn signal(&self, signal: Signal) {
        let pid = self.process.as_ref().and_then(Child::id).and_then(|id| Pid::from_raw(id as i32));
        kill_process(pid.unwrap(), signal).unwrap();
    }
}

struct Site {
    valkey: Valkey,
    engines: [Engine; 2],
}

impl Site {
    async fn new() -> Self {
        Self { valkey: Valkey::new().await, engines: [Engine::sglang().start().await, Engine::sglang().start().await] }
    }

    fn alone(&self) -> String {
        pool("main", "policy.rhai", &self.engines.each_ref()) + "[health]\ninterval = '100ms'\n"
    }

    fn shared(&self) -> String {
        format!("{}[replicas]\nstore = '{}'\n", self.alone(), self.valkey.url())
    }

    async fn gateway(&self) -> Gateway {
        Folder::new().file("policy.rhai", SCRIPT).start(&self.shared()).await
    }

    async fn pair(&self) -> [Gateway; 2] {
        let pair = [self.gateway().await, self.gateway().await];
        for gateway in &pair {
            counts(gateway, 2).await;
        }
        pair
    }

    /// Has the second engine report this many requests as running.
    fn reports(&self, running: u32) {
        self.engines[1].page(
            "/v1/loads",
            200,
            json!({"loads": [{"dp_rank": 0, "num_running_reqs": running, "num_waiting_reqs": 0}]}),
        );
    }

    /// Opens a stream on the second engine, which has sent no token yet.
    async fn open(&self, gateway: &Gateway, text: &str) -> (tokio::task::JoinHandle<Reply>, Call) {
        self.engines[1].once(Act::Step);
        let reply = gateway.post(CHAT, streamed_chat(text)).header("x-to", 1).spawn();
        (reply, self.engines[1].call().await)
    }
}

fn prompt(word: &str) -> String {
    format!("{word} ").repeat(2000)
}

async fn counts(gateway: &Gateway, gateways: u32) {
    let what = format!("{gateways} gateways are counted");
    eventually(&what, async || gateway.status().await["pools"][0]["gateways"] == gateways).await;
}

/// Gateways with the default policy, before one engine that is said to cache `kv_tokens`.
async fn replicas_of(engine: &Engine, kv_tokens: u32, valkey: &Valkey, count: u32) -> Vec<Gateway> {
    let pool = pool_of("main", "cache_aware", &[engine.entry(&format!("kv_tokens = {kv_tokens}"))]);
    let config = format!("{pool}[replicas]\nstore = '{}'\n", valkey.url());
    let mut gateways = Vec::new();
    for _ in 0..count {
        gateways.push(Gateway::start(&config).await);
    }
    for gateway in &gateways {
        counts(gateway, count).await;
    }
    gateways
}

async fn facts(gateway: &Gateway, name: &str, text: &str) -> [i64; 2] {
    let reply = gateway.post(CHAT, chat(text)).header("x-tell", name).send().await.refused(418, "[");
    serde_json::from_str(reply.json()["error"]["message"].as_str().unwrap()).unwrap()
}

async fn sees_inflight(gateway: &Gateway, expected: [i64; 2]) {
    eventually(&format!("inflight is {expected:?}"), async || facts(gateway, "inflight", "").await == expected).await;
}

async fn sees_cached(gateway: &Gateway, text: &str) {
    eventually("the prompt is cached", async || matches!(facts(gateway, "cached", text).await, [0, (1000..)])).await;
}

/// Sends a prompt to the second engine, where no gateway would send it unless told.
async fn place(gateway: &Gateway, text: &str, session: &str) {
    gateway.post(CHAT, chat(text)).header("x-to", 1).header("x-session-id", session).send().await.ok();
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn a_request_is_load_on_every_gateway_from_its_start_to_its_end() {
    let site = Site::new().await;
    let [first, second] = site.pair().await;
    let assumed_rate = facts(&second, "rate", "").await[1];
    let (long, mut call) = site.open(&first, &"a".repeat(4_000_000)).await;
    sees_inflight(&second, [0, 1]).await;
    assert!(facts(&second, "queued", "").await[1] > 500_000);

    call.begin().await;
    call.event("{}").await;
    eventually("the prefill has ended", async || facts(&second, "queued", "").await == [0, 0]).await;
    assert!(facts(&second, "rate", "").await[1] > assumed_rate);
    assert_eq!(facts(&second, "inflight", "").await, [0, 1]);

    let (abandoned, _call) = site.open(&first, "hi").await;
    sees_inflight(&second, [0, 2]).await;
    abandoned.abort();
    call.finish().await;
    long.await.unwrap().ok();
    sees_inflight(&second, [0, 0]).await;
    assert_eq!(second.metric("shunter_target_requests_total", &[]).await, 0.0);
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn load_that_the_engine_reports_too_counts_once() {
    let site = Site::new().await;
    let [first, second] = site.pair().await;
    let _open = (site.open(&first, "a").await, site.open(&second, "b").await);
    site.reports(5);
    for gateway in [&first, &second] {
        eventually("four requests are not its own", async || gateway.column("outside").await == [0.0, 4.0]).await;
        assert_eq!(facts(gateway, "inflight", "").await, [0, 5]);
        assert_eq!(gateway.column("inflight").await, [0, 1]);
    }
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn a_worker_with_no_figures_is_drained_only_when_the_replicas_are_known_to_be_done() {
    let mut site = Site { valkey: Valkey::new().await, engines: Engine::generic().several().await };
    let [first, second] = site.pair().await;
    let (reply, mut call) = site.open(&first, "a").await;
    sees_inflight(&second, [0, 1]).await;
    let worker = &site.engines[1];
    second.reconfigure(&site.shared().replace(&worker.entry(""), &worker.entry("drain = true"))).await;
    assert_eq!(second.column("state").await, ["up", "draining"]);
    call.begin().await;
    call.finish().await;
    reply.await.unwrap().ok();
    second.reaches(&["up", "drained"]).await;
    site.valkey.stop().await;
    second.reaches(&["up", "draining"]).await;
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn prompts_and_sessions_are_followed_by_live_and_late_gateways_and_never_stored() {
    let site = Site::new().await;
    let [first, second] = site.pair().await;
    place(&first, &prompt("confidential"), "alice").await;
    let _open = site.open(&second, &prompt("last")).await;
    drop(first);

    let late = site.gateway().await;
    for gateway in [&second, &late] {
        sees_cached(gateway, &prompt("confidential")).await;
        sees_cached(gateway, &prompt("last")).await;
        sees_inflight(gateway, [0, 1]).await;
    }
    let reply = late.post(CHAT, chat("hi")).header("x-session-id", "alice").send().await;
    assert_eq!(reply.ok().engine(), site.engines[1].url);

    let mut store = site.valkey.connect().await.unwrap();
    let keys: Vec<String> = store.keys("*").await.unwrap();
    assert_eq!(keys.len(), 2);
    for key in keys {
        let entries: redis::streams::StreamRangeReply = store.xrange_all(&key).await.unwrap();
        let bytes = entries.ids.iter().flat_map(|entry| entry.get::<Vec<u8>>("m").unwrap());
        let stored = String::from_utf8_lossy(&Vec::from_iter(bytes)).into_owned();
        assert!(!stored.is_empty() && !stored.contains("confidential") && !stored.contains("alice"));
    }
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn a_session_is_followed_from_gateway_to_gateway_and_by_one_that_starts_late() {
    const TURNS: usize = 30;
    let context = |turn: usize| "word ".repeat(2000 + 100 * turn);
    let site = Site::new().await;
    let pair = site.pair().await;
    for (turn, gateway) in (0..TURNS).zip(pair.iter().cycle()) {
        eventually("the last turn is known", async || facts(gateway, "turns", &context(turn)).await[0] == turn as i64)
            .await;
        place(gateway, &context(turn), "alice").await;
    }
    let late = site.gateway().await;
    let next = context(TURNS);
    eventually("the session is known", async || facts(&late, "turns", &next).await[0] == TURNS as i64).await;
    assert!(facts(&late, "returns", &next).await[0] > 85);
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn misses_that_an_engine_reports_to_one_gateway_teach_the_other_how_small_its_cache_is() {
    let valkey = Valkey::new().await;
    let engine = Engine::sglang().start().await;
    let usage = json!({"prompt_tokens": 6000, "prompt_tokens_details": {"cached_tokens": 0}});
    engine.always(Act::Reply(200, json!({"usage": usage}).to_string()));
    let gateways = replicas_of(&engine, 15_000, &valkey, 2).await;
    let (first, second) = (&gateways[0], &gateways[1]);
    let context = |turn: usize| "1th ".repeat(6000 + turn);
    for turn in 0..30 {
        first.post(CHAT, chat(&context(turn))).send().await.ok();
    }
    engine.once(Act::Step);
    let _running = first.post(CHAT, chat(&context(30))).spawn();
    let _call = engine.call().await;
    let is_overfull = async || second.column("live_share").await[0].as_f64().unwrap() > 1.0;
    eventually("one context is known to overfill the cache", is_overfull).await;
}

/// Plays an engine that prefills one prompt at a time and caches three agents' contexts, until nine in ten recent turns hit.
async fn serve_until_turns_hit(engine: &Engine, tokens: usize) {
    const PREFILL: Duration = Duration::from_millis(30);
    const DECODE: Duration = Duration::from_millis(40);
    let mut cache = Vec::new();
    let mut hits = Vec::new();
    while hits.iter().rev().take(100).filter(|is_hit| **is_hit).count() < 90 {
        let mut call = engine.call().await;
        let agent = call.request.json["agent"].clone();
        let is_hit = cache.contains(&agent);
        cache.retain(|other| *other != agent);
        cache.insert(0, agent);
        cache.truncate(3);
        hits.push(is_hit);
        if !is_hit {
            sleep(PREFILL).await;
        }
        let cached = if is_hit { tokens } else { 0 };
        let usage = json!({"prompt_tokens": tokens, "prompt_tokens_details": {"cached_tokens": cached}});
        tokio::spawn(async move {
            sleep(DECODE).await;
            call.reply(200, "application/json", &json!({"usage": usage}).to_string()).await;
        });
    }
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn agents_spread_over_three_gateways_are_kept_within_a_cache_that_is_smaller_than_it_says() {
    const TOKENS: usize = 6000;
    let valkey = Valkey::new().await;
    let engine = Engine::sglang().start().await;
    engine.always(Act::Step);
    let gateways = replicas_of(&engine, 42_000, &valkey, 3).await;
    let mut agents = JoinSet::new();
    for agent in 0..8 {
        let addresses = Vec::from_iter(gateways.iter().map(|gateway| gateway.address.clone()));
        let mut context = format!("{agent}th ").repeat(TOKENS);
        agents.spawn(async move {
            for address in addresses.iter().cycle().skip(agent) {
                context += "and so ";
                let turn = with(chat(&context), json!({"agent": agent}));
                Request::new(address, "POST", CHAT).body(turn.to_string()).send().await;
                sleep(Duration::from_millis(30)).await;
            }
        });
    }
    within("nine in ten turns hit", serve_until_turns_hit(&engine, TOKENS)).await;
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn a_prefix_is_known_for_shared_from_the_prompts_of_another_gateway() {
    let site = Site::new().await;
    let [first, second] = site.pair().await;
    for turn in 0..6 {
        place(&first, &(prompt("conversation") + &"more ".repeat(turn)), "alice").await;
    }
    for _ in 0..6 {
        place(&first, &prompt("system"), "alice").await;
    }
    eventually("it is shared", async || facts(&second, "shared", &prompt("system")).await[0] > 1000).await;
    assert_eq!(facts(&second, "shared", &prompt("conversation")).await, [0, 0]);
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn a_prompt_that_its_target_refused_is_forgotten_everywhere() {
    let site = Site::new().await;
    let [first, second] = site.pair().await;
    let (reply, mut call) = site.open(&first, &prompt("refused")).await;
    sees_cached(&second, &prompt("refused")).await;
    call.reply(400, "application/json", "{}").await;
    assert_eq!(reply.await.unwrap().status, 400);
    eventually("it is forgotten", async || facts(&second, "cached", &prompt("refused")).await == [0, 0]).await;
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn a_silent_gateways_load_expires_and_returns_with_it() {
    let site = Site::new().await;
    let [first, second] = site.pair().await;
    let _open = site.open(&first, "hi").await;
    sees_inflight(&second, [0, 1]).await;
    first.signal(Signal::STOP);
    sees_inflight(&second, [0, 0]).await;
    counts(&second, 1).await;
    first.signal(Signal::CONT);
    sees_inflight(&second, [0, 1]).await;
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn gateways_route_alone_without_the_store_and_catch_up_with_it() {
    let mut site = Site::new().await;
    let [first, second] = site.pair().await;
    let (ended, mut call) = site.open(&first, "hi").await;
    sees_inflight(&second, [0, 1]).await;
    site.valkey.stop().await;
    counts(&first, 0).await;
    sees_inflight(&second, [0, 0]).await;

    call.reply(200, "application/json", "{}").await;
    drop(call);
    ended.await.unwrap().ok();
    place(&first, &prompt("meanwhile"), "bob").await;
    let _open = (site.open(&first, "a").await, site.open(&first, "b").await);
    site.valkey.start().await;
    sees_cached(&second, &prompt("meanwhile")).await;
    sees_inflight(&second, [0, 2]).await;
    assert!(first.log().contains("routing alone") && !first.log().contains("hunter2"));
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn a_full_store_is_trimmed_and_sharing_goes_on() {
    let site = Site::new().await;
    let [first, second] = site.pair().await;
    place(&first, &prompt("early"), "early").await;
    sees_cached(&second, &prompt("early")).await;
    let mut store = site.valkey.connect().await.unwrap();
    let keys: Vec<String> = store.keys("*:history").await.unwrap();
    for _ in 0..8 {
        let _: String = store.xadd(&keys[0], "*", &[("filler", vec![0u8; 1 << 20])]).await.unwrap();
    }
    redis::cmd("CONFIG").arg(&["SET", "maxmemory", "6mb"]).exec_async(&mut store).await.unwrap();
    eventually("it is trimmed", async || (first.log() + &second.log()).contains("store is full")).await;
    eventually("placements are shared again", async || {
        let text = prompt(&fastrand::u64(..).to_string());
        place(&first, &text, &text[..8]).await;
        first.settles().await;
        matches!(facts(&second, "cached", &text).await, [0, (1000..)])
    })
    .await;
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn a_frozen_store_or_an_unreadable_entry_holds_nothing_up() {
    let site = Site::new().await;
    let [first, second] = site.pair().await;
    site.valkey.signal(Signal::STOP);
    place(&first, &prompt("frozen"), "carol").await;
    counts(&first, 0).await;
    site.valkey.signal(Signal::CONT);

    let mut store = site.valkey.connect().await.unwrap();
    let _: String = store.xadd("shunter:v3:main:history", "*", &[("m", "nonsense")]).await.unwrap();
    place(&first, &prompt("thawed"), "carol").await;
    sees_cached(&second, &prompt("thawed")).await;
    second.logs("unreadable").await;
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn a_reload_turns_sharing_off_and_on_and_a_name_keeps_fleets_apart() {
    let site = Site::new().await;
    let [first, second] = site.pair().await;
    let _open = site.open(&first, "hi").await;
    sees_inflight(&second, [0, 1]).await;
    second.reconfigure(&site.alone()).await;
    sees_inflight(&second, [0, 0]).await;
    second.reconfigure(&site.shared()).await;
    sees_inflight(&second, [0, 1]).await;
    second.reconfigure(&(site.shared() + "name = 'other'")).await;
    counts(&first, 1).await;
    sees_inflight(&second, [0, 0]).await;
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn each_gateway_is_first_for_its_share_of_the_targets() {
    let site = Site::new().await;
    let [first, second] = site.pair().await;
    let mut turns = [facts(&first, "turn", "").await, facts(&second, "turn", "").await];
    turns.sort();
    assert_eq!(turns, [[0, 1], [1, 0]]);
    second.reconfigure(&site.alone()).await;
    for gateway in [first, second] {
        eventually("it is first for all", async || facts(&gateway, "turn", "").await == [0, 0]).await;
    }
}

#[tokio::test]
async fn a_gateway_starts_and_serves_with_no_store() {
    let (engine, closed) = (Engine::sglang().start().await, TcpSocket::new_v4().unwrap());
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let replicas = format!("[replicas]\nstore = 'redis://{}'", closed.local_addr().unwrap());
    let gateway = Gateway::start(&(pool("main", "cache_aware", &[&engine]) + &replicas)).await;
    gateway.logs("routing alone").await;
    gateway.post(CHAT, chat(&prompt("hi"))).send().await.ok();
    counts(&gateway, 0).await;
}

#[tokio::test]
async fn a_bad_store_url_is_refused_without_being_quoted() {
    let config = "[pools.main]\nworkers = [{ url = 'http://127.0.0.1:1' }]\n[replicas]\nstore = { env = 'STORE' }";
    let run = Folder::new().env("STORE", "http://:hunter2@x").file("c.toml", config).run(&["check", "c.toml"]).await;
    let said = run.stdout + &run.stderr;
    assert!(run.code == Some(1) && said.contains("c.toml:4") && said.contains("redis://"), "{said}");
    assert!(!said.contains("hunter2"));
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn a_tenants_stored_response_is_its_own_through_live_and_late_gateways() {
    let site = Site::new().await;
    let config = site.shared() + "[tenants]\nann.keys = 'ann'\nbob.keys = 'bob'\n";
    let start = || Folder::new().file("policy.rhai", SCRIPT).start(&config);
    let (first, live) = (start().await, start().await);
    let created = first.post("/v1/responses", json!({})).header("x-to", 1).key("ann").send().await.ok();
    let path = format!("/v1/responses/{}", created.json()["id"].as_str().unwrap());
    for gateway in [live, start().await] {
        eventually("the owner is known", async || gateway.get(&path).key("ann").send().await.status == 200).await;
        assert_eq!(gateway.get(&path).key("ann").send().await.engine(), created.engine());
        gateway.get(&path).key("bob").send().await.refused(404, "no response");
    }
}
