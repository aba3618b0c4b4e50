//! Workers that die, hang, reset and return, clients that leave, and reloads, all at once. Agents, tenants' limits, a hook,
//! fallbacks and resuming are on.
//!
//! `SHUNTER_SEED` picks the faults and the requests. Their interleaving is still the machine's.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use tokio::time::{sleep, timeout};

use crate::support::*;

const CLIENTS: u64 = 12;
/// So many of the clients are agents, whose contexts grow for this many turns and together outgrow the caches.
const AGENTS: u64 = 6;
const TURNS: usize = 30;
const CACHE: &str = "kv_tokens = 8000";
const POOLS: [(&str, &str); 4] =
    [("plain", ""), ("sglang", ""), ("nixl", ""), ("mooncake", "connector = 'mooncake'\n")];
const RULES: &str = "[timeouts]\nfirst_byte = '1s'\nwhole_answer = '1s'\nidle = '1s'\n\
    [health]\ninterval = '200ms'\neject_for = '20ms'\n[limits]\nprefix_blocks = 5000\nsessions = 500\n";
const FRONT_DOOR: &str = "[hooks]\non_request = 'cap_tokens'\n\
    [models.public]\nroutes = [{ pool = 'plain', model = 'plain' }, { pool = 'sglang', model = 'sglang' }]\n\
    fallbacks = [{ pool = 'nixl', model = 'nixl' }]\nspill_after = '20ms'\n\
    [tenants.large]\nkeys = 'large'\nshare = 3\ntokens_per_day = 1_000_000_000_000\n\
    [tenants.small]\nkeys = 'small'\nrequests_per_minute = 600\ntokens_per_day = 1_000_000_000_000\n";
const POLICIES: [&str; 4] = ["cache_aware", "round_robin", "rank_pinned", "policy.rhai"];
const SCRIPT: &str = "fn pick(req, targets) {
    let best = targets.sticky(req.session, targets.min_by(targets.uncached_tokens + 500 * targets.inflight));
    if best.inflight > 0 && req.waited_ms < 50 { hold(req.tokens) } else { best }
}";

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect("a number"))
}

async fn pause(random: &mut Rng, up_to_ms: u64) {
    sleep(Duration::from_millis(random.u64(..up_to_ms))).await;
}

/// Each pool has four workers of two ranks. Where prefill is apart, it is on the even ones.
async fn worker(at: usize, seed: u64) -> Engine {
    let (pool, _) = POOLS[at / 4];
    let spec = if pool == "sglang" || at < 2 { Engine::sglang() } else { Engine::vllm() }.ranks(2).models(&[pool]);
    let engine = match (pool, at % 2) {
        ("plain", _) => spec.start().await,
        (_, 0) => spec.prefill().start().await,
        _ => spec.decode().start().await,
    };
    let mut random = Rng::with_seed(seed);
    engine.behave(move |_| match random.u8(..100) {
        0 => Act::Hang,
        1..3 => Act::Reset,
        3..5 => Act::Cut(random.usize(..3)),
        5..8 => Act::error([500, 503, 429][random.usize(..3)]),
        8..50 => Act::Slowly(Duration::from_millis(random.u64(..10))),
        _ => Act::Answer,
    });
    engine
}

fn config(engines: &[Engine], random: &mut Rng) -> String {
    let pools = POOLS.iter().zip(engines.chunks(4)).map(|((name, connector), engines)| {
        let policy = if *name == "plain" { "cache_aware" } else { random.choice(POLICIES).unwrap() };
        pool_of(name, policy, &Vec::from_iter(engines.iter().map(|engine| engine.entry(CACHE))))
            + connector
            + &format!("resume = {}\n", random.u8(..4) > 0)
    });
    String::from_iter(pools) + RULES + FRONT_DOOR
}

/// Sends a request like no other, and says how it ended. Anything but its own whole answer or a clear error panics.
async fn ask(gateway: &Gateway, model: &str, context: Option<&str>, random: &mut Rng) -> &'static str {
    let (user, words, stream) = (format!("u{:x}-", random.u64(..)), random.usize(3..9), random.bool());
    let repeats = if random.u8(..50) == 0 { 6000 } else { random.usize(1..200) };
    let path = random.choice([CHAT, CHAT, "/v1/responses"]).filter(|_| context.is_none()).unwrap_or(CHAT);
    let limit = if path == CHAT { "max_tokens" } else { "max_output_tokens" };
    let options = json!({"model": model, "user": user, limit: words, "stream": stream, "session_id": user});
    let key = if context.is_none() && random.bool() { "small" } else { "large" };
    let request = gateway.post(path, with(chat(context.unwrap_or(&user.repeat(repeats))), options)).key(key);
    let request = if random.u8(..4) == 0 { request.http2() } else { request };
    let patience = if random.u8(..10) == 0 { Duration::from_millis(random.u64(..20)) } else { 2 * PATIENCE };
    let Ok(reply) = timeout(patience, request.send()).await else {
        assert!(patience < PATIENCE, "no answer came");
        return "left";
    };
    if reply.status != 200 {
        let is_clear = reply.json()["error"]["message"].is_string();
        assert!(is_clear && matches!(reply.status, 429 | 500 | 502..=504), "{reply:?}");
        return "refused";
    }
    let texts = if stream { reply.events() } else { vec![reply.text()] };
    let documents = Vec::from_iter(texts.iter().filter_map(|text| text.parse::<Value>().ok()));
    assert!(documents.iter().all(|it| it["model"].is_null() || it["model"] == model), "{reply:?}");
    let places = ["/choices/0/delta/content", "/choices/0/message/content", "/delta", "/text"];
    let said = documents.iter().filter_map(|it| places.iter().find_map(|place| it.pointer(place)?.as_str()));
    let said = String::from_iter(said);
    let expected = String::from_iter((0..words).map(|index| format!("{user}{index} ")));
    let is_done = texts.last().is_some_and(|last| last == "[DONE]");
    if reply.is_cut {
        assert!(expected.starts_with(&said), "{reply:?}");
        return "cut";
    }
    assert!(said == expected && is_done == stream, "{reply:?}");
    "whole"
}

/// With every reservation given back, a tenant's count for the day is what its requests have used.
async fn assert_nothing_is_reserved(gateway: &Gateway) {
    for tenant in gateway.status().await["tenants"].as_array().unwrap() {
        let label = format!("tenant={}", tenant["name"]);
        let used = gateway.metric("shunter_prompt_tokens_total", &[&label]).await
            + gateway.metric("shunter_output_tokens_total", &[&label]).await;
        let day = tenant["limits"].as_array().unwrap().last().unwrap();
        assert!(tenant["open_requests"] == 0 && day["used"].as_f64().unwrap() <= used, "{tenant}, of {used}");
    }
}

/// Calls `watch` twenty times on the way, and once the faults are over checks that nothing is left of them.
async fn run(length: Duration, think_ms: u64, mut watch: impl FnMut(&Gateway)) {
    let seed = setting("SHUNTER_SEED", 1);
    let mut random = Rng::with_seed(seed);
    let mut engines = futures::future::join_all((0..16).map(|at| worker(at, random.u64(..)))).await;
    let folder = Folder::new().env("SHUNTER_STATE_DIR", "state").file("policy.rhai", SCRIPT);
    let gateway = folder.start(&config(&engines, &mut random)).await;
    let (is_over, outcomes) = (Cell::new(false), RefCell::new(BTreeMap::new()));

    let clients = futures::future::join_all((1..=CLIENTS).map(async |number| {
        let mut random = Rng::with_seed(seed ^ (number << 32));
        let mut context = String::new();
        for turn in (0..TURNS).cycle().take_while(|_| !is_over.get()) {
            let outcome = if number <= AGENTS {
                if turn == 0 {
                    context.clear();
                }
                context += &format!("{:x} ", random.u64(..)).repeat(if turn == 0 { 1000 } else { 100 });
                ask(&gateway, "public", Some(&context), &mut random).await
            } else {
                ask(&gateway, random.choice(POOLS).unwrap().0, None, &mut random).await
            };
            *outcomes.borrow_mut().entry(outcome).or_insert(0) += 1;
            pause(&mut random, think_ms).await;
        }
    }));
    let faults = async {
        while !is_over.get() {
            let at = random.usize(..engines.len());
            match random.u8(..6) {
                0 => gateway.folder.write("policy.rhai", &SCRIPT[..random.usize(..SCRIPT.len())]),
                1 => gateway.folder.write("policy.rhai", SCRIPT),
                2 | 3 => {
                    engines[at].die().await;
                    pause(&mut random, 400).await;
                    engines[at].revive();
                }
                _ => {
                    let _replaced = std::mem::replace(&mut engines[at], worker(at, random.u64(..)).await);
                    gateway.folder.write("policy.rhai", SCRIPT);
                    gateway.folder.write("shunter.toml", config(&engines, &mut random));
                    sleep(Duration::from_millis(300)).await;
                }
            }
            pause(&mut random, 200).await;
            engines.iter().for_each(Engine::forget);
        }
    };
    let clock = async {
        for _ in 0..20 {
            sleep(length / 20).await;
            watch(&gateway);
        }
        is_over.set(true);
    };
    tokio::join!(clients, faults, clock);

    let outcomes = outcomes.into_inner();
    println!("seed {seed}: {outcomes:?}");
    for counter in ["reloads", "retries", "resumes", "fallbacks"] {
        println!("{} {counter}", gateway.metric(&format!("shunter_{counter}_total"), &[]).await);
    }
    assert!(2 * outcomes["whole"] > outcomes.values().sum::<u32>(), "{outcomes:?}");
    gateway.settles().await;
    assert_nothing_is_reserved(&gateway).await;
    gateway.folder.write("policy.rhai", SCRIPT);
    for engine in &engines {
        engine.has_open(0).await;
        engine.always(Act::Answer);
    }
    eventually("the files are in force", async || gateway.status().await["reloads"]["error"].is_null()).await;
    gateway.reaches(&["up"; 32]).await;
    for (model, _) in POOLS {
        eventually("each pool answers", async || ask(&gateway, model, None, &mut random).await == "whole").await;
    }
    assert_eq!(gateway.metric("shunter_script_errors_total", &[]).await, 0.0);
}

#[tokio::test]
async fn each_request_ends_in_its_own_whole_answer_or_a_clear_error() {
    run(Duration::from_secs(5), 20, |_| {}).await;
}

/// `SHUNTER_SOAK_SECONDS=1200 cargo test --release --test gateway soak -- --ignored --nocapture`
#[tokio::test]
#[ignore = "needs Linux, and time to mean much"]
async fn soak() {
    let (started, mut samples) = (Instant::now(), Vec::new());
    run(Duration::from_secs(setting("SHUNTER_SOAK_SECONDS", 8)), 200, |gateway| {
        let (kib, descriptors) = gateway.footprint();
        println!("{:>6.0} s {kib:>8} KiB {descriptors:>5} descriptors", started.elapsed().as_secs_f64());
        samples.push([kib, descriptors]);
    })
    .await;
    // The first quarter is for the bounded tables to fill.
    for (column, name, slack) in [(0, "memory", 8 << 10), (1, "descriptors", 40)] {
        let [early, late] =
            [&samples[5..10], &samples[15..]].map(|part| part.iter().map(|row| row[column]).max().unwrap());
        assert!(late <= early + early / 10 + slack, "{name} grew from {early} to {late}");
    }
}
