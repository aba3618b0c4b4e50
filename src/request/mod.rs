//! What a client asked for, read from one scan of the body.

pub mod agents;
pub mod conversation;
mod edit;
mod prompt;
pub mod route;
pub mod salt;
mod session;

use std::borrow::Cow;
use std::num::IntErrorKind;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use http::HeaderMap;

pub use prompt::{BYTES_PER_TOKEN, Block, Prompt, PromptHasher, mix};
pub use route::{Kind, Route};

use crate::error::Refusal;
use crate::json::{Object, Value};

pub const RANK_HEADER: &str = "x-data-parallel-rank";

pub struct Request {
    pub route: &'static Route,
    pub headers: HeaderMap,
    /// Empty on a route that has no JSON body.
    pub body: Object,
    pub tenant: Option<Arc<str>>,
    /// The `cache_salt` that keeps it apart from other tenants' requests.
    pub tenant_salt: Option<Arc<str>>,
    /// Whether some other tenant has another salt, so that the request must not be served without its own.
    pub needs_salt: bool,
    pub model: Option<String>,
    /// The data-parallel rank that the client named.
    pub rank: Option<i64>,
    pub stream: bool,
    /// The number of prompts, if they come as a list. A flat list of token ids is one prompt.
    pub batch_size: Option<usize>,
    pub sampling: Sampling,
    /// What `on_request` has tagged it with.
    pub tag: Option<Arc<str>>,
    /// Whether `on_request` has marked it as batch traffic, which waits behind its tenant's other requests.
    pub is_batch: bool,
    /// Hashed on first use, unless the caller knows better and has set it.
    pub prompt: OnceLock<Prompt>,
}

/// The largest values in `sampling_params`, which a batch may give for each prompt.
#[derive(Default)]
pub struct Sampling {
    n: Option<f64>,
    max_new_tokens: Option<f64>,
    pub has_custom_params: bool,
}

impl Request {
    pub fn parse(
        route: &'static Route,
        headers: HeaderMap,
        body: Bytes,
        tenant: Option<Arc<str>>,
    ) -> Result<Self, Refusal> {
        let body = Object::parse(body)
            .map_err(|error| Refusal::invalid(format!("The request body is not a valid JSON object: {error}.")))?;
        Self::new(route, headers, body, tenant)
    }

    pub fn new(
        route: &'static Route,
        headers: HeaderMap,
        body: Object,
        tenant: Option<Arc<str>>,
    ) -> Result<Self, Refusal> {
        let model = named_model(&body)?;
        let (rank, stream) = (named_rank(&headers, &body)?, body.get("stream").is_some_and(Value::is_true));
        let (batch_size, sampling) = (batch_size(route, &body), Sampling::of(route, &body));
        Ok(Self {
            route,
            headers,
            body,
            tenant,
            tenant_salt: None,
            needs_salt: false,
            model,
            rank,
            stream,
            batch_size,
            sampling,
            tag: None,
            is_batch: false,
            prompt: OnceLock::new(),
        })
    }

    /// Puts the request in the namespace of its tenant's salt, where a salt of the client's own still sets it apart.
    /// It must come before the prompt is hashed.
    pub fn isolate(&mut self, salt: &Arc<str>) {
        let own = self.body.get("cache_salt").filter(|own| own.text() != b"\"\"");
        self.tenant_salt = Some(match own.map(|own| (own.as_str(), own.text())) {
            Some((Some(text), _)) => salt::derive(salt, text.as_bytes()),
            Some((None, list)) => salt::derive(salt, list),
            None => salt.clone(),
        });
    }

    pub fn prompt(&self) -> &Prompt {
        self.prompt.get_or_init(|| Prompt::salted(self.route, &self.body, self.tenant_salt.as_deref()))
    }

    /// The prompt's tokens, judged by the body's size unless something has read the prompt or it seems to hold media.
    pub fn rough_tokens(&self) -> u32 {
        match self.prompt.get() {
            Some(prompt) => prompt.tokens,
            None if prompt::seems_to_hold_media(self.body.original()) => self.prompt().tokens,
            None => (self.body.size() / BYTES_PER_TOKEN) as u32,
        }
    }

    pub fn header(&self, name: &str) -> Option<Cow<'_, str>> {
        Some(String::from_utf8_lossy(self.headers.get(name)?.as_bytes()))
    }

    pub fn string(&self, field: &str) -> Option<Cow<'_, str>> {
        self.body.get(field)?.as_str()
    }

    /// The `cache_salt` that the engine will see.
    pub fn cache_salt(&self) -> Option<Cow<'_, str>> {
        self.tenant_salt.as_deref().map(Cow::Borrowed).or_else(|| self.string("cache_salt"))
    }

    pub fn max_tokens(&self) -> Option<f64> {
        let limits = ["max_completion_tokens", "max_tokens", "max_output_tokens"];
        limits.iter().find_map(|key| self.body.get(key)?.as_number()).or(self.sampling.max_new_tokens)
    }

    /// The answers that each prompt gets.
    pub fn samples(&self) -> f64 {
        let counts = ["n", "best_of"].map(|key| self.body.get(key)?.as_number());
        counts.into_iter().chain([self.sampling.n]).flatten().fold(1.0, f64::max)
    }

    /// Whether each prompt gets more than one answer.
    pub fn samples_several(&self) -> bool {
        self.samples() > 1.0 || self.body.get("use_beam_search").is_some_and(Value::is_true)
    }
}

impl Sampling {
    fn of(route: &Route, body: &Object) -> Self {
        let mut found = Self::default();
        let Some(all) = route.has_sampling_params().then(|| body.get("sampling_params")).flatten() else {
            return found;
        };
        all.for_each_item(|params| {
            params.for_each_field(|name, value| {
                let largest = match name {
                    "n" | "beam_width" => &mut found.n,
                    "max_new_tokens" | "max_tokens" => &mut found.max_new_tokens,
                    _ => return found.has_custom_params |= name == "custom_params" && value.text() != b"null",
                };
                *largest = value.as_number().into_iter().chain(*largest).reduce(f64::max);
            })
        });
        found
    }
}

fn named_model(body: &Object) -> Result<Option<String>, Refusal> {
    let Some(model) = body.get("model") else { return Ok(None) };
    let model = model.as_str().ok_or_else(|| Refusal::invalid("`model` must be a string."))?;
    Ok(Some(model.into_owned()).filter(|model| !model.is_empty()))
}

fn batch_size(route: &Route, body: &Object) -> Option<usize> {
    let fields: &[&str] = match route.kind {
        _ if route == route::CHAT_BATCH => &["messages"],
        Kind::Completion => &["prompt"],
        Kind::Generate => &["text", "input_ids"],
        _ => return None,
    };
    let is_batch = |value: &Value| value.inside_array().is_some_and(|first| b"\"[".contains(&first.text()[0]));
    let embeddings =
        || body.get("input_embeds").filter(|list| list.inside_array().is_some_and(|inner| is_batch(&inner)));
    let mut size = 0;
    fields.iter().filter_map(|key| body.get(key)).find(is_batch).or_else(embeddings)?.for_each_item(|_| size += 1);
    Some(size)
}

fn named_rank(headers: &HeaderMap, body: &Object) -> Result<Option<i64>, Refusal> {
    let header = headers.get(RANK_HEADER).map(|value| ("X-Data-Parallel-Rank", value.as_bytes()));
    let field = |key| Some((key, body.get(key)?.text()));
    let Some((name, text)) = header.or_else(|| field("routed_dp_rank")).or_else(|| field("data_parallel_rank")) else {
        return Ok(None);
    };
    match String::from_utf8_lossy(text).trim().parse::<i64>() {
        Ok(rank) => Ok(Some(rank)),
        Err(error) if matches!(error.kind(), IntErrorKind::PosOverflow | IntErrorKind::NegOverflow) => {
            Err(Refusal::invalid(format!("`{name}` is out of range.")))
        }
        Err(_) => Err(Refusal::invalid(format!("`{name}` must be an integer."))),
    }
}
