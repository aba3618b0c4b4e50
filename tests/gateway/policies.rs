//! Scripts at work in a running gateway: what they see, their verdicts, their failures and their queue.

use std::collections::HashSet;

use crate::support::*;

/// One request at a time on each target, lowest `order` first.
const ONE_AT_A_TIME: &str = r#"fn pick(req, targets) {
    let best = targets.min_by(targets.inflight);
    if best.inflight > 0 { hold(req.field("order") ?? 0) } else { best }
}"#;

fn ordered(gateway: &Gateway, order: i64) -> Request {
    gateway.post(CHAT, json!({"order": order}))
}

#[tokio::test]
async fn a_script_sees_the_request_and_its_targets() {
    let engine = Engine::sglang().ranks(2).start().await;
    let script = r#"fn pick(req, targets) {
        let seen = [req.model, req.path, req.rank, req.stream, req.max_tokens, req.session, req.tenant, req.attempt,
            req.header("X-Tier"), req.field("extra"), req.field("absent"), targets.len(), targets[0].url, targets[0].rank];
        reject(418, #{ seen: seen }.to_json())
    }"#;
    let gateway = Gateway::scripted(script, &[&engine], "[tenants.ann]\nkeys = 'ka'").await;
    let body = with(streamed_chat("hi"), json!({"max_tokens": 9, "prompt_cache_key": "s", "extra": {"a": [1]}}));
    let reply =
        gateway.post(CHAT, body).key("ka").header(RANK, 1).header("x-tier", "gold").send().await.refused(418, "");
    let message: Value = reply.json()["error"]["message"].as_str().unwrap().parse().unwrap();
    assert_eq!(
        message["seen"],
        json!(["m", CHAT, 1, true, 9, "s", "ann", 1, "gold", {"a": [1]}, null, 1, engine.url, 1])
    );
}

#[tokio::test]
async fn prefer_gives_way_and_only_does_not() {
    let [plain, fast] = Engine::generic().several().await;
    let script = r#"fn pick(req, targets) {
        let is_fast = targets.label("gpu") == "h200";
        (if req.stream { targets.only(is_fast) } else { targets.prefer(is_fast) }).next()
    }"#;
    let config = |drain| {
        pool_of("main", "policy.rhai", &[plain.entry(""), fast.entry(&format!("labels.gpu = 'h200', drain = {drain}"))])
    };
    let gateway = Folder::new().file("policy.rhai", script).start(&config(false)).await;
    for request in [gateway.chat(), gateway.chat(), gateway.streamed_chat()] {
        assert_eq!(request.send().await.ok().engine(), fast.url);
    }
    gateway.reconfigure(&config(true)).await;
    assert_eq!(gateway.chat().send().await.ok().engine(), plain.url);
    gateway.streamed_chat().send().await.refused(503, "policy allows");
    assert_eq!(gateway.metric("shunter_script_errors_total", &[]).await, 0.0);
}

#[tokio::test]
async fn rank_pinned_keeps_a_session_on_one_target() {
    let engine = Engine::sglang().ranks(8).start().await;
    let gateway = Gateway::start(&pool("main", "rank_pinned", &[&engine])).await;
    let mut used = HashSet::new();
    for session in (0..12).map(|number| format!("s{number}")) {
        gateway.chat().header("x-session-id", &session).send().await.ok();
        let rank = engine.last().rank;
        for field in ["session_id", "prompt_cache_key"] {
            gateway.post(CHAT, json!({field: session})).send().await.ok();
            assert_eq!(engine.last().rank, rank);
        }
        used.insert(rank);
    }
    assert!(used.len() > 1);
}

#[tokio::test]
async fn cache_aware_spreads_chats_that_share_a_system_prompt_and_follows_each_history() {
    let [p1, p2] = Engine::sglang().prefill().several().await;
    let decode = Engine::sglang().decode().start().await;
    let gateway =
        Gateway::start(&(pool("main", "cache_aware", &[&p1, &p2, &decode]) + "[access]\nshow_workers = true")).await;
    let converse = async |number: usize| {
        let (mut messages, mut workers) = (vec![json!({"role": "system", "content": "Be brief."})], HashSet::new());
        for turn in 0..3 {
            messages.push(json!({"role": "user", "content": format!("{number} {turn} ").repeat(if turn == 0 { 1500 } else { 20 })}));
            let reply = gateway.post(CHAT, json!({"messages": messages})).send().await.ok();
            workers.insert(reply.header("x-shunter-prefill-worker").unwrap().to_owned());
        }
        assert_eq!(workers.len(), 1, "chat {number} moved");
    };
    futures::future::join_all((0..8).map(converse)).await;
    assert!(p1.count() >= 6 && p2.count() >= 6, "{} and {}", p1.count(), p2.count());
}

#[tokio::test]
async fn cache_aware_sends_a_miss_to_the_idle_worker_however_much_it_has_cached() {
    let [busy, idle] = Engine::sglang().several().await;
    let gateway =
        Gateway::start(&pool_of("main", "cache_aware", &[busy.entry(""), idle.entry("dp_start_rank = 1")])).await;
    let mut streams = Vec::new();
    for number in 0..20 {
        gateway.post(CHAT, chat(&format!("{number} ").repeat(2000))).header(RANK, 1).send().await.ok();
        streams.push(busy.streaming(gateway.streamed_chat().header(RANK, 0)).await);
    }
    assert_eq!(gateway.post(CHAT, chat(&"new ".repeat(500))).send().await.ok().engine(), idle.url);
}

#[tokio::test]
async fn the_prefix_index_stays_within_its_cap() {
    let engine = Engine::sglang().ranks(8).start().await;
    let gateway = Gateway::start(&(pool("main", "cache_aware", &[&engine]) + "[limits]\nprefix_blocks = 1000")).await;
    for burst in 0..20 {
        let prompts = (0..16).map(|number| chat(&format!("{burst} {number} ").repeat(500)));
        futures::future::join_all(prompts.map(async |prompt| gateway.post(CHAT, prompt).send().await.ok())).await;
        assert!((1.0..=1000.0).contains(&gateway.metric("shunter_prefix_blocks", &[]).await));
    }
}

#[tokio::test]
async fn prefill_ends_at_the_first_token_and_not_at_the_head() {
    let engine = Engine::vllm().start().await;
    let gateway = Gateway::start(&pool("main", "cache_aware", &[&engine])).await;
    engine.once(Act::Step);
    let stream = tokio::spawn(gateway.post(CHAT, streamed_chat(&"word ".repeat(100_000))).stream());
    let mut call = engine.call().await;
    call.begin().await;
    assert!(gateway.column("queued_tokens").await[0].as_f64() > Some(0.0));
    call.event("token").await;
    stream.await.unwrap().event().await;
    assert_eq!(gateway.column("queued_tokens").await, [0.0]);
}

#[tokio::test]
async fn a_failing_script_falls_back_only_where_that_can_break_no_rule() {
    let engine = Engine::generic().start().await;
    let failing = "fn pick(req, targets) {\n    if req.stream { throw \"oops\" }\n    targets.next()\n}\n";
    let forbidding = format!("{failing}fn unused() {{ reject(403, \"no\") }}");
    for (script, labels, more, status) in [
        (failing, "", "", 200),
        (failing, "labels.zone = 'a'", "", 503),
        (failing, "", "[tenants.ann]\nkeys = 'ka'", 503),
        (&forbidding, "", "", 503),
        (failing, "", "on_error = 'reject'", 503),
        (&forbidding, "", "on_error = 'least_loaded'", 200),
    ] {
        let config = pool_of("main", "policy.rhai", &[engine.entry(labels)]) + more;
        let gateway = Folder::new().file("policy.rhai", script).start(&config).await;
        assert_eq!(gateway.streamed_chat().key("ka").send().await.status, status, "{config}");
        assert_eq!(gateway.metric("shunter_script_errors_total", &[]).await, 1.0);
        gateway.logs("policy.rhai:2:").await;
    }
}

#[tokio::test]
async fn ordinary_nesting_compiles_in_any_build() {
    let engine = Engine::generic().start().await;
    let script = r#"fn pick(req, targets) {
        if req.model != () { if true { let m = #{ a: #{ b: [targets.min_by((targets.inflight + 1) * 2)] } }; return m.a.b[0]; } }
        targets.next()
    }"#;
    Gateway::scripted(script, &[&engine], "on_error = 'reject'").await.chat().send().await.ok();
}

#[tokio::test]
async fn held_requests_go_lowest_order_first_and_may_leave() {
    let engine = Engine::generic().start().await;
    let script = ONE_AT_A_TIME.replace("let best", r#"if req.max_tokens == 7 { return reject(418, "no"); } let best"#);
    let gateway = Gateway::scripted(&script, &[&engine], "").await;
    let (mut call, _stream) = engine.streaming(gateway.streamed_chat()).await;
    let [leaving, waiting @ ..] = [0, 3, 1, 4, 2].map(|order| ordered(&gateway, order).spawn());
    gateway.queues(5).await;
    leaving.abort();
    gateway.queues(4).await;
    // Newcomers are first asked as they came, so once this one is answered all the others have given their orders.
    gateway.post(CHAT, json!({"max_tokens": 7})).send().await.refused(418, "no");
    call.finish().await;
    for reply in waiting {
        reply.await.unwrap().ok();
    }
    assert_eq!(Vec::from_iter(engine.received()[1..].iter().map(|got| got.json["order"].clone())), [1, 2, 3, 4]);
    gateway.settles().await;
}

#[tokio::test]
async fn waiters_for_a_busy_rank_block_no_other() {
    let engine = Engine::sglang().ranks(2).start().await;
    let gateway = Gateway::scripted(ONE_AT_A_TIME, &[&engine], "").await;
    let _busy = engine.streaming(gateway.streamed_chat().header(RANK, 0)).await;
    let (mut call, _stream) = engine.streaming(gateway.streamed_chat().header(RANK, 1)).await;
    let _stuck = Vec::from_iter((0..100).map(|order| ordered(&gateway, order).header(RANK, 0).spawn()));
    let last = ordered(&gateway, 999).header(RANK, 1).spawn();
    gateway.queues(101).await;
    call.finish().await;
    last.await.unwrap().ok();
    ordered(&gateway, 999).header(RANK, 1).send().await.ok();
    gateway.queues(100).await;
}

#[tokio::test]
async fn a_full_queue_sheds_its_highest_order_while_others_go_on() {
    for limit in ["queue_requests = 2", "queue_bytes = 25"] {
        let engine = Engine::sglang().ranks(2).start().await;
        let gateway = Gateway::scripted(ONE_AT_A_TIME, &[&engine], &format!("[limits]\n{limit}")).await;
        let (mut call, _stream) = engine.streaming(gateway.streamed_chat().header(RANK, 0)).await;
        let [highest, waiting @ ..] = [3, 1, 2].map(|order| ordered(&gateway, order).header(RANK, 0).spawn());
        assert!(highest.await.unwrap().refused(429, "queue is full").header("retry-after").is_some());
        gateway.chat().header(RANK, 1).send().await.ok();
        call.finish().await;
        for reply in waiting {
            reply.await.unwrap().ok();
        }
        gateway.settles().await;
    }
}

#[tokio::test]
async fn a_wait_ends_by_the_clock_or_by_the_limit() {
    let engine = Engine::generic().start().await;
    let script = "fn pick(req, targets) { if req.stream || req.waited_ms < 50 { hold(0) } else { targets.next() } }";
    let gateway = Gateway::scripted(script, &[&engine], "[timeouts]\nqueue = '1s'").await;
    gateway.chat().send().await.ok();
    gateway.streamed_chat().send().await.refused(503, "within 1 s");
    gateway.settles().await;
}

#[tokio::test]
async fn a_hold_on_decode_commits_nothing_and_a_reload_frees_it() {
    let (prefill, decode) = Engine::sglang().pair().await;
    let script = r#"fn pick(req, targets) { if req.leg == "decode" { hold(0) } else { targets.next() } }"#;
    let gateway = Gateway::scripted(script, &[&prefill, &decode], "").await;
    let reply = gateway.chat().spawn();
    gateway.queues(1).await;
    assert_eq!((gateway.metric("shunter_target_requests_total", &[]).await, prefill.count()), (0.0, 0));
    gateway.edit("policy.rhai", "fn pick(req, targets) { targets.next() }").await;
    reply.await.unwrap().ok();
}

#[tokio::test]
async fn a_held_request_follows_its_model_to_a_new_pool() {
    let [old, new] = Engine::generic().several().await;
    let gateway = Gateway::scripted("fn pick(req, targets) { hold(0) }", &[&old], "").await;
    let reply = gateway.chat().spawn();
    gateway.queues(1).await;
    gateway.reconfigure(&pool("renamed", "round_robin", &[&new])).await;
    assert_eq!(reply.await.unwrap().ok().engine(), new.url);
}

#[tokio::test]
async fn a_recipe_takes_the_defaults_parameters_and_prefers_a_file_of_its_name() {
    let engine = Engine::generic().start().await;
    let gateway =
        Gateway::start(&(pool("main", "canary", &[&engine]) + "params = { share = 0.1, miss_weight = 2 }")).await;
    gateway.chat().send().await.ok();
    gateway
        .edit("cache_aware.rhai", "const A = param(\"miss_weight\", 1); fn pick(req, targets) { reject(418, `${A}`) }")
        .await;
    gateway.chat().send().await.refused(418, "2");
}

#[tokio::test]
async fn a_canary_gets_its_share_of_conversations_and_keeps_each() {
    let [stable, canary] = Engine::vllm().several().await;
    let workers = [stable.entry(""), canary.entry("labels.track = 'canary'")];
    let gateway = Gateway::start(&(pool_of("main", "canary", &workers) + "params.share = 0.3")).await;
    let side = async |path: &str, body: Value| gateway.post(path, body).send().await.ok().engine() == canary.url;
    let mut on_canary = [0; 3];
    for number in 0..60 {
        let mut messages = vec![
            json!({"role": "system", "content": "Be brief."}),
            json!({"role": "user", "content": format!("{number}?")}),
        ];
        let first = side(CHAT, json!({"messages": messages})).await;
        messages.extend([json!({"role": "assistant", "content": "Yes."}), json!({"role": "user", "content": "Why?"})]);
        assert_eq!(side(CHAT, json!({"messages": messages})).await, first);

        let text = |length| json!({"prompt": format!("{number} ").repeat(length)});
        let start = side("/v1/completions", text(400)).await;
        assert_eq!(side("/v1/completions", text(900)).await, start);
        for (count, is_canary) in on_canary.iter_mut().zip([first, start, side(CHAT, chat("the same")).await]) {
            *count += usize::from(is_canary);
        }
    }
    assert!(on_canary.iter().all(|count| (4..=35).contains(count)), "{on_canary:?} of 60");
}

#[tokio::test]
async fn a_canary_with_another_model_name_is_reported() {
    let (stable, canary) = (Engine::vllm().start().await, Engine::vllm().models(&["next"]).start().await);
    let gateway =
        Gateway::start(&pool_of("main", "canary", &[stable.entry(""), canary.entry("labels.track = 'canary'")])).await;
    assert_eq!(gateway.chat().send().await.ok().engine(), stable.url);
    gateway.logs("gets no share as a canary, since it serves `next`").await;
}
