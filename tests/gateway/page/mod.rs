//! The live page, in a real browser.

mod health;
mod questions;

use crate::support::*;

const MARKUP: &str = "<img/src=x/onerror=alert(1)>";
const FIRST: &str = "fn pick(req, targets) {\n    targets[0]\n}";

async fn open(gateway: &Gateway) -> Browser {
    Browser::open(&format!("http://{}/", gateway.admin_address)).await
}

#[tokio::test]
async fn only_the_pages_own_files_are_open_to_all() {
    let engine = Engine::sglang().start().await;
    let folder = Folder::new().env("SHUNTER_ADMIN_TOKEN", "sesame");
    let gateway = folder.start(&pool("main", "round_robin", &[&engine])).await;
    let page = Request::new(&gateway.admin_address, "GET", "/").send().await.ok();
    assert!(page.header("content-security-policy").unwrap().starts_with("default-src 'none'"));
    for (method, path) in [("GET", "/live"), ("GET", "/status"), ("GET", "/metrics"), ("POST", "/explain")] {
        Request::new(&gateway.admin_address, method, path).key("wrong").send().await.refused(401, "admin token");
        gateway.admin(method, path).header("origin", "http://elsewhere.test").send().await.refused(403, "origin");
    }
}

#[tokio::test]
async fn its_data_is_bounded_and_holds_no_prompt_or_key() {
    let engine = Engine::sglang().start().await;
    let config = pool("main", "cache_aware", &[&engine]) + "[tenants.gold]\nkeys = 'private-key'\n";
    let gateway = Gateway::start(&config).await;
    for number in 0..60 {
        gateway.post(CHAT, chat("private words")).key("private-key").header("x-request-id", number).send().await.ok();
    }
    gateway.settles().await;
    gateway.reconfigure(&(config + "trusted = 7")).await;

    let live = gateway.admin("GET", "/live").send().await.ok();
    let decisions = live.json()["activity"]["main"]["latest"].take();
    assert_eq!(decisions.as_array().unwrap().len(), 50);
    assert_eq!([&decisions[0]["id"], &decisions[0]["tenant"]], ["59", "gold"]);
    assert!(!live.text().contains("private"), "{}", live.text());
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn it_follows_traffic_edits_and_failures() {
    let (a, b) = (Engine::sglang().models(&[MODEL, MARKUP]).start().await, Engine::sglang().start().await);
    let gateway = Folder::new().file("p.rhai", FIRST).start(&pool("main", "p.rhai", &[&a, &b])).await;
    let browser = open(&gateway).await;
    browser.shows("#policy", "targets[0]").await;

    a.once(Act::Hang);
    let hanging = gateway.post(CHAT, streamed_chat("hi")).spawn();
    browser.shows("#targets tr", &format!("{} #0 up 1 ", a.address)).await;
    gateway.post(CHAT, chat("hi")).header("x-request-id", MARKUP).send().await.ok();
    browser.shows("#requests tr", &format!("{MARKUP} {} #0", a.address)).await;
    browser.shows("#charts", "reported 57%").await;
    browser.shows("#models", MARKUP).await;
    hanging.abort();

    gateway.edit("p.rhai", FIRST.replace("targets[0]", "targets[0].inflihgt")).await;
    browser.shows("#notices", "p.rhai:2:").await;
    browser.shows("#notices .wrong[data-line='2'] mark", "inflihgt").await;
    gateway.edit("p.rhai", FIRST.replace("targets[0]", &format!("targets.max_by(targets.rank + 7) // {MARKUP}"))).await;
    browser.shows("#policy .comment", MARKUP).await;
    assert_eq!(browser.texts("#notices *").await, [""; 0]);

    a.die().await;
    browser.shows("#targets tr", "connection refused").await;
    browser.fill("#body", &chat("hi").to_string()).await;
    browser.click("#explain button").await;
    browser.shows("#explanation .verdict", &format!("go to {} rank 0", b.url)).await;
    assert_eq!(browser.texts("#explanation .chosen b").await, ["7"]);
    assert_eq!(browser.complaints().await, json!([]));

    browser.fill("#headers", MARKUP).await;
    browser.click("#explain button").await;
    browser.shows("#explanation", &format!("`{MARKUP}` is not a header")).await;
    assert_eq!(browser.evaluate("document.images.length").await, 1, "only the logo");
    let hosts = "[...new Set(performance.getEntriesByType('resource').map(({name}) => new URL(name).host))]";
    assert_eq!(browser.evaluate(hosts).await, json!([gateway.admin_address]));
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn it_asks_for_the_token_and_copes_with_a_thousand_targets() {
    let (large, small) = (Engine::sglang().ranks(999).start().await, Engine::sglang().start().await);
    let other = Engine::vllm().models(&["other"]).start().await;
    let workers = [large.entry(""), small.entry("drain = true")].join(", ");
    let config = pool("a", "round_robin", &[&other]) + &format!("[pools.'b #2']\nworkers = [{workers}]");
    let pods = "[pools.astray]\nkubernetes = [{ selector = 'a=b', port = 80 }]";
    let config = format!("{config}\n{pods}\n[kubernetes]\nurl = '{}'", other.url);
    let gateway = Folder::new().env("SHUNTER_ADMIN_TOKEN", "sesame").start(&config).await;
    let browser = open(&gateway).await;
    browser.shows("#login", "admin token").await;
    browser.fill("#token", "wröng\n").await;
    browser.shows("#login", "That is not the token").await;
    browser.fill("#token", "sesame\n").await;
    browser.shows("#census", "1 up · vllm").await;
    browser.shows("#notices", "Discovery has a fault in pool astray.").await;

    browser.click("#pools a:last-child").await;
    browser.command("/refresh", json!({})).await;
    browser.shows("#census", "999 up, 1 drained").await;
    browser.shows("#notices", &format!("{} is drained, and safe to stop", small.url)).await;
    assert_eq!(browser.texts(".map i").await.len(), 1000);

    large.once(Act::Hang);
    let _hanging = gateway.post(CHAT, streamed_chat("hi")).header("x-data-parallel-rank", 777).spawn();
    browser.click("[data-sort=open]").await;
    browser.shows("#targets tbody tr:first-child", &format!("{} #777 up 1 ", large.address)).await;
    browser.fill("#filter", "drained").await;
    assert_eq!(browser.texts("#targets tbody tr").await.len(), 1);

    let mut backgrounds = Vec::new();
    for scheme in ["light", "dark"] {
        let params = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        browser.devtools("Emulation.setEmulatedMedia", params).await;
        backgrounds.push(browser.evaluate("getComputedStyle(document.body).backgroundColor").await);
    }
    assert_ne!(backgrounds[0], backgrounds[1]);
}
