//! The trace that the gateway records for `shunter replay`: lengths, times and hashes, and no text of a client's.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::LazyLock;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::summary::Summary;
use crate::clock::Seconds;
use crate::config::Config;
use crate::policy::Policy;
use crate::request::{Request, conversation};
use crate::scheduler::Pool;

/// These are left out even if a script reads them.
const KEY_HEADERS: [&str; 5] = ["authorization", "proxy-authorization", "x-api-key", "api-key", "cookie"];
/// A number of this many characters is a priority or a count. A longer one may be someone's id.
const MAX_NUMBER_LENGTH: usize = 4;

/// One request. The format extends Mooncake's, whose lines read as version 0.
#[derive(Default, Serialize, Deserialize)]
pub struct Recorded {
    #[serde(default)]
    pub version: u32,
    /// Milliseconds, from any start.
    pub timestamp: f64,
    pub input_length: u32,
    pub output_length: u32,
    /// Mooncake's: an id for each block of the prompt.
    #[serde(default, skip_serializing)]
    pub hash_ids: Vec<u64>,
    /// Ours: a hash for each prefix, with its length in tokens.
    #[serde(default)]
    pub prefixes: Vec<(u64, u32)>,
    pub stream: Option<bool>,
    pub session: Option<u64>,
    pub tenant: Option<String>,
    /// The fields from here on came with version 2.
    pub route: Option<String>,
    /// The name that the client asked for, or that `on_request` chose.
    pub model: Option<String>,
    /// The same for every turn of a conversation. A public name's weights go by it.
    pub conversation: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_tokens: Option<u64>,
    /// The rank that the client named.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub batch: bool,
    /// The headers and the body's fields that its pool's script names.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub fields: BTreeMap<String, Value>,
    pub served: Option<Served>,
}

/// Where and how fast a request was served. Times are from its arrival.
#[derive(Serialize, Deserialize)]
pub struct Served {
    pub pool: String,
    /// The name that the worker was asked for, under a public name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    pub worker: String,
    pub rank: i64,
    /// The URL and the rank of the prefill leg's target.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefill: Option<(String, i64)>,
    /// Whether it went to more than one worker in turn, so that its times are not the last one's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub retried: bool,
    pub sent_ms: f64,
    pub first_token_ms: Option<f64>,
    pub duration_ms: f64,
    /// By the engine's count.
    pub prompt_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
}

impl Recorded {
    pub const VERSION: u32 = 2;

    pub fn of(request: &Request, arrived: SystemTime, pool: &Pool, config: &Config) -> Self {
        let prompt = request.prompt();
        let vocabulary = Vocabulary { pool, config };
        Self {
            version: Self::VERSION,
            timestamp: arrived.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as f64 / 1e3,
            input_length: prompt.tokens,
            prefixes: prompt.blocks.iter().map(|block| (keyed_hash(block.hash), block.end)).collect(),
            stream: Some(request.stream),
            session: request.session().map(keyed_hash),
            tenant: request.tenant.as_deref().map(Into::into),
            route: Some(request.route.path.into()),
            conversation: Some(keyed_hash(conversation::key(request))),
            max_tokens: request.max_tokens().map(|limit| limit as u64),
            rank: request.rank,
            tag: request.tag.as_deref().map(Into::into),
            batch: request.is_batch,
            headers: vocabulary.headers(request),
            fields: vocabulary.fields(request),
            ..Self::default()
        }
    }

    /// Adds what is known once the request has ended.
    pub fn finish(self, summary: &Summary) -> Self {
        Self {
            // A stream that reports no usage has about a token in each chunk.
            output_length: summary.usage.output.map_or(summary.chunks.max(1), |tokens| tokens as u32),
            model: summary.model.as_deref().map(Into::into),
            served: Served::of(summary),
            ..self
        }
    }
}

impl Served {
    fn of(summary: &Summary) -> Option<Self> {
        let ms = |seconds: Seconds| (seconds * 1e4).round() / 10.0;
        let target = summary.target.as_ref()?;
        Some(Self {
            pool: summary.pool.as_deref()?.into(),
            model: summary.worker_model.as_deref().map(Into::into),
            worker: target.url.to_string(),
            rank: target.rank,
            prefill: summary.prefill.as_ref().map(|target| (target.url.to_string(), target.rank)),
            retried: summary.attempts > 1 || summary.resumes > 0,
            sent_ms: ms(summary.sent),
            first_token_ms: summary.first_token.map(ms),
            duration_ms: ms(summary.duration),
            prompt_tokens: summary.usage.prompt.filter(|_| !summary.is_usage_estimated),
            cached_tokens: summary.usage.cached,
        })
    }
}

/// The operator's own words: the strings in a pool's scripts, their parameters and its workers' labels. Only these are
/// recorded as they are. Any other value becomes a hash, by which a script can still tell requests apart.
struct Vocabulary<'a> {
    pool: &'a Pool,
    config: &'a Config,
}

impl Vocabulary<'_> {
    fn headers(&self, request: &Request) -> BTreeMap<String, String> {
        let names = self.names("header").map(str::to_lowercase).filter(|name| !KEY_HEADERS.contains(&name.as_str()));
        names.filter_map(|name| Some((name.clone(), self.mask(&request.header(&name)?)))).collect()
    }

    fn fields(&self, request: &Request) -> BTreeMap<String, Value> {
        let field = |name: &str| {
            let value = request.body.get(name)?;
            let text = value.text();
            let masked = match value.as_str() {
                Some(string) => self.mask(&string).into(),
                None if text == b"true" || text == b"false" => value.is_true().into(),
                None if text.len() <= MAX_NUMBER_LENGTH => {
                    serde_json::from_slice(text).ok().filter(Value::is_number)?
                }
                None => keyed_hash(text).into(),
            };
            Some((name.into(), masked))
        };
        self.names("field").filter(|name| !request.route.prompt.contains(name)).filter_map(field).collect()
    }

    /// The names that a script may pass to `function`, whether it spells them out or has them from a parameter.
    fn names(&self, function: &str) -> impl Iterator<Item = &str> {
        let call = format!(".{function}(");
        let is_called = self.policies().any(|policy| policy.text.contains(&call));
        let indirect = self.strings().chain(self.params().filter_map(Value::as_str)).take_while(move |_| is_called);
        self.policies().flat_map(move |policy| policy.literals(function)).chain(indirect)
    }

    fn policies(&self) -> impl Iterator<Item = &Policy> {
        let own = &*self.pool.policy;
        [own].into_iter().chain(own.candidate.as_ref().map(|candidate| &*candidate.policy))
    }

    fn strings(&self) -> impl Iterator<Item = &str> {
        self.policies().flat_map(|policy| policy.text.split('"').skip(1).step_by(2))
    }

    fn params(&self) -> impl Iterator<Item = &Value> {
        let stated = self.config.pools.get(&*self.pool.name).into_iter();
        stated.flat_map(|pool| pool.params.values().chain(pool.candidate.iter().flat_map(|it| it.params.values())))
    }

    fn mask(&self, word: &str) -> String {
        let is_number = word.len() <= MAX_NUMBER_LENGTH && word.parse::<f64>().is_ok();
        let mut labels = self.pool.workers.iter().flat_map(|worker| worker.config.labels.values());
        // The keys of a map need no quotes.
        let mut identifiers =
            self.policies().flat_map(|policy| policy.text.split(|c: char| !c.is_alphanumeric() && c != '_'));
        let is_known = is_number
            || identifiers.any(|identifier| identifier == word)
            || self.strings().any(|string| string == word)
            || self.params().any(|value| mentions(value, word))
            || labels.any(|label| label == word);
        if is_known { word.into() } else { format!("#{:x}", keyed_hash(word)) }
    }
}

fn mentions(value: &Value, word: &str) -> bool {
    match value {
        Value::Array(items) => items.iter().any(|item| mentions(item, word)),
        Value::Object(entries) => entries.iter().any(|(key, value)| key == word || mentions(value, word)),
        _ => value == word,
    }
}

/// The key is a secret of this process, so a guess at a prompt cannot be checked against the hash. It has 53 bits, which
/// survive tools that read numbers as floats.
fn keyed_hash(value: impl Hash) -> u64 {
    static SECRET: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    SECRET.hash_one(value) >> 11
}
