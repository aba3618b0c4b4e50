//! A whole exchange with no socket: the client is a recording, and the workers' connections are in memory.

use std::sync::Arc;

use bytes::Bytes;
use pingora::http::{RequestHeader, ResponseHeader};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{BodyBuffer, BodySink, Downstream, Pipeline, Purpose, Stop};
use crate::config::{Engine, Source};
use crate::control::{self, ConfigSource, Snapshot};
use crate::fleet::Worker;
use crate::scheduler::{Pool, PoolState};

struct RecordingClient {
    head: RequestHeader,
    status: Option<u16>,
    received: Vec<u8>,
    is_whole: bool,
}

impl BodySink for RecordingClient {
    async fn write(&mut self, chunk: Bytes) -> Result<(), Stop> {
        self.received.extend(chunk);
        Ok(())
    }

    async fn closed(&mut self) {
        std::future::pending().await
    }
}

impl Downstream for RecordingClient {
    fn head(&self) -> &RequestHeader {
        &self.head
    }

    async fn read_body(&mut self, buffer: BodyBuffer<'_>) -> Result<Bytes, Stop> {
        Ok(buffer.finish(r#"{"stream":true,"lora_id":"mine"}"#.into())?)
    }

    async fn write_head(&mut self, head: Box<ResponseHeader>, _: Option<u64>) -> Result<(), Stop> {
        assert_eq!(self.status.replace(head.status.as_u16()), None);
        Ok(())
    }

    async fn finish(&mut self, chunk: Bytes) -> Result<(), Stop> {
        self.is_whole = true;
        self.write(chunk).await
    }
}

/// A worker that answers one request with these events.
fn worker(url: &str, events: &'static str) -> Arc<Worker> {
    let worker = Worker::assumed(toml::from_str(&format!("url = '{url}'")).unwrap(), Engine::Vllm);
    let mut connection = worker.endpoint.connect_in_memory();
    tokio::spawn(async move {
        let mut request = Vec::with_capacity(4096);
        connection.read_buf(&mut request).await.unwrap();
        assert!(request.ends_with(br#"{"stream":true}"#));
        let head = format!("HTTP/1.1 200 \r\ncontent-type: text/event-stream\r\ncontent-length: {}", events.len());
        connection.write_all(format!("{head}\r\n\r\n{events}").as_bytes()).await.unwrap();
    });
    worker.into()
}

#[tokio::test]
async fn a_failure_before_the_first_token_is_hidden_and_the_exchange_ends_in_one_summary() {
    const ANSWER: &str = "data: {\"choices\":[{\"text\":\"hi\"}],\"usage\":{\"completion_tokens\":1}}\n\n";
    let text = "[pools.main]\npolicy = 'round_robin'\nregistration = true".into();
    let source = ConfigSource { flags: Source { name: "test".into(), text }.parse().unwrap(), ..Default::default() };
    let (files, settings) = source.load(None);
    let settings = settings.unwrap();
    let listen = settings.config.server.listen;
    let (gateway, _, publisher) = control::start(source, files, settings, listen).unwrap();
    while gateway.snapshot.load().pools.is_empty() {
        tokio::task::yield_now().await;
    }
    publisher.abort();
    let empty = gateway.snapshot.load_full();
    let (config, policy) = (&empty.settings.config, empty.pools[0].pool.policy.clone());
    let workers =
        vec![worker("http://a.invalid", "data: {\"error\":{\"code\":503}}\n\n"), worker("http://b.invalid", ANSWER)];
    let pool = Pool::new("main", (config, &config.pools["main"]), policy, workers, PoolState::default());
    let served = Arc::new(empty.pools[0].around(pool));
    gateway.snapshot.store(Snapshot::new(empty.settings.clone(), vec![served.clone()]).into());

    let head = RequestHeader::build("POST", b"/v1/completions", None).unwrap();
    let client = &mut RecordingClient { head, status: None, received: Vec::new(), is_whole: false };
    let mut exchange = Pipeline::new(gateway).begin();
    let Ok(Purpose::Inference(route)) = exchange.admit(&mut client.head, None) else { panic!("not admitted") };
    let request = exchange.prepare(client, route).await.unwrap();
    let search = exchange.route(client.head(), request).await.unwrap();
    exchange.attempt(client, search).await.unwrap();
    exchange.end();

    assert_eq!((client.status, &client.received[..], client.is_whole), (Some(200), ANSWER.as_bytes(), true));
    let summaries = served.metrics.recent.list();
    assert_eq!((summaries.len(), summaries[0].attempts, summaries[0].usage.output), (1, 2, Some(1)));
    assert_eq!(&*summaries[0].target.as_ref().unwrap().url, "http://b.invalid");
}
