//! A simulated worker on a real socket and the real clock. It speaks as SGLang does, and its answers say what it is.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use http::HeaderMap;
use parking_lot::Mutex;
use pingora::apps::{HttpPersistentSettings, HttpServerApp, ReusedHttpStream};
use pingora::http::ResponseHeader;
use pingora::protocols::http::ServerSession;
use pingora::protocols::l4::stream::Stream;
use pingora::server::ShutdownWatch;
use pingora::services::listening::Service;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::Instant;

use super::hardware::Hardware;
use super::rank::{Rank, Task};
use crate::error::Refusal;
use crate::request::{Kind, Request, Route};

pub const MODEL: &str = "simulated";
const MAX_OUTPUT: f64 = 65_536.0;

/// How a worker's time is shortened, so that an hour of traffic can be played in minutes.
#[derive(Clone, Copy)]
pub struct Pace {
    pub speedup: f64,
    /// After the first token, a stream gets this many in each event.
    pub tokens_per_event: u32,
}

impl Pace {
    pub const REAL: Self = Self { speedup: 1.0, tokens_per_event: 1 };
}

/// How far an answer has got.
struct Progress {
    cached: u32,
    generated: usize,
}

struct LiveRank {
    rank: Mutex<Rank<mpsc::UnboundedSender<Progress>>>,
    wake: Notify,
}

pub struct SimulatedWorker {
    name: String,
    hardware: Hardware,
    ranks: Vec<Arc<LiveRank>>,
}

impl SimulatedWorker {
    /// Serves on a free loopback port for as long as the current runtime lives.
    pub async fn start(name: String, dp_size: u16, hardware: Hardware, pace: Pace) -> std::io::Result<SocketAddr> {
        let start = |_| {
            let live = Arc::new(LiveRank { rank: Mutex::new(Rank::new(hardware.profile())), wake: Notify::new() });
            tokio::spawn(live.clone().run(pace));
            live
        };
        let worker = Arc::new(Self { name, hardware, ranks: (0..dp_size).map(start).collect() });
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr();
        tokio::spawn(async move {
            let (_never, shutdown) = watch::channel(false);
            while let Ok((socket, _)) = listener.accept().await {
                _ = socket.set_nodelay(true);
                tokio::spawn(Service::handle_event(Box::new(Stream::from(socket)), worker.clone(), shutdown.clone()));
            }
        });
        address
    }

    async fn serve(&self, session: &mut ServerSession) -> pingora::Result<()> {
        let mut body = Vec::new();
        while let Some(piece) = session.read_request_body().await? {
            body.extend_from_slice(&piece);
        }
        let head = session.req_header();
        let route = Route::find(&head.method, head.uri.path());
        let route = route.filter(|route| matches!(route.kind, Kind::Chat | Kind::Completion | Kind::Generate));
        let request = route.and_then(|route| Request::parse(route, HeaderMap::new(), body.into(), None).ok());
        let unknown = Refusal::not_found("unknown_route", "The simulated fleet only chats and completes.");
        match (request, self.describe(head.uri.path())) {
            (Some(request), _) => self.generate(session, &request).await,
            (None, Some(description)) => whole(session, 200, description.to_string()).await,
            (None, None) => whole(session, 404, unknown.to_json()).await,
        }
    }

    fn describe(&self, path: &str) -> Option<Value> {
        let load = |(rank, live): (usize, &Arc<LiveRank>)| {
            let reading = live.rank.lock().reading();
            json!({
                "dp_rank": rank, "num_running_reqs": reading.running as u64, "num_waiting_reqs": reading.waiting as u64,
                "num_waiting_uncached_tokens": reading.waiting_tokens.map(|tokens| tokens as u64),
                "token_usage": reading.kv_usage, "max_total_num_tokens": self.hardware.kv_tokens,
            })
        };
        Some(match path {
            "/ready" | "/health" => json!({}),
            "/model_info" => json!({"model_path": MODEL, "is_generation": true}),
            "/v1/models" => json!({"data": [{"id": MODEL, "object": "model", "created": 0, "owned_by": "sglang"}]}),
            "/server_info" => json!({"dp_size": self.ranks.len(), "served_model_name": MODEL}),
            "/v1/loads" => json!({"loads": Vec::from_iter(self.ranks.iter().enumerate().map(load))}),
            _ => return None,
        })
    }

    async fn generate(&self, session: &mut ServerSession, request: &Request) -> pingora::Result<()> {
        let rank = request.rank.unwrap_or(0) as usize % self.ranks.len();
        let sentence = format!("This answer is simulated. It comes from {}, rank {rank}. ", self.name);
        let words: Vec<_> = sentence.split_inclusive(' ').collect();
        let output = request.max_tokens().map_or(words.len(), |limit| limit.clamp(1.0, MAX_OUTPUT) as usize);
        let (sender, mut tokens) = mpsc::unbounded_channel();
        self.ranks[rank].rank.lock().submit(Task::new(sender, request.prompt().clone(), output as u32));
        self.ranks[rank].wake.notify_one();

        if request.stream {
            let mut head = ResponseHeader::build(200, None)?;
            head.insert_header("content-type", "text/event-stream")?;
            head.insert_header("transfer-encoding", "chunked")?;
            session.write_response_header(head.into()).await?;
        }
        let mut text = String::new();
        let mut count = 0;
        while count < output {
            let progress = tokio::select! {
                progress = tokens.recv() => progress,
                left = session.read_body_or_idle(true) => return left.map(drop),
            };
            let Some(Progress { cached, generated }) = progress else { break };
            let new = String::from_iter((count..generated).map(|index| words[index % words.len()]));
            count = generated;
            text.push_str(&new);
            let counts = (count == output).then_some((cached, output));
            if request.stream {
                let event = format!("data: {}\n\n", answer(request, &new, &text, counts));
                session.write_response_body(event.into(), false).await?;
            } else if count == output {
                return whole(session, 200, answer(request, &text, &text, counts).to_string()).await;
            }
        }
        session.write_response_body("data: [DONE]\n\n".into(), true).await
    }
}

impl LiveRank {
    async fn run(self: Arc<Self>, pace: Pace) {
        // Steps keep to a schedule, since one may be shorter than a timer's tick.
        let mut due = Instant::now();
        loop {
            let Some(step) = self.rank.lock().start_step() else {
                self.wake.notified().await;
                due = Instant::now();
                continue;
            };
            due += Duration::from_secs_f64(step / pace.speedup);
            if due > Instant::now() {
                tokio::time::sleep_until(due).await;
            }
            self.rank.lock().finish_step(|task| {
                let is_sent = (task.generated - 1) % pace.tokens_per_event == 0 || task.is_done();
                !is_sent
                    || task.owner.send(Progress { cached: task.cached, generated: task.generated as usize }).is_ok()
            });
        }
    }
}

#[async_trait]
impl HttpServerApp for SimulatedWorker {
    async fn process_new_http(
        self: &Arc<Self>,
        mut session: ServerSession,
        _: &ShutdownWatch,
    ) -> Option<ReusedHttpStream> {
        session.read_request().await.ok().filter(|has_request| *has_request)?;
        self.serve(&mut session).await.ok()?;
        let settings = HttpPersistentSettings::for_session(&session);
        Some(ReusedHttpStream::from_reusable_stream(session.finish().await.ok()??, settings))
    }
}

/// An event or a whole answer. The last one has the counts of cached and of generated tokens.
fn answer(request: &Request, new: &str, so_far: &str, counts: Option<(u32, usize)>) -> Value {
    let prompt = request.prompt().tokens as usize;
    let usage = counts.map(|(cached, output)| {
        json!({
            "prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": cached},
        })
    });
    let (object, key, content) = match (request.route.kind, request.stream) {
        (Kind::Generate, _) => return json!({"text": so_far, "meta_info": usage}),
        (Kind::Chat, true) => ("chat.completion.chunk", "delta", json!({"role": "assistant", "content": new})),
        (Kind::Chat, false) => ("chat.completion", "message", json!({"role": "assistant", "content": new})),
        _ => ("text_completion", "text", json!(new)),
    };
    let choice = json!({"index": 0, key: content, "finish_reason": counts.map(|_| "length")});
    json!({"id": MODEL, "object": object, "created": 0, "model": MODEL, "choices": [choice], "usage": usage})
}

async fn whole(session: &mut ServerSession, status: u16, body: String) -> pingora::Result<()> {
    let mut head = ResponseHeader::build(status, None)?;
    head.insert_header("content-type", "application/json")?;
    head.set_content_length(body.len())?;
    session.write_response_header(head.into()).await?;
    session.write_response_body(body.into(), true).await
}
