//! The files that users have kept from earlier releases. Those of tenants' counts are tried in `quotas`.

use crate::support::*;

const FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released");

#[tokio::test]
async fn the_first_releases_config_is_valid() {
    let folder = Folder::new()
        .file("shunter.toml", include_str!("../released/shunter.toml"))
        .file("cache_aware.rhai", include_str!("../released/cache_aware.rhai"));
    let run = folder.run(&["check", "--offline", "shunter.toml"]).await;
    assert_eq!(run.code, Some(0), "{run:?}");
}

#[tokio::test]
async fn the_first_releases_default_policy_passes_its_cases() {
    let run = Folder::new().run(&["test", FILES]).await;
    assert!(run.code == Some(0) && run.stdout.contains("15 passed"), "{run:?}");
}

#[tokio::test]
async fn the_first_releases_registered_workers_serve() {
    let engine = Engine::generic().start().await;
    let saved = include_str!("../released/workers-v1.toml").replace("http://127.0.0.1:28112", &engine.url);
    let folder = Folder::new().env("SHUNTER_STATE_DIR", "state").file("state/workers.toml", saved);
    let gateway = folder.start("[pools.main]\nregistration = true\n").await;
    assert_eq!(gateway.column("labels").await, [json!({"priority": "7", "zone": "b"})]);
    assert_eq!(gateway.chat().send().await.ok().engine(), engine.url);
}

#[tokio::test]
async fn every_version_of_the_trace_format_opens() {
    for version in [1, 2] {
        let file = format!("{FILES}/trace-v{version}.jsonl");
        let run = Folder::new().run(&["replay", &file, "--policy", "cache_aware", "--workers", "1", "--json"]).await;
        assert_eq!(run.stdout.parse::<Value>().unwrap()["hit_rate"], 0.4, "{run:?}");
    }
}
