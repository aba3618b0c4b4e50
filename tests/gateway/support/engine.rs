//! A fake engine's process: its ports, its records, and the faults that it can be told to have.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;

use super::call::hung_up;
use super::dialect::{self, Answer};
use super::{Call, Received, Request, Stream, eventually};

pub const MODEL: &str = "m";

/// What an engine does with an inference request.
#[derive(Clone, Debug)]
pub enum Act {
    /// As the real engine would, which may be to refuse it.
    Answer,
    /// The same, with a pause before each event or the whole answer.
    Slowly(Duration),
    /// Closes after this many events, or halfway through a whole answer.
    Cut(usize),
    Hang,
    Reset,
    /// This status and body.
    Reply(u16, String),
    /// Leaves it to the test, which gets it from `Engine::call`.
    Step,
}

impl Act {
    pub fn error(status: u16) -> Self {
        Self::Reply(status, dialect::error(status, "told to fail"))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Sglang,
    Vllm,
    Generic,
}

#[derive(Clone)]
pub struct Spec {
    pub(super) kind: Kind,
    pub(super) role: &'static str,
    pub(super) ranks: i64,
    pub(super) first_rank: i64,
    pub(super) wants_global_ranks: bool,
    pub(super) models: Vec<String>,
    pub(super) key: Option<String>,
    pub(super) ip: IpAddr,
    pub(super) port: u16,
    pub(super) prefix: &'static str,
    replaces_v1: bool,
    limit: usize,
    sends_hints: bool,
}

impl Spec {
    pub fn prefill(self) -> Self {
        Self { role: "prefill", ..self }
    }

    pub fn decode(self) -> Self {
        Self { role: "decode", ..self }
    }

    pub fn ranks(self, ranks: i64) -> Self {
        Self { ranks, ..self }
    }

    /// vLLM's lowest `engine` label.
    pub fn first_rank(self, first_rank: i64) -> Self {
        Self { first_rank, ..self }
    }

    pub fn wants_global_ranks(self) -> Self {
        Self { wants_global_ranks: true, ..self }
    }

    /// The base model, then its adapters.
    pub fn models(self, models: &[&str]) -> Self {
        Self { models: models.iter().map(ToString::to_string).collect(), ..self }
    }

    pub fn key(self, key: &str) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    pub fn on(self, ip: impl Into<IpAddr>) -> Self {
        Self { ip: ip.into(), ..self }
    }

    pub fn port(self, port: u16) -> Self {
        Self { port, ..self }
    }

    /// Serves only under this path.
    pub fn under(self, prefix: &'static str) -> Self {
        Self { prefix, ..self }
    }

    /// Serves the routes of `/v1` under this path instead, and no others.
    pub fn in_place_of_v1(self, prefix: &'static str) -> Self {
        Self { prefix, replaces_v1: true, ..self }
    }

    /// The most bytes that it takes in a request.
    pub fn limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }

    /// Sends a 103 as soon as a request begins to arrive.
    pub fn sends_hints(self) -> Self {
        Self { sends_hints: true, ..self }
    }

    pub async fn several<const N: usize>(self) -> [Engine; N] {
        let started = futures::future::join_all([(); N].map(|()| self.clone().start())).await;
        started.try_into().ok().unwrap()
    }

    /// A prefill worker and a decode worker.
    pub async fn pair(self) -> (Engine, Engine) {
        (self.clone().prefill().start().await, self.decode().start().await)
    }

    pub async fn start(self) -> Engine {
        let ports = [self.port, 0].map(|port| bind((self.ip, port).into()));
        let [address, bootstrap] = ports.each_ref().map(|socket| socket.local_addr().unwrap());
        let (url, state) = (format!("http://{address}{}", self.prefix), Mutex::default());
        let shared = Arc::new(Shared { spec: self, url: url.clone(), bootstrap, state });
        let engine = Engine { url, address, shared, tasks: Mutex::default(), _reserved: ports };
        engine.revive();
        engine
    }
}

/// Runs on the test's own runtime, so a test must not block its thread while it needs an answer.
pub struct Engine {
    pub url: String,
    pub address: SocketAddr,
    shared: Arc<Shared>,
    tasks: Mutex<JoinSet<()>>,
    /// Bound but not listening, so that a dead engine refuses connections and nobody else takes its ports.
    _reserved: [TcpSocket; 2],
}

pub(super) struct Shared {
    pub spec: Spec,
    pub url: String,
    pub bootstrap: SocketAddr,
    pub state: Mutex<State>,
}

type Behaviour = Box<dyn FnMut(&Received) -> Act + Send>;

#[derive(Default)]
pub(super) struct State {
    /// How often it has started.
    pub lives: u32,
    received: Vec<Arc<Received>>,
    probes: Vec<String>,
    pages: HashMap<String, (u16, String)>,
    next: VecDeque<Act>,
    behaviour: Option<Behaviour>,
    calls: VecDeque<Call>,
    /// Each request being served holds a copy.
    open: Arc<()>,
}

impl Engine {
    pub fn sglang() -> Spec {
        Spec { kind: Kind::Sglang, ..Self::generic() }
    }

    /// As a prefill or decode worker it speaks both NIXL and Mooncake.
    pub fn vllm() -> Spec {
        Spec { kind: Kind::Vllm, ..Self::generic() }
    }

    pub fn generic() -> Spec {
        Spec {
            kind: Kind::Generic,
            role: "null",
            ranks: 1,
            first_rank: 0,
            wants_global_ranks: false,
            models: vec![MODEL.into()],
            key: None,
            ip: Ipv4Addr::LOCALHOST.into(),
            port: 0,
            prefix: "",
            replaces_v1: false,
            limit: usize::MAX,
            sends_hints: false,
        }
    }

    /// Its item in a pool's `workers`: what cannot be probed, then `extra`, such as `drain = true`.
    pub fn entry(&self, extra: &str) -> String {
        let stated = match (self.shared.spec.kind, self.shared.spec.role) {
            (Kind::Vllm, "prefill") => format!(", role = 'prefill', bootstrap_port = {}", self.bootstrap_port()),
            (Kind::Vllm, "decode") => ", role = 'decode'".into(),
            _ => String::new(),
        };
        format!("{{ url = '{}'{stated}{}{extra} }}", self.url, if extra.is_empty() { "" } else { ", " })
    }

    pub fn bootstrap_port(&self) -> u16 {
        self.shared.bootstrap.port()
    }

    /// Its inference requests so far.
    pub fn received(&self) -> Vec<Arc<Received>> {
        self.shared.state.lock().received.clone()
    }

    pub fn count(&self) -> usize {
        self.shared.state.lock().received.len()
    }

    #[track_caller]
    pub fn last(&self) -> Arc<Received> {
        self.shared.state.lock().received.last().expect("the engine has had a request").clone()
    }

    /// The paths of its other requests so far.
    pub fn probes(&self) -> Vec<String> {
        self.shared.state.lock().probes.clone()
    }

    pub fn forget(&self) {
        let state = &mut *self.shared.state.lock();
        (state.received, state.probes) = Default::default();
    }

    /// The requests that it is answering or hanging on.
    pub fn open(&self) -> usize {
        Arc::strong_count(&self.shared.state.lock().open) - 1
    }

    pub async fn has_open(&self, count: usize) {
        eventually(&format!("{} has {count} requests open", self.url), async || self.open() == count).await;
    }

    /// For the next request that has no act yet.
    pub fn once(&self, act: Act) {
        self.shared.state.lock().next.push_back(act);
    }

    pub fn always(&self, act: Act) {
        self.behave(move |_| act.clone());
    }

    pub fn behave(&self, behaviour: impl FnMut(&Received) -> Act + Send + 'static) {
        self.shared.state.lock().behaviour = Some(Box::new(behaviour));
    }

    /// Sets the answer to `GET path`, whatever its query.
    pub fn page(&self, path: &str, status: u16, body: impl ToString) {
        self.shared.state.lock().pages.insert(path.into(), (status, body.to_string()));
    }

    /// Opens a stream through the gateway, and gives both of its ends once an event has crossed.
    pub async fn streaming(&self, request: Request) -> (Call, Stream) {
        self.once(Act::Step);
        let engine_end = async {
            let mut call = self.call().await;
            call.begin().await;
            call.event("first").await;
            call
        };
        let (call, mut stream) = tokio::join!(engine_end, request.stream());
        assert_eq!(stream.event().await, "first");
        (call, stream)
    }

    /// The next request that met `Act::Step`.
    pub async fn call(&self) -> Call {
        eventually("the engine gets a request", async || !self.shared.state.lock().calls.is_empty()).await;
        self.shared.state.lock().calls.pop_front().unwrap()
    }

    /// Closes every connection and refuses new ones.
    pub async fn die(&self) {
        let mut tasks = std::mem::take(&mut *self.tasks.lock());
        tasks.shutdown().await;
    }

    pub fn revive(&self) {
        self.shared.state.lock().lives += 1;
        for address in [self.address, self.shared.bootstrap] {
            self.tasks.lock().spawn(self.shared.clone().accept(bind(address).listen(1024).unwrap()));
        }
    }
}

fn bind(address: SocketAddr) -> TcpSocket {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }.unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(address).unwrap();
    socket
}

impl Shared {
    async fn accept(self: Arc<Self>, listener: TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            let (socket, _) = listener.accept().await.unwrap();
            while connections.try_join_next().is_some() {}
            connections.spawn(self.clone().serve(socket));
        }
    }

    async fn serve(self: Arc<Self>, mut socket: TcpStream) -> Option<()> {
        socket.set_nodelay(true).ok()?;
        for earlier in 0.. {
            if self.spec.sends_hints {
                socket.peek(&mut [0]).await.ok()?;
                socket.write_all(b"HTTP/1.1 103 Early Hints\r\n\r\n").await.ok()?;
            }
            let request = Received::read(&mut socket, self.spec.limit).await?;
            let request = Arc::new(Received { rank: dialect::rank(&self.spec, &request), earlier, ..request });
            let mut call = Call { request: request.clone(), socket, headers: format!("x-engine: {}\r\n", self.url) };
            let path = request.path.split('?').next()?.strip_prefix(self.spec.prefix).unwrap_or_default();
            let path = &*format!("{}{path}", if self.spec.replaces_v1 { "/v1" } else { "" });
            if request.method == "GET" && !path.starts_with("/v1/responses/") && request.header("upgrade").is_none() {
                self.state.lock().probes.push(path.into());
                let set = self.state.lock().pages.get(path).cloned();
                let (status, body) = set.unwrap_or_else(|| dialect::page(&self, path, &request));
                call.reply(status, "application/json", &body).await;
            } else {
                call = self.act(path, call).await?;
            }
            socket = call.socket;
        }
        None
    }

    /// Gives the call back if its connection can serve another.
    async fn act(&self, path: &str, mut call: Call) -> Option<Call> {
        let (act, _open) = {
            let state = &mut *self.state.lock();
            state.received.push(call.request.clone());
            let act = state.next.pop_front().or_else(|| Some(state.behaviour.as_mut()?(&call.request)));
            (act.unwrap_or(Act::Answer), state.open.clone())
        };
        match act {
            Act::Answer => return self.answer(path, call, None, None).await,
            Act::Slowly(pause) => return self.answer(path, call, Some(pause), None).await,
            Act::Cut(events) => return self.answer(path, call, None, Some(events)).await,
            Act::Reply(status, body) => {
                call.reply(status, if body.starts_with(['{', '[']) { "application/json" } else { "text/plain" }, &body)
                    .await;
                return Some(call);
            }
            Act::Hang => hung_up(&call.socket).await,
            Act::Reset => call.reset(),
            Act::Step => {
                // Nobody would read a further request on it.
                call.headers += "connection: close\r\n";
                self.state.lock().calls.push_back(call);
            }
        }
        None
    }

    async fn answer(&self, path: &str, mut call: Call, pause: Option<Duration>, cut: Option<usize>) -> Option<Call> {
        let pause = async || futures::future::OptionFuture::from(pause.map(tokio::time::sleep)).await;
        let answer = tokio::select! {
            answer = dialect::answer(self, path, &call.request) => answer,
            () = hung_up(&call.socket) => return None,
        };
        match answer {
            Err((status, body)) => call.reply(status, "application/json", &body).await,
            Ok(Answer::Whole(_)) if cut.is_some() => {
                call.write("HTTP/1.1 200 \r\ncontent-length: 99\r\n\r\n{\"id\":").await
            }
            Ok(Answer::Whole(body)) => {
                pause().await;
                call.reply(200, "application/json", &body.to_string()).await;
            }
            Ok(Answer::Events(events)) => {
                call.begin().await;
                for event in events.iter().take(cut.unwrap_or(usize::MAX)) {
                    pause().await;
                    call.event(event).await;
                }
                if cut.is_none() {
                    call.finish().await;
                }
            }
        }
        cut.is_none().then_some(call)
    }
}
