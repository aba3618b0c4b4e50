//! Whether the page is right about the gateway's health.

use rustix::process::Signal;

use super::{FIRST, MARKUP, open};
use crate::support::*;

/// The unbroken stretches of the first chart's first line.
async fn stretches(browser: &Browser) -> Value {
    browser.evaluate("document.querySelectorAll('#charts figure:first-child .line.first').length").await
}

async fn assert_nothing_is_current(browser: &Browser) {
    browser.shows("#verdict", "No answer").await;
    browser.shows("#notices", "The gateway has not answered since ").await;
    assert_eq!(browser.evaluate("document.title").await, "No answer · shunter");
    assert_eq!(browser.texts("#targets .state").await, ["was up", "was drained"]);
    assert_eq!(browser.texts("#pools a").await, ["main unknown"]);
    assert!(browser.texts("#charts dd").await.iter().all(|figure| figure == "–"));
    let page = browser.texts("body").await.concat();
    assert!(!page.contains("open request") && !page.contains("safe to stop") && !page.contains("is well"), "{page}");
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn a_frozen_or_dead_gateway_is_not_shown_as_alive() {
    let [serving, drained] = Engine::sglang().several().await;
    let config = pool_of("main", "round_robin", &[serving.entry(""), drained.entry("drain = true")]) + QUICK_CHECKS;
    let mut gateway = Gateway::start(&config).await;
    gateway.chat().send().await.ok();
    let browser = open(&gateway).await;
    browser.shows("#verdict", "All is well").await;
    browser.shows("#notices", "safe to stop").await;

    gateway.signal(Signal::STOP);
    assert_nothing_is_current(&browser).await;
    let ended = browser.texts("#requests td:first-child").await;
    let silence = async || browser.texts("#notices").await.concat();
    let is_long = |text: &str| (9..30).any(|seconds| text.contains(&format!(" {seconds} s ago")));
    eventually("the silence is long", async || is_long(&silence().await)).await;
    assert_eq!(browser.texts("#requests td:first-child").await, ended, "an old request's time does not tick");
    assert_eq!(stretches(&browser).await, 1, "the charts stay");

    gateway.signal(Signal::CONT);
    browser.shows("#verdict", "All is well").await;
    assert_eq!(stretches(&browser).await, 2, "the freeze is a gap");

    gateway.signal(Signal::KILL);
    gateway.exit().await;
    assert_nothing_is_current(&browser).await;
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn it_opens_with_the_past_and_the_present_and_a_failed_poll_erases_neither() {
    let engine = Engine::sglang().start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    for _ in 0..20 {
        gateway.streamed_chat().send().await.ok();
    }
    gateway.settles().await;
    let rate = async || gateway.admin("GET", "/live").send().await.json()["present"]["pools"]["main"]["ended"].take();
    eventually("the requests are in the past", async || rate().await == 0.0).await;

    let browser = open(&gateway).await;
    browser.shows("#charts", "Requests a second ended 0.0 failed 0.0").await;
    browser.shows("#charts", "First token median – p95 –").await;
    let drawn =
        async || browser.evaluate("document.querySelectorAll('#charts figure:nth-child(2) .line').length").await;
    assert_eq!(drawn().await, 2);

    browser.devtools("Network.enable", json!({})).await;
    browser.devtools("Network.setBlockedURLs", json!({"urls": ["*/live"]})).await;
    browser.shows("#verdict", "No answer").await;
    assert_eq!(drawn().await, 2);
    browser.devtools("Network.setBlockedURLs", json!({"urls": []})).await;
    browser.shows("#verdict", "All is well").await;
    assert_eq!(drawn().await, 2);
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn a_worker_is_safe_to_stop_only_once_every_rank_in_every_pool_is() {
    let (leaving, staying) = (Engine::sglang().ranks(2).start().await, Engine::sglang().start().await);
    let config = |in_a, in_b| {
        let pools = [("a", in_a), ("b", in_b)];
        let pools = pools.map(|(name, drain)| pool_of(name, "round_robin", &[leaving.entry(drain), staying.entry("")]));
        pools.concat() + QUICK_CHECKS
    };
    let gateway = Gateway::start(&config("", "")).await;
    let (mut call, _stream) = leaving.streaming(gateway.streamed_chat().header(RANK, 1)).await;
    let browser = open(&gateway).await;
    let drain = "drain = true";
    for (config, progress) in [
        (config(drain, ""), "is still taking requests in pool b"),
        (config(drain, drain), "is draining: 1 open from this gateway"),
    ] {
        gateway.reconfigure(&config).await;
        browser.shows("#notices", &format!("Do not stop yet. {} {progress}", leaving.url)).await;
        assert_eq!(browser.texts("#notices .notice").await.len(), 1);
        assert_eq!(browser.texts("#targets .state").await, ["draining", "draining", "up"]);
        let markup = browser.evaluate("document.body.innerHTML.toLowerCase()").await.to_string();
        assert!(!markup.contains("safe to stop"), "not in a tooltip either");
    }
    call.finish().await;
    browser.shows("#notices", &format!("{} is drained, and safe to stop", leaving.url)).await;
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn a_scripts_failure_is_shown_until_it_is_mended() {
    let engine = Engine::sglang().start().await;
    let failing = format!(
        "fn pick(req, targets) {{\n    if req.header(\"x\") != () {{ throw \"{MARKUP}\"; }}\n    targets[0]\n}}"
    );
    let gateway = Gateway::scripted(&failing, &[&engine], "").await;
    let browser = open(&gateway).await;
    gateway.chat().header("x", 1).send().await;
    browser.shows("#notices .bad", "A script of pool main is failing. policy.rhai:2:").await;
    browser.shows("#policy .wrong[data-line='2']", MARKUP).await;

    gateway.edit("policy.rhai", FIRST).await;
    eventually("the notice goes", async || !browser.texts("body").await.concat().contains(MARKUP)).await;
    assert_eq!(browser.texts("#policy .wrong").await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn trouble_in_any_pool_comes_first_with_its_cause_at_any_width() {
    let drained = Engine::sglang().ranks(64).start().await;
    let [good, failing] = Engine::sglang().several().await;
    let [other, dead] = Engine::sglang().models(&["other"]).several().await;
    dead.die().await;
    failing.always(Act::Reset);
    let labels = Vec::from_iter((0..5).map(|number| format!("label{number} = '{}'", "long".repeat(15)))).join(", ");
    let labels = format!("labels = {{ {labels} }}");
    let first =
        pool_of("a", "round_robin", &[drained.entry("drain = true"), good.entry(&labels), failing.entry(&labels)]);
    let rules = format!("{QUICK_CHECKS}eject_after = 1\neject_for = '1h'");
    let gateway = Gateway::start(&(first + &pool("b", "round_robin", &[&other, &dead]) + &rules)).await;
    for _ in 0..2 {
        gateway.chat().send().await.ok();
    }

    let browser = open(&gateway).await;
    for width in [1440, 390] {
        browser.resize(width, 800).await;
        browser.shows("#verdict", "2 warnings").await;
        browser.shows("#notices", &format!("pool a is ejected. {} rank 0: requests failed on it", failing.url)).await;
        browser.shows("#notices", &format!("pool b is down. {}: cannot connect: connection refused", dead.url)).await;
        browser.shows("#pools", "b 1 warning 1 of 2 up").await;
        let bottom = browser.evaluate("document.getElementById('notices').getBoundingClientRect().bottom").await;
        assert!(bottom.as_f64().unwrap() < 800.0, "it is on the first screen");

        assert_eq!(browser.texts("#targets .state").await[..3], ["ejected", "up", "drained"]);
        browser.shows("#targets tbody tr:first-child", "requests failed on it (the last: ").await;
        let cells = "[...document.querySelectorAll('#targets td:nth-child(-n+4)')]";
        let edge = "document.getElementById('targets').getBoundingClientRect().right";
        let in_sight =
            format!("{cells}.every((it) => it.checkVisibility() && it.getBoundingClientRect().right <= {edge})");
        assert_eq!(browser.evaluate(&in_sight).await, true, "state and load at {width} px");
        assert_eq!(browser.evaluate("document.documentElement.scrollWidth <= innerWidth").await, true);
    }

    browser.fill("#filter", "ejected").await;
    browser.click("#notices a[href='#b']").await;
    browser.shows("#targets tbody tr:first-child", "connection refused").await;
    assert_eq!(browser.evaluate("document.getElementById('filter').value").await, "");
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn every_429_is_counted_whoever_sends_it() {
    let engine = Engine::sglang().start().await;
    let tenants = format!("[tenants.'{MARKUP}']\nkeys = 'a'\nrequests_per_minute = 1\n[tenants.free]\nkeys = 'b'");
    let gateway = Gateway::before(&[&engine], &tenants).await;
    let browser = open(&gateway).await;
    gateway.chat().key("a").send().await.ok();
    for _ in 0..9 {
        assert_eq!(gateway.chat().key("a").send().await.status, 429);
    }
    browser.shows("#notices", &format!("Tenant {MARKUP} got 429 for 9 requests in the last minute.")).await;
    browser.shows("#tenants tbody tr:first-child", &format!("{MARKUP} 0 9 1 of 1 requests per minute")).await;
    assert_ne!(browser.texts("#charts .alarm dd").await, ["0.0"]);

    engine.always(Act::error(429));
    gateway.chat().key("b").send().await;
    browser.shows("#notices", "1 of 2 requests to pool main failed in the last minute. 1 got 429.").await;
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn it_shows_where_models_go_and_when_they_fall_back() {
    let (main, spare) = (Engine::sglang().start().await, Engine::sglang().models(&["small"]).start().await);
    let model = "[models.public]\nroutes = [{ pool = 'main', model = 'm' }]\n\
        fallbacks = [{ pool = 'spare', model = 'small' }, { pool = 'spare', model = 'smal' }]\n";
    let config = pool("main", "round_robin", &[&main]) + &pool("spare", "round_robin", &[&spare]) + model;
    let gateway = Gateway::start(&(config + QUICK_CHECKS)).await;
    let browser = open(&gateway).await;
    browser.shows("#models tr", "public m in pool main small in pool spare").await;
    browser.shows("#notices", "`smal`, which no worker of pool spare serves").await;

    main.die().await;
    browser
        .shows("#notices .notice:first-child", &format!("cannot serve. None of its workers is up. {}: ", main.url))
        .await;
    browser.shows("#notices", "Model public is falling back to small in pool spare.").await;
    browser.shows("#models .tag.bad", "no worker").await;
    gateway.post(CHAT, with(chat("hi"), json!({"model": "public"}))).send().await.ok();
    browser.shows("#recoveries", "1 fallback").await;
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn it_says_when_the_caches_are_full() {
    crate::status::while_crowded(async |gateway| {
        let browser = open(gateway).await;
        browser.shows("#notices", "The caches of pool main are full. Waiting for room: ").await;
        let pressure = async || browser.texts("#charts figure:nth-child(5) .first dd").await.concat();
        eventually("the chart shows it", async || pressure().await.trim_end_matches('%').parse::<u32>().unwrap() > 50)
            .await;
        assert_eq!(browser.complaints().await, json!([]));
    })
    .await;
}
