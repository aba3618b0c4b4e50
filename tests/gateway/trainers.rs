//! What an RL trainer asks of a router: workers on the client listener, and commands for all of them.

use crate::support::*;

const LOCAL: &str = "trainers = ['10.0.0.0/8', '127.0.0.1']\n";
const PATHS: [&str; 5] = ["/workers", "/flush_cache", "/pause_generation", "/continue_generation", "/abort_request"];

#[tokio::test]
async fn slime_and_miles_use_one_address() {
    let engine = Engine::sglang().start().await;
    let gateway = Gateway::start(&format!("[pools.main]\nregistration = true\n{LOCAL}")).await;
    let added = gateway.post("/workers", json!({"url": engine.url, "worker_type": "regular"})).send().await;
    assert_eq!(added.status, 202);
    let rollout = json!({"rid": "r1", "input_ids": [1, 2], "return_logprob": true});
    gateway.post("/generate", &rollout).header("x-smg-routing-key", "s").send().await.ok();
    assert_eq!(engine.last().json, rollout);

    gateway.post("/abort_request", json!({"rid": "r1", "prefix": true})).send().await.ok();
    assert_eq!((&*engine.last().path, &engine.last().json), ("/abort_request", &json!({"rid": "r1", "prefix": true})));
    assert_eq!(engine.last().header("content-type"), Some("application/json"));

    let listed = gateway.get("/workers").send().await.ok().json();
    assert_eq!(listed["workers"][0]["url"], engine.url);
    let path = format!("/workers/{}", listed["workers"][0]["id"].as_str().unwrap());
    assert_eq!(gateway.request("DELETE", &path).http2().send().await.status, 202);
    assert_eq!(gateway.get("/workers").send().await.ok().json()["total"], 0);
}

#[tokio::test]
async fn only_a_pools_own_trainers_may_call() {
    let engine = Engine::sglang().start().await;
    let closed = Gateway::before(&[&engine], "registration = true").await;
    let elsewhere = Gateway::before(&[&engine], "registration = true\ntrainers = ['10.0.0.0/8']").await;
    let open = Gateway::before(&[&engine], &format!("registration = true\n{LOCAL}")).await;
    let tenants = "[tenants]\nann = { keys = 'ka', trusted = true }\nbob.keys = 'kb'";
    let keyed = Gateway::before(&[&engine], &format!("{LOCAL}{tenants}")).await;
    for path in PATHS {
        closed.post(path, "{}").send().await.refused(404, "no route");
        elsewhere.post(path, "{}").header("x-forwarded-for", "10.0.0.1").send().await.refused(403, "`trainers`");
        open.post(path, "{}").header("origin", format!("http://{}", open.address)).send().await.refused(403, "page");
        open.post(path, "{}").header("x-forwarded-for", "192.0.2.1").send().await.refused(403, "proxy");
        keyed.post(path, "{}").send().await.refused(401, "key");
        keyed.post(path, "{}").key("kb").send().await.refused(403, "trusted");
    }
    open.get("/flush_cache").send().await.refused(405, "POST");
    open.post("/abort_request", json!({"rid": ""})).send().await.refused(400, "`rid`");
    open.post("/pause_generation", json!({"mode": "nap"})).send().await.refused(400, "in_place");
    assert_eq!(engine.count(), 0);
    keyed.post("/flush_cache", "").key("ka").send().await.ok();
    assert_eq!(engine.last().header("authorization"), None);
}

#[tokio::test]
async fn a_command_is_for_one_pool() {
    let [ours, theirs] = Engine::sglang().several().await;
    let config = [pool("a", "round_robin", &[&ours]), LOCAL.into(), pool("b", "round_robin", &[&theirs])];
    let gateway = Gateway::start(&(config.concat() + "registration = true")).await;
    gateway.post("/flush_cache?timeout=2", "").send().await.ok();
    assert_eq!(ours.last().path, "/flush_cache?timeout=2");
    gateway.post("/flush_cache?pool=b", "").send().await.refused(404, "no pool");
    gateway.post("/workers?pool=b", json!({"url": ours.url})).send().await.refused(404, "No pool");
    gateway.admin("POST", "/flush_cache").send().await.refused(400, "?pool=");
    assert_eq!(theirs.count(), 0);
    gateway.admin("POST", "/flush_cache?pool=b").send().await.ok();
    assert_eq!((ours.count(), theirs.count()), (1, 1));
}

#[tokio::test]
async fn each_engine_is_told_in_its_own_words_even_while_it_is_down() {
    let (sglang, vllm) = (Engine::sglang().key("k").start().await, Engine::vllm().key("k").start().await);
    let gateway = Gateway::before(&[&sglang, &vllm], &format!("api_key = 'k'\n{LOCAL}{QUICK_CHECKS}")).await;
    for (path, body, vllm_path, vllm_body) in [
        ("/flush_cache", json!({}), "/reset_prefix_cache", json!({})),
        ("/abort_request", json!({"rid": "r"}), "/abort_requests", json!({"request_ids": ["r"]})),
        ("/abort_request", json!({"abort_all": true}), "/abort_requests", json!({})),
        ("/pause_generation", json!({}), "/pause?mode=abort&clear_cache=true", json!({})),
        ("/pause_generation", json!({"mode": "in_place"}), "/pause?mode=keep&clear_cache=false", json!({})),
    ] {
        assert_eq!(gateway.post(path, &body).send().await.ok().json()["successful"], json!([sglang.url, vllm.url]));
        assert_eq!((&*sglang.last().path, &sglang.last().json), (path, &body));
        assert_eq!((&*vllm.last().path, &vllm.last().json), (vllm_path, &vllm_body));
    }
    sglang.page("/ready", 503, "");
    gateway.reaches(&["down", "up"]).await;
    sglang.once(Act::Step);
    let continued = gateway.post("/continue_generation", "").spawn();
    sglang.call().await.reply(200, "application/json", "{}").await;
    sglang.page("/ready", 200, "");
    continued.await.unwrap().ok();
    assert_eq!(gateway.column("state").await, ["up", "up"]);
    assert_eq!(vllm.last().path, "/resume");
}

#[tokio::test]
async fn the_admin_key_goes_with_commands_alone() {
    let engine = Engine::sglang().start().await;
    let gateway = Gateway::before(&[&engine], &format!("api_key = 'k'\nadmin_key = 'root'\n{LOCAL}")).await;
    gateway.post("/pause_generation", "").send().await.ok();
    assert_eq!(engine.last().header("authorization"), Some("Bearer root"));
    gateway.chat().send().await.ok();
    assert_eq!(engine.last().header("authorization"), Some("Bearer k"));
}

#[tokio::test]
async fn a_flush_reports_each_worker_and_forgets_only_what_is_gone() {
    let [flushed, busy] = Engine::vllm().several().await;
    let generic = Engine::generic().start().await;
    let script = r#"fn pick(req, targets) {
        let cached = `${targets[0].cached_tokens > 0} ${targets[1].cached_tokens > 0}`;
        if req.header("x-to") == () { reject(418, cached) } else { targets[parse_int(req.header("x-to"))] }
    }"#;
    let gateway = Gateway::scripted(script, &[&flushed, &busy, &generic], LOCAL).await;
    let long = || gateway.post(CHAT, chat(&"word ".repeat(1000)));
    for target in 0..2 {
        long().header("x-to", target).send().await.ok();
    }
    long().send().await.refused(418, "true true");

    busy.always(Act::Reply(200, json!({"success": false}).to_string()));
    let reply = gateway.post("/flush_cache", "").send().await;
    let failed = json!([
        {"worker": busy.url, "error": "requests still hold its cache"},
        {"worker": generic.url, "error": "it is not known to be SGLang or vLLM"},
    ]);
    assert_eq!((reply.status, &reply.json()["workers_flushed"], &reply.json()["failed"]), (206, &json!(1), &failed));
    long().send().await.refused(418, "false true");

    flushed.once(Act::error(404));
    let reply = gateway.post("/flush_cache", "").send().await;
    assert!(reply.status == 502 && reply.text().contains("VLLM_SERVER_DEV_MODE"), "{reply:?}");
}

#[tokio::test]
async fn a_pair_that_is_aborted_gives_decodes_answer_and_is_not_retried() {
    let (prefill, decode) = Engine::sglang().pair().await;
    let gateway = Gateway::before(&[&prefill, &decode], "").await;
    let aborted = json!({"text": "", "meta_info": {"finish_reason": {"type": "abort", "status_code": null}}});
    prefill.once(Act::Step);
    decode.once(Act::Step);
    let reply = gateway.post("/generate", json!({"text": "hi", "rid": "r"})).spawn();
    let (mut prefilling, mut decoding) = (prefill.call().await, decode.call().await);
    prefilling.reply(200, "application/json", &aborted.to_string()).await;
    eventually("prefill has ended", async || gateway.column("inflight").await == [0, 1]).await;
    decoding.reply(200, "application/json", &aborted.to_string()).await;
    assert_eq!(reply.await.unwrap().ok().json(), aborted);
}

#[tokio::test]
async fn a_transfer_that_is_aborted_is_not_retried_on_another_pair() {
    let ((prefill, decode), (spare_prefill, spare_decode)) =
        (Engine::sglang().pair().await, Engine::sglang().pair().await);
    let gateway = Gateway::before(&[&prefill, &decode, &spare_prefill, &spare_decode], "").await;
    let aborted = json!({"code": 500, "message": "Decode transfer failed: Aborted by AbortReq.", "object": "error"});
    [&prefill, &spare_prefill].iter().for_each(|engine| engine.always(Act::Hang));
    [&decode, &spare_decode].iter().for_each(|engine| engine.always(Act::Reply(500, aborted.to_string())));
    let reply = gateway.post("/generate", json!({"text": "hi", "rid": "r"})).send().await;
    assert!(reply.status == 500 && reply.text().contains("AbortReq"), "{reply:?}");
    assert_eq!(decode.count() + spare_decode.count(), 1);
}
