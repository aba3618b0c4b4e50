//! Scripts and topology that change under a running gateway.

use std::cell::Cell;
use std::fs;
use std::os::unix::fs::symlink;
use std::time::Duration;

use rustix::process::Signal;

use crate::support::*;

fn version(number: usize) -> String {
    format!("fn pick(req, targets) {{ reject(400, \"version {number}.\") }}")
}

async fn runs_version(gateway: &Gateway, number: usize) {
    gateway.chat().send().await.refused(400, &format!("version {number}."));
}

#[tokio::test]
async fn every_way_of_saving_takes_effect_each_time() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::scripted(&version(0), &[&engine], "").await;
    let path = |name: &str| gateway.folder.path(name);
    let (script, relink) = (path("policy.rhai"), |to: &str, name| {
        symlink(to, path("link")).and_then(|()| fs::rename(path("link"), path(name))).unwrap();
    });
    let in_place = |number| fs::write(&script, version(number)).unwrap();
    let by_rename = |number| gateway.folder.write("policy.rhai", version(number));
    let after_a_backup = |number| {
        fs::rename(&script, path("policy.rhai~")).unwrap();
        in_place(number);
    };
    let as_a_config_map = |number: usize| {
        gateway.folder.write(&format!("..{number}/policy.rhai"), version(number));
        relink(&format!("..{number}"), "..data");
        if !script.is_symlink() {
            relink("..data/policy.rhai", "policy.rhai");
        }
        _ = fs::remove_dir_all(path(&format!("..{}", number - 1)));
    };
    let ways: [&dyn Fn(usize); 5] = [&in_place, &by_rename, &after_a_backup, &as_a_config_map, &in_place];
    for (number, save) in (1..).zip(ways.iter().flat_map(|way| [way; 3])) {
        gateway.reloading(|| save(number)).await;
        runs_version(&gateway, number).await;
    }

    // Unchanged content is no reload, and SIGHUP does not end the process.
    in_place(15);
    gateway.signal(Signal::HUP);
    gateway.edit("policy.rhai", version(16)).await;
    assert_eq!(gateway.metric("shunter_reloads_total", &[]).await, 16.0);
}

#[tokio::test]
async fn a_script_named_by_a_flag_is_reloaded() {
    let engine = Engine::generic().start().await;
    let gateway =
        Folder::new().file("p.rhai", version(0)).serve(&["--worker", &engine.url, "--policy", "p.rhai"]).await;
    gateway.edit("p.rhai", version(1)).await;
    runs_version(&gateway, 1).await;
}

#[tokio::test]
async fn imports_and_params_are_reloaded() {
    let engine = Engine::generic().start().await;
    let script = r#"import "lib/base" as base;
        const STEP = param("step", 0);
        fn pick(req, targets) { reject(400, `version ${base::number() + STEP}.`) }"#;
    let config = pool("main", "policies/p.rhai", &[&engine]);
    let folder = Folder::new().file("policies/p.rhai", script).file("policies/lib/base.rhai", "fn number() { 10 }");
    let gateway = folder.start(&config).await;
    runs_version(&gateway, 10).await;
    gateway.edit("policies/lib/base.rhai", "fn number() { 20 }").await;
    runs_version(&gateway, 20).await;
    gateway.reconfigure(&(config.clone() + "params.step = 1")).await;
    runs_version(&gateway, 21).await;
    gateway.reconfigure(&(config + "params.stepp = 2")).await;
    gateway.logs("did you mean `step`").await;
    runs_version(&gateway, 21).await;
}

#[tokio::test]
async fn a_bad_or_cut_file_changes_nothing_and_shows_everywhere() {
    let engine = Engine::generic().start().await;
    let keyless = pool("main", "policy.rhai", &[&engine]);
    let good = keyless.clone() + "[tenants.ann]\nkeys = 'ka'";
    let gateway = Folder::new().file("policy.rhai", version(0)).start(&good).await;
    let bad = [
        ("policy.rhai", "fn pick(req, targets) {", "policy.rhai:1:"),
        ("policy.rhai", "// Cut here", "needs `fn pick"),
        ("policy.rhai", "fn pick(req, targets) { 1 }", "returned"),
        ("policy.rhai", "fn pick(req, targets) { loop {} }", "budget"),
        ("shunter.toml", &good[..30], "shunter.toml:"),
        ("shunter.toml", "", "no pool"),
        ("shunter.toml", &keyless, "every client key is gone"),
    ];
    for (file, text, cause) in bad {
        let failures = async || gateway.metric("shunter_reloads_total", &[r#"result="failure""#]).await;
        let (before, original) = (failures().await, fs::read(gateway.folder.path(file)).unwrap());
        gateway.edit(file, text).await;
        assert!(gateway.log().contains(cause) && failures().await == before + 1.0, "{cause}");
        assert!(gateway.status().await["reloads"]["error"]["file"].as_str().unwrap().ends_with(file));
        gateway.chat().send().await.refused(401, "key");
        gateway.chat().key("ka").send().await.refused(400, "version 0.");
        gateway.edit(file, original).await;
        assert_eq!(gateway.status().await["reloads"]["error"], Value::Null);
    }
}

#[tokio::test]
async fn a_hangup_tries_a_refused_version_again() {
    let [a, b] = Engine::generic().several().await;
    let gateway = Gateway::before(&[&a], "").await;
    gateway.reconfigure(&(pool("main", "round_robin", &[&b]) + "[telemetry]\naccess_log = 'later/access.log'")).await;
    assert_eq!(gateway.chat().send().await.ok().engine(), a.url);
    fs::create_dir(gateway.folder.path("later")).unwrap();
    gateway.reloading(|| gateway.signal(Signal::HUP)).await;
    assert_eq!(gateway.chat().send().await.ok().engine(), b.url);
}

#[tokio::test]
async fn a_change_to_the_server_table_asks_for_a_restart() {
    let [a, b] = Engine::generic().several().await;
    let gateway = Gateway::before(&[&a], "").await;
    gateway.reconfigure(&(pool("main", "round_robin", &[&b]) + "[server]\nthreads = 3")).await;
    gateway.logs("restart").await;
    assert_eq!(gateway.chat().send().await.ok().engine(), b.url);
}

#[tokio::test]
async fn load_the_prefix_index_and_sessions_outlive_a_reload() {
    let [a, b, added] = Engine::generic().several().await;
    let script = "fn pick(req, targets) { targets.sticky(req.session, targets.max_by(targets.cached_tokens)) }";
    let gateway = Gateway::scripted(script, &[&a, &b], "").await;
    let (warm, session) =
        (|| gateway.post(CHAT, chat(&"warm ".repeat(200))), || gateway.chat().header("x-session-id", "s"));
    let _open = a.streaming(gateway.streamed_chat()).await;
    let before = [warm().send().await.engine(), session().send().await.engine()];
    gateway.reconfigure(&pool("main", "policy.rhai", &[&added, &b, &a])).await;
    assert_eq!([warm().send().await.engine(), session().send().await.engine()], before);
    assert_eq!(gateway.column("inflight").await, [0, 0, 1]);
}

#[tokio::test]
async fn a_hundred_reloads_under_load_fail_no_request_and_cut_no_stream() {
    let [removed, a, b] = Engine::sglang().ranks(2).several().await;
    let other = Engine::generic().models(&["other"]).start().await;
    let config = |engine| pool("main", "policy.rhai", &[engine]) + &pool("other", "round_robin", &[&other]);
    let script = |number| format!("fn pick(req, targets) {{ targets.min_by(targets.uncached_tokens + {number}) }}");
    let gateway = Folder::new().file("policy.rhai", script(0)).start(&config(&removed)).await;
    let (mut call, mut stream) = removed.streaming(gateway.streamed_chat()).await;

    [&a, &b].iter().for_each(|engine| engine.always(Act::Slowly(Duration::from_millis(10))));
    let is_over = Cell::new(false);
    let client = async || {
        while !is_over.get() {
            assert_eq!(gateway.streamed_chat().send().await.ok().events().len(), 4);
        }
    };
    let editor = async {
        for number in 0..100 {
            match number % 5 {
                0 => gateway.reconfigure(&config(&a)).await,
                1 => gateway.edit("policy.rhai", "fn pick(").await,
                2 => gateway.edit("policy.rhai", script(number)).await,
                3 => gateway.reconfigure(&config(&b)).await,
                _ => gateway.reconfigure("[pools.main").await,
            }
            call.event(number).await;
            assert_eq!(stream.event().await, number.to_string());
        }
        is_over.set(true);
    };
    tokio::join!(editor, client(), client(), client(), client());
    call.finish().await;
    stream.rest().await.ok();
    assert!(a.count() > 0 && b.count() > 0);
    assert_eq!(gateway.metric("shunter_reloads_total", &[r#"result="success""#]).await, 60.0);
    gateway.settles().await;
}
