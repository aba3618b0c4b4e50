//! The routes that are forwarded. A path must match byte for byte, so no spelling reaches any other.

use http::Method;

#[derive(Debug, PartialEq)]
pub struct Route {
    pub path: &'static str,
    pub kind: Kind,
    /// The fields that make up the prompt, in the order in which the engine reads them.
    pub prompt: &'static [&'static str],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Chat,
    Completion,
    /// SGLang's own `/generate`.
    Generate,
    Responses,
    /// Anthropic's messages.
    Messages,
    /// Runs the model over the prompt once: embeddings, scores.
    Pooling,
    /// Does not run the model.
    Utility,
}

const ANTHROPIC: &[&str] = &["tools", "system", "messages"];
const RERANK: &[&str] = &["query", "documents"];
const SCORE: &[&str] = &["query", "queries", "text_1", "data_1", "items", "documents", "text_2", "data_2"];
const TOKENIZE: &[&str] = &["tools", "messages", "prompt"];
const POOLING: &[&str] = &["text", "input_ids", "input", "messages"];

const fn route(path: &'static str, kind: Kind, prompt: &'static [&'static str]) -> Route {
    Route { path, kind, prompt }
}

static POSTED: [Route; 23] = [
    route("/v1/chat/completions", Kind::Chat, &["tools", "messages"]),
    route("/v1/chat/completions/batch", Kind::Chat, &["messages"]),
    route("/inference/v1/generate", Kind::Completion, &["content_parts", "token_ids"]),
    route("/v1/completions", Kind::Completion, &["prompt"]),
    route("/generate", Kind::Generate, &["image_data", "video_data", "audio_data", "text", "input_ids"]),
    route("/v1/responses", Kind::Responses, &["tools", "instructions", "input"]),
    route("/v1/messages", Kind::Messages, ANTHROPIC),
    route("/v1/messages/count_tokens", Kind::Utility, ANTHROPIC),
    route("/v1/embeddings", Kind::Pooling, &["input", "messages"]),
    route("/v2/embed", Kind::Pooling, &["texts", "images", "inputs"]),
    route("/v1/rerank", Kind::Pooling, RERANK),
    route("/v2/rerank", Kind::Pooling, RERANK),
    route("/rerank", Kind::Pooling, RERANK),
    route("/v1/score", Kind::Pooling, SCORE),
    route("/score", Kind::Pooling, SCORE),
    route("/v1/classify", Kind::Pooling, POOLING),
    route("/classify", Kind::Pooling, POOLING),
    route("/encode", Kind::Pooling, POOLING),
    route("/pooling", Kind::Pooling, POOLING),
    route("/tokenize", Kind::Utility, TOKENIZE),
    route("/v1/tokenize", Kind::Utility, TOKENIZE),
    route("/detokenize", Kind::Utility, &["tokens"]),
    route("/v1/detokenize", Kind::Utility, &["tokens"]),
];

/// SGLang's own client asks for these. `/server_info` is left out, as it shows the engine's key.
static FETCHED: [Route; 2] = [route("/get_model_info", Kind::Utility, &[]), route("/model_info", Kind::Utility, &[])];

pub static CHAT: &Route = &POSTED[0];
/// vLLM's route for several chats at once.
pub static CHAT_BATCH: &Route = &POSTED[1];
/// vLLM's route from token ids to token ids.
pub static TOKENS: &Route = &POSTED[2];
/// Fetches or cancels a response that a worker has stored.
pub static STORED_RESPONSE: Route = route("/v1/responses/{id}", Kind::Utility, &[]);
/// Stands for each route that a pool's `passthrough` names.
pub static PASSTHROUGH: Route = route("passthrough", Kind::Utility, &[]);

impl Route {
    pub fn find(method: &Method, path: &str) -> Option<&'static Self> {
        let routes: &[Self] = match *method {
            Method::POST => &POSTED,
            Method::GET => &FETCHED,
            _ => &[],
        };
        let listed = routes.iter().find(|route| route.path == path);
        listed.or_else(|| stored_response_id(method, path).map(|_| &STORED_RESPONSE))
    }

    /// Whether it only fetches a worker's description of itself.
    pub fn is_page(&self) -> bool {
        self.prompt.is_empty() && FETCHED.contains(self)
    }

    /// Whether its limits and other settings lie within `sampling_params`.
    pub fn has_sampling_params(&self) -> bool {
        self.kind == Kind::Generate || self == TOKENS
    }

    /// Only these routes can be pinned to a rank, or split into prefill and decode.
    pub fn generates(&self) -> bool {
        !matches!(self.kind, Kind::Pooling | Kind::Utility)
    }
}

pub fn stored_response_id<'a>(method: &Method, path: &'a str) -> Option<&'a str> {
    let rest = path.strip_prefix("/v1/responses/")?;
    let id = match *method {
        Method::GET => rest,
        Method::POST => rest.strip_suffix("/cancel")?,
        _ => return None,
    };
    is_response_id(id).then_some(id)
}

/// Such an id is safe within a path.
pub fn is_response_id(id: &str) -> bool {
    (1..=256).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}
