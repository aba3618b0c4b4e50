//! `shunter status`, and draining a worker.

use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader, Lines};
use tokio::process::{Child, Command};
use tokio::task::JoinSet;

use crate::support::*;

async fn status(gateway: &Gateway, flags: &[&str]) -> Run {
    gateway.folder.run(&[&["status", "--admin", &gateway.admin_address], flags].concat()).await
}

fn spawn_status(gateway: &Gateway, flags: &[&str]) -> Child {
    let command = gateway.folder.command(&[&["status", "--admin", &gateway.admin_address], flags].concat());
    Command::from(command).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap()
}

async fn reads(lines: &mut Lines<BufReader<impl AsyncRead + Unpin>>, words: &str) {
    within(words, async { while !lines.next_line().await.unwrap().expect(words).contains(words) {} }).await;
}

fn fleet(entries: &[String]) -> String {
    format!("[health]\ninterval = '50ms'\n[pools.main]\npolicy = 'round_robin'\nworkers = [{}]\n", entries.join(", "))
}

/// Runs `check` while eight agents use a gateway with the default policy, whose one cache holds three of them.
pub async fn while_crowded(check: impl AsyncFnOnce(&Gateway)) -> Gateway {
    const CONTEXT_TOKENS: usize = 6000;
    const TOOL_CALL: Duration = Duration::from_millis(100);
    let engine = Engine::sglang().start().await;
    engine.always(Act::Step);
    let gateway = Gateway::start(&pool_of("main", "cache_aware", &[engine.entry("kv_tokens = 20000")])).await;
    let mut agents = JoinSet::new();
    for agent in 0..8 {
        let address = gateway.address.clone();
        let turn = chat(&format!("{agent}th ").repeat(CONTEXT_TOKENS)).to_string();
        agents.spawn(async move {
            loop {
                Request::new(&address, "POST", CHAT).body(turn.clone()).send().await;
                tokio::time::sleep(TOOL_CALL).await;
            }
        });
    }
    let serve = async {
        let mut cache = Vec::new();
        loop {
            let mut call = engine.call().await;
            let context = call.request.body.clone();
            let is_hit = cache.contains(&context);
            cache.retain(|other| *other != context);
            cache.insert(0, context);
            cache.truncate(3);
            let (cached, prefill_ms) = if is_hit { (CONTEXT_TOKENS, 2) } else { (0, 30) };
            tokio::time::sleep(Duration::from_millis(prefill_ms)).await;
            let usage = json!({"prompt_tokens": CONTEXT_TOKENS, "prompt_tokens_details": {"cached_tokens": cached}});
            call.reply(200, "application/json", &json!({"usage": usage}).to_string()).await;
        }
    };
    tokio::select! {
        () = serve => {}
        () = check(&gateway) => {}
    }
    gateway
}

#[tokio::test]
async fn full_caches_are_shown_with_those_who_wait_for_room() {
    let gateway = while_crowded(async |gateway| {
        let waiting = async || gateway.metric("shunter_waiting_for_room_requests", &[]).await;
        eventually("agents wait for room", async || waiting().await > 0.0).await;
        let live = async || gateway.metric("shunter_target_live_context_ratio", &[]).await;
        eventually("the cache is shown full", async || (0.5..1.5).contains(&live().await)).await;
        eventually("the command says both", async || {
            let shown = status(gateway, &[]).await.stdout;
            let cells =
                |start| shown.lines().find(|line| line.trim_start().starts_with(start)).unwrap().split_whitespace();
            let (_, live) = cells("WORKER").zip(cells("http://")).find(|(title, _)| *title == "LIVE").unwrap();
            shown.contains("The caches of pool main are full. Waiting for room: ")
                && live.trim_end_matches('%').parse::<u32>().unwrap() > 50
        })
        .await;
    })
    .await;

    eventually("nobody waits", async || gateway.status().await["pools"][0]["waiting_for_room"] == 0).await;
    assert!(!status(&gateway, &[]).await.stdout.contains("Waiting for room"));
}

#[tokio::test]
async fn the_table_has_each_rank_and_what_is_wrong() {
    let (good, dead) = (Engine::sglang().ranks(2).start().await, Engine::sglang().start().await);
    dead.die().await;
    let gateway = Gateway::start(&fleet(&[good.entry("labels = { zone = 'b' }"), dead.entry("")])).await;
    gateway.post(CHAT, chat("hi")).header("x-data-parallel-rank", 0).send().await;
    gateway.reconfigure("[pools.main]\npolcy = 1").await;

    let shown = status(&gateway, &[]).await.stdout;
    let rows = Vec::from_iter(shown.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")));
    assert!(rows[0].starts_with("CRITICAL: ") && rows[0].contains("not in force. shunter.toml:2:1"), "{shown}");
    let down = format!("WARNING: 1 worker of pool main is down. {}: cannot connect: connection refused.", dead.url);
    assert_eq!(rows[1], down);
    assert!(shown.contains("pool main: ready; policy: round_robin"), "{shown}");
    assert!(rows.contains(&format!("{} regular up 1 0 0 0 0% 0% - 0 0 zone=b", good.url)), "{shown}");
    let is_explained = |row: &String| row.starts_with(&format!("{} regular down", dead.url)) && row.contains("refused");
    assert!(rows.iter().any(is_explained), "{shown}");
}

#[tokio::test]
async fn it_begins_with_whether_all_is_well_and_why_not() {
    let [failing, good] = Engine::sglang().several().await;
    let script = r#"fn pick(req, targets) { if req.header("x-fail") != () { throw "asked to"; } targets[0] }"#;
    let rules = "on_error = 'reject'\n[health]\neject_after = 1\neject_for = '1h'";
    let gateway = Gateway::scripted(script, &[&failing, &good], rules).await;
    assert!(status(&gateway, &[]).await.stdout.starts_with("All is well.\n"));

    failing.always(Act::Reset);
    gateway.chat().send().await.ok();
    gateway.chat().header("x-fail", 1).send().await;
    gateway.settles().await;
    let shown = status(&gateway, &[]).await.stdout;
    let lines = Vec::from_iter(shown.lines());
    assert!(lines[0].starts_with("CRITICAL: A script of pool main is failing. policy.rhai:1:"), "{shown}");
    assert!(lines[1].starts_with("CRITICAL: 1 of 2 requests to pool main failed in the last minute."), "{shown}");
    let ejected = format!("WARNING: 1 target of pool main is ejected. {} rank 0: requests failed on it", failing.url);
    assert!(lines[2].starts_with(&ejected), "{shown}");

    gateway.edit("policy.rhai", "fn pick(req, targets) { targets[0] }").await;
    assert!(!status(&gateway, &[]).await.stdout.contains("asked to"), "the error goes with the fix");
    assert_eq!(gateway.metric("shunter_script_errors_total", &[]).await, 1.0);
}

#[tokio::test]
async fn a_pool_that_scales_from_zero_is_well_until_someone_waits() {
    let gateway = Gateway::start("[pools.main]\nregistration = true\nwait_for_worker = '1m'").await;
    assert!(status(&gateway, &[]).await.stdout.starts_with("All is well.\n"));
    let _waiting = gateway.chat().spawn();
    gateway.queues(1).await;
    assert!(status(&gateway, &[]).await.stdout.starts_with("WARNING: Pool main has no worker yet."));
}

#[tokio::test]
async fn hits_are_counted_where_the_prompt_was_prefilled() {
    let (prefill, decode) = (Engine::vllm().prefill().start().await, Engine::vllm().decode().start().await);
    let gateway = Gateway::start(&pool("main", "round_robin", &[&prefill, &decode])).await;
    gateway.post(CHAT, chat("hi")).send().await.ok();
    gateway.settles().await;
    let json: Value = serde_json::from_str(&status(&gateway, &["--json"]).await.stdout).unwrap();
    let hits = |at: usize| json["pools"][0]["targets"][at]["totals"]["reported_cached_tokens"].clone();
    assert_eq!([hits(0), hits(1)], [4, 0]);
    assert!(status(&gateway, &[]).await.stdout.contains(" 57% "));
}

#[tokio::test]
async fn a_watch_follows_changes_and_ends_with_its_reader() {
    let engine = Engine::sglang().start().await;
    let gateway = Gateway::start(&fleet(&[engine.entry("")])).await;
    let mut watch = spawn_status(&gateway, &["--watch", "--json"]);
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    reads(&mut lines, r#""state":"up""#).await;
    engine.die().await;
    reads(&mut lines, r#""state":"down""#).await;
    drop(lines);
    assert!(within("the watch to end", watch.wait()).await.unwrap().success());
}

#[tokio::test]
async fn a_wait_ends_when_the_last_stream_of_any_rank_does() {
    let (leaving, staying) = (Engine::sglang().ranks(2).start().await, Engine::sglang().start().await);
    let gateway = Gateway::start(&fleet(&[leaving.entry(""), staying.entry("")])).await;
    leaving.once(Act::Step);
    let open = gateway.post(CHAT, streamed_chat("hi")).header("x-data-parallel-rank", 1).spawn();
    let mut call = leaving.call().await;
    call.begin().await;

    let mut wait = spawn_status(&gateway, &["--wait-drained", &format!("{}/", leaving.url)]);
    let mut progress = BufReader::new(wait.stderr.take().unwrap()).lines();
    reads(&mut progress, "without `drain = true`").await;
    gateway.reconfigure(&fleet(&[leaving.entry("drain = true"), staying.entry("")])).await;
    reads(&mut progress, "draining: 1 open from this gateway").await;
    for _ in 0..3 {
        assert_eq!(gateway.post(CHAT, chat("hi")).send().await.ok().engine(), staying.url);
    }
    assert_eq!(wait.try_wait().unwrap(), None);
    assert!(!status(&gateway, &[]).await.stdout.contains("drained"), "not even its idle rank");

    call.finish().await;
    open.await.unwrap().ok();
    assert!(within("the wait to end", wait.wait()).await.unwrap().success());
    assert!(status(&gateway, &[]).await.stdout.contains(&format!("{} is drained, and safe to stop", leaving.url)));
}

#[tokio::test]
async fn a_worker_that_serves_others_is_not_safe_to_stop() {
    let engine = Engine::sglang().start().await;
    engine.page("/v1/loads", 200, json!({"loads": [{"dp_rank": 0, "num_running_reqs": 2, "num_waiting_reqs": 0}]}));
    let gateway = Gateway::start(&fleet(&[engine.entry("drain = true")])).await;
    eventually("its load is read", async || gateway.column("outside").await == [2.0]).await;
    let run = status(&gateway, &["--wait-drained", &engine.url, "--timeout", "1ms"]).await;
    assert!(run.code == Some(1) && run.stderr.contains("2 from elsewhere"), "{run:?}");

    engine.die().await;
    assert_eq!(status(&gateway, &["--wait-drained", &engine.url]).await.code, Some(0));
}

#[tokio::test]
async fn a_worker_whose_load_is_not_yet_known_is_not_safe_to_stop() {
    let engine = Engine::sglang().start().await;
    let gateway = Gateway::start(&(pool_of("main", "round_robin", &[engine.entry("drain = true")]) + NO_CHECKS)).await;
    eventually("it is up", async || gateway.metric("shunter_target_up", &[]).await == 1.0).await;
    assert_eq!(gateway.column("state").await, ["draining"]);
}

#[tokio::test]
async fn a_prefill_worker_is_not_safe_to_stop_until_decode_has_its_cache() {
    let (prefill, decode) = Engine::vllm().pair().await;
    let gateway = Gateway::start(&fleet(&[prefill.entry(""), decode.entry("")])).await;
    decode.once(Act::Step);
    let _open = gateway.streamed_chat().spawn();
    let mut call = decode.call().await;
    gateway.reconfigure(&fleet(&[prefill.entry("drain = true"), decode.entry("")])).await;
    let run = status(&gateway, &["--wait-drained", &prefill.url, "--timeout", "1ms"]).await;
    assert!(run.code == Some(1) && run.stderr.contains("1 whose cache decode may still fetch"), "{run:?}");

    call.begin().await;
    call.event("first").await;
    gateway.reaches(&["drained", "up"]).await;
}

#[tokio::test]
async fn a_fault_in_discovery_is_shown() {
    let stranger = Engine::generic().start().await;
    let pods = "[pools.main]\nkubernetes = [{ selector = 'a=b', port = 80 }]";
    let gateway = Gateway::start(&format!("{pods}\n[kubernetes]\nurl = '{}'", stranger.url)).await;
    eventually("the fault is shown", async || {
        status(&gateway, &[]).await.stdout.contains("Discovery has a fault in pool main. ")
    })
    .await;
    assert_eq!(gateway.metric("shunter_discovery_errors", &[]).await, 1.0);
}

#[tokio::test]
async fn each_way_of_asking_wrongly_is_named() {
    let (engine, gone) = (Engine::sglang().start().await, Engine::generic().start().await);
    gone.die().await;
    let gateway = Folder::new().env("SHUNTER_ADMIN_TOKEN", "sesame").start(&fleet(&[engine.entry("")])).await;
    let misspelt = format!("{}/x", engine.url);
    for (token, flags, words) in [
        ("", &["--admin", &gateway.admin_address][..], "set SHUNTER_ADMIN_TOKEN"),
        ("wrong", &["--admin", &gateway.admin_address], "set SHUNTER_ADMIN_TOKEN"),
        ("two\nlines", &["--admin", &gateway.admin_address], "control character"),
        ("sesame", &["--admin", &gateway.address], "is not the admin listener"),
        ("sesame", &["--admin", &gone.url], "is the gateway running?"),
        ("sesame", &["--admin", &gateway.admin_address, "--wait-drained", &misspelt], "did you mean"),
    ] {
        let run = Folder::new().env("SHUNTER_ADMIN_TOKEN", token).run(&[&["status"], flags].concat()).await;
        assert!(run.code == Some(1) && run.stderr.contains(words), "{flags:?}: {run:?}");
    }
    assert_eq!(status(&gateway, &[]).await.code, Some(0));
}

#[tokio::test]
async fn a_workers_words_cannot_drive_the_terminal() {
    let engine = Engine::vllm().models(&["red\x1b[31m"]).start().await;
    let shown = status(&Gateway::start(&fleet(&[engine.entry("")])).await, &[]).await.stdout;
    assert!(shown.contains("red\u{fffd}[31m"), "{shown}");
}
