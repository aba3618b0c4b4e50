//! Workers that are found rather than listed.

mod cluster;
mod dns;
mod watch;

use crate::support::*;

/// A folder whose gateway has its own view of the machine: names come from the file `hosts` alone, and the service
/// account from the folder `account`.
fn sandbox() -> Folder {
    let script = "mount --bind hosts /etc/hosts && mount --bind nsswitch.conf /etc/nsswitch.conf \
        && mount -t tmpfs none /var/run && mkdir -p /var/run/secrets/kubernetes.io \
        && ln -s \"$PWD/account\" /var/run/secrets/kubernetes.io/serviceaccount && exec \"$@\"";
    let folder = Folder::new().file("hosts", "").file("nsswitch.conf", "hosts: files\n").env("RESOLV_MULTI", "on");
    folder.through(&["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"])
}

/// Waits until these are the workers, and each is up.
async fn finds(gateway: &Gateway, engines: &[&Engine]) {
    let urls = Vec::from_iter(engines.iter().map(|engine| engine.url.as_str()));
    eventually(&format!("the workers are {urls:?}"), async || gateway.column("url").await == urls).await;
    gateway.reaches(&vec!["up"; engines.len()]).await;
}

async fn errors(gateway: &Gateway) -> Value {
    gateway.status().await["pools"][0]["discovery_errors"].take()
}

async fn reports(gateway: &Gateway, words: &str) {
    eventually(&format!("`{words}` is reported"), async || errors(gateway).await.to_string().contains(words)).await;
}

async fn recovers(gateway: &Gateway) {
    eventually("no error is reported", async || errors(gateway).await == json!([])).await;
}

/// A ready pod, with what the shipped config selects.
fn pod(name: &str, engine: &Engine) -> Value {
    let ports = json!([{"name": "http", "containerPort": engine.address.port()}]);
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"shunter-pool": "main"}},
        "spec": {"nodeName": "node", "containers": [{"name": "engine", "image": "engine", "ports": ports}]},
        "status": {"phase": "Running", "podIP": engine.address.ip(), "conditions": [{"type": "Ready", "status": "True"}]},
    })
}

#[tokio::test]
async fn mistakes_in_sources_are_named() {
    let pods = "[pools.main]\nkubernetes = [{ selector = 'a=b', port = 80 }]\n";
    for (config, words) in [
        (pods.replace("a=b", " "), "2:14: an empty selector"),
        (pods.replace("80", "80000"), "a port's number or name"),
        (pods.replace("80", "80, role = 'prefill'"), "this pool has one kind"),
        (format!("{pods}[kubernetes]\nurl = 'http://127.0.0.1:1'\ntoken = 't'"), "only sent over https"),
        (format!("{pods}[kubernetes]\nca = 'missing.pem'"), "missing.pem"),
        ("[pools.main]\ndns = [{ url = 'http://a' }, { url = 'http://a/' }]".into(), "listed twice"),
    ] {
        let run = Folder::new().file("c.toml", config).run(&["check", "c.toml"]).await;
        assert!(run.code == Some(1) && run.stderr.contains(words), "no `{words}` in {run:?}");
    }
    // A config for a cluster can be checked outside it.
    assert_eq!(Folder::new().file("c.toml", pods).run(&["check", "c.toml"]).await.code, Some(0));
}
