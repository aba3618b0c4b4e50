//! What `ingress` assumes of Pingora where it steps around it. Run these first when Pingora's version changes.
//!
//! The deadlines on heads and on HTTP/2 are held by `limits`, and our own listeners by `lifecycle`.

use crate::support::*;

async fn start(more: &str) -> (Engine, Gateway) {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], more).await;
    (engine, gateway)
}

fn head(path: &str, length: usize) -> String {
    format!("POST {path} HTTP/1.1\r\nhost: a\r\ncontent-length: {length}\r\n\r\n")
}

#[tokio::test]
async fn a_body_can_be_read_past_pingora_from_any_point_and_the_connection_goes_on() {
    let (engine, gateway) = start("").await;
    let body = chat(&"x".repeat(100_000)).to_string();
    let mut client = gateway.raw().await;
    // Pingora escapes the second path, after which its head is no longer the bytes that came.
    for path in [CHAT.to_owned(), format!("{CHAT}?a b")] {
        for split in [0, 1, 3000, 70_000, body.len() - 1] {
            client.send(head(&path, body.len()) + &body[..split]).await;
            eventually("the start has been read", async || {
                let status = gateway.status().await;
                status["open_requests"] == 1 && status["buffered_bytes"] == split
            })
            .await;
            client.send(&body[split..]).await;
            assert!(client.until("}}}").await.starts_with("HTTP/1.1 200"));
            assert!(engine.last().text() == body);
        }
    }
}

#[tokio::test]
async fn the_rest_of_a_refused_body_is_never_taken_for_a_request() {
    let (engine, gateway) = start("[limits]\nbody = 100_000\nbuffered = 100_000").await;
    let mut other = gateway.raw_chat(&["content-length: 100000"]).await;
    other.send([b' '; 99_000]).await;
    eventually("the room is taken", async || gateway.status().await["buffered_bytes"] == 99_000).await;
    let smuggled = head(CHAT, 2) + "{}";
    let mut client = gateway.raw().await;
    client.send(head(CHAT, 9000 + smuggled.len()) + &" ".repeat(9000)).await;
    assert!(client.until("\"error\"}").await.starts_with("HTTP/1.1 503"));
    client.send(smuggled).await;
    eventually("the body is drained", async || gateway.status().await["open_requests"] == 1).await;
    client.send("GET /health HTTP/1.1\r\nhost: a\r\n\r\n").await;
    assert!(client.until("}").await.contains("alive") && engine.count() == 0);
}

#[tokio::test]
async fn a_lent_connection_has_its_head_flushed_and_comes_back_fit_for_use() {
    let (engine, gateway) = start("").await;
    let (mut client, body) = (gateway.raw().await, streamed_chat("hi").to_string());
    engine.always(Act::Step);
    for _ in 0..2 {
        client.send(head(CHAT, body.len()) + &body).await;
        let mut call = engine.call().await;
        call.begin().await;
        call.event("a").await;
        assert!(client.until("\r\n\r\n").await.starts_with("HTTP/1.1 200"));
        assert_eq!(client.until("\n\n\r\n").await, "9\r\ndata: a\n\n\r\n");
        call.finish().await;
        assert_eq!(client.until("\r\n0\r\n\r\n").await.to_lowercase(), "e\r\ndata: [done]\n\n\r\n0\r\n\r\n");
    }
}

#[tokio::test]
async fn a_flood_after_the_body_closes_the_connection() {
    let (engine, gateway) = start("").await;
    let body = streamed_chat("hi").to_string();
    engine.always(Act::Step);
    for has_begun in [false, true] {
        let mut client = gateway.raw().await;
        client.send(head(CHAT, body.len()) + &body).await;
        let mut call = engine.call().await;
        if has_begun {
            call.begin().await;
            call.event("first").await;
            client.until("first").await;
        }
        client.send(vec![b'x'; 2 << 20]).await;
        client.rest().await;
        call.closed().await;
    }
}

#[tokio::test]
async fn a_request_shorter_than_http_2s_preface_is_answered() {
    let (_engine, gateway) = start("").await;
    let mut client = gateway.raw().await;
    client.send("GET /ready HTTP/1.0\r\n\r\n").await;
    assert!(client.rest().await.contains(" 200 "));
    gateway.get("/ready").http2().send().await.ok();
}

#[tokio::test]
async fn pingoras_errors_on_a_body_are_known_by_name() {
    let (_engine, gateway) = start("passthrough = ['/upload']\n[timeouts]\nclient = '300ms'").await;
    for (path, body, status) in [(CHAT, "zz\r\n", " 400 "), ("/upload", "zz\r\n", " 400 "), ("/upload", "", " 408 ")] {
        let mut client = gateway.raw().await;
        client.send(format!("POST {path} HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\n{body}")).await;
        assert!(client.until("\r\n").await.contains(status), "{path} {body}");
    }
}

#[tokio::test]
async fn pingora_neither_resends_an_upload_nor_logs_its_query_nor_compresses() {
    let (engine, gateway) = start("passthrough = ['/upload']").await;
    let reply = gateway.post("/upload", "audio").header("accept-encoding", "gzip").send().await.ok();
    assert_eq!(reply.header("content-encoding"), None);
    engine.always(Act::Reset);
    gateway.request("PUT", "/upload?key=secret").body("audio").send().await.refused(502, "worker");
    gateway.settles().await;
    assert!(engine.count() == 2 && engine.last().earlier == 0 && !gateway.log().contains("secret"));
}

#[tokio::test]
async fn an_answer_that_is_cut_gets_no_end_from_pingora() {
    let (engine, gateway) = start("").await;
    for request in [gateway.streamed_chat(), gateway.streamed_chat().http2()] {
        let (call, stream) = engine.streaming(request).await;
        call.reset();
        assert!(stream.rest().await.is_cut);
    }
}
