//! Every address of a name.

use super::*;

#[tokio::test]
#[ignore = "needs unshare"]
async fn addresses_are_followed_and_outlast_a_failing_resolver() {
    let a = Engine::sglang().on([127, 0, 7, 1]).start().await;
    let at = |last| Engine::sglang().on([127, 0, 7, last]).port(a.address.port()).start();
    let (b, c) = (at(2).await, at(3).await);
    let config = |policy, name| {
        let named = format!("{{ url = 'http://{name}:{}', labels = {{ zone = 'b' }} }}", a.address.port());
        format!("[pools.main]\npolicy = '{policy}'\ndns = [{named}]")
    };
    let gateway = sandbox().start(&config("round_robin", "fleet.test")).await;
    let answer = |hosts| std::fs::write(gateway.folder.path("hosts"), hosts).unwrap();
    reports(&gateway, "the name `fleet.test`").await;
    gateway.post(CHAT, chat("hi")).send().await.refused(503, "No worker");

    answer("127.0.7.2 fleet.test\n127.0.7.1 fleet.test\n::1 fleet.test\n");
    finds(&gateway, &[&a, &b]).await;
    assert_eq!(gateway.column("labels").await[1], json!({"zone": "b"}));
    answer("127.0.7.2 fleet.test\n127.0.7.3 fleet.test\n");
    finds(&gateway, &[&b, &c]).await;
    recovers(&gateway).await;

    answer("");
    reports(&gateway, "the name `fleet.test`").await;
    gateway.reconfigure(&config("cache_aware", "fleet.test")).await;
    gateway.post(CHAT, chat("hi")).send().await.ok();

    // They also serve until the name that replaces theirs has an answer.
    gateway.reconfigure(&config("cache_aware", "next.test")).await;
    reports(&gateway, "the name `next.test`").await;
    finds(&gateway, &[&b, &c]).await;
    answer("127.0.7.1 next.test\n");
    finds(&gateway, &[&a]).await;

    // With its name gone, the next server at that address could be anyone's.
    answer("");
    reports(&gateway, "the name `next.test`").await;
    a.die().await;
    finds(&gateway, &[]).await;
}

#[tokio::test]
#[ignore = "needs unshare"]
async fn a_listed_worker_follows_its_name_to_a_new_address() {
    let old = Engine::sglang().on([127, 0, 8, 1]).start().await;
    let new = Engine::sglang().on([127, 0, 8, 2]).port(old.address.port()).start().await;
    let listed = format!("{{ url = 'http://worker.test:{}' }}", old.address.port());
    let config = pool_of("main", "round_robin", &[listed]) + QUICK_CHECKS;
    let gateway = sandbox().file("hosts", "127.0.8.1 worker.test\n").start(&config).await;
    assert_eq!(gateway.chat().send().await.ok().engine(), old.url);

    std::fs::write(gateway.folder.path("hosts"), "127.0.8.2 worker.test\n").unwrap();
    eventually("the new address is checked", async || !new.probes().is_empty()).await;
    assert_eq!(gateway.chat().send().await.ok().engine(), new.url);
}

#[tokio::test]
async fn the_file_has_the_last_word_on_a_found_worker() {
    let engine = Engine::sglang().start().await;
    let found = format!("[pools.main]\ndns = [{{ url = 'http://localhost:{}' }}]\n", engine.address.port());
    let gateway = Gateway::start(&found).await;
    finds(&gateway, &[&engine]).await;
    gateway.reconfigure(&format!("{found}workers = [{}]", engine.entry("drain = true"))).await;
    gateway.reaches(&["drained"]).await;
    gateway.reconfigure(&found).await;
    assert_eq!(gateway.post(CHAT, chat("hi")).send().await.ok().engine(), engine.url);
}
