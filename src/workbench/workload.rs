//! The traffic of a replay.

use std::sync::Arc;

use http::HeaderMap;
use serde_json::{Map, Value};

use crate::clock::Seconds;
use crate::observe::Recorded;
use crate::request::{Prompt, Request, Route, route};

#[derive(Clone)]
pub struct Arrival {
    /// From the first request of a trace. In a closed loop, from the end of the session's previous answer.
    pub at: Seconds,
    pub route: &'static Route,
    pub prompt: Prompt,
    pub output: u32,
    pub stream: bool,
    pub session: Option<u64>,
    pub tenant: Option<String>,
    /// The name that its worker is asked for.
    pub model: Option<Arc<str>>,
    /// The rest of its line, in a trace that has more to say.
    pub line: Option<Arc<Recorded>>,
}

impl Arrival {
    /// A streamed chat.
    pub fn new(at: Seconds, prompt: Prompt, output: u32) -> Self {
        Self {
            at,
            route: route::CHAT,
            prompt,
            output,
            stream: true,
            session: None,
            tenant: None,
            model: None,
            line: None,
        }
    }

    /// The request as a script sees it.
    pub(super) fn request(&self) -> Request {
        let line = self.line.as_deref();
        let mut body = Map::from_iter(line.into_iter().flat_map(|line| line.fields.clone()));
        // A recorded request may have had no limit.
        let max_tokens =
            line.filter(|line| line.served.is_some()).map_or(Some(self.output.into()), |line| line.max_tokens);
        body.insert("max_tokens".into(), max_tokens.into());
        body.insert("stream".into(), self.stream.into());
        body.insert("model".into(), self.model.as_deref().into());
        body.insert("session_id".into(), self.session.map(|id| id.to_string()).into());
        body.retain(|name, _| !["routed_dp_rank", "data_parallel_rank"].contains(&name.as_str()));

        let tenant = self.tenant.as_deref().map(Into::into);
        let request = Request::parse(self.route, HeaderMap::new(), Value::from(body).to_string().into(), tenant);
        let mut request = request.expect("a valid request");
        _ = request.prompt.set(self.prompt.clone());
        if let Some(line) = line {
            request.headers = line
                .headers
                .iter()
                .filter_map(|(name, value)| Some((name.parse().ok()?, value.parse().ok()?)))
                .collect();
            request.rank = line.rank;
            request.tag = line.tag.as_deref().map(Into::into);
            request.is_batch = line.batch;
        }
        request
    }
}

#[derive(Clone, Copy)]
pub enum Workload<'a> {
    /// Each request comes at its own time, divided by `rate`, however the others fare.
    Open { arrivals: &'a [Arrival], rate: f64 },
    /// Each client plays one session, turn by turn, and then takes the next session.
    Closed {
        clients: usize,
        seconds: Seconds,
        /// Gives a turn by its session's number and its own, or `None` past the session's end.
        turn: &'a (dyn Fn(usize, usize) -> Option<Arrival> + Sync),
    },
}

impl Workload<'_> {
    /// The time in which answers count. A closed loop's clients start within its first eighth, and its first quarter is
    /// left out.
    pub fn window(&self) -> std::ops::Range<Seconds> {
        match self {
            Self::Open { arrivals, rate } => 0.0..arrivals.last().map_or(0.0, |last| last.at / rate),
            Self::Closed { seconds, .. } => seconds / 4.0..*seconds,
        }
    }
}
