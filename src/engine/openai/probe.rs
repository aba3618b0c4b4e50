//! How a compatible server is told from whatever else may answer at an address.

use http::StatusCode;

use super::models::{self, ModelList};
use crate::engine::pages::{HealthRoute, Pages, ProbeError};

/// Routes that take only `POST`, of which a server of generations or embeddings has at least one.
const INFERENCE_PATHS: [&str; 3] = ["/v1/chat/completions", "/v1/completions", "/v1/embeddings"];

pub fn health_paths(list: &ModelList) -> &'static [&'static str] {
    // A server that hides its models may be SGLang, whose `/health` generates a token.
    if list.cards().is_empty() { &["/ready", "/health"] } else { &["/health"] }
}

/// Chooses the route to check, and fails if nothing shows that this is an LLM server. `health` is the worker's own
/// health route, and `has_listed` is whether a server at this address has ever listed models.
pub async fn confirm(
    pages: &impl Pages,
    list: &ModelList,
    health: Option<HealthRoute>,
    has_listed: bool,
) -> Result<HealthRoute, ProbeError> {
    let status = list.page.status;
    if list.cards.is_some() || list.is_withheld() {
        return Ok(health.unwrap_or(HealthRoute { path: models::PATH, status }));
    }
    // Any web service may have a health route. That counts only where nothing else speaks against the server: it does
    // not answer every path alike, and it has not replaced one that listed its models.
    if let Some(health) = health
        && !status.is_success()
        && !has_listed
    {
        return Ok(health);
    }
    for path in INFERENCE_PATHS {
        let page = pages.get(path).await?;
        let takes_post_here = page.status == StatusCode::METHOD_NOT_ALLOWED && page.status != status;
        let takes_no_get = page.status == StatusCode::NOT_IMPLEMENTED;
        if takes_post_here || takes_no_get {
            return Ok(health.unwrap_or(HealthRoute { path, status: page.status }));
        }
    }
    let answer = if status.is_success() { "something other than a list of models".into() } else { status.to_string() };
    Err(ProbeError::WrongServer(format!("{} answered {answer}", models::PATH)))
}
