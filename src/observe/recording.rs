//! The trace that the gateway records for `shunter replay`: lengths and hashes, and no text.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::request::Request;

/// One request. The format extends Mooncake's, whose lines read as version 0.
#[derive(Serialize, Deserialize)]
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
}

impl Recorded {
    pub const VERSION: u32 = 1;

    /// Its hashes are keyed by a secret of this process, so a guess at a prompt cannot be checked against them.
    pub fn of(request: &Request, arrived: SystemTime) -> Self {
        static SECRET: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        // Short enough to survive tools that read numbers as floats.
        let shorten = |hash: u64| hash >> 11;
        let prompt = request.prompt();
        Self {
            version: Self::VERSION,
            timestamp: arrived.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as f64 / 1e3,
            input_length: prompt.tokens,
            output_length: 1,
            hash_ids: Vec::new(),
            prefixes: prompt.blocks.iter().map(|block| (shorten(SECRET.hash_one(block.hash)), block.end)).collect(),
            stream: Some(request.stream),
            session: request.session().map(|session| shorten(SECRET.hash_one(session))),
            tenant: request.tenant.as_deref().map(Into::into),
        }
    }
}
