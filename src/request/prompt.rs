//! A prompt reduced to what routing needs: an estimate of its tokens and a hash for each of its prefixes.
//!
//! Only the content is hashed, so white space, escapes and the two ways to write a message's text make no difference.

use twox_hash::XxHash3_64;

use super::agents;
use super::route::Route;
use crate::json::{self, Object, Token};

pub const BYTES_PER_TOKEN: usize = 4;
/// An image costs the engine about a thousand tokens, however long its base64 is.
const MEDIA_BYTES: usize = 1024 * BYTES_PER_TOKEN;
/// A run of base64 this long is no word, number or identifier.
const SAMPLE_BYTES: usize = 256;
/// Ids and escaped text are converted this much at a time, so that hashing never holds a copy of a body.
const BATCH_BYTES: usize = 32 << 10;
/// Prompts that differ in one of these share no cache.
pub(super) const NAMESPACE: [&str; 4] = ["model", "lora_path", "cache_salt", "extra_key"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prompt {
    pub tokens: u32,
    pub blocks: Vec<Block>,
}

/// A prefix of the prompt.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Block {
    pub hash: u64,
    /// The prefix's length in tokens.
    pub end: u32,
}

impl Prompt {
    pub fn of(route: &Route, body: &Object) -> Self {
        Self::salted(route, body, None)
    }

    /// A `salt` stands in for the body's `cache_salt`.
    pub fn salted(route: &Route, body: &Object, salt: Option<&str>) -> Self {
        let namespace = NAMESPACE.iter().fold(0, |hash, key| {
            if let Some(salt) = salt.filter(|_| *key == "cache_salt") {
                return chain(hash, salt.as_bytes());
            }
            let value =
                body.get(key).map(|value| value.as_str().unwrap_or_else(|| String::from_utf8_lossy(value.text())));
            chain(hash, value.unwrap_or_default().as_bytes())
        });
        let mut hasher = PromptHasher::new(namespace);
        for (name, value) in route.prompt.iter().filter_map(|name| Some((name, body.get(name)?))) {
            let edited = (*name == "system").then(|| agents::system_without_billing(body)).flatten();
            hasher.push_field(body, name, edited.as_deref().unwrap_or(value.text()));
        }
        hasher.finish()
    }
}

/// Cuts a stream of bytes into blocks: small at first, so that short chats match, then larger, so that a long
/// context takes few entries in the index.
pub struct PromptHasher {
    blocks: Vec<Block>,
    hash: u64,
    hashed: usize,
    partial: Vec<u8>,
}

impl PromptHasher {
    pub fn new(namespace: u64) -> Self {
        Self { blocks: Vec::with_capacity(32), hash: namespace, hashed: 0, partial: Vec::with_capacity(1024) }
    }

    pub fn push(&mut self, mut bytes: &[u8]) {
        loop {
            let size = 1 << (self.hashed / 4).clamp(64, 1024).ilog2();
            let Some((head, rest)) = bytes.split_at_checked(size - self.partial.len()) else {
                return self.partial.extend_from_slice(bytes);
            };
            if self.partial.is_empty() {
                self.hash = chain(self.hash, head);
            } else {
                self.partial.extend_from_slice(head);
                self.hash = chain(self.hash, &self.partial);
                self.partial.clear();
            }
            self.hashed += size;
            self.blocks.push(Block { hash: self.hash, end: (self.hashed / BYTES_PER_TOKEN) as u32 });
            bytes = rest;
        }
    }

    pub fn finish(self) -> Prompt {
        Prompt { tokens: (self.hashed + self.partial.len()).div_ceil(BYTES_PER_TOKEN) as u32, blocks: self.blocks }
    }

    fn push_field(&mut self, body: &Object, name: &str, text: &[u8]) {
        // A tool's schema is rendered into the prompt whole; of a message, only what it says.
        let whole = name == "tools";
        let (mut key, mut scratch) = (name.as_bytes(), Vec::new());
        // The depth of the key whose value is being left out.
        let mut note_depth = None;
        let visit = |token, span: std::ops::Range<usize>, depth| {
            if note_depth.is_some_and(|note| depth > note || (depth == note && token != Token::Key)) {
                return;
            }
            note_depth = None;
            match token {
                Token::Key if agents::is_note(name, &text[span.start + 1..span.end - 1], depth) => {
                    note_depth = Some(depth)
                }
                Token::Key if !whole => key = &text[span.start + 1..span.end - 1],
                Token::String { .. } if matches!(key, b"role" | b"type" | b"ttl") => {}
                Token::String { .. } | Token::Key => {
                    let is_usual = token != (Token::String { usual: false });
                    self.push_string(key, &text[span.start + 1..span.end - 1], is_usual, &mut scratch);
                }
                Token::Literal if !text[span.start].is_ascii_digit() => {}
                Token::Literal | Token::Integers => {
                    let mut list = &text[span];
                    while !list.is_empty() {
                        scratch.clear();
                        list = token_ids(list, &mut scratch);
                        self.push(&scratch);
                    }
                }
                Token::Open | Token::Close => {}
            }
        };
        body.walk(text, visit);
    }

    fn push_string(&mut self, key: &[u8], mut inside: &[u8], is_usual: bool, scratch: &mut Vec<u8>) {
        if self.hashed + self.partial.len() > 0 {
            self.push(&[0; BYTES_PER_TOKEN]);
        }
        if inside.len() > MEDIA_BYTES && is_media(key, inside) {
            self.push(&XxHash3_64::oneshot(inside).to_le_bytes().repeat(MEDIA_BYTES / 8));
        } else if is_usual {
            self.push(inside);
        } else {
            while !inside.is_empty() {
                let (batch, rest) = json::split_between_escapes(inside, BATCH_BYTES);
                self.push(json::respell(batch, scratch));
                inside = rest;
            }
        }
    }
}

/// Whether a long string is an encoded image, tensor or the like, rather than text that the model reads.
fn is_media(key: &[u8], inside: &[u8]) -> bool {
    const TEXT_KEYS: [&str; 20] = [
        "content",
        "text",
        "texts",
        "prompt",
        "input",
        "messages",
        "system",
        "instructions",
        "query",
        "queries",
        "documents",
        "items",
        "text_1",
        "text_2",
        "data_1",
        "data_2",
        "arguments",
        "output",
        "thinking",
        "tools",
    ];
    !TEXT_KEYS.iter().any(|text| text.as_bytes() == key)
        && (key.ends_with(b"data") || inside.starts_with(b"data:") || is_base64(&inside[..SAMPLE_BYTES]))
}

/// Looks at a few places of a large body, which costs far less than reading its prompt.
pub(super) fn seems_to_hold_media(body: &[u8]) -> bool {
    const PLACES: usize = 8;
    body.len() > 16 * MEDIA_BYTES
        && (1..PLACES).any(|place| is_base64(&body[place * body.len() / PLACES..][..SAMPLE_BYTES]))
}

/// In either alphabet, and with the backslash that some encoders put before a slash. A `\u` escape is text.
fn is_base64(sample: &[u8]) -> bool {
    sample.iter().all(|byte| byte.is_ascii_alphanumeric() || b"+/=-_\\".contains(byte))
        && memchr::memmem::find(sample, b"\\u").is_none()
}

/// Appends four bytes for each number in a list, so that an id counts as one token. Gives what one batch leaves over.
fn token_ids<'a>(mut list: &'a [u8], out: &mut Vec<u8>) -> &'a [u8] {
    while !list.is_empty() && out.len() < BATCH_BYTES {
        let (id, length) = list.first_chunk().and_then(short_id).unwrap_or_else(|| {
            let number = list.split(|byte| *byte == b',').next().unwrap_or_default();
            (number.iter().fold(0u32, |id, digit| id.wrapping_mul(10).wrapping_add((digit & 0xf).into())), number.len())
        });
        out.extend_from_slice(&id.to_le_bytes());
        list = list.get(length + 1..).unwrap_or_default();
    }
    list
}

/// The number before a comma among these bytes, and its length, with no branch on that length to mispredict.
/// A space counts as a leading zero.
fn short_id(bytes: &[u8; 8]) -> Option<(u32, usize)> {
    const EACH: u64 = u64::MAX / 0xff;
    let word = u64::from_le_bytes(*bytes);
    let commas = word ^ (EACH * u64::from(b','));
    let length = (commas.wrapping_sub(EACH) & !commas & (EACH << 7)).trailing_zeros() / 8;
    let digits = (word & (EACH * 0xf)).checked_shl(64 - 8 * length).filter(|_| length < 8)?;
    // Neighbours merge into numbers of two digits, then four, then eight.
    let pairs = (digits * 10 + (digits >> 8)) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs * 100 + (pairs >> 16)) & 0x0000_ffff_0000_ffff;
    Some(((fours as u32) * 10_000 + (fours >> 32) as u32, length as usize))
}

fn chain(parent: u64, block: &[u8]) -> u64 {
    mix(parent.rotate_left(17) ^ XxHash3_64::oneshot(block))
}

/// Spreads each bit of `value` over the result, alike in every process and release.
pub fn mix(value: u64) -> u64 {
    let value = (value ^ (value >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93);
    let value = (value ^ (value >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93);
    value ^ (value >> 32)
}
