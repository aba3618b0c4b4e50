//! A worker's list of models.

use http::StatusCode;
use serde_json::Value;

use crate::engine::pages::{Page, Pages, ProbeError};
use crate::fleet::ModelCard;

pub const PATH: &str = "/v1/models";
/// Where the list is under a base URL that has another name for `/v1`.
pub const BARE_PATH: &str = "/models";

/// The names under which servers state a model's context length.
const CONTEXT_FIELDS: [&str; 5] =
    ["/max_model_len", "/context_length", "/context_window", "/max_context_length", "/meta/n_ctx"];

/// What a worker answers when it is asked for its models.
pub struct ModelList {
    pub page: Page,
    /// `None` if the page is not a list of models.
    pub cards: Option<Vec<ModelCard>>,
}

impl ModelList {
    pub async fn fetch(pages: &impl Pages) -> Result<Self, ProbeError> {
        Self::fetch_from(pages, PATH).await
    }

    pub async fn fetch_from(pages: &impl Pages, path: &str) -> Result<Self, ProbeError> {
        let page = pages.get(path).await?;
        let json = page.json();
        // Some hosted APIs give the array bare.
        let entries = json["data"].as_array().or(json.as_array());
        let card = |card: &Value| Some(ModelCard { id: card["id"].as_str()?.into(), card: card.clone() });
        Ok(Self { cards: entries.map(|entries| entries.iter().filter_map(card).collect()), page })
    }

    pub fn cards(&self) -> &[ModelCard] {
        self.cards.as_deref().unwrap_or_default()
    }

    /// Whether the server has a list, but wants a client's key or fewer questions before it shows it.
    pub fn is_withheld(&self) -> bool {
        matches!(self.page.status, StatusCode::UNAUTHORIZED | StatusCode::TOO_MANY_REQUESTS)
    }

    /// The longest context of any listed model, so that the limit rules out no request that could be served.
    pub fn context_tokens(&self) -> Option<u32> {
        let stated = |model: &ModelCard| CONTEXT_FIELDS.iter().find_map(|field| model.card.pointer(field)?.as_u64());
        self.cards().iter().filter_map(stated).max()?.try_into().ok().filter(|tokens| *tokens > 0)
    }
}
