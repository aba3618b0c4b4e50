//! The admin listener: metrics, status, explanations and the live page.

pub mod drain;
pub mod explain;
pub mod guard;
mod history;
mod live;
mod metrics;
mod page;
mod reading;
pub mod status;
pub mod story;
pub mod trainer;
pub mod trouble;
mod workers;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use http::header::{CACHE_CONTROL, CONTENT_LENGTH, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::{Method, Response, StatusCode};
use pingora::apps::http_app::ServeHttp;
use pingora::apps::{HttpServerApp, ReusedHttpStream};
use pingora::protocols::http::ServerSession;
use pingora::server::ShutdownWatch;
use serde::Serialize;

use self::explain::explain;
use self::history::{History, Sample};
use self::live::Live;
use self::trainer::Caller;
use crate::control::{Gateway, is_trainer_route};
use crate::error::Refusal;
use crate::pipeline::check_size;

pub struct Admin {
    gateway: Arc<Gateway>,
    history: Arc<History>,
}

/// Gives each exchange as long as a client's upload. Pingora's own limits start anew with each byte.
pub struct Timed(Arc<Admin>);

/// A content type and a body.
type Content = (&'static str, Vec<u8>);

impl Admin {
    pub fn timed(gateway: &Arc<Gateway>) -> Timed {
        Timed(Self { gateway: gateway.clone(), history: History::start(gateway) }.into())
    }

    async fn answer(&self, session: &mut ServerSession) -> Result<(StatusCode, Content), Refusal> {
        let (gateway, snapshot) = (self.gateway.clone(), self.gateway.snapshot.load_full());
        let history = self.history.clone();
        let head = session.req_header();
        if let Some(file) = page::file(head.uri.path()).filter(|_| head.method == Method::GET) {
            return Ok((StatusCode::OK, file));
        }
        guard::check(&head.headers, snapshot.settings.admin_token.as_deref())?;
        let content = match (&head.method, head.uri.path()) {
            (&Method::GET, "/metrics") => {
                aside(move || Ok((prometheus::TEXT_FORMAT, metrics::render(&gateway, &snapshot)))).await
            }
            (&Method::GET, "/status") => {
                aside(move || Ok(json(&history.status(&gateway, &snapshot, &Sample::take(&gateway, &snapshot))))).await
            }
            (&Method::GET, "/live") => aside(move || Ok(json(&Live::of(&gateway, &snapshot, &history)))).await,
            (&Method::GET, path) if let Some(id) = path.strip_prefix("/requests/") => {
                let id = id.to_owned();
                aside(move || Ok(json(&story::find(&gateway, &snapshot, &id)?))).await
            }
            (&Method::POST, "/explain" | "/explain/policy") => {
                let (body, head) = (self.read_body(session).await?, session.req_header().as_owned_parts());
                aside(move || Ok(json(&explain(&snapshot, head, body)?))).await
            }
            (_, path) if is_trainer_route(path) => {
                let body = self.read_body(session).await?;
                let (status, answer) = trainer::answer(&gateway, Caller::Admin, session.req_header(), &body).await?;
                return Ok((status, json(&answer)));
            }
            _ => Err(Refusal::not_found(
                "unknown_route",
                "Try GET /, GET /status, GET /metrics, GET /requests/ID or POST /explain.",
            )),
        };
        Ok((StatusCode::OK, content?))
    }

    async fn read_body(&self, session: &mut ServerSession) -> Result<Vec<u8>, Refusal> {
        let unreadable = |_| Refusal::invalid("The body could not be read.");
        if session.get_header(http::header::EXPECT).is_some() {
            session.write_continue_response().await.map_err(unreadable)?;
        }
        let mut body = Vec::new();
        while let Some(chunk) = session.read_request_body().await.map_err(unreadable)? {
            body.extend_from_slice(&chunk);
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
            Ok(answer) => answer,
            Err(refusal) => (refusal.status, ("application/json", refusal.to_json().into())),
        };
        let response =
            Response::builder().status(status).header(CONTENT_TYPE, content_type).header(CONTENT_LENGTH, body.len());
        response
            .header(CACHE_CONTROL, "no-store")
            .header(X_CONTENT_TYPE_OPTIONS, "nosniff")
            .header(CONTENT_SECURITY_POLICY, page::POLICY)
            .body(body)
            .expect("a valid head")
    }
}

#[async_trait]
impl HttpServerApp for Timed {
    async fn process_new_http(
        self: &Arc<Self>,
        session: ServerSession,
        shutdown: &ShutdownWatch,
    ) -> Option<ReusedHttpStream> {
        let timeout = 10 * self.0.gateway.snapshot.load().settings.config.timeouts.client.0;
        tokio::time::timeout(timeout, self.0.process_new_http(session, shutdown)).await.ok()?
    }
}

/// With a thousand targets these take milliseconds, which no stream should wait for.
async fn aside(work: impl FnOnce() -> Result<Content, Refusal> + Send + 'static) -> Result<Content, Refusal> {
    tokio::task::spawn_blocking(work).await.map_err(|_| Refusal::stopping())?
}

fn json(value: &impl Serialize) -> Content {
    ("application/json", serde_json::to_vec(value).expect("plain data serialises"))
}
