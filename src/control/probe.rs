//! The questions that a worker is asked. None of them makes an engine generate.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use http::StatusCode;
use serde_json::Value;

use self::ProbeError::{Busy, Unwell};
use super::readings::{self, Readings};
use crate::config::{Engine, Role};
use crate::fleet::{Description, ModelCard};
use crate::upstream::{Dialer, Endpoint};

const MAX_ANSWER: usize = 16 << 20;

#[derive(Clone)]
pub struct Probe {
    pub endpoint: Arc<Endpoint>,
    pub dialer: Dialer,
    pub key: Option<Arc<str>>,
    pub timeout: Duration,
    /// Whether a route that answers 429 counts as missing.
    pub is_lenient: bool,
}

/// Why a question got no answer, where the worker has said so itself.
#[derive(Debug)]
pub enum ProbeError {
    Unwell(String),
    /// It is alive, and limits how often it is asked.
    Busy,
}

impl std::fmt::Display for ProbeError {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(match self {
            Self::Unwell(cause) => cause,
            Self::Busy => "it answers 429 Too Many Requests",
        })
    }
}

impl std::error::Error for ProbeError {}

impl Probe {
    /// What the worker is, and the route that tells of its health.
    pub async fn describe(&self, stated: Option<Engine>) -> Result<(Description, &'static str)> {
        let listed = self.json("/v1/models").await?;
        let cards = listed["data"].as_array().map_or(&[][..], Vec::as_slice);
        let card = |card: &Value| Some(ModelCard { id: card["id"].as_str()?.into(), card: card.clone() });
        let owner = match listed["data"][0]["owned_by"].as_str() {
            Some("sglang") => Some(Engine::Sglang),
            Some("vllm") => Some(Engine::Vllm),
            _ => None,
        };
        let engine = stated.or(owner).unwrap_or_default();
        // SGLang's `/health` generates a token, and a server that hides its models may be SGLang.
        let routes: &[_] = match owner.unwrap_or(engine) {
            Engine::Sglang => &["/ready"],
            Engine::Openai if cards.is_empty() => &["/ready", "/health"],
            _ => &["/health"],
        };
        // First, so that an engine that is starting or paused is spared the costlier questions.
        let route = self.first_open(routes).await?.unwrap_or("/v1/models");

        let mut description =
            Description { engine, models: cards.iter().filter_map(card).collect(), ..Default::default() };
        match engine {
            Engine::Sglang => self.describe_sglang(&mut description).await?,
            Engine::Vllm => {
                let readings = self.readings(engine).await?;
                description.dp_size = u16::try_from(readings.by_rank.len()).ok().filter(|size| *size > 0);
                description.dp_start_rank = readings.by_rank.keys().next().copied();
                description.kv_tokens = readings.kv_tokens;
            }
            Engine::Openai => {}
        }
        Ok((description, route))
    }

    async fn first_open(&self, routes: &[&'static str]) -> Result<Option<&'static str>> {
        for route in routes {
            if self.is_open(route).await? {
                return Ok(Some(route));
            }
        }
        Ok(None)
    }

    async fn describe_sglang(&self, description: &mut Description) -> Result<()> {
        let info = match self.json("/server_info").await? {
            Value::Null => self.json("/get_server_info").await?,
            info => info,
        };
        // Roles can be switched while running, which only `/model_info` shows.
        let live = self.json("/model_info").await?;
        description.role = match live["disaggregation_mode"].as_str().or(info["disaggregation_mode"].as_str()) {
            Some("prefill") => Role::Prefill,
            Some("decode") => Role::Decode,
            _ => Role::Regular,
        };
        let size = |key| info[key].as_u64().unwrap_or(1).max(1);
        let ranks = size("dp_size").saturating_mul(size("attn_dp_size"));
        description.dp_size = Some(ranks.try_into().context("it reports an absurd number of ranks")?);
        description.bootstrap_port =
            info["disaggregation_bootstrap_port"].as_u64().and_then(|port| port.try_into().ok());
        description.kv_tokens = match info["max_total_num_tokens"].as_u64() {
            None => self.readings(Engine::Sglang).await.unwrap_or_default().kv_tokens,
            stated => stated,
        };
        Ok(())
    }

    pub async fn readings(&self, engine: Engine) -> Result<Readings> {
        Ok(match engine {
            Engine::Sglang => readings::sglang(&self.json("/v1/loads?include=core").await?),
            Engine::Vllm => readings::vllm(&String::from_utf8_lossy(&self.get("/metrics").await?.unwrap_or_default())),
            Engine::Openai => Readings::default(),
        })
    }

    /// Mooncake's id for each rank, asked of the prefill worker's bootstrap server.
    pub async fn engine_ids(&self, port: u16) -> Result<Vec<String>> {
        let url = format!("http://{}:{port}", self.endpoint.url.host()).parse().map_err(anyhow::Error::msg)?;
        let bootstrap = Self { endpoint: Endpoint::new(url), key: None, ..self.clone() };
        let answer = bootstrap.json("/query").await.context("its Mooncake bootstrap server")?;
        let entry =
            |(rank, entry): (&String, &Value)| Some((rank.parse::<u32>().ok()?, entry["engine_id"].as_str()?.into()));
        let ids: BTreeMap<u32, String> = answer.as_object().into_iter().flatten().filter_map(entry).collect();
        if ids.is_empty() {
            bail!(Unwell("its Mooncake bootstrap server lists no engine".into()));
        }
        Ok(ids.into_values().collect())
    }

    /// Null if there is no such route, or it gives something else.
    pub async fn json(&self, path: &str) -> Result<Value> {
        Ok(self.get(path).await?.and_then(|body| serde_json::from_slice(&body).ok()).unwrap_or_default())
    }

    /// `None` if the worker has no such route, or none that is open to us.
    async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        let (status, body) = self.ask(path).await?;
        ensure!(status != StatusCode::TOO_MANY_REQUESTS || self.is_lenient, Busy);
        Ok(status.is_success().then_some(body))
    }

    /// For a health route, where 429 is as good a sign of life as any.
    pub async fn is_open(&self, path: &str) -> Result<bool> {
        let (status, _) = self.ask(path).await?;
        Ok(status.is_success() || status == StatusCode::TOO_MANY_REQUESTS)
    }

    /// Fails if the worker is unwell.
    async fn ask(&self, path: &str) -> Result<(StatusCode, Bytes)> {
        let request = get_request(&self.endpoint, path, self.key.as_deref());
        let exchange = async {
            let mut reply = self.endpoint.send(&self.dialer, &[&request]).await?;
            anyhow::Ok((reply.status, reply.collect(MAX_ANSWER).await?))
        };
        let (status, body) = tokio::time::timeout(self.timeout, exchange).await.ok().context("no answer in time")??;
        match status {
            StatusCode::UNAUTHORIZED if self.key.is_some() => bail!(Unwell("it refuses the pool's `api_key`".into())),
            StatusCode::NOT_IMPLEMENTED => Ok((status, body)),
            _ if status.is_server_error() => bail!(Unwell(format!("{path} answered {status}"))),
            _ => Ok((status, body)),
        }
    }
}

pub fn get_request(endpoint: &Endpoint, path: &str, key: Option<&str>) -> Vec<u8> {
    let authorization = key.map(|key| format!("authorization: Bearer {key}\r\n")).unwrap_or_default();
    [&endpoint.head("GET", path), authorization.as_bytes(), b"\r\n"].concat()
}
