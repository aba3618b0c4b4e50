//! TLS toward clients and toward workers.

#![allow(deprecated, reason = "rustls discourages ring, the provider that Pingora is built with")]

use std::io::Write;
use std::sync::Arc;

use rustls::pki_types::PrivateKeyDer;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::client::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::support::*;

type Identity = rcgen::CertifiedKey<rcgen::KeyPair>;

fn identity(name: &str) -> Identity {
    rcgen::generate_simple_self_signed([name.to_owned()]).unwrap()
}

async fn connect(gateway: &Gateway, trusted: &Identity, protocol: &str) -> std::io::Result<TlsStream<TcpStream>> {
    let mut roots = RootCertStore::empty();
    roots.add(trusted.cert.der().clone()).unwrap();
    let mut config = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![protocol.into()];
    let socket = TcpStream::connect(&gateway.address).await?;
    TlsConnector::from(Arc::new(config)).connect("localhost".try_into().unwrap(), socket).await
}

/// Puts TLS before `engine`, and gives the port.
async fn terminate(engine: &Engine, identity: &Identity) -> u16 {
    let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
    let config = ServerConfig::builder().with_no_client_auth().with_single_cert(vec![identity.cert.der().clone()], key);
    let (acceptor, behind) = (TlsAcceptor::from(Arc::new(config.unwrap())), engine.address);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let handshake = acceptor.accept(socket);
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(&mut handshake.await?, &mut TcpStream::connect(behind).await?).await
            });
        }
    });
    port
}

#[tokio::test]
async fn clients_get_both_http_versions_and_a_renewed_certificate() {
    let (engine, old, new) = (Engine::generic().start().await, identity("localhost"), identity("localhost"));
    let folder = Folder::new().file("cert.pem", old.cert.pem()).file("key.pem", old.signing_key.serialize_pem());
    let server = "[server]\ntls = { cert = 'cert.pem', key = 'key.pem' }";
    let gateway = folder.start(&(pool("main", "round_robin", &[&engine]) + server)).await;
    let long = || gateway.post(CHAT, streamed_chat(&"x".repeat(1 << 20)));
    for (request, protocol) in [(long(), "http/1.1"), (long().http2(), "h2")] {
        let socket = connect(&gateway, &old, protocol).await.unwrap();
        assert_eq!(socket.get_ref().1.alpn_protocol(), Some(protocol.as_bytes()));
        assert_eq!(request.stream_over(socket).await.rest().await.ok().events().len(), 4);
    }

    gateway.edit("cert.pem", new.cert.pem()).await;
    gateway.logs("not for this key").await;
    let opened_before = connect(&gateway, &old, "http/1.1").await.unwrap();
    gateway.edit("key.pem", new.signing_key.serialize_pem().replace('\n', "\r\n")).await;
    assert!(connect(&gateway, &old, "http/1.1").await.is_err());
    for socket in [opened_before, connect(&gateway, &new, "http/1.1").await.unwrap()] {
        gateway.chat().stream_over(socket).await.rest().await.ok();
    }
}

#[tokio::test]
async fn a_client_that_stalls_after_the_handshake_is_dropped() {
    let (engine, own) = (Engine::generic().start().await, identity("localhost"));
    let folder = Folder::new().file("cert.pem", own.cert.pem()).file("key.pem", own.signing_key.serialize_pem());
    let more = "[server]\ntls = { cert = 'cert.pem', key = 'key.pem' }\n[timeouts]\nclient = '100ms'";
    let gateway = folder.start(&(pool("main", "round_robin", &[&engine]) + more)).await;
    for protocol in ["http/1.1", "h2"] {
        let mut socket = connect(&gateway, &own, protocol).await.unwrap();
        _ = within("the gateway to hang up", tokio::io::copy(&mut socket, &mut tokio::io::sink())).await;
    }
}

#[tokio::test]
async fn a_workers_certificate_is_verified() {
    let engine = Engine::vllm().start().await;
    let [by_name, by_address, misnamed, unknown] = ["localhost", "127.0.0.1", "other.test", "localhost"].map(identity);
    let mut workers = Vec::new();
    for (host, identity) in
        [("localhost", &by_name), ("127.0.0.1", &by_address), ("localhost", &misnamed), ("localhost", &unknown)]
    {
        workers.push(format!("{{ url = 'https://{host}:{}' }}", terminate(&engine, identity).await));
    }
    let folder =
        Folder::new().file("ca.pem", [&by_name, &by_address, &misnamed].map(|known| known.cert.pem()).concat());
    let more = "passthrough = ['/upload']\n[server]\nworker_ca = 'ca.pem'";
    let gateway = folder.start(&(pool_of("main", "round_robin", &workers) + more)).await;
    assert_eq!(gateway.column("state").await, ["up", "up", "down", "down"]);
    assert!(gateway.column("cause").await[2..].iter().all(|cause| cause.to_string().contains("certificate")));
    for path in [CHAT, CHAT, "/upload", "/upload"] {
        gateway.post(path, streamed_chat(&"x".repeat(1 << 20))).send().await.ok();
    }

    let saved_on_windows = format!("\u{feff}{}", unknown.cert.pem().replace('\n', "\r\n"));
    gateway.edit("ca.pem", [saved_on_windows, by_name.cert.pem(), by_address.cert.pem()].concat()).await;
    gateway.reaches(&["up", "up", "down", "up"]).await;
    for _ in 0..3 {
        gateway.post("/upload", "{}").send().await.ok();
    }
}

#[tokio::test]
async fn a_client_that_stops_reading_does_not_keep_its_request_open() {
    let (engine, identity) = (Engine::generic().start().await, identity("localhost"));
    let folder =
        Folder::new().file("cert.pem", identity.cert.pem()).file("key.pem", identity.signing_key.serialize_pem());
    let more = "[server]\ntls = { cert = 'cert.pem', key = 'key.pem' }\n[timeouts]\nclient = '500ms'";
    let gateway = folder.start(&(pool("main", "round_robin", &[&engine]) + more)).await;
    engine.once(Act::Reply(200, "x".repeat(32 << 20)));
    let mut socket = connect(&gateway, &identity, "http/1.1").await.unwrap();
    let request = format!("POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: 2\r\n\r\n{{}}");
    socket.write_all(request.as_bytes()).await.unwrap();
    let has_ended = async || gateway.metric("shunter_requests_total", &[r#"code="499""#]).await == 1.0;
    eventually("the request ends", has_ended).await;
}

#[tokio::test]
async fn authorities_are_read_once_so_that_they_cannot_vanish_meanwhile() {
    let folder = Folder::new().file("c.toml", "[server]\nworker_ca = 'ca.pem'\n[pools.main]\nregistration = true");
    let path = folder.path("ca.pem");
    rustix::fs::mkfifoat(rustix::fs::CWD, &path, rustix::fs::Mode::RWXU).unwrap();
    std::thread::spawn(move || {
        // A pipe opens only once it has a reader.
        let mut pipe = std::fs::File::create(&path).unwrap();
        std::fs::remove_file(path).unwrap();
        pipe.write_all(identity("localhost").cert.pem().as_bytes()).unwrap();
    });
    let run = folder.run(&["check", "c.toml"]).await;
    assert_eq!(run.code, Some(0), "{run:?}");
}

#[tokio::test]
async fn a_missing_file_of_the_systems_certificates_is_named() {
    let serve = ["serve", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0", "--worker"];
    let engine = Engine::generic().start().await;
    let run = Folder::new()
        .env("SSL_CERT_FILE", "absent.pem")
        .env("SSL_CERT_DIR", "absent")
        .run(&[&serve[..], &[&engine.url]].concat())
        .await;
    assert!(run.code == Some(1) && run.stderr.contains("SSL_CERT_FILE"), "{run:?}");
}
