//! Spans in OTLP's JSON encoding, posted over HTTP.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use http::HeaderName;
use pingora::connectors::TransportConnector;
use serde_json::{Value, json};

use super::Entry;
use super::outbox::Batch;
use crate::config::{Files, Mistake, OtlpConfig};
use crate::upstream::{Dialer, Endpoint};

const PATH: &str = "/v1/traces";
const TIMEOUT: Duration = Duration::from_secs(10);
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

impl Collector {
    pub fn new(config: &OtlpConfig, files: &mut Files) -> Result<Self, Mistake> {
        let mistake = |key, message: String| Mistake::new(&["telemetry", "otlp", key], message);
        let sample = config.sample.unwrap_or(1.0);
        if !(0.0..=1.0).contains(&sample) {
            return Err(mistake("sample", "the share is between 0 and 1".into()));
        }
        let endpoint = Endpoint::new(config.url.clone());
        let mut head = endpoint.head("POST", if config.url.prefix().ends_with(PATH) { "" } else { PATH });
        head.extend(b"content-type: application/json\r\n");
        if let Some(key) = &config.api_key {
            let key = key.read_one(files).map_err(|error| mistake("api_key", error))?;
            head.extend(format!("authorization: Bearer {key}\r\n").bytes());
        }
        for (name, value) in &config.headers {
            let name =
                HeaderName::try_from(name).map_err(|_| mistake("headers", format!("{name:?} is no header name")))?;
            let value = value.read_one(files).map_err(|error| mistake("headers", error))?;
            head.extend(format!("{name}: {value}\r\n").bytes());
        }
        Ok(Self { sample, service: config.service.clone().unwrap_or_else(|| "shunter".into()), endpoint, head })
    }

    pub async fn export(self: Arc<Self>, batch: Batch) -> Result<()> {
        /// It trusts the system's certificates, whatever vouches for the workers.
        static DIALER: LazyLock<Dialer> =
            LazyLock::new(|| Dialer { transport: TransportConnector::new(None).into(), timeout: TIMEOUT / 2 });

        let collector = self.clone();
        let (dialer, body) = tokio::task::spawn_blocking(move || (&*DIALER, collector.encode(&batch))).await?;
        let length = format!("content-length: {}\r\n\r\n", body.len());
        let post = async {
            let mut reply = self.endpoint.send(dialer, &[&self.head, length.as_bytes(), body.as_bytes()]).await?;
            ensure!(reply.status.is_success(), "it answered {}", reply.status);
            Ok(reply.collect(MAX_REPLY).await.map(drop)?)
        };
        let outcome = tokio::time::timeout(TIMEOUT, post).await.context("it did not answer in time");
        outcome.flatten().with_context(|| self.endpoint.url.to_string())
    }

    fn encode(&self, batch: &Batch) -> String {
        let scope = json!({"name": "shunter", "version": env!("CARGO_PKG_VERSION")});
        let resource = json!({"attributes": [attribute("service.name", json!(self.service))]});
        let spans: Value = batch.iter().filter_map(|entry| span(entry)).collect();
        json!({"resourceSpans": [{"resource": resource, "scopeSpans": [{"scope": scope, "spans": spans}]}]}).to_string()
    }
}

fn span(entry: &Entry) -> Option<Value> {
    let trace = entry.trace?;
    let hex = |id| format!("{id:016x}");
    let start = entry.time.duration_since(UNIX_EPOCH).ok()?;
    // 64-bit integers go as text.
    let after = |ms: f64| (start + Duration::from_secs_f64(ms / 1e3)).as_nanos().to_string();
    let Value::Object(fields) = serde_json::to_value(entry).ok()? else { return None };
    let attributes = fields.into_iter().filter_map(|(field, value)| attribute(&attribute_name(&field)?, value));
    let first_token = entry.first_token_ms.map(|ms| json!({"name": "first_token", "timeUnixNano": after(ms)}));
    Some(json!({
        "traceId": trace,
        "spanId": hex(trace.span?),
        "parentSpanId": trace.parent.map(hex).unwrap_or_default(),
        "name": format!("{} {}", entry.method, entry.route),
        "kind": SPAN_KIND_SERVER,
        "startTimeUnixNano": after(0.0),
        "endTimeUnixNano": after(entry.duration_ms),
        "attributes": Value::from_iter(attributes),
        "events": Value::from_iter(first_token),
        "status": if entry.status >= 500 { json!({"code": STATUS_CODE_ERROR}) } else { json!({}) },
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
