//! A cache event and its publisher. SGLang's and vLLM's differ only in fields that one or the other leaves out.

use serde::de::{Error, IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use twox_hash::XxHash3_64;

/// Where one rank publishes its events.
#[derive(Clone, Deserialize)]
pub struct EventSource {
    pub endpoint: String,
    pub replay_endpoint: Option<String>,
    #[serde(default)]
    pub topic: String,
}

impl EventSource {
    /// Both engines add a rank's number to the ports that they were given.
    pub fn of_rank(rank: u32, host: &str, port: u16, replay_port: Option<u16>) -> Option<Self> {
        let endpoint = |base: u16| Some(format!("tcp://{host}:{}", base.checked_add(rank.try_into().ok()?)?));
        Some(Self { endpoint: endpoint(port)?, replay_endpoint: replay_port.and_then(endpoint), topic: String::new() })
    }
}

/// How an engine changes a chat's messages before it renders them.
#[derive(Clone, Copy)]
pub struct ChatStyle {
    /// What stands between two parts of text, for a template that takes one string.
    pub part_separator: &'static str,
    /// Whether a last message of the assistant's becomes the user's, unless the request continues it.
    pub last_assistant_is_user: bool,
    /// Whether the developer's messages become the system's, for a template that lacks the role.
    pub developer_is_system: bool,
}

/// The number that stands for a name, such as an adapter's or a salt, in events and in prompts alike.
pub fn key(name: impl AsRef<[u8]>) -> u64 {
    XxHash3_64::oneshot(name.as_ref())
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct CacheEvent {
    #[serde(rename = "type")]
    pub kind: EventKind,
    pub block_hashes: Vec<Number>,
    pub parent_block_hash: Option<Number>,
    pub token_ids: Vec<Number>,
    pub block_size: usize,
    pub lora_name: Option<Number>,
    /// Older releases give only this number for an adapter.
    lora_id: Option<Number>,
    cache_salt: Option<Number>,
    metadata: Option<Metadata>,
    /// For each block: the adapter, if there is one, then its media and the salt.
    pub extra_keys: Option<Vec<Option<Vec<Number>>>>,
    /// A hybrid model has a cache for each kind of layer.
    pub group_idx: Option<u64>,
    medium: Option<String>,
    locality: Option<String>,
    ownership: Option<IgnoredAny>,
}

/// Where SGLang's arrays carry the salt.
#[derive(Deserialize)]
struct Metadata {
    cache_salt: Option<Number>,
}

#[derive(Default, Deserialize)]
#[serde(field_identifier)]
pub enum EventKind {
    BlockStored,
    BlockRemoved,
    AllBlocksCleared,
    #[default]
    #[serde(other)]
    Unknown,
}

impl CacheEvent {
    /// The keys that set a prompt's cache apart from its first token on. An adapter with no name matches no request,
    /// but its blocks must not pass for the base model's.
    pub fn namespace(&self) -> impl Iterator<Item = u64> {
        let adapter = self.lora_name.or(self.lora_id);
        let salt = self.cache_salt.or_else(|| self.metadata.as_ref()?.cache_salt);
        [adapter, salt].into_iter().flatten().map(|key| key.0)
    }

    /// Numbers the memories that are the rank's own and fast enough to count as a hit.
    pub fn tier(&self) -> Option<usize> {
        match self.medium.as_deref() {
            _ if self.ownership.is_some() || self.locality.as_deref() == Some("REMOTE") => None,
            None | Some("GPU") => Some(0),
            Some("CPU" | "CPU_PINNED") => Some(1),
            Some(_) => None,
        }
    }

    /// Whether blocks that are already known are held once more, rather than announced again. vLLM, which alone names
    /// groups, keeps a block that two requests computed twice, and removes each apart. It announces reuse from the root.
    pub fn stores_copies(&self) -> bool {
        self.group_idx.is_some() && self.parent_block_hash.is_some() && self.tier() == Some(0)
    }
}

/// An integer's bits, the `key` of a string or of bytes, or a tuple's first item. That covers each spelling of
/// a hash, a token and a key.
#[derive(Clone, Copy)]
pub struct Number(pub u64);

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(NumberVisitor).map(Self)
    }
}

struct NumberVisitor;

impl<'de> Visitor<'de> for NumberVisitor {
    type Value = u64;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a hash, a token or a key")
    }

    fn visit_u64<E>(self, value: u64) -> Result<u64, E> {
        Ok(value)
    }

    fn visit_i64<E>(self, value: i64) -> Result<u64, E> {
        Ok(value.cast_unsigned())
    }

    fn visit_str<E>(self, value: &str) -> Result<u64, E> {
        Ok(key(value))
    }

    fn visit_bytes<E>(self, value: &[u8]) -> Result<u64, E> {
        Ok(key(value))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<u64, A::Error> {
        let Number(first) = items.next_element()?.ok_or_else(|| A::Error::invalid_length(0, &self))?;
        while items.next_element::<IgnoredAny>()?.is_some() {}
        Ok(first)
    }
}
