//! Asks a running gateway, at its admin listener.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use http::{HeaderValue, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::runtime::Runtime;

use super::terminal::inert;
use crate::config::WorkerUrl;
use crate::control::{ADMIN_TOKEN_VARIABLE, ControlRequest};
use crate::upstream::{Dialer, Endpoint};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ANSWER: usize = 256 << 20;

#[derive(clap::Args)]
pub struct Address {
    /// The gateway's admin listener. If it wants a token, set SHUNTER_ADMIN_TOKEN.
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9180", value_parser = parse_url)]
    admin: WorkerUrl,
}

fn parse_url(text: &str) -> Result<WorkerUrl, &'static str> {
    let scheme = if text.contains("://") { "" } else { "http://" };
    format!("{scheme}{text}").parse().map_err(|_| "expected host:port, or an http or https URL")
}

pub struct Remote {
    url: WorkerUrl,
    token: Option<String>,
    dialer: Dialer,
    runtime: Runtime,
}

impl Remote {
    pub fn new(Address { admin }: Address) -> Result<Self> {
        let token = std::env::var(ADMIN_TOKEN_VARIABLE).unwrap_or_default();
        let token = token.trim();
        HeaderValue::from_str(token).map_err(|_| anyhow!("{ADMIN_TOKEN_VARIABLE} holds a control character"))?;
        Ok(Self {
            url: admin,
            token: (!token.is_empty()).then(|| token.into()),
            dialer: Dialer::new(TIMEOUT),
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
        })
    }

    pub fn ask<T: DeserializeOwned>(&self, method: &str, path: &str, body: &[u8]) -> Result<T> {
        let answer =
            self.runtime.block_on(async { tokio::time::timeout(TIMEOUT, self.send(method, path, body)).await? });
        let (status, answer) =
            answer.with_context(|| format!("no answer from {}; is the gateway running?", self.url))?;
        let stranger = || format!("{} is not the admin listener of this version of shunter", self.url);
        if status.is_success() {
            return serde_json::from_slice(&answer).with_context(stranger);
        }
        let error = &serde_json::from_slice::<Value>(&answer).unwrap_or_default()["error"];
        match (error["code"].as_str(), error["message"].as_str()) {
            (Some("invalid_token"), _) => bail!("{} wants its admin token; set {ADMIN_TOKEN_VARIABLE} to it", self.url),
            (Some("unknown_route"), _) | (_, None) => bail!("{}: it answered {status}", stranger()),
            (_, Some(message)) => bail!(inert(message)),
        }
    }

    async fn send(&self, method: &str, path: &str, body: &[u8]) -> Result<(StatusCode, Bytes)> {
        let request = ControlRequest::new(method.parse()?, path).bearer(self.token.as_deref()).body(body);
        let mut reply = request.send(&Endpoint::new(self.url.clone()), &self.dialer).await?;
        Ok((reply.status, reply.collect(MAX_ANSWER).await?))
    }
}
