//! However a worker's reply is framed and cut on its way, the client and the gateway's records get the same.

use fastrand::Rng;
use tokio::io::AsyncWriteExt;

use crate::support::*;

const EVENTS: &str = "data:{\"response\":{\"id\":\"resp_ID\"}}\r\n\r\ndata:{\"delta\":\"é🙂\"}\r\n\r\n\
    data: {\"usage\": {\"input_tokens\": 1234, \"input_tokens_details\": {\"cached_tokens\": 56}, \"output_tokens\": 789}}\n\n";

/// `seed` also picks the framing.
fn pieces(body: &[u8], seed: u64) -> Vec<Vec<u8>> {
    let mut random = Rng::with_seed(seed);
    let mut cut = |mut rest: &[u8]| {
        let longest = 1 << random.usize(2..8);
        Vec::from_iter(std::iter::from_fn(|| {
            let size = random.usize(1..longest).min(rest.len());
            rest.split_off(..size).filter(|_| size > 0).map(<[u8]>::to_vec)
        }))
    };
    let framed = match seed % 3 {
        0 => [format!("content-length: {}\r\n\r\n", body.len()).as_bytes(), body].concat(),
        1 => [b"\r\n", body].concat(),
        _ => {
            let chunks = cut(body)
                .into_iter()
                .flat_map(|data| [format!("{:X};x=y\r\n", data.len()).into(), data, "\r\n".into()]);
            [b"Transfer-Encoding: Chunked\r\n\r\n", &Vec::from_iter(chunks).concat()[..], b"0\r\nx: y\r\n\r\n"].concat()
        }
    };
    cut(&[b"HTTP/1.1 103 Early\r\n\r\nHTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n", &framed[..]].concat())
}

#[tokio::test]
async fn any_cutting_gives_the_same_bytes_usage_and_id() {
    const ROUNDS: u64 = 45;
    let engine = Engine::vllm().start().await;
    let gateway = Gateway::before(&[&engine], "[tenants.ann]\nkeys = 'ka'").await;
    engine.behave(|request| if request.method == "POST" { Act::Step } else { Act::Answer });
    for seed in 0..ROUNDS {
        let body = EVENTS.replace("ID", &seed.to_string());
        let reply = gateway.post("/v1/responses", json!({"stream": true})).key("ka").spawn();
        let mut call = engine.call().await;
        for piece in pieces(body.as_bytes(), seed) {
            call.write(piece).await;
            // Only so that the pieces seldom merge; the result may not depend on it.
            tokio::time::sleep(std::time::Duration::from_micros(1)).await;
        }
        _ = call.socket.shutdown().await;
        assert_eq!(reply.await.unwrap().ok().text(), body, "seed {seed}");
        gateway.get(&format!("/v1/responses/resp_{seed}")).key("ka").send().await.ok();
    }
    gateway.settles().await;
    for (name, each) in [("prompt", 1234), ("cached", 56), ("output", 789)] {
        assert_eq!(gateway.metric(&format!("shunter_{name}_tokens_total"), &[]).await, (ROUNDS * each) as f64);
    }
}
