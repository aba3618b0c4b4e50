//! The request and the fleet that a case states.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use http::{HeaderMap, Method};
use serde::{Deserialize, Deserializer, de};
use serde_json::{Map, Value};

use crate::clock::Seconds;
use crate::config::{Engine, Role, WorkerConfig};
use crate::error::suggestion;
use crate::fleet::{Status, Worker};
use crate::policy::{Conditions, REQUEST_FACTS, RoutingRequest, StatedFacts, TARGET_FACTS};
use crate::request::{Prompt, Request, Route, route};
use crate::scheduler::Pool;

/// Late enough for any `waited_ms`.
pub const NOW: Seconds = 3600.0;

type Numbers = BTreeMap<&'static str, f64>;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct RequestFacts {
    path: Option<String>,
    headers: BTreeMap<String, String>,
    body: Map<String, Value>,
    model: Option<String>,
    rank: Option<i64>,
    session: Option<String>,
    tenant: Option<String>,
    #[serde(flatten, deserialize_with = "request_numbers")]
    numbers: Numbers,
}

#[derive(Deserialize)]
pub struct TargetFacts {
    pub name: String,
    role: Option<Role>,
    engine: Option<Engine>,
    rank: Option<u32>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    down: bool,
    #[serde(flatten, deserialize_with = "target_numbers")]
    numbers: Numbers,
}

fn request_numbers<'de, D: Deserializer<'de>>(input: D) -> Result<Numbers, D::Error> {
    numbers(input, &Vec::from_iter(REQUEST_FACTS.iter().map(|fact| fact.name)))
}

fn target_numbers<'de, D: Deserializer<'de>>(input: D) -> Result<Numbers, D::Error> {
    numbers(input, &Vec::from_iter(TARGET_FACTS.iter().map(|fact| fact.name)))
}

fn numbers<'de, D: Deserializer<'de>>(input: D, facts: &[&'static str]) -> Result<Numbers, D::Error> {
    let entry = |(key, value): (String, Value)| {
        let unknown = || format!("unknown field `{key}`{}", suggestion(&key, facts.iter().copied()));
        let name = facts.iter().find(|name| **name == key).ok_or_else(unknown)?;
        Ok((*name, value.as_f64().ok_or_else(|| format!("`{key}` is a number"))?))
    };
    Map::deserialize(input)?.into_iter().map(entry).collect::<Result<_, String>>().map_err(de::Error::custom)
}

impl TargetFacts {
    pub fn worker((index, facts): (usize, &Self)) -> Arc<Worker> {
        let config = WorkerConfig::new(format!("http://target-{index}").parse().expect("a URL"), facts.role);
        let config = WorkerConfig { dp_start_rank: facts.rank, labels: facts.labels.clone(), ..config };
        let status = if facts.down { Status::Down("by the case".into()) } else { Status::Up };
        Arc::new(Worker { status, ..Worker::assumed(config, facts.engine.unwrap_or(Engine::Vllm)) })
    }

    fn number(&self, name: &str) -> f64 {
        self.numbers.get(name).copied().unwrap_or(0.0)
    }

    /// Its facts, with those that follow from them, for a prompt of `tokens`.
    fn stated(&self, tokens: f64) -> Result<Numbers> {
        let mut numbers = self.numbers.clone();
        let outside = self.number("outside_tokens");
        let queued = *numbers.entry("queued_tokens").or_insert(outside);
        ensure!(queued >= outside, "`queued_tokens` includes `outside_tokens`, so it cannot be less");
        numbers.entry("excess_tokens").or_insert(queued);
        numbers.entry("uncached_tokens").or_insert(tokens - self.number("cached_tokens"));
        Ok(numbers)
    }
}

impl RequestFacts {
    pub fn stage(&self, pool: &Pool, targets: &[TargetFacts]) -> Result<(RoutingRequest, Conditions)> {
        let mut numbers = self.numbers.clone();
        let most_cached = targets.iter().map(|target| target.number("cached_tokens")).fold(0.0, f64::max);
        let tokens = *numbers.entry("tokens").or_insert(most_cached.max(100.0));
        let shared = *numbers.entry("shared_tokens").or_default();
        ensure!(tokens >= most_cached, "more tokens are cached than the request has");
        ensure!(most_cached >= shared, "no target has the shared tokens cached");
        numbers.entry("shared_uses").or_insert(if shared > 0.0 { 100.0 } else { 0.0 });
        let arrived = NOW - numbers.get("waited_ms").map_or(0.0, |waited| waited / 1e3);

        let request = self.request()?;
        _ = request.prompt.set(Prompt { tokens: tokens as u32, blocks: Vec::new() });
        let targets = targets.iter().map(|target| target.stated(tokens)).collect::<Result<_>>()?;
        let stated = Some(Arc::new(StatedFacts { request: numbers, targets }));
        Ok((pool.routing(request.into(), arrived), Conditions { stated, ..Conditions::default() }))
    }

    fn request(&self) -> Result<Request> {
        let mut body = self.body.clone();
        let stated = [
            ("model", self.model.clone().into()),
            ("routed_dp_rank", self.rank.into()),
            ("session_id", self.session.clone().into()),
        ];
        body.extend(
            stated.into_iter().filter(|(_, value)| *value != Value::Null).map(|(key, value)| (key.into(), value)),
        );
        let headers = self.headers.iter().map(|(name, value)| Ok((name.parse()?, value.parse()?)));
        let route = self.path.as_ref().map_or(Some(route::CHAT), |path| Route::find(&Method::POST, path));
        let route = route.context("`path` is not an inference route")?;
        let tenant = self.tenant.as_deref().map(Into::into);
        Request::parse(route, headers.collect::<Result<HeaderMap>>()?, serde_json::to_vec(&body)?.into(), tenant)
            .map_err(|refusal| anyhow!(refusal.message))
    }
}
