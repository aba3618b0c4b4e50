//! Prefill and decode on separate workers, in each engine's way.

use std::collections::HashSet;
use std::net::Ipv6Addr;

use crate::support::*;

const MOONCAKE: &str = "connector = 'mooncake'\n";
const TRANSFER: &str = "kv_transfer_params";

#[tokio::test]
async fn every_protocol_serves_every_generating_route_on_every_rank() {
    for (engine, connector) in [(Engine::sglang(), ""), (Engine::vllm(), ""), (Engine::vllm(), MOONCAKE)] {
        let (prefill, decode) = engine.ranks(3).pair().await;
        let gateway = Gateway::before(&[&prefill, &decode], connector).await;
        let paths = [CHAT, "/v1/completions", "/v1/responses", "/v1/messages"];
        for (turn, (path, stream)) in (0..).zip(paths.iter().flat_map(|path| [(path, false), (path, true)])) {
            let reply = gateway.post(path, json!({"stream": stream})).send().await.ok();
            assert!(reply.engine() == decode.url && reply.text().contains("t2 "), "{reply:?}");
            assert_eq!((prefill.last().rank, decode.last().rank), (Some(turn % 3), Some(turn % 3)));
        }
        gateway.post("/v1/embeddings", "{}").send().await.ok();
        assert_eq!((prefill.count(), decode.count()), (8, 9));
        gateway.settles().await;
    }
}

#[tokio::test]
async fn flags_alone_set_up_a_pair() {
    let (prefill, decode) = Engine::vllm().pair().await;
    let gateway = Folder::new().serve(&["--prefill", &prefill.url, "--decode", &decode.url]).await;
    gateway.chat().send().await.ok();
    assert!(decode.last().json[TRANSFER]["remote_block_ids"].is_array());
}

#[tokio::test]
async fn each_room_is_new_and_agrees_with_the_prefill_rank() {
    let (prefill, decode) = Engine::sglang().ranks(4).pair().await;
    let script = "fn pick_prefill(req, targets) { targets[3] } fn pick_decode(req, targets, prefill) { targets[prefill.rank - 2] }";
    let gateway = Gateway::scripted(script, &[&prefill, &decode], "").await;
    let mut rooms = HashSet::new();
    for _ in 0..200 {
        gateway.chat().send().await.ok();
        let room = prefill.last().json["bootstrap_room"].as_i64().unwrap();
        assert!(room % 4 == 3 && rooms.insert(room));
        let fields = json!({
            "bootstrap_host": "127.0.0.1",
            "bootstrap_port": prefill.bootstrap_port(),
            "bootstrap_room": room,
            "disagg_prefill_dp_rank": 3,
        });
        for (engine, rank) in [(&prefill, 3), (&decode, 1)] {
            assert_eq!(engine.last().json, with(with(chat("hi"), fields.clone()), json!({"routed_dp_rank": rank})));
        }
    }
}

#[tokio::test]
async fn injection_keeps_the_clients_bytes_and_replaces_its_bootstrap_fields() {
    let (prefill, decode) = Engine::sglang().pair().await;
    let gateway = Gateway::before(&[&prefill, &decode], "").await;
    let tools = r#""tools":[{"properties":{"z": 1.0,"a":"\u00e9","bootstrap_room":5}}]"#;
    gateway
        .post(CHAT, format!(r#"{{"bootstrap_room":1,{tools},"bootstrap_room":2,"\u0062ootstrap_room":3}}"#))
        .send()
        .await
        .ok();
    for got in [prefill.last(), decode.last()] {
        assert!(got.text().contains(tools) && got.text().matches("ootstrap_room").count() == 2, "{got:?}");
        assert!(got.json["bootstrap_room"].as_i64() > Some(3));
    }
}

#[tokio::test]
async fn a_batch_has_a_room_for_each_prompt() {
    let (prefill, decode) = Engine::sglang().ranks(2).pair().await;
    let gateway = Gateway::before(&[&prefill, &decode], "").await;
    for (path, body, size) in [
        ("/generate", json!({"text": ["a", "b", "c"]}), Some(3)),
        ("/generate", json!({"input_ids": [[1, 2], [3]]}), Some(2)),
        ("/generate", json!({"input_ids": [1, 2, 3]}), None),
        ("/v1/completions", json!({"prompt": ["a"]}), Some(1)),
        ("/v1/completions", json!({"prompt": [1, 2]}), None),
    ] {
        gateway.post(path, &body).send().await.ok();
        for key in ["bootstrap_host", "bootstrap_port", "bootstrap_room"] {
            assert_eq!(decode.last().json[key].as_array().map(Vec::len), size, "{body}");
        }
    }
}

#[tokio::test]
async fn prefills_prompt_logprobs_are_merged_in() {
    let (prefill, decode) = Engine::sglang().pair().await;
    let gateway = Gateway::before(&[&prefill, &decode], "").await;
    for (text, items) in [(json!("a"), 1), (json!(["a", "b"]), 2)] {
        let body = json!({"text": text, "return_logprob": true});
        let whole = gateway.post("/generate", &body).send().await.ok().json();
        let mut answers = whole.as_array().cloned().unwrap_or(vec![whole]);
        let events = gateway.post("/generate", with(body, json!({"stream": true}))).send().await.ok().events();
        answers.extend(events.iter().filter_map(|event| event.parse::<Value>().ok()));
        assert_eq!(answers.len(), 4 * items);
        for answer in answers {
            assert_eq!(answer["meta_info"]["input_token_logprobs"], json!([[-0.5, answer["index"], null]]));
            assert_eq!(answer["meta_info"]["input_top_logprobs_shape"], json!([1, 1]));
            assert_eq!(answer["meta_info"]["completion_tokens"], 3);
        }
    }
}

#[tokio::test]
async fn several_samples_and_echoed_logprobs_need_a_regular_sglang_worker() {
    let ((prefill, decode), regular) = (Engine::sglang().pair().await, Engine::sglang().start().await);
    let without = Gateway::before(&[&prefill, &decode], "").await;
    let with_regular = Gateway::before(&[&prefill, &decode, &regular], "").await;
    for (path, body, cause) in [
        (CHAT, json!({"n": 2}), "`n`"),
        ("/generate", json!({"sampling_params": {"n": 2}}), "`n`"),
        ("/generate", json!({"sampling_params": {"beam_width": 2}}), "beam"),
        ("/v1/completions", json!({"echo": true, "logprobs": 1}), "`echo`"),
    ] {
        without.post(path, &body).send().await.refused(400, cause);
        assert_eq!(with_regular.post(path, &body).send().await.ok().engine(), regular.url);
    }
    assert_eq!(prefill.count() + decode.count(), 0);
    for body in [json!({"echo": true}), json!({"echo": false, "logprobs": 1})] {
        without.post("/v1/completions", body).send().await.ok();
    }
}

#[tokio::test]
async fn an_ipv6_address_stays_whole() {
    if std::net::TcpListener::bind("[::1]:0").is_err() {
        return eprintln!("This machine has no IPv6 loopback.");
    }
    for (engine, connector) in [(Engine::sglang(), ""), (Engine::vllm(), MOONCAKE)] {
        let (prefill, decode) = engine.on(Ipv6Addr::LOCALHOST).pair().await;
        Gateway::before(&[&prefill, &decode], connector).await.chat().send().await.ok();
        assert_eq!(prefill.last().header("host"), Some(&*prefill.address.to_string()));
        assert!(decode.last().text().contains("[::1]"));
    }
}

#[tokio::test]
async fn vllms_prefill_leg_stops_at_one_token_and_decode_keeps_the_clients_options() {
    let options =
        json!({"max_completion_tokens": 64, "min_tokens": 8, "stop": ["x"], "stream_options": {"include_usage": true}});
    let body = with(streamed_chat("hi"), options);
    for connector in ["", MOONCAKE] {
        let (prefill, decode) = Engine::vllm().pair().await;
        let gateway = Gateway::before(&[&prefill, &decode], connector).await;
        assert_eq!(gateway.post(CHAT, &body).send().await.ok().events().len(), 66);
        let (to_prefill, to_decode) = (&prefill.last().json, &decode.last().json);
        let limits = ["max_tokens", "max_completion_tokens", "stream", "min_tokens", "stream_options"];
        assert_eq!(json!(limits.map(|key| &to_prefill[key])), json!([1, 1, false, null, null]));
        assert_eq!(to_prefill["ignore_eos"] == true, connector == MOONCAKE);
        assert_eq!(to_decode[TRANSFER]["do_remote_prefill"], true);
        assert_eq!(*to_decode, with(body.clone(), json!({TRANSFER: to_decode[TRANSFER]})));
        gateway.post("/v1/messages", json!({"min_tokens": 8})).send().await.ok();
        assert_eq!(prefill.last().json["min_tokens"], json!((connector == MOONCAKE).then_some(1)));
    }
}

#[tokio::test]
async fn vllms_decode_works_alone_where_no_transfer_fits() {
    let (prefill, decode) = Engine::vllm().pair().await;
    let script = r#"fn pick(req, targets) { if req.leg == "prefill" && req.max_tokens == 1 { skip() } else { targets.next() } }"#;
    let gateway = Gateway::scripted(script, &[&prefill, &decode], "").await;
    for body in [
        json!({"n": 2}),
        json!({"prompt": ["a", "b"]}),
        json!({"prompt_embeds": ["a", "b"]}),
        json!({"prompt_logprobs": 0}),
        json!({"echo": true, "logprobs": 1}),
        json!({"use_beam_search": true}),
        json!({"max_tokens": 1}),
    ] {
        gateway.post("/v1/completions", &body).send().await.ok();
        assert_eq!((prefill.count(), &decode.last().json), (0, &body));
    }
    prefill.once(Act::Reply(200, json!({TRANSFER: null}).to_string()));
    gateway.chat().send().await.ok();
    assert_eq!(decode.last().json, chat("hi"));
    assert_eq!(gateway.metric("shunter_missing_transfers_total", &[]).await, 1.0);
    gateway.logs("gave no kv_transfer_params").await;
}

#[tokio::test]
async fn mooncake_learns_a_restarted_workers_ids() {
    let (prefill, decode) = Engine::vllm().pair().await;
    let gateway = Gateway::before(&[&prefill, &decode], &[MOONCAKE, QUICK_CHECKS].concat()).await;
    prefill.die().await;
    gateway.reaches(&["down", "up"]).await;
    prefill.revive();
    gateway.reaches(&["up", "up"]).await;
    gateway.chat().send().await.ok();
}

#[tokio::test]
async fn when_one_leg_fails_the_other_is_closed_and_the_client_gets_the_cause() {
    for (engine, connector) in [(Engine::sglang(), ""), (Engine::vllm(), MOONCAKE)] {
        let (prefill, decode) = engine.pair().await;
        let gateway = Gateway::before(&[&prefill, &decode], &[connector, NO_CHECKS].concat()).await;
        for (failing, waiting) in [(&prefill, &decode), (&decode, &prefill)] {
            for status in [400, 500, 502] {
                failing.always(Act::Step);
                waiting.always(Act::Step);
                let reply = gateway.streamed_chat().spawn();
                let (mut failing, mut waiting) = (failing.call().await, waiting.call().await);
                waiting.begin().await;
                if status == 502 {
                    failing.write("HTTP/1.1").await;
                    failing.reset();
                } else {
                    failing.reply(status, "text/plain", "the cause").await;
                }
                waiting.closed().await;
                let reply = reply.await.unwrap();
                assert!(reply.status == status && (status == 502 || reply.text() == "the cause"), "{reply:?}");
            }
        }
        gateway.settles().await;
    }
}

#[tokio::test]
async fn a_failure_inside_prefills_200_is_a_failure() {
    let (prefill, decode) = Engine::sglang().pair().await;
    let gateway = Gateway::before(&[&prefill, &decode], "").await;
    for body in [
        "data: {\"error\":{\"message\":\"no handshake\",\"code\":500}}\n\ndata: [DONE]\n\n",
        r#"{"meta_info":{"finish_reason":{"type":"abort","status_code":500,"message":"no handshake"}}}"#,
    ] {
        prefill.once(Act::Reply(200, body.into()));
        gateway.streamed_chat().send().await.refused(500, "no handshake");
        decode.has_open(0).await;
    }
}

#[tokio::test]
async fn prefill_is_read_to_its_end_and_its_late_failure_cuts_the_stream() {
    let (prefill, decode) = Engine::sglang().pair().await;
    let gateway = Gateway::before(&[&prefill, &decode], "").await;
    prefill.once(Act::Step);
    let (call, stream) = decode.streaming(gateway.streamed_chat()).await;
    assert_eq!(gateway.column("inflight").await, [1, 1]);
    prefill.call().await.reply(500, "text/plain", "").await;
    call.closed().await;
    let reply = stream.rest().await;
    assert!(reply.is_cut && reply.text().contains("prefill_failed"), "{reply:?}");
    gateway.settles().await;
}

#[tokio::test]
async fn a_retry_makes_both_legs_anew() {
    for (engine, connector) in [(Engine::sglang(), ""), (Engine::vllm(), ""), (Engine::vllm(), MOONCAKE)] {
        let [p1, p2] = engine.clone().prefill().several().await;
        let [d1, d2] = engine.decode().several().await;
        let gateway = Gateway::scripted("fn pick(req, targets) { targets[0] }", &[&p1, &p2, &d1, &d2], connector).await;
        d1.once(Act::error(503));
        assert_eq!(gateway.chat().send().await.ok().engine(), d2.url);
        assert_ne!(d1.last().json, d2.last().json);
        p1.once(Act::error(500));
        gateway.chat().send().await.ok();
        assert_eq!(p2.count(), 1);
        gateway.settles().await;
    }
}

#[tokio::test]
async fn an_unknown_engine_gets_no_guessed_protocol() {
    let [prefill, decode] = Engine::generic().several().await;
    let gateway = Folder::new().serve(&["--prefill", &prefill.url, "--decode", &decode.url]).await;
    gateway.chat().send().await;
    assert!(prefill.count() == 0 && decode.received().iter().all(|got| got.json == chat("hi")));
}

#[tokio::test]
async fn a_request_that_is_bound_to_be_refused_is_never_placed() {
    let (prefill, decode) = Engine::sglang().pair().await;
    let gateway = Gateway::scripted("fn pick(req, targets) { hold(0) }", &[&prefill, &decode], "").await;
    gateway.post("/generate", json!({"text": vec![""; 65_537]})).send().await.refused(400, "batch");
    gateway.post(CHAT, json!({"vllm_xargs": 1})).send().await.refused(400, "vllm_xargs");
}

#[tokio::test]
async fn mooncakes_prefill_outlives_an_attempt_that_is_dropped() {
    let (prefill, decode) = Engine::vllm().pair().await;
    let gateway = Gateway::before(&[&prefill, &decode], &format!("{MOONCAKE}[timeouts]\nwhole_answer = '1s'")).await;
    prefill.always(Act::Step);
    decode.always(Act::Step);
    for client_leaves in [true, false] {
        let reply = if client_leaves { gateway.streamed_chat().spawn() } else { gateway.chat().spawn() };
        let (mut prefilling, decoding) = (prefill.call().await, decode.call().await);
        if client_leaves {
            reply.abort();
        } else {
            reply.await.unwrap().refused(504, "in time");
        }
        decoding.closed().await;
        eventually("the exchange has ended", async || gateway.status().await["open_requests"] == 0).await;
        assert_eq!(gateway.column("inflight").await, [1, 0]);
        prefilling.reply(200, "application/json", "{}").await;
        gateway.settles().await;
    }
}

#[tokio::test]
async fn mooncakes_hits_are_prefills() {
    let (prefill, decode) = Engine::vllm().pair().await;
    let gateway = Gateway::before(&[&prefill, &decode], &format!("{MOONCAKE}[telemetry]\naccess_log = '-'")).await;
    gateway.chat().send().await.ok();
    gateway.logs("\"cached_tokens\":4").await;
    gateway.settles().await;
    for name in ["shunter_cached_tokens_total", "shunter_target_reported_cached_tokens_total"] {
        assert_eq!(gateway.metric(name, &[]).await, 4.0);
    }
}

#[tokio::test]
async fn vllms_own_routes_go_to_decode_alone_with_their_rank() {
    let (prefill, decode) = Engine::vllm().ranks(2).pair().await;
    let gateway = Gateway::before(&[&prefill, &decode], "").await;
    let tokens = |params| json!({"token_ids": [1, 2], "sampling_params": params});
    for (path, body) in [
        ("/inference/v1/generate", tokens(json!({"max_tokens": 2, "extra_args": {"x": 1}}))),
        ("/v1/chat/completions/batch", json!({"messages": [chat("a")["messages"], chat("b")["messages"]]})),
    ] {
        gateway.post(path, &body).header(RANK, 1).send().await.ok();
        assert_eq!((&*decode.last().path, &decode.last().json, decode.last().header(RANK)), (path, &body, Some("1")));
    }
    let steered = tokens(json!({"extra_args": {TRANSFER: {}}}));
    gateway.post("/inference/v1/generate", steered).send().await.refused(400, "transfer");
    assert_eq!((prefill.count(), decode.count()), (0, 2));
}
