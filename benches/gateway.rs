//! The gateway's own work for one request, without sockets. `cargo bench` prints the median of each in one table.

use std::hint::black_box;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use http::{HeaderMap, Method};
use serde_json::{Value, json};
use shunter::config::{Config, Connector, Engine, Files, PoolConfig, Role, WorkerConfig};
use shunter::engine::plan::Plan;
use shunter::engine::sanitize;
use shunter::fleet::{Claim, PrefixIndex, Reading, Seen, Worker};
use shunter::policy::Policy;
use shunter::request::route::CHAT;
use shunter::request::{Prompt, Request, Route};
use shunter::scheduler::{Decision, Driver, Pool, PoolState};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    println!(
        "{:24} {:>9} {:>14} {:>14} {:>6} {:>12}",
        "body", "bytes", "scan+splice µs", "serde_json µs", "ratio", "hashing µs"
    );
    for (name, path, body) in bodies() {
        compare_with_round_trip(name, Route::find(&Method::POST, path).unwrap(), &body);
    }
    println!("\n{:24} {:>9} {:>14}", "decision", "targets", "µs");
    for policy in ["round_robin", "cache_aware"] {
        for targets in [8, 128, 1024, 10_240] {
            println!("{policy:24} {targets:9} {:14.2}", decision(policy, targets));
        }
    }
    println!("\nindexing a new 64 KB prompt into a full cache: {:.2} µs", indexing());
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    for threads in (0..=cores.ilog2()).map(|power| 1 << power) {
        let [small, large] = [4000, 64_000].map(|bytes| throughput(threads, bytes));
        println!("{threads} threads scan, hash and decide {small:.0} chats of 4 KB a second, or {large:.0} of 64 KB");
    }
    for waiters in [100, 10_000] {
        println!("a pass over a queue of {waiters}: {:.0} µs", queue_pass(waiters));
    }
}

/// The median time of `work` in microseconds, over batches of about 5 ms.
fn time<T>(mut work: impl FnMut() -> T) -> f64 {
    let mut batch = |count: u32| {
        let start = Instant::now();
        (0..count).for_each(|_| drop(black_box(work())));
        start.elapsed().as_secs_f64() * 1e6 / f64::from(count)
    };
    let count = (5000.0 / batch(3)).ceil() as u32;
    let mut times: Vec<_> = (0..15).map(|_| batch(count)).collect();
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

fn words(vocabulary: &[&str], seed: u64, bytes: usize) -> String {
    let (mut rng, mut text) = (fastrand::Rng::with_seed(seed), String::new());
    while text.len() < bytes {
        text.push_str(vocabulary[rng.usize(..vocabulary.len())]);
    }
    text
}

fn prose(seed: u64, bytes: usize) -> String {
    let sentence =
        "Every request that arrives is read once, and then it goes to whichever \"rank\" can answer it soonest.\n";
    words(&Vec::from_iter(sentence.split_inclusive(' ')), seed, bytes)
}

fn chat(contents: impl IntoIterator<Item = impl Into<Value>>) -> String {
    let messages = contents.into_iter().map(|content| json!({"role": "user", "content": content.into()}));
    json!({"model": "m", "max_tokens": 256, "temperature": 0.7, "stream": true, "messages": Vec::from_iter(messages)})
        .to_string()
}

fn bodies() -> Vec<(&'static str, &'static str, Bytes)> {
    let prose_chat = |bytes: usize| chat([prose(1, bytes / 2), prose(2, bytes / 2)]);
    let ids = |count| json!({"input_ids": Vec::from_iter((0..count).map(|_| fastrand::u32(..150_000)))}).to_string();
    let chinese = words(&["请求", "缓存", "的", "模型", "。"], 3, 64_000);
    let escaped = chinese.encode_utf16().map(|unit| format!("\\u{unit:04x}")).collect::<String>();
    let code = words(&["\n", "\t", "\"key\"", "\\d+", ": ", "value", "{", "}"], 4, 48_000);
    let image = json!([{"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{}", "iVBO".repeat(250_000))}}]);
    let batch = json!({"model": "m", "prompt": Vec::from_iter((0..256).map(|seed| prose(seed, 250)))}).to_string();
    let chats = [
        ("prose 1 KB", prose_chat(1000)),
        ("prose 64 KB", prose_chat(64_000)),
        ("prose 640 KB", prose_chat(640_000)),
        ("prose 4 MB", prose_chat(4_000_000)),
        ("200 short messages", chat((0..200).map(|seed| prose(seed, 60)))),
        ("Chinese", chat([chinese])),
        ("Chinese as \\u escapes", chat(["TEXT"]).replace("TEXT", &escaped)),
        ("escape-heavy code", chat([code])),
        ("base64 image", chat([image])),
    ];
    let others = [
        ("1,000 token ids", "/generate", ids(1000)),
        ("100,000 token ids", "/generate", ids(100_000)),
        ("batch of 256", "/v1/completions", batch),
    ];
    let chats = chats.into_iter().map(|(name, body)| (name, "/v1/chat/completions", body));
    chats.chain(others).map(|(name, path, body)| (name, path, body.into())).collect()
}

fn pool(policy: &str, roles: impl Iterator<Item = Option<Role>>, dp_size: u16) -> Arc<Pool> {
    let worker = |(port, role): (u16, _)| {
        let config = WorkerConfig::new(format!("http://worker:{port}").parse().unwrap(), role);
        Arc::new(Worker::assumed(WorkerConfig { dp_size: NonZeroU16::new(dp_size), ..config }, Engine::Sglang))
    };
    let (config, stated) = (Config::default(), PoolConfig::default());
    let policy = Policy::load(policy, &stated.params, &mut Files::default()).unwrap().into();
    Pool::new("bench", (&config, &stated), policy, (1..).zip(roles).map(worker).collect(), PoolState::default())
}

/// Both sides end with one leg's bytes, ready to write.
fn compare_with_round_trip(name: &str, route: &'static Route, body: &Bytes) {
    let pool = pool("round_robin", [Role::Prefill, Role::Decode].map(Some).into_iter(), 1);
    let parse = || Request::parse(route, HeaderMap::new(), body.clone(), None).unwrap();
    let ours = time(|| {
        let request = parse();
        let plan = Plan::new(&request, true, Connector::Nixl, Some(&pool.targets[0]), &pool.targets[1]).unwrap();
        black_box(plan.main.edits.apply(&request.body, |name| sanitize::strips_field(name, true)));
    });
    let round_trip = time(|| {
        let mut value: Value = serde_json::from_slice(body).unwrap();
        value["bootstrap_host"] = "worker".into();
        value["bootstrap_port"] = 8998.into();
        value["bootstrap_room"] = fastrand::u64(..1 << 63).into();
        serde_json::to_vec(&value).unwrap()
    });
    let request = parse();
    let hashing = time(|| Prompt::of(route, &request.body));
    println!("{name:24} {:9} {ours:14.2} {round_trip:14.2} {:6.1} {hashing:12.2}", body.len(), round_trip / ours);
}

/// Chats whose first half is one of four system prompts, already hashed.
fn hashed_chats(count: u64, bytes: usize) -> Vec<Arc<Request>> {
    let request = |seed| {
        let body = chat([prose(seed % 4, bytes / 2), prose(4 + seed, bytes / 2)]);
        let request = Request::parse(CHAT, HeaderMap::new(), body.into(), None).unwrap();
        request.prompt();
        Arc::new(request)
    };
    (0..count).map(request).collect()
}

/// From eligibility to the index's update and the lease's release, with each target busy and its cache warm.
fn decision(policy: &str, targets: usize) -> f64 {
    let (pool, chats) = (pool(policy, std::iter::repeat_n(None, targets / 8), 8), hashed_chats(1024, 16_000));
    for (target, chat) in pool.targets.iter().zip(chats.iter().cycle()) {
        let fleet = &pool.state.fleet;
        fleet.place(target, chat.prompt());
        let reading = Reading { running: fastrand::u8(1..40).into(), ..Reading::default() };
        fleet.reconcile(target, fleet.mark(target), Some(reading), 0.0);
    }
    let mut chats = chats.iter().cycle();
    time(|| {
        assert!(matches!(
            pool.decide(&pool.routing(chats.next().unwrap().clone(), 0.0), &Default::default(), 0.0),
            Decision::Go(_)
        ))
    })
}

/// Requests a second, all in one pool of 64 targets.
fn throughput(threads: usize, bytes: usize) -> f64 {
    let pool = pool("cache_aware", std::iter::repeat_n(None, 8), 8);
    let serve = || {
        let bodies = Vec::from_iter(hashed_chats(256, bytes).iter().map(|chat| chat.body.text().clone()));
        let start = Instant::now();
        let in_time = bodies.iter().cycle().take_while(|_| start.elapsed().as_secs() < 1);
        let decide = |body: &Bytes| {
            let request = Request::parse(CHAT, HeaderMap::new(), body.clone(), None).unwrap();
            pool.submit(&pool.routing(request.into(), 0.0), 0.0)
        };
        in_time.filter_map(decide).count() as f64
    };
    std::thread::scope(|scope| {
        let running = Vec::from_iter((0..threads).map(|_| scope.spawn(serve)));
        running.into_iter().map(|thread| thread.join().unwrap()).sum()
    })
}

fn indexing() -> f64 {
    let (mut index, chats) = (PrefixIndex::default(), hashed_chats(512, 64_000));
    index.resize(0, 1_500_000, usize::MAX);
    let mut chats = chats.iter().cycle();
    time(|| index.insert(0, &chats.next().unwrap().prompt().blocks))
}

/// With every target too busy, so that nobody leaves.
fn queue_pass(waiters: usize) -> f64 {
    let (pool, chats) = (pool("cache_aware", std::iter::once(None), 8), hashed_chats(64, 16_000));
    let occupy = |target: &_| {
        let (target, tokens) = (Clone::clone(target), 1_000_000);
        let claim = Claim {
            target,
            tokens,
            cached: None,
            work: tokens,
            visible: true,
            tenant: None,
            footprint: None,
            is_own: true,
        };
        pool.state.fleet.lease(None, claim, Seen::default(), 0.0).ok()
    };
    let _leases: Vec<_> = pool.targets.iter().map(occupy).collect();
    let wait = |chat: &Arc<Request>| pool.wait(pool.routing(chat.clone(), 0.0), 0.0, Box::new(|_| unreachable!()));
    let _tickets: Vec<_> = chats.iter().cycle().take(waiters).map(wait).collect();
    let mut driver = Driver::new(f64::INFINITY);
    time(|| driver.run(&pool, 0.0, || 0.0))
}
