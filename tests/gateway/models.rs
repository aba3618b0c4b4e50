//! Public names and fallbacks.

use crate::support::*;

const NAME: &str = "public";
const ROUTE: &str = "[models.public]\nroutes = [{ pool = 'main', model = 'm' }]\n";
const FALLBACK: &str = "fallbacks = [{ pool = 'spare', model = 'other/m' }]\n";
const HOLDS: &str = "fn pick(req, targets) { hold(0) }";

fn asking(text: &str) -> Value {
    with(chat(text), json!({"model": NAME}))
}

fn streaming(text: &str) -> Value {
    with(asking(text), json!({"stream": true}))
}

async fn hosted_api() -> Engine {
    Engine::generic().models(&["other/m", "costly", MODEL]).key("hosted-key").in_place_of_v1("/api").start().await
}

/// A route to `main`, whose pool gets `more` keys, and a fallback to a hosted API.
fn with_fallback(main: &Engine, policy: &str, more: &str, hosted: &Engine) -> String {
    let spare = pool("spare", "cache_aware", &[hosted]) + "api_key = 'hosted-key'\n";
    spare + &pool("main", policy, &[main]) + more + ROUTE + FALLBACK
}

fn split(old: &Engine, new: &Engine, weights: [u32; 2]) -> String {
    let [old_weight, new_weight] = weights;
    let routes = format!(
        "[models.public]\nroutes = [{{ pool = 'old', model = 'v1', weight = {old_weight} }}, \
         {{ pool = 'new', model = 'v2', weight = {new_weight} }}]\n"
    );
    pool("old", "round_robin", &[old]) + &pool("new", "round_robin", &[new]) + &routes
}

async fn versions() -> (Engine, Engine) {
    (Engine::vllm().models(&["v1"]).start().await, Engine::vllm().models(&["v2"]).start().await)
}

#[tokio::test]
async fn the_worker_gets_its_own_name_and_the_client_the_public_one() {
    let (prefill, decode) = Engine::vllm().pair().await;
    let gateway = Gateway::before(&[&prefill, &decode], ROUTE).await;
    let body = r#"{"model":"public",  "messages" : [{"role":"user","content":"\u0068i"}], "x": 1.50}"#;
    assert_eq!(gateway.post(CHAT, body).send().await.ok().json()["model"], NAME);
    for leg in [prefill.last(), decode.last()] {
        assert_eq!(leg.json["model"], MODEL);
        assert!(leg.text().contains(r#""messages" : [{"role":"user","content":"\u0068i"}], "x": 1.50"#));
    }
    let events = gateway.post(CHAT, streaming("hi")).send().await.ok().events();
    assert_eq!(events.len(), 4);
    assert!(events[..3].iter().all(|event| serde_json::from_str::<Value>(event).unwrap()["model"] == NAME));

    assert_eq!(gateway.chat().send().await.ok().json()["model"], MODEL);
    let list = gateway.get("/v1/models").send().await.ok().json();
    assert_eq!([&list["data"][0]["id"], &list["data"][1]["id"]], [MODEL, NAME]);
    assert_eq!(gateway.get("/v1/models/public").send().await.ok().json()["owned_by"], "shunter");
}

#[tokio::test]
async fn only_the_answers_own_model_is_renamed_however_it_is_cut() {
    let engine = Engine::vllm().start().await;
    let gateway = Gateway::before(&[&engine], ROUTE).await;
    let whole = r#"{"content":[{"input":{"model":"m"}}], "model" : "m-2026","text":"\"model\":\"m\""}"#;
    engine.once(Act::Reply(200, whole.into()));
    let reply = gateway.post("/v1/messages", asking("hi")).send().await.ok();
    assert_eq!(reply.text(), whole.replace("m-2026", NAME));

    let events = "event: a\r\ndata: {\"message\":{\"input\":{\"model\":\"x\"},\"model\":\"m-2026\"},\"delta\":\"a\"}\r\n\r\n\
                  : note\n\ndata:{\"response\": {\"model\":\"m-2026\"}}\n\ndata: not json\n\n";
    engine.once(Act::Step);
    let reply = gateway.post("/v1/messages", streaming("hi")).spawn();
    let mut call = engine.call().await;
    call.begin().await;
    for piece in events.as_bytes().chunks(7) {
        call.chunk(piece).await;
    }
    call.chunk("").await;
    assert_eq!(reply.await.unwrap().ok().text(), events.replace("m-2026", NAME));
}

#[tokio::test]
async fn weights_split_conversations_and_each_stays_on_its_side() {
    let (old, new) = versions().await;
    let gateway = Gateway::start(&split(&old, &new, [75, 25])).await;
    let side = async |messages: Value| {
        gateway.post(CHAT, json!({"model": NAME, "messages": messages})).send().await.ok().engine() == new.url
    };
    let mut sides = Vec::new();
    for number in 0..200 {
        let system = |time| json!({"role": "system", "content": format!("It is {time}.")});
        let marked =
            json!([{"type": "text", "text": format!("task {number}"), "cache_control": {"type": "ephemeral"}}]);
        let greeting = json!({"role": "assistant", "content": "Hello."});
        let first = side(json!([system(1), greeting, {"role": "user", "content": marked}])).await;
        let answer = json!({"role": "assistant", "content": "done"});
        let later = json!([system(2), greeting, {"role": "user", "content": format!("task {number}")}, answer, {"role": "user", "content": "more"}]);
        assert_eq!(side(later).await, first, "conversation {number}");
        sides.push(first);
    }
    assert!((30..=70).contains(&sides.iter().filter(|is_new| **is_new).count()), "{sides:?}");

    gateway.reconfigure(&split(&old, &new, [50, 50])).await;
    let mut moved = 0;
    for (number, was_new) in sides.into_iter().enumerate() {
        let is_new = side(json!([{"role": "user", "content": format!("task {number}")}])).await;
        assert!(is_new || !was_new, "conversation {number} went back");
        moved += usize::from(is_new != was_new);
    }
    assert!((30..=70).contains(&moved), "{moved}");
}

#[tokio::test]
async fn a_session_and_a_stored_response_stay_on_their_side() {
    let (old, new) = versions().await;
    let gateway = Gateway::start(&split(&old, &new, [1, 1])).await;
    for number in 0..20 {
        gateway.post(CHAT, asking(&number.to_string())).header("x-session-id", "s").send().await.ok();
    }
    assert_eq!(old.count().min(new.count()), 0);

    gateway.reconfigure(&split(&old, &new, [1, 0])).await;
    let id = gateway.post("/v1/responses", json!({"model": NAME, "input": "a"})).send().await.ok().json()["id"].take();
    gateway.reconfigure(&split(&old, &new, [0, 1])).await;
    let next = json!({"model": NAME, "input": "b", "previous_response_id": id});
    assert_eq!(gateway.post("/v1/responses", next).send().await.ok().engine(), old.url);
    assert_eq!(old.last().json["model"], "v1");
    old.once(Act::Reply(200, json!({"model": "v1"}).to_string()));
    let fetched = gateway.get(&format!("/v1/responses/{}", id.as_str().unwrap())).send().await;
    assert_eq!(fetched.ok().json()["model"], NAME);
}

#[tokio::test]
async fn a_route_with_no_worker_gives_way_to_the_other() {
    let (old, new) = versions().await;
    let gateway = Gateway::start(&(split(&old, &new, [1, 1]) + QUICK_CHECKS)).await;
    new.die().await;
    for number in 0..12 {
        assert_eq!(gateway.post(CHAT, asking(&number.to_string())).send().await.ok().engine(), old.url);
    }
}

#[tokio::test]
async fn a_fallback_takes_what_the_route_fails_and_not_what_the_client_has_got_wrong() {
    let (main, hosted) = (Engine::vllm().start().await, hosted_api().await);
    let gateway = Gateway::start(&with_fallback(&main, "round_robin", "health.eject_for = '1ms'\n", &hosted)).await;
    let too_long =
        Act::Reply(400, json!({"error": {"message": "This model's maximum context length is 9"}}).to_string());
    let acts = [Act::error(500), Act::error(429), Act::Reset, Act::Cut(0), Act::error(404), too_long];
    for act in acts {
        main.always(act.clone());
        let reply = gateway.post(CHAT, streaming("hi")).send().await.ok();
        assert!(reply.events().len() == 4 && reply.text().contains(r#""model":"public""#), "{act:?}: {reply:?}");
        assert_eq!(hosted.last().json["model"], "other/m");
        main.always(Act::Answer);
        eventually("the route serves", async || {
            gateway.post(CHAT, asking("hi")).send().await.ok().header("x-engine") == Some(&main.url)
        })
        .await;
    }
    hosted.forget();
    main.once(Act::error(400));
    gateway.post(CHAT, asking("hi")).send().await.refused(400, "told to fail");
    main.once(Act::Cut(1));
    assert!(gateway.post(CHAT, streaming("hi")).send().await.text().contains("worker_failed"));
    assert_eq!(hosted.count(), 0);

    let left = |cause| [r#"pool="main""#.to_owned(), r#"model="public""#.into(), format!(r#"cause="{cause}""#)];
    let count = async |cause| gateway.metric("shunter_fallbacks_total", &left(cause).each_ref().map(|it| &**it)).await;
    assert_eq!((count("failed").await, count("too_long").await), (5.0, 1.0));
    gateway.settles().await;
}

#[tokio::test]
async fn a_hosted_api_gets_its_own_key_and_nothing_of_ours() {
    let (main, hosted) = (Engine::sglang().ranks(2).key("main-key").start().await, hosted_api().await);
    let config = with_fallback(&main, "round_robin", "api_key = 'main-key'\n", &hosted);
    let tenants = "[tenants.a]\nkeys = 'a'\ntrusted = true\n[tenants.b]\nkeys = 'b'\n";
    let gateway = Gateway::start(&(config + tenants + QUICK_CHECKS + ACCESS_LOG)).await;
    main.die().await;
    gateway.reaches(&["down", "down", "up"]).await;

    let ours = json!({"priority": 1, "rid": "r", "cache_salt": "s", "routed_dp_rank": 1, "vllm_xargs": {"a": 1}});
    let request =
        gateway.post(&format!("{CHAT}?key=a"), with(asking("hi"), ours)).key("a").header(RANK, 1).header("cookie", "c");
    let reply = request.header("x-session-id", "s").header("x-forwarded-for", "10.1.1.1").send().await.ok();
    assert_eq!((reply.header("x-engine"), &reply.json()["model"]), (None, &json!(NAME)));
    let got = hosted.last();
    assert_eq!((&*got.path, &got.json), ("/api/chat/completions", &with(chat("hi"), json!({"model": "other/m"}))));
    let mut names = Vec::from_iter(got.headers.keys().map(|name| name.as_str()));
    names.sort_unstable();
    assert_eq!(names, ["accept-encoding", "authorization", "content-length", "content-type", "host", "user-agent"]);
    let line = &gateway.access_log(1).await[0];
    let logged = ["model", "worker_model", "pool", "fallback"].map(|field| &line[field]);
    assert_eq!(logged, [NAME, "other/m", "spare", "no_worker"]);

    // Nothing but the public name leads there, even a name that it lists and our own workers have.
    let list = gateway.get("/v1/models").key("a").send().await.ok().text();
    assert!(!list.contains("costly") && !list.contains("other/m"), "{list}");
    main.revive();
    gateway.reaches(&["up", "up", "up"]).await;
    main.always(Act::error(500));
    for (model, status) in [("costly", 404), ("other/m", 404), (MODEL, 500)] {
        assert_eq!(gateway.post(CHAT, with(chat("hi"), json!({"model": model}))).key("a").send().await.status, status);
    }
    assert_eq!(hosted.count(), 1);
    assert!(hosted.probes().iter().all(|path| path.ends_with("/models")) && hosted.probes().len() < 12);

    hosted.once(Act::Reply(401, json!({"error": {"message": "bad key hosted-k"}}).to_string()));
    let reply = gateway.post(CHAT, asking("hi")).key("a").send().await.refused(502, "answered 401");
    assert!(!reply.text().contains("hosted-k"));
}

#[tokio::test]
async fn a_clients_key_for_its_route_does_not_reach_a_fallback() {
    let (main, spare) = (Engine::vllm().start().await, Engine::vllm().models(&["other/m"]).start().await);
    let config = pool("main", "round_robin", &[&main]) + &pool("spare", "round_robin", &[&spare]) + ROUTE + FALLBACK;
    let gateway = Gateway::start(&config).await;
    main.once(Act::error(503));
    gateway.post(CHAT, asking("hi")).key("for-main").send().await.ok();
    assert_eq!(
        (main.last().header("authorization"), spare.last().header("authorization")),
        (Some("Bearer for-main"), None)
    );
    main.once(Act::error(503));
    let id = gateway.post("/v1/responses", asking("hi")).key("for-main").send().await.ok().json()["id"].take();
    gateway.get(&format!("/v1/responses/{}", id.as_str().unwrap())).key("for-main").send().await.ok();
    assert_eq!((&*spare.last().method, spare.last().header("authorization")), ("GET", None));
    main.once(Act::error(401));
    gateway.post(CHAT, asking("hi")).key("wrong").send().await.refused(401, "told to fail");
    // One of our own pools keeps its own name.
    gateway.post(CHAT, with(chat("hi"), json!({"model": "other/m"}))).send().await.ok();
}

#[tokio::test]
async fn a_held_request_spills_and_comes_back_if_the_fallback_fails() {
    let (main, hosted) = (Engine::vllm().start().await, hosted_api().await);
    let config = with_fallback(&main, "p.rhai", "", &hosted) + "spill_after = '50ms'\n";
    let gateway = Folder::new().file("p.rhai", HOLDS).start(&config).await;
    gateway.post(CHAT, asking("hi")).send().await.ok();
    assert_eq!(gateway.metric("shunter_fallbacks_total", &[r#"cause="spilled""#]).await, 1.0);

    hosted.once(Act::error(422));
    let reply = gateway.post(CHAT, asking("hi")).spawn();
    eventually("the fallback has failed", async || hosted.count() == 2).await;
    gateway.queues(1).await;
    gateway.edit("p.rhai", "fn pick(req, targets) { targets.next() }").await;
    assert_eq!((reply.await.unwrap().ok().engine(), hosted.count()), (main.url.clone(), 2));
    gateway.settles().await;
}

#[tokio::test]
async fn a_held_request_leaves_when_its_last_worker_goes_and_still_counts_as_demand() {
    let (main, hosted) = (Engine::vllm().start().await, hosted_api().await);
    let config = with_fallback(&main, "p.rhai", "wait_for_worker = '1h'\n", &hosted) + QUICK_CHECKS;
    let gateway = Folder::new().file("p.rhai", HOLDS).start(&config).await;
    hosted.once(Act::Step);
    let reply = gateway.post(CHAT, asking("hi")).spawn();
    gateway.queues(1).await;
    main.die().await;
    let mut call = hosted.call().await;
    assert_eq!(gateway.metric("shunter_demand_requests", &[r#"pool="main""#]).await, 1.0);
    call.reply(200, "application/json", "{}").await;
    reply.await.unwrap().ok();
}

#[tokio::test]
async fn a_scripts_refusal_is_final_and_a_prompt_far_too_long_skips_the_route() {
    let (main, hosted) = (Engine::vllm().start().await, hosted_api().await);
    main.page("/v1/models", 200, json!({"data": [{"id": MODEL, "owned_by": "vllm", "max_model_len": 4096}]}));
    let script = "fn pick(req, targets) { if req.stream { reject(503, \"no\") } else { targets.next() } }";
    let gateway = Folder::new().file("p.rhai", script).start(&with_fallback(&main, "p.rhai", "", &hosted)).await;
    gateway.post(CHAT, streaming("hi")).send().await.refused(503, "no");
    gateway.post(CHAT, asking(&"word ".repeat(4000))).send().await.ok();
    gateway.post(CHAT, asking(&"word ".repeat(16_000))).send().await.ok();
    assert_eq!((main.count(), hosted.count()), (1, 1));
    assert_eq!(gateway.get("/v1/models/public").send().await.ok().json()["max_model_len"], 4096);
}

#[tokio::test]
async fn a_pool_has_its_own_timeouts_retries_and_health_rules() {
    let ([a, b], hosted) = (Engine::vllm().several().await, hosted_api().await);
    let own = "timeouts = { whole_answer = '50ms' }\nretries = { attempts = 1 }\nhealth = { eject_after = 1, eject_for = '1h' }\n";
    let spare = pool("spare", "round_robin", &[&hosted]) + "api_key = 'hosted-key'\n";
    let gateway = Gateway::start(&(spare + &pool("main", "round_robin", &[&a, &b]) + own + ROUTE + FALLBACK)).await;
    a.always(Act::Hang);
    b.always(Act::Hang);
    hosted.always(Act::Slowly(std::time::Duration::from_millis(200)));
    for sent in [1, 2, 2] {
        gateway.post(CHAT, asking("hi")).send().await.ok();
        assert_eq!(a.count() + b.count(), sent);
    }
    gateway.reaches(&["ejected", "ejected", "up"]).await;
}

#[tokio::test]
async fn a_tenant_sees_and_uses_only_its_models() {
    let engine = Engine::sglang().start().await;
    let tenants = "[tenants.a]\nkeys = 'a'\nmodels = ['public']\nrequests_per_minute = 3\n[tenants.b]\nkeys = 'b'\nmodels = ['m']\n";
    let gateway = Gateway::before(&[&engine], &format!("passthrough = ['/upload']\n{ROUTE}{tenants}")).await;
    let list = gateway.get("/v1/models").key("a").send().await.ok().json();
    assert_eq!((&list["data"][0]["id"], &list["data"][1]), (&json!(NAME), &Value::Null));
    assert_eq!(gateway.get("/v1/models/m").key("a").send().await.status, 404);
    gateway.post(CHAT, asking("hi")).key("a").send().await.ok();
    for fields in
        [json!({"model": MODEL}), json!({"model": "public:x"}), json!({"model": "none"}), json!({"lora_path": "x"})]
    {
        gateway.post(CHAT, with(asking("hi"), fields)).key("a").send().await.refused(403, "may not use");
    }
    for path in ["/generate", "/upload"] {
        gateway.post(path, json!({"text": "hi"})).key("a").send().await.refused(403, "must name one");
        gateway.post(path, json!({"text": "hi"})).key("b").send().await.ok();
    }
    assert_eq!(engine.count(), 3);
}

#[tokio::test]
async fn check_status_and_explain_tell_where_a_name_leads_and_which_is_not_served() {
    let (main, hosted) = (Engine::vllm().models(&["llama-v1"]).start().await, hosted_api().await);
    let config = with_fallback(&main, "round_robin", "", &hosted).replace("model = 'm'", "model = 'llama-v'");
    let gateway =
        Gateway::start(&(config + "spill_after = '2s'\n[tenants.a]\nkeys = 'a'\nmodels = ['public', 'publik']\n"))
            .await;
    let check = gateway.folder.run(&["check", "shunter.toml"]).await;
    let status = gateway.folder.run(&["status", "--admin", &gateway.admin_address]).await.stdout;
    assert_eq!(check.code, Some(0));
    for said in [&check.stderr, &status] {
        assert!(said.contains("`llama-v`, which no worker of pool main serves; did you mean `llama-v1`?"), "{said}");
        assert!(said.contains("tenants.a lists `publik`") && !said.contains("`other/m`"), "{said}");
    }
    assert!(status.contains("model public: 100% to llama-v in pool main; then other/m in pool spare"), "{status}");
    assert_eq!(gateway.folder.run(&["check", "--offline", "shunter.toml"]).await.stderr, "");

    let request = asking("hi").to_string();
    let said = gateway.folder.run(&["explain", &request, "--admin", &gateway.admin_address]).await.stdout;
    for words in
        ["`public` leads to `llama-v` in pool main", "held there for 2s, it goes to `other/m`", "Warning: no worker"]
    {
        assert!(said.contains(words), "{said}");
    }
}

#[tokio::test]
async fn a_mistake_in_a_name_is_pinned_to_its_line() {
    for (table, words) in [
        ("routes = [{ pool = 'mian' }]", "c.toml:4:11: there is no pool `mian`; did you mean `main`?"),
        ("routes = []", "needs a route whose weight is above 0"),
        ("routes = [{ pool = 'main', weight = 0 }]", "needs a route whose weight is above 0"),
        ("routes = [{ pool = 'main' }, { pool = 'main', model = 'x' }]", "listed twice"),
        ("routes = [{ pool = 'main' }]\nspill_after = '1s'", "nowhere to spill to"),
    ] {
        let config = format!("[pools.main]\nregistration = true\n[models.x]\n{table}");
        let run = Folder::new().file("c.toml", config).run(&["check", "c.toml"]).await;
        assert!(run.code == Some(1) && run.stderr.contains(words), "{table}: {run:?}");
    }
}

#[tokio::test]
async fn a_hosted_api_needs_no_list_of_models_and_serves_only_what_the_config_names() {
    let hosted = hosted_api().await;
    hosted.page("/v1/models", 404, "");
    let route = "[models.public]\nroutes = [{ pool = 'main', model = 'other/m' }]\n";
    let more = format!("hosted = true\napi_key = 'hosted-key'\nmodels = ['m']\n{route}");
    let gateway = Gateway::before(&[&hosted], &more).await;
    gateway.chat().send().await.ok();
    let id = gateway.post("/v1/responses", asking("hi")).send().await.ok().json()["id"].take();
    for fields in [
        json!({"model": "costly"}),
        json!({"model": "m:online"}),
        json!({"model": "costly", "previous_response_id": id}),
    ] {
        gateway.post("/v1/responses", fields).send().await.refused(404, "does not exist");
    }
    assert_eq!(hosted.count(), 2);
}

#[tokio::test]
async fn a_request_keeps_its_place_while_its_fallback_is_full_and_spills_to_the_next() {
    let [main, full] = Engine::vllm().models(&[MODEL, "other/m"]).several().await;
    let pools = pool("main", "main.rhai", &[&main]) + &pool("spare", "full.rhai", &[&full]) + ROUTE;
    let config = pools.clone() + FALLBACK + "spill_after = '10ms'\n";
    let gateway = Folder::new().file("main.rhai", HOLDS).file("full.rhai", HOLDS).start(&config).await;
    let reply = gateway.post(CHAT, asking("hi")).spawn();
    gateway.queues(2).await;
    gateway.edit("main.rhai", "fn pick(req, targets) { targets.next() }").await;
    assert_eq!(reply.await.unwrap().ok().engine(), main.url);
    gateway.settles().await;

    gateway.edit("main.rhai", HOLDS).await;
    let fallbacks =
        "fallbacks = [{ pool = 'spare', model = 'm' }, { pool = 'free', model = 'm' }]\nspill_after = '10ms'\n";
    gateway.reconfigure(&(pool("free", "round_robin", &[&full]) + &pools + fallbacks)).await;
    assert_eq!(gateway.post(CHAT, asking("hi")).send().await.ok().engine(), full.url);
    gateway.settles().await;
}

#[tokio::test]
async fn a_fallback_that_is_ejected_is_still_tried_when_the_route_is_down() {
    let (main, hosted) = (Engine::vllm().start().await, hosted_api().await);
    let config =
        with_fallback(&main, "round_robin", "", &hosted) + QUICK_CHECKS + "eject_after = 1\neject_for = '1h'\n";
    let gateway = Gateway::start(&config).await;
    main.die().await;
    hosted.once(Act::Cut(1));
    gateway.post(CHAT, streaming("hi")).send().await;
    gateway.reaches(&["down", "ejected"]).await;
    gateway.post(CHAT, asking("hi")).send().await.ok();
}
