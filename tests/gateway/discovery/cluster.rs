//! Before a real API server that enforces the shipped RBAC. It has no kubelet, so the test reports for the pods.

use std::fs::{self, File};
use std::net::Ipv4Addr;

use tokio::process::{Child, Command};

use super::*;

const MANIFESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/kubernetes");
const CA: &str = "certificates/apiserver.crt";

struct Cluster {
    folder: Folder,
    /// A loopback address of its own, on which the usual ports are free.
    ip: Ipv4Addr,
}

impl Cluster {
    fn new() -> Self {
        let key = rcgen::KeyPair::generate().unwrap();
        let folder = Folder::new()
            .file("tokens.csv", "admin,admin,1,system:masters\n")
            .file("signing.pem", key.serialize_pem())
            .file("public.pem", key.public_key_pem());
        Self { folder, ip: Ipv4Addr::new(127, 77, fastrand::u8(..), fastrand::u8(1..255)) }
    }

    fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().unwrap());
        command.args(words).current_dir(self.folder.path("")).env("NO_PROXY", "*").kill_on_drop(true);
        command
    }

    fn spawn(&self, line: &str) -> Child {
        let log = File::options().create(true).append(true).open(self.folder.path("log")).unwrap();
        self.command(line).stderr(log).spawn().unwrap_or_else(|error| panic!("{line}: {error}"))
    }

    fn etcd(&self) -> Child {
        let (clients, peers) = (format!("http://{}:2379", self.ip), format!("http://{}:2380", self.ip));
        self.spawn(&format!(
            "etcd --listen-client-urls={clients} --advertise-client-urls={clients} --listen-peer-urls={peers} \
             --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"
        ))
    }

    async fn api_server(&self) -> Child {
        let ip = self.ip;
        let mut child = self.spawn(&format!(
            "kube-apiserver --etcd-servers=http://{ip}:2379 --bind-address={ip} --advertise-address={ip} \
             --cert-dir=certificates --authorization-mode=RBAC --token-auth-file=tokens.csv \
             --service-account-issuer=test --service-account-key-file=public.pem \
             --service-account-signing-key-file=signing.pem --disable-admission-plugins=ServiceAccount \
             --endpoint-reconciler-type=none"
        ));
        // It can take longer to start than `eventually` waits.
        for _ in 0..240 {
            if child.try_wait().unwrap().is_some() {
                break;
            } else if self.try_kubectl("get --raw /readyz").await.is_ok() {
                return child;
            }
            tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        }
        panic!("the API server did not start:\n{}", fs::read_to_string(self.folder.path("log")).unwrap());
    }

    async fn try_kubectl(&self, line: &str) -> Result<String, String> {
        let access = format!("--server=https://{}:6443 --certificate-authority={CA} --token=admin", self.ip);
        let line = format!("kubectl --kubeconfig=/dev/null --cache-dir=cache {access} --namespace=llm {line}");
        let output = self.command(&line).output().await.expect("kubectl");
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    async fn kubectl(&self, line: &str) -> String {
        self.try_kubectl(line).await.unwrap_or_else(|error| panic!("kubectl {line}: {error}"))
    }

    async fn create(&self, object: &Value) {
        self.folder.write("object.json", object.to_string());
        self.kubectl("create --validate=false --filename=object.json").await;
    }

    async fn run(&self, pod: Value) {
        self.create(&pod).await;
        let (name, status) = (pod["metadata"]["name"].as_str().unwrap(), json!({"status": pod["status"]}));
        self.kubectl(&format!("patch pod {name} --subresource=status --patch={status}")).await;
    }

    async fn install(&self) {
        self.kubectl("apply --warnings-as-errors --filename=manifests/").await;
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd, kubectl and unshare"]
async fn the_shipped_manifests_follow_pods_through_their_lives_and_an_outage() {
    let cluster = Cluster::new();
    let (_etcd, mut api_server) = (cluster.etcd(), cluster.api_server().await);
    std::os::unix::fs::symlink(MANIFESTS, cluster.folder.path("manifests")).unwrap();
    cluster.kubectl("create namespace llm").await;
    cluster.kubectl("label namespace llm pod-security.kubernetes.io/warn=restricted").await;
    cluster.install().await;

    // More pods than a page holds come before the first with an address.
    let prefill = Engine::vllm().prefill().on([127, 0, 8, 1]).start().await;
    let pending = Vec::from_iter((0..101).map(|number| pod(&format!("a{number}"), &prefill)));
    cluster.create(&json!({"apiVersion": "v1", "kind": "List", "items": pending})).await;
    let annotated = |name, engine: &Engine, role| {
        let mut pod = pod(name, engine);
        let port = engine.bootstrap_port().to_string();
        pod["metadata"]["annotations"] = json!({"shunter/role": role, "sglang.ai/bootstrap-port": port});
        pod
    };
    cluster.run(annotated("b", &prefill, "prefill")).await;

    // As in a pod: no settings but those that Kubernetes gives every container.
    let config = cluster.kubectl("get configmap shunter --output=jsonpath={.data.shunter\\.toml}").await;
    let ca = fs::read(cluster.folder.path(CA)).unwrap();
    let gateway = sandbox()
        .env("KUBERNETES_SERVICE_HOST", &cluster.ip.to_string())
        .env("KUBERNETES_SERVICE_PORT", "6443")
        .file("account/ca.crt", &ca)
        .file("account/namespace", "llm")
        .file("account/token", cluster.kubectl("create token shunter").await)
        .start(&config)
        .await;
    finds(&gateway, &[&prefill]).await;
    let old = Engine::vllm().decode().on([127, 0, 8, 2]).start().await;
    cluster.run(annotated("c", &old, "decode")).await;
    finds(&gateway, &[&prefill, &old]).await;
    // Mooncake works only with the pod's bootstrap port.
    gateway.reconfigure(&format!("{config}connector = 'mooncake'\nwait_for_worker = '1ms'")).await;
    gateway.post(CHAT, chat("hi")).send().await.ok();
    assert_eq!(gateway.column("role").await, ["prefill", "decode"]);

    // A terminating pod ends what it has, and gets no more.
    old.once(Act::Step);
    let open = gateway.post(CHAT, chat("hi")).spawn();
    let mut held = old.call().await;
    cluster.kubectl("delete pod c --wait=false").await;
    gateway.reaches(&["up", "draining"]).await;
    assert_eq!(gateway.post(CHAT, chat("hi")).send().await.status, 503);
    held.reply(200, "application/json", "{}").await;
    open.await.unwrap().ok();
    cluster.kubectl("delete pod c --force").await;
    finds(&gateway, &[&prefill]).await;

    // The server dies, and by the time that it is back our token has been revoked.
    cluster.kubectl("delete serviceaccount shunter").await;
    cluster.install().await;
    api_server.kill().await.unwrap();
    reports(&gateway, "connection refused").await;
    let _api_server = cluster.api_server().await;
    let new = Engine::vllm().decode().on([127, 0, 8, 3]).start().await;
    cluster.run(annotated("d", &new, "decode")).await;
    reports(&gateway, "answered 401").await;
    finds(&gateway, &[&prefill]).await;
    let token = cluster.kubectl("create token shunter").await;
    gateway.folder.write("account/token", &token);
    finds(&gateway, &[&prefill, &new]).await;
    recovers(&gateway).await;
    assert!(!gateway.log().contains(token.trim()));

    // From outside, where the role reaches no other namespace.
    let from = |namespace| format!("{{ selector = 'shunter-pool', port = 'http', namespace = '{namespace}' }}");
    let access = format!("url = 'https://{}:6443'\nca = 'ca.pem'\ntoken = {{ file = 'token' }}", cluster.ip);
    let config = format!("[pools.main]\nkubernetes = [{}, {}]\n[kubernetes]\n{access}", from("llm"), from("default"));
    let outside = Folder::new().file("ca.pem", ca).file("token", token).start(&config).await;
    finds(&outside, &[&prefill, &new]).await;
    reports(&outside, "answered 403").await;
}
