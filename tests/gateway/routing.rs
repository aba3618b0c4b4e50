//! Which targets get the traffic, whatever the policy: those that answer, and that the request fits.

use crate::support::*;

#[tokio::test]
async fn sessions_leave_a_worker_that_hangs_while_its_checks_pass() {
    for stream in [true, false] {
        let engines = Engine::vllm().several::<4>().await;
        let gateway = Gateway::start(&pool("main", "cache_aware", &engines.each_ref())).await;
        let turn = |session: usize| {
            gateway.post(CHAT, with(chat(&format!("{session} ").repeat(8000)), json!({"stream": stream})))
        };
        let mut homes = Vec::new();
        for session in 0..8 {
            homes.push(turn(session).send().await.ok().engine());
        }
        let hung = engines.iter().find(|engine| homes.iter().filter(|home| **home == engine.url).count() > 1).unwrap();
        hung.always(Act::Hang);
        let (stuck, others): (Vec<_>, Vec<_>) = (0..8).partition(|session| homes[*session] == hung.url);
        let replies = Vec::from_iter(stuck.iter().map(|session| turn(*session).spawn()));
        hung.has_open(stuck.len()).await;
        turn(others[0]).send().await.ok();
        for reply in replies {
            assert_ne!(reply.await.unwrap().ok().engine(), hung.url);
        }
        assert_eq!(gateway.metric("shunter_target_ejections_total", &[&hung.url]).await, 1.0);
        gateway.settles().await;
    }
}

#[tokio::test]
async fn a_worker_that_refuses_everything_at_once_does_not_look_idle() {
    for policy in ["cache_aware", "least_loaded", "power_of_two", "rollout_groups"] {
        let [refusing, busy] = Engine::generic().several().await;
        let workers = [refusing.entry(""), busy.entry("dp_start_rank = 1")];
        let gateway = Gateway::start(&pool_of("main", policy, &workers)).await;
        let _open = busy.streaming(gateway.streamed_chat().header(RANK, 1)).await;
        refusing.always(Act::error(400));
        for _ in 0..40 {
            gateway.chat().send().await;
        }
        assert!(refusing.count() <= 20, "{policy} sent it {}", refusing.count());
    }
}

#[tokio::test]
async fn a_long_prompt_goes_where_it_fits_and_no_estimate_refuses_it() {
    let [short, long] = Engine::vllm().several().await;
    for (engine, length) in [(&short, 4096), (&long, 65_536)] {
        engine.page("/v1/models", 200, json!({"data": [{"id": MODEL, "owned_by": "vllm", "max_model_len": length}]}));
    }
    let script = r#"fn pick(req, targets) { targets.only(targets.url != req.header("x-not")).next() }"#;
    let gateway = Gateway::scripted(script, &[&short, &long], "").await;
    for body in
        [chat(&"word".repeat(16_000)), chat(&"word".repeat(99_000)), with(chat("hi"), json!({"max_tokens": 5000}))]
    {
        for _ in 0..2 {
            assert_eq!(gateway.post(CHAT, &body).send().await.ok().engine(), long.url);
        }
        assert_eq!(gateway.post(CHAT, &body).header("x-not", &long.url).send().await.ok().engine(), short.url);
    }
}

#[tokio::test]
async fn shares_follow_weight_and_room() {
    let [heavy, light, full] = Engine::sglang().several().await;
    let load = json!({"num_running_reqs": 0, "num_waiting_reqs": 0, "token_usage": 1.0});
    full.page("/v1/loads", 200, json!({"loads": [load]}));
    let workers = [heavy.entry("weight = 4"), light.entry(""), full.entry("")];
    let gateway = Gateway::start(&(pool_of("main", "cache_aware", &workers) + QUICK_CHECKS)).await;
    eventually("the load is read", async || gateway.column("kv_usage").await[2] == 1.0).await;
    [&heavy, &light, &full].iter().for_each(|engine| engine.always(Act::Hang));
    let _open = Vec::from_iter((0..50).map(|_| gateway.chat().spawn()));
    eventually("all are sent", async || heavy.open() + light.open() + full.open() == 50).await;
    let counts = [heavy.count(), light.count(), full.count()];
    assert!(counts[0] >= 38 && counts[1] >= 8 && counts[2] <= 1, "{counts:?}");
}

#[tokio::test]
async fn a_tenant_that_fills_the_queue_takes_neither_the_room_nor_the_turn_of_another() {
    let engine = Engine::generic().start().await;
    let script = "fn pick(req, targets) { if targets[0].inflight > 0 { hold(0) } else { targets[0] } }";
    let more = "[limits]\nqueue_requests = 30\n[tenants]\nann.keys = 'ann'\nbob = { keys = 'bob', share = 2 }";
    let gateway = Gateway::scripted(script, &[&engine], more).await;
    let (mut call, _stream) = engine.streaming(gateway.streamed_chat().key("ann")).await;
    let send =
        |user, count| Vec::from_iter((0..count).map(|_| gateway.post(CHAT, json!({"user": user})).key(user).spawn()));
    let anns = send("ann", 30);
    gateway.queues(30).await;
    let bobs = send("bob", 10);
    eventually("ten are shed", async || anns.iter().filter(|reply| reply.is_finished()).count() == 10).await;
    call.finish().await;
    for reply in bobs {
        reply.await.unwrap().ok();
    }
    let bobs_turns = engine.received()[1..13].iter().filter(|got| got.json["user"] == "bob").count();
    assert_eq!(bobs_turns, 8);
}

#[tokio::test]
async fn the_released_default_holds_nothing_for_a_first_token_that_is_merely_late() {
    let engine = Engine::vllm().start().await;
    let gateway = Gateway::scripted(include_str!("../released/cache_aware.rhai"), &[&engine], "").await;
    engine.always(Act::Hang);
    let prompt = |number: usize| streamed_chat(&format!("{number} ").repeat(20_000));
    let _late = Vec::from_iter((0..20).map(|number| gateway.post(CHAT, prompt(number)).spawn()));
    engine.has_open(20).await;
}

#[tokio::test]
async fn a_session_is_known_by_its_prompt_or_else_by_its_id() {
    let engine = Engine::vllm().start().await;
    let script = r#"fn pick(req, targets) {
        if req.stream { reject(418, `${req.session_turns} turns, ${req.session_output_tokens} out`) } else { targets[0] }
    }"#;
    let gateway = Gateway::scripted(script, &[&engine], "").await;
    let text = |words: usize| String::from_iter((0..words).map(|word| format!("{word} ")));
    for words in [3000, 3500] {
        gateway.post(CHAT, chat(&text(words))).header("x-session-id", "s").send().await.ok();
    }
    let summary = "summary ".repeat(1000);
    gateway.post(CHAT, streamed_chat(&text(4000))).send().await.refused(418, "2 turns, 6 out");
    gateway.post(CHAT, streamed_chat(&summary)).header("x-session-id", "s").send().await.refused(418, "2 turns");
    gateway.post(CHAT, streamed_chat(&summary)).send().await.refused(418, "0 turns");
}

#[tokio::test]
async fn a_maps_keys_count_toward_a_scripts_limits() {
    let engine = Engine::generic().start().await;
    let script = r#"fn pick(req, targets) {
        let map = #{};
        for number in 0..3 { map[`${number}${req.field("key") ?? ""}`] = 1; }
        targets.next()
    }"#;
    let gateway = Gateway::scripted(script, &[&engine], "on_error = 'reject'").await;
    gateway.post(CHAT, json!({"key": "k".repeat(100)})).send().await.ok();
    gateway.post(CHAT, json!({"key": "k".repeat(40_000)})).send().await.refused(503, "policy");
}

#[tokio::test]
async fn the_command_line_sets_a_policys_parameters() {
    let engine = Engine::generic().start().await;
    let script = r#"const WORD = param("word", ""); const N = param("n", 0); fn pick(req, targets) { reject(418, `${WORD} ${N + 1}`) }"#;
    let flags = ["--worker", &engine.url, "--policy", "p.rhai:word=two,n=2"];
    Folder::new().file("p.rhai", script).serve(&flags).await.chat().send().await.refused(418, "two 3");
}
