//! Spans in OTLP's JSON encoding, posted over HTTP.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::header::RETRY_AFTER;
use http::{HeaderName, StatusCode};
use serde_json::{Value, json};

use super::summary::Summary;
use crate::config::{ConfigError, Files, OtlpConfig};
use crate::error::excerpt;
use crate::upstream::{Dialer, Endpoint};

const PATH: &str = "/v1/traces";
const TIMEOUT: Duration = Duration::from_secs(10);
/// It trusts the system's certificates, whatever vouches for the workers.
static DIALER: Dialer = Dialer::new(Duration::from_secs(5));
/// The pauses between tries, in seconds: enough for a collector to restart.
const BACKOFF: [f64; 5] = [0.5, 1.0, 2.0, 4.0, 8.0];
const MAX_RETRY_AFTER: u16 = 60;
const MAX_REPLY: usize = 64 * 1024;
const SPAN_KIND_SERVER: u8 = 2;
const STATUS_CODE_ERROR: u8 = 2;

pub struct Collector {
    pub sample: f64,
    service: String,
    endpoint: Arc<Endpoint>,
    /// A request's head, short of its length.
    head: Vec<u8>,
}

/// The collector's reply to one export.
struct Receipt {
    status: StatusCode,
    /// In seconds.
    retry_after: Option<u16>,
    body: Bytes,
}

impl Collector {
    pub fn new(config: &OtlpConfig, files: &mut Files) -> Result<Self, ConfigError> {
        let config_error = |key, message: String| ConfigError::new(&["telemetry", "otlp", key], message);
        let sample = config.sample.unwrap_or(1.0);
        if !(0.0..=1.0).contains(&sample) {
            return Err(config_error("sample", "the share is between 0 and 1".into()));
        }
        let endpoint = Endpoint::new(config.url.clone());
        let mut head = endpoint.head("POST", if config.url.prefix().ends_with(PATH) { "" } else { PATH });
        head.extend(b"content-type: application/json\r\n");
        if let Some(key) = &config.api_key {
            let key = key.read_one(files).map_err(|error| config_error("api_key", error))?;
            head.extend(format!("authorization: Bearer {key}\r\n").bytes());
        }
        for (name, value) in &config.headers {
            let name = HeaderName::try_from(name)
                .map_err(|_| config_error("headers", format!("{name:?} is no header name")))?;
            let value = value.read_header(files).map_err(|error| config_error("headers", error))?;
            head.extend(format!("{name}: {value}\r\n").bytes());
        }
        Ok(Self { sample, service: config.service.clone().unwrap_or_else(|| "shunter".into()), endpoint, head })
    }

    pub async fn export(self: Arc<Self>, batch: Vec<Arc<Summary>>) -> Result<()> {
        let collector = self.clone();
        let body = tokio::task::spawn_blocking(move || collector.encode(&batch)).await?;
        let post =
            async || tokio::time::timeout(TIMEOUT, self.post(&body)).await.context("it did not answer in time")?;
        let mut outcome = post().await;
        for backoff in BACKOFF {
            let asked = match &outcome {
                // OTLP forbids trying again after any other status.
                Ok(receipt) if !matches!(receipt.status.as_u16(), 429 | 502..=504) => break,
                Ok(receipt) => receipt.retry_after.unwrap_or(0).min(MAX_RETRY_AFTER),
                Err(_) => 0,
            };
            let pause = backoff.max(asked.into()) * (1.0 + fastrand::f64() / 4.0);
            tokio::time::sleep(Duration::from_secs_f64(pause)).await;
            outcome = post().await;
        }
        outcome.and_then(Receipt::check).with_context(|| self.endpoint.url.to_string())
    }

    async fn post(&self, body: &str) -> Result<Receipt> {
        let length = format!("content-length: {}\r\n\r\n", body.len());
        let mut reply = self.endpoint.send(&DIALER, &[&self.head, length.as_bytes(), body.as_bytes()]).await?;
        let retry_after = reply.head.take().and_then(|head| head.headers.get(RETRY_AFTER)?.to_str().ok()?.parse().ok());
        Ok(Receipt { status: reply.status, retry_after, body: reply.collect(MAX_REPLY).await.unwrap_or_default() })
    }

    fn encode(&self, batch: &[Arc<Summary>]) -> String {
        let scope = json!({"name": "shunter", "version": env!("CARGO_PKG_VERSION")});
        let resource = json!({"attributes": [attribute("service.name", json!(self.service))]});
        let spans: Value = batch.iter().filter_map(|summary| span(summary)).collect();
        json!({"resourceSpans": [{"resource": resource, "scopeSpans": [{"scope": scope, "spans": spans}]}]}).to_string()
    }
}

impl Receipt {
    fn check(self) -> Result<()> {
        ensure!(self.status.is_success(), "it answered {}", self.status);
        let partial = &serde_json::from_slice::<Value>(&self.body).unwrap_or_default()["partialSuccess"];
        let is_whole = [Value::Null, 0.into(), "0".into()].contains(&partial["rejectedSpans"]);
        ensure!(
            is_whole,
            "it rejected some spans: {:?}",
            excerpt(partial["errorMessage"].as_str().unwrap_or_default())
        );
        Ok(())
    }
}

fn span(summary: &Summary) -> Option<Value> {
    let arrival = summary.arrival.as_ref()?;
    let trace = arrival.trace?;
    let hex = |id| format!("{id:016x}");
    let start = arrival.time.duration_since(UNIX_EPOCH).ok()?;
    // 64-bit integers go as text.
    let after = |seconds: f64| (start + Duration::from_secs_f64(seconds)).as_nanos().to_string();
    let Value::Object(fields) = serde_json::to_value(summary).ok()? else { return None };
    let attributes = fields.into_iter().filter_map(|(field, value)| attribute(&attribute_name(&field)?, value));
    let error = summary.status.is_server_error().then(|| summary.cause.unwrap_or(summary.status.as_str()));
    let attributes = attributes.chain(attribute("error.type", json!(error)));
    let first_token = summary.first_token.map(|wait| json!({"name": "first_token", "timeUnixNano": after(wait)}));
    Some(json!({
        "traceId": trace,
        "spanId": hex(trace.span?),
        "parentSpanId": trace.parent.map(hex).unwrap_or_default(),
        "name": format!("{} {}", if arrival.method == "_OTHER" { "HTTP" } else { arrival.method }, summary.route),
        "kind": SPAN_KIND_SERVER,
        "startTimeUnixNano": after(0.0),
        "endTimeUnixNano": after(summary.duration),
        "attributes": Value::from_iter(attributes),
        "events": Value::from_iter(first_token),
        "status": if error.is_some() { json!({"code": STATUS_CODE_ERROR}) } else { json!({}) },
    }))
}

/// What a field of the access log is called in a span: OpenTelemetry's name, where it has one.
fn attribute_name(field: &str) -> Option<String> {
    let conventional = match field {
        "time" | "trace_id" | "duration_ms" => return None,
        "client" => "client.address",
        "method" => "http.request.method",
        "route" => "http.route",
        "status" => "http.response.status_code",
        "model" => "gen_ai.request.model",
        "prompt_tokens" => "gen_ai.usage.input_tokens",
        "output_tokens" => "gen_ai.usage.output_tokens",
        _ => return Some(format!("shunter.{field}")),
    };
    Some(conventional.into())
}

fn attribute(key: &str, value: Value) -> Option<Value> {
    let value = match value {
        Value::Number(number) if number.is_f64() => json!({"doubleValue": number}),
        Value::Number(number) => json!({"intValue": number.to_string()}),
        Value::String(text) => json!({"stringValue": text}),
        _ => return None,
    };
    Some(json!({"key": key, "value": value}))
}
