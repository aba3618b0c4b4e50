//! Starting, stopping and upgrading, alone and under a service manager.

use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::{TcpStream, UnixDatagram};

use crate::support::*;

const HEALTH: &str = "GET /health HTTP/1.1\r\nhost: test\r\n\r\n";
const PREFACE: &str = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

async fn one_worker() -> (Engine, Gateway) {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::start(&pool("main", "round_robin", &[&engine])).await;
    (engine, gateway)
}

async fn finish((mut call, stream): (Call, Stream)) {
    call.finish().await;
    assert_eq!(stream.rest().await.ok().events(), ["[DONE]"]);
}

/// A connection that takes answers at a few megabytes a second.
async fn slow_link(address: &str) -> DuplexStream {
    let (near, far) = tokio::io::duplex(1 << 16);
    let (mut requests, mut answers) = tokio::io::split(far);
    let (mut from_gateway, mut to_gateway) = TcpStream::connect(address).await.unwrap().into_split();
    tokio::spawn(async move { tokio::io::copy(&mut requests, &mut to_gateway).await });
    tokio::spawn(async move {
        while let Ok(1..) = tokio::io::copy(&mut (&mut from_gateway).take(1 << 14), &mut answers).await {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        answers.shutdown().await
    });
    near
}

/// The process that an upgrade started, which is nobody's child here. Killed when dropped.
pub struct Successor(pub u32);

impl Successor {
    /// Upgrades the process `pid`, which writes to the gateway's log.
    pub async fn of(pid: u32, gateway: &Gateway) -> Self {
        let seen = gateway.log().len();
        signal(pid, Signal::USR2);
        let find = || gateway.log()[seen..].split_once(" has taken over")?.0.rsplit(' ').next()?.parse().ok();
        eventually("a new process takes over", async || find().is_some()).await;
        Self(find().unwrap())
    }

    fn is_running(&self) -> bool {
        std::fs::read_link(format!("/proc/{}/exe", self.0)).is_ok()
    }
}

impl Drop for Successor {
    fn drop(&mut self) {
        if self.is_running() {
            signal(self.0, Signal::KILL);
        }
    }
}

fn signal(pid: u32, signal: Signal) {
    _ = kill_process(Pid::from_raw(pid as i32).unwrap(), signal);
}

#[tokio::test]
async fn a_busy_port_is_an_error_that_names_it() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, engine) = (taken.local_addr().unwrap().to_string(), Engine::generic().start().await);
    for [listen, admin] in [[&address, "127.0.0.1:0"], ["127.0.0.1:0", &address]] {
        let run = Folder::new().run(&["serve", "--worker", &engine.url, "--listen", listen, "--admin", admin]).await;
        assert_eq!(run.code, Some(1));
        assert!(run.stderr.starts_with(&format!("cannot listen on {address}: Address already in use")), "{run:?}");
    }
}

#[tokio::test]
async fn a_connection_that_brings_no_request_is_dropped() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], "[timeouts]\nclient = '500ms'").await;
    let older_than_the_limit = engine.streaming(gateway.streamed_chat().http2()).await;
    let stalls = ["", "PR", "PRI * HTTP/2.0\r\n", PREFACE, "PRI / HTTP/1.1\r\nhost: test\r\n\r\n"].map(async |start| {
        let mut client = gateway.raw().await;
        client.send(start).await;
        client.rest().await
    });
    futures::future::join_all(stalls).await;
    finish(older_than_the_limit).await;
}

#[tokio::test]
async fn idle_connections_do_not_hold_up_a_stop() {
    let (_engine, mut gateway) = one_worker().await;
    let (_silent, mut kept, mut http2) = (gateway.raw().await, gateway.raw().await, gateway.raw().await);
    kept.send(HEALTH).await;
    kept.until("alive").await;
    http2.send(PREFACE).await;
    http2.until("\x04").await;
    gateway.signal(Signal::TERM);
    assert!(gateway.exit().await.success());
}

#[tokio::test]
async fn a_stop_refuses_new_work_and_finishes_open_streams() {
    let (engine, mut gateway) = one_worker().await;
    let http1 = engine.streaming(gateway.post(CHAT, streamed_chat("hi"))).await;
    let http2 = engine.streaming(gateway.post(CHAT, streamed_chat("hi")).http2()).await;
    gateway.signal(Signal::TERM);
    eventually("/ready is off", async || gateway.get("/ready").send().await.status == 503).await;
    gateway.get("/health").send().await.ok();
    gateway.post(CHAT, chat("hi")).send().await.refused(503, "shutting down");
    finish(http1).await;
    finish(http2).await;
    assert!(gateway.exit().await.success());
}

#[tokio::test]
async fn a_stop_waits_for_an_http2_answer_to_leave_the_process() {
    let (engine, mut gateway) = one_worker().await;
    engine.once(Act::Step);
    let (request, link) = (gateway.post(CHAT, chat("hi")).http2(), slow_link(&gateway.address).await);
    let reply = tokio::spawn(async { request.stream_over(link).await.rest().await });
    let (mut call, body) = (engine.call().await, json!({"text": "x".repeat(3 << 20)}).to_string());
    gateway.signal(Signal::TERM);
    gateway.logs("stopping once 1 open").await;
    call.reply(200, "application/json", &body).await;
    assert_eq!(reply.await.unwrap().ok().body.len(), body.len());
    assert!(gateway.exit().await.success());
}

#[tokio::test]
async fn a_stop_cuts_what_outlasts_the_limit() {
    let engine = Engine::generic().start().await;
    let mut gateway = Gateway::start(&(pool("main", "round_robin", &[&engine]) + "[timeouts]\ndrain = '50ms'")).await;
    let (_call, stream) = engine.streaming(gateway.post(CHAT, streamed_chat("hi"))).await;
    gateway.signal(Signal::TERM);
    assert!(stream.rest().await.is_cut);
    assert!(gateway.exit().await.success());
    gateway.logs("cutting 1 requests").await;
}

#[tokio::test]
async fn upgrades_under_load_fail_no_request() {
    let (engine, mut gateway) = one_worker().await;
    let http1 = engine.streaming(gateway.post(CHAT, streamed_chat("hi"))).await;
    let http2 = engine.streaming(gateway.post(CHAT, streamed_chat("hi")).http2()).await;
    let is_done = Arc::new(AtomicBool::new(false));
    let clients = [(); 4].map(|()| {
        let (address, is_done) = (gateway.address.clone(), is_done.clone());
        tokio::spawn(async move {
            while !is_done.load(Ordering::Relaxed) {
                Request::new(&address, "POST", CHAT).body(chat("hi").to_string()).send().await.ok();
            }
        })
    });
    let load = async || {
        let enough = engine.count() + 50;
        eventually("more requests are served", async || engine.count() > enough).await;
    };

    load().await;
    let second = Successor::of(gateway.pid(), &gateway).await;
    load().await;
    let third = Successor::of(second.0, &gateway).await;
    load().await;
    finish(http1).await;
    finish(http2).await;
    assert!(gateway.exit().await.success());
    eventually("the second process exits", async || !second.is_running()).await;
    load().await;
    is_done.store(true, Ordering::Relaxed);
    futures::future::try_join_all(clients).await.unwrap();
    assert_eq!(gateway.column("state").await, ["up"]);
    signal(third.0, Signal::TERM);
    eventually("the third process exits", async || !third.is_running()).await;
}

#[tokio::test]
async fn conversations_keep_their_workers_through_an_upgrade() {
    let engines = Engine::vllm().several::<4>().await;
    let mut gateway = Gateway::start(&pool("main", "cache_aware", &engines.each_ref())).await;
    let turn = |conversation: usize| chat(&format!("{conversation} ").repeat(8000));
    let mut homes = Vec::new();
    for conversation in 0..8 {
        homes.push(gateway.post(CHAT, turn(conversation)).send().await.ok().engine());
    }
    let _successor = Successor::of(gateway.pid(), &gateway).await;
    assert!(gateway.exit().await.success());
    // In this order, a process that knew nothing would deal them out otherwise.
    for conversation in (0..8).rev() {
        assert_eq!(gateway.post(CHAT, turn(conversation)).send().await.ok().engine(), homes[conversation]);
    }
}

#[tokio::test]
async fn a_replaced_process_answers_each_of_its_connections_once_more() {
    let (engine, mut gateway) = one_worker().await;
    let stream = engine.streaming(gateway.post(CHAT, streamed_chat("hi"))).await;
    let (fresh, mut kept) = (gateway.raw().await, gateway.raw().await);
    kept.send(HEALTH).await;
    kept.until("alive\"}").await;
    let _successor = Successor::of(gateway.pid(), &gateway).await;
    for mut connection in [fresh, kept] {
        connection.send("GET /ready HTTP/1.1\r\nhost: test\r\n\r\n").await;
        let answer = connection.rest().await.to_lowercase();
        assert!(answer.starts_with("http/1.1 200") && answer.contains("connection: close"), "{answer}");
    }
    finish(stream).await;
    assert!(gateway.exit().await.success());
}

#[tokio::test]
async fn the_units_reload_gives_the_gateways_own_verdict() {
    let (engine, folder) = (Engine::generic().start().await, Folder::new());
    let (open, manager) = (pool("main", "round_robin", &[&engine]), folder.path("notify").display().to_string());
    let with_key = |key| format!("{open}[tenants.a]\nkeys = '{key}'\n");
    let gateway = folder.env("NOTIFY_SOCKET", &manager).start(&with_key("first")).await;
    let reload = async |config: &str| {
        gateway.folder.write("shunter.toml", config);
        gateway.folder.run(&["reload", &gateway.pid().to_string()]).await
    };
    for (config, cause) in [("[pools", "shunter.toml:1:"), (&open, "every client key is gone")] {
        let run = reload(config).await;
        assert!(run.code == Some(1) && run.stderr.contains(cause), "{run:?}");
    }
    assert_eq!(reload(&with_key("second")).await.code, Some(0));
    gateway.chat().key("second").send().await.ok();

    // The cause of a refusal may go away with no change to the files.
    let logged = with_key("second") + "[telemetry]\naccess_log = 'later/access.log'";
    assert_eq!(reload(&logged).await.code, Some(1));
    std::fs::create_dir(gateway.folder.path("later")).unwrap();
    assert_eq!(reload(&logged).await.code, Some(0));
}

#[tokio::test]
async fn a_failed_upgrade_leaves_the_old_process_serving() {
    let (engine, gateway) = one_worker().await;
    gateway.reconfigure("[pools").await;
    gateway.signal(Signal::USR2);
    gateway.logs("the upgrade failed").await;
    gateway.post(CHAT, chat("hi")).send().await.ok();
    gateway.reconfigure(&pool("main", "round_robin", &[&engine])).await;
    let _successor = Successor::of(gateway.pid(), &gateway).await;
    gateway.post(CHAT, chat("hi")).send().await.ok();
}

#[tokio::test]
async fn an_upgrade_keeps_registered_workers_and_misses_no_change() {
    let ([engine, late], open) = (Engine::generic().several().await, "[pools.main]\nregistration = true");
    let gateway = Gateway::start(open).await;
    let register = |engine: &Engine| gateway.admin("POST", "/workers").body(json!({"url": engine.url}).to_string());
    gateway.reconfigure("[pools").await;
    gateway.signal(Signal::USR2);
    gateway.logs("the upgrade failed").await;
    assert_eq!(register(&engine).send().await.status, 202);

    gateway.reconfigure(open).await;
    let to_old_process = TcpStream::connect(&gateway.admin_address).await.unwrap();
    let _open = engine.streaming(gateway.streamed_chat()).await;
    let _successor = Successor::of(gateway.pid(), &gateway).await;
    register(&late).stream_over(to_old_process).await.rest().await.refused(503, "being upgraded");
    assert_eq!(register(&late).send().await.status, 202);
    assert_eq!(gateway.column("url").await, [engine.url.as_str(), &late.url]);
}

#[tokio::test]
async fn upgrades_keep_who_owns_each_stored_response_even_one_that_was_under_way() {
    let engine = Engine::vllm().start().await;
    let gateway = Gateway::before(&[&engine], "[tenants]\nann.keys = 'ann'\nbob.keys = 'bob'\n").await;
    let create = || gateway.post("/v1/responses", json!({})).key("ann");
    let earlier = create().send().await.ok().json()["id"].as_str().unwrap().to_owned();
    engine.once(Act::Step);
    let under_way = create().spawn();
    let mut call = engine.call().await;
    let second = Successor::of(gateway.pid(), &gateway).await;
    call.reply(200, "application/json", r#"{"id":"resp_late"}"#).await;
    under_way.await.unwrap().ok();
    let are_anns_alone = async || {
        for id in ["resp_late", &earlier] {
            gateway.get(&format!("/v1/responses/{id}")).key("ann").send().await.ok();
            gateway.get(&format!("/v1/responses/{id}")).key("bob").send().await.refused(404, "no response");
        }
    };
    are_anns_alone().await;
    let _third = Successor::of(second.0, &gateway).await;
    eventually("the second process exits", async || !second.is_running()).await;
    are_anns_alone().await;
}

#[tokio::test]
async fn a_stopped_successor_outlasts_the_streams_of_the_process_before() {
    let (engine, mut gateway) = one_worker().await;
    let stream = engine.streaming(gateway.post(CHAT, streamed_chat("hi"))).await;
    let successor = Successor::of(gateway.pid(), &gateway).await;
    signal(successor.0, Signal::TERM);
    eventually("the port closes", async || TcpStream::connect(&gateway.address).await.is_err()).await;
    assert!(successor.is_running());
    finish(stream).await;
    assert!(gateway.exit().await.success());
    eventually("the new process exits", async || !successor.is_running()).await;
}

#[tokio::test]
async fn systemd_is_told_of_readiness_health_upgrade_and_stop() {
    let (engine, folder) = (Engine::generic().start().await, Folder::new());
    let manager = UnixDatagram::bind(folder.path("notify")).unwrap();
    let next = async |wanted: &str| loop {
        let mut message = Vec::with_capacity(512);
        manager.recv_buf(&mut message).await.unwrap();
        if let Some((_, rest)) = String::from_utf8(message).unwrap().split_once(wanted) {
            return rest.trim().to_owned();
        }
    };
    let journal = std::fs::File::options().append(true).create(true).open(folder.path("journal")).unwrap();
    let (stream, binary) = (journal.metadata().unwrap(), folder.path("shunter"));
    symlink(env!("CARGO_BIN_EXE_shunter"), &binary).unwrap();
    let mut command =
        folder.command(&["serve", "--worker", &engine.url, "--listen=127.0.0.1:0", "--admin=127.0.0.1:0"]);
    command.arg0(&binary).stderr(journal).env("JOURNAL_STREAM", format!("{}:{}", stream.dev(), stream.ino()));
    command.env("NOTIFY_SOCKET", folder.path("notify")).env("WATCHDOG_USEC", "300000");
    let mut first = tokio::process::Command::from(command).kill_on_drop(true).spawn().unwrap();

    within("readiness", next("READY=1")).await;
    for _ in 0..2 {
        assert!(within("the watchdog", next("WATCHDOG=1")).await.starts_with("STATUS=1 of 1 pools can serve"));
    }
    assert!(std::fs::read_to_string(folder.path("journal")).unwrap().contains("<6>listening on"));

    let new_version = format!("#!/bin/sh\ntouch upgraded\nexec '{}' \"$@\"\n", env!("CARGO_BIN_EXE_shunter"));
    folder.write("shunter", new_version);
    std::fs::set_permissions(&binary, PermissionsExt::from_mode(0o755)).unwrap();
    signal(first.id().unwrap(), Signal::USR2);
    let second = Successor(within("a new main process", next("MAINPID=")).await.parse().unwrap());
    assert!(within("the old process's exit", first.wait()).await.unwrap().success());
    assert!(folder.path("upgraded").exists());
    within("readiness", next("READY=1")).await;
    within("the watchdog", next("WATCHDOG=1")).await;
    signal(second.0, Signal::TERM);
    within("the stop", next("STOPPING=1")).await;
}
