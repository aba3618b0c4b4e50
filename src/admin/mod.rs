//! The admin listener: metrics, status and explanations.

mod guard;
mod metrics;
pub mod status;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use http::header::{CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::{Method, Response, StatusCode};
use pingora::apps::http_app::ServeHttp;
use pingora::protocols::http::ServerSession;
use serde::Serialize;

use crate::clock;
use crate::control::Gateway;
use crate::error::Refusal;
use crate::proxy::check_size;
use crate::request::{Request, Route};
use crate::scheduler::Explanation;

pub struct Admin {
    gateway: Arc<Gateway>,
}

/// A content type and a body.
type Content = (&'static str, Vec<u8>);

impl Admin {
    pub fn new(gateway: &Arc<Gateway>) -> Self {
        Self { gateway: gateway.clone() }
    }

    async fn answer(&self, session: &mut ServerSession) -> Result<Content, Refusal> {
        let gateway = self.gateway.clone();
        guard::check(&session.req_header().headers, gateway.snapshot.load().settings.admin_token.as_deref())?;
        let head = session.req_header();
        match (&head.method, head.uri.path()) {
            (&Method::GET, "/metrics") => aside(move || Ok((prometheus::TEXT_FORMAT, metrics::render(&gateway)))).await,
            (&Method::GET, "/status") => aside(move || Ok(json(&status::Status::of(&gateway)))).await,
            (&Method::POST, "/explain") => {
                let (body, head) = (self.read_body(session).await?, session.req_header().as_owned_parts());
                aside(move || Ok(json(&explain(&gateway, head, body)?))).await
            }
            _ => Err(Refusal::not_found("unknown_route", "Try GET /status, GET /metrics or POST /explain.")),
        }
    }

    async fn read_body(&self, session: &mut ServerSession) -> Result<Vec<u8>, Refusal> {
        let unreadable = |_| Refusal::invalid("The body could not be read.");
        if session.get_header(http::header::EXPECT).is_some() {
            session.write_continue_response().await.map_err(unreadable)?;
        }
        let mut body = Vec::new();
        while let Some(piece) = session.read_request_body().await.map_err(unreadable)? {
            body.extend_from_slice(&piece);
            check_size(body.len(), &self.gateway.snapshot.load().settings.config.limits)?;
        }
        Ok(body)
    }
}

#[async_trait]
impl ServeHttp for Admin {
    async fn response(&self, session: &mut ServerSession) -> Response<Vec<u8>> {
        session.set_write_timeout(Some(Duration::from_secs(60)));
        let (status, (content_type, body)) = match self.answer(session).await {
            Ok(content) => (StatusCode::OK, content),
            Err(refusal) => (refusal.status, ("application/json", refusal.to_json().into())),
        };
        let response =
            Response::builder().status(status).header(CONTENT_TYPE, content_type).header(CONTENT_LENGTH, body.len());
        response
            .header(CACHE_CONTROL, "no-store")
            .header(X_CONTENT_TYPE_OPTIONS, "nosniff")
            .body(body)
            .expect("a valid head")
    }
}

/// With a thousand targets these take milliseconds, which no stream should wait for.
async fn aside(work: impl FnOnce() -> Result<Content, Refusal> + Send + 'static) -> Result<Content, Refusal> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|_| Refusal::unavailable("stopping", "The gateway is shutting down."))?
}

fn json(value: &impl Serialize) -> Content {
    ("application/json", serde_json::to_vec(value).expect("plain data serialises"))
}

/// The body and headers are the request's own. `?path=` names its route and `?tenant=` its tenant.
fn explain(gateway: &Gateway, head: http::request::Parts, body: Vec<u8>) -> Result<Explanation, Refusal> {
    let query = url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let parameter = |name| query.into_iter().find(|(key, _)| key == name).map(|(_, value)| value);
    let route = |path: &str| {
        Route::find(&Method::POST, path).ok_or_else(|| Refusal::invalid("`path` is not an inference route."))
    };
    let mut request =
        Request::parse(route("/v1/chat/completions")?, head.headers, body.into(), parameter("tenant").map(Into::into))?;
    let by_field =
        [("prompt", "/v1/completions"), ("text", "/generate"), ("input_ids", "/generate"), ("input", "/v1/responses")];
    let guess = by_field
        .iter()
        .find(|(field, _)| request.body.get(field).is_some())
        .map_or(request.route.path, |found| found.1);
    request.route = route(parameter("path").as_deref().unwrap_or(guess))?;

    let (pool, now) = (gateway.snapshot.load().pool_for(request.model.as_deref())?.pool.clone(), clock::now());
    Ok(pool.explain(&pool.demand(request.into(), now), now))
}
