//! Before an API server that is stepped by hand, for what a real one cannot be made to do on cue.

use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use super::*;

struct Server(TcpListener);

impl Server {
    async fn with_gateway(timeout: &str) -> (Self, Gateway) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let pods = "{ selector = 'app in (a, b)', namespace = 'llm', port = 'http' }";
        let cluster = format!("url = 'http://{}'\ntimeout = '{timeout}'", listener.local_addr().unwrap());
        (Self(listener), Gateway::start(&format!("[pools.main]\nkubernetes = [{pods}]\n[kubernetes]\n{cluster}")).await)
    }

    async fn expect(&self, query: &str) -> TcpStream {
        self.answer(query, "200 OK").await
    }

    /// Takes the next request, which must have `query`, and begins an answer that ends when the socket is dropped.
    async fn answer(&self, query: &str, status: &str) -> TcpStream {
        let mut socket = BufReader::new(within("a request", self.0.accept()).await.unwrap().0);
        let mut head = String::new();
        while socket.read_line(&mut head).await.unwrap() > 2 {}
        let selection = "GET /api/v1/namespaces/llm/pods?labelSelector=app%20in%20%28a%2C%20b%29&";
        assert!(head.starts_with(selection) && head.contains(query), "no `{query}` in {head}");
        socket.write_all(format!("HTTP/1.1 {status}\r\n\r\n").as_bytes()).await.unwrap();
        socket.into_inner()
    }

    async fn list(&self, version: &str, pods: &[Value]) {
        let list = json!({"kind": "PodList", "metadata": {"resourceVersion": version}, "items": pods});
        self.expect("&continue= ").await.write_all(list.to_string().as_bytes()).await.unwrap();
    }
}

fn event(kind: &str, object: Value) -> Vec<u8> {
    format!("{}\n", json!({"type": kind, "object": object})).into()
}

#[tokio::test]
async fn a_watch_resumes_from_a_bookmark_and_lists_again_when_that_is_gone() {
    let (a, b) = (Engine::sglang().start().await, Engine::sglang().start().await);
    let (server, gateway) = Server::with_gateway("1h").await;
    server.list("10", &[]).await;

    let mut watch = server.expect("resourceVersion=10&").await;
    let events = [event("ADDED", pod("a", &a)), event("ADDED", pod("b", &b))].concat();
    let (most, rest) = events.split_at(events.len() - 40);
    watch.write_all(most).await.unwrap();
    finds(&gateway, &[&a]).await;
    watch.write_all(rest).await.unwrap();
    finds(&gateway, &[&a, &b]).await;
    watch.write_all(&event("BOOKMARK", json!({"metadata": {"resourceVersion": "77"}}))).await.unwrap();
    drop(watch);

    let mut watch = server.expect("resourceVersion=77&").await;
    watch.write_all(&event("ERROR", json!({"kind": "Status", "code": 410}))).await.unwrap();
    server.list("90", &[pod("b", &b)]).await;
    finds(&gateway, &[&b]).await;
    server.answer("resourceVersion=90&", "410 Gone").await;
    server.list("95", &[pod("a", &a)]).await;
    finds(&gateway, &[&a]).await;
    assert!(!gateway.log().contains("answered 410"), "an expired version is no fault");
}

#[tokio::test]
async fn workers_stay_while_the_server_is_silent_or_talks_nonsense() {
    let (a, b) = (Engine::sglang().start().await, Engine::sglang().start().await);
    let (server, gateway) = Server::with_gateway("8s").await;
    server.list("10", &[pod("a", &a)]).await;
    let _silent = server.expect("timeoutSeconds=4 ").await;
    server.expect("&continue= ").await.write_all(b"{}").await.unwrap();
    gateway.logs("is silent").await;
    gateway.logs("not a list of pods").await;
    assert_eq!(gateway.post(CHAT, chat("hi")).send().await.ok().engine(), a.url);

    server.list("20", &[pod("b", &b)]).await;
    let _watch = server.expect("resourceVersion=20&").await;
    gateway.logs("all is well again").await;
    finds(&gateway, &[&b]).await;
}

#[tokio::test]
async fn only_sound_and_ready_pods_get_work() {
    let (a, b, c) = (Engine::sglang().start().await, Engine::sglang().start().await, Engine::sglang().start().await);
    let changed = |name, engine, part: &str, fields| {
        let mut pod = pod(name, engine);
        pod[part] = with(pod[part].take(), fields);
        pod
    };
    let (server, gateway) = Server::with_gateway("1h").await;
    let pods = [
        changed("a-replaced", &a, "metadata", json!({"deletionTimestamp": "2026-01-01T00:00:00Z"})),
        pod("a-successor", &a),
        changed("b-unready", &b, "status", json!({"conditions": [{"type": "Ready", "status": "False"}]})),
        changed("c-evicted", &c, "status", json!({"phase": "Failed"})),
        changed("c-pending", &c, "status", json!({"podIP": null})),
        changed("c-mistyped", &c, "metadata", json!({"annotations": {"shunter/role": "prefil"}})),
    ];
    server.list("1", &pods).await;
    let mut watch = server.expect("watch=true").await;
    gateway.reaches(&["up", "drained"]).await;
    assert_eq!(gateway.column("labels").await[0], json!({"pod": "a-successor", "shunter-pool": "main"}));
    reports(&gateway, "c-mistyped is left out").await;
    watch.write_all(&event("DELETED", pod("c-mistyped", &c))).await.unwrap();
    recovers(&gateway).await;
}

#[tokio::test]
async fn a_named_port_may_be_a_sidecars_but_not_a_plain_init_containers() {
    let [engine, setup] = Engine::sglang().several().await;
    let container = |engine| pod("", engine)["spec"]["containers"][0].take();
    let sidecar = with(container(&engine), json!({"restartPolicy": "Always"}));
    let spec = json!({"containers": [{"name": "main"}], "initContainers": [container(&setup), sidecar]});
    let (server, gateway) = Server::with_gateway("1h").await;
    server.list("1", &[with(pod("a", &engine), json!({"spec": spec}))]).await;
    finds(&gateway, &[&engine]).await;
}

#[tokio::test]
async fn a_pod_that_dies_while_the_server_fails_is_forgotten() {
    let [early, late, sound] = Engine::sglang().several().await;
    let (server, gateway) = Server::with_gateway("1h").await;
    server.list("1", &[pod("a", &early), pod("b", &late), pod("c", &sound)]).await;
    let watch = server.expect("watch=true").await;
    finds(&gateway, &[&early, &late, &sound]).await;

    // This address changes hands before the gateway knows that the server has failed.
    early.die().await;
    gateway.reaches(&["down", "up", "up"]).await;
    early.revive();
    gateway.reaches(&["up", "up", "up"]).await;
    watch.set_zero_linger().unwrap();
    drop(watch);
    finds(&gateway, &[&late, &sound]).await;
    late.die().await;
    finds(&gateway, &[&sound]).await;

    server.list("2", &[pod("a", &early), pod("c", &sound)]).await;
    finds(&gateway, &[&early, &sound]).await;
}

#[tokio::test]
async fn a_selector_that_matches_the_gateway_leaves_it_and_its_replicas_out() {
    let [replica, engine] = Engine::sglang().several().await;
    let (server, gateway) = Server::with_gateway("1h").await;
    let of_deployment = |name, hash: &str| {
        let mut pod = pod(name, &replica);
        pod["metadata"]["generateName"] = format!("gateway-{hash}-").into();
        pod["metadata"]["labels"]["pod-template-hash"] = hash.into();
        pod
    };
    let mut own = of_deployment("b-own", "new");
    let port: u16 = gateway.address.rsplit_once(':').unwrap().1.parse().unwrap();
    own["spec"]["containers"][0]["ports"][0]["containerPort"] = port.into();
    let pods = [of_deployment("a-replica", "old"), own, pod("c-engine", &engine)];
    server.list("1", &pods).await;
    server.list("1", &pods).await;
    let _watch = server.expect("watch=true").await;
    finds(&gateway, &[&engine]).await;
    reports(&gateway, "this gateway; narrow the selector").await;
    assert!(replica.probes().is_empty());
}

#[tokio::test]
async fn a_busy_server_is_left_alone_for_as_long_as_it_asks() {
    let (server, _gateway) = Server::with_gateway("1h").await;
    let refusal = server.answer("&continue= ", "429 Too Many Requests\r\nretry-after: 2").await;
    let refused_at = Instant::now();
    drop(refusal);
    server.list("1", &[]).await;
    assert!(refused_at.elapsed() >= Duration::from_secs(2));
}
