//! Gives a request the blocks that its engine's events will speak of.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use anyhow::{Result, anyhow};
use serde_json::Value;
use tokenizers::EncodeOptions;
use tokenizers::Override::Off;
use tokio::sync::Semaphore;

use super::chain::Chain;
use super::template::Template;
use crate::config::{CacheEvents, Files};
use crate::engine;
use crate::engine::event::{ChatStyle, key};
use crate::request::route::{CHAT_BATCH, TOKENS};
use crate::request::{Kind, Prompt, Request};

/// A larger body would hold a thread for too long, and is hashed as text.
const MAX_BODY: usize = 1 << 20;

/// One thread for each core, for all pools.
static THREADS: LazyLock<Semaphore> =
    LazyLock::new(|| Semaphore::new(std::thread::available_parallelism().map_or(1, NonZero::get)));

/// With no model's folder, it reads only prompts that come as ids.
#[derive(Default)]
pub struct Tokenizer {
    vocabulary: Option<Arc<Vocabulary>>,
    template: Option<Template>,
}

struct Vocabulary {
    /// The file and when it was changed. It is slow to load, so a reload keeps it if it can.
    version: (PathBuf, SystemTime),
    encoder: tokenizers::Tokenizer,
}

impl Tokenizer {
    pub fn load(stated: &CacheEvents, files: &mut Files, running: Option<&Self>) -> Result<Self> {
        let Some(folder) = &stated.tokenizer else { return Ok(Self::default()) };
        let file = folder.join("tokenizer.json");
        let path = files.locate(&file);
        let version = (path.clone(), files.date(file)?);
        let vocabulary = match running.and_then(|running| running.vocabulary.clone()) {
            Some(kept) if kept.version == version => kept,
            _ => {
                let encoder = tokenizers::from_file(&path).map_err(|error| anyhow!("{}: {error}", path.display()))?;
                Arc::new(Vocabulary { version, encoder })
            }
        };
        Ok(Self { vocabulary: Some(vocabulary), template: Template::load(folder, files)? })
    }

    /// Sets the request's prompt if its ids can be had. If not, it is hashed as text, like that of any other pool.
    pub fn read(&self, request: &Request, models: &BTreeMap<String, Value>) {
        if is_readable(request) {
            self.hash(request, root(request, models), chat_style(models));
        }
    }

    /// Does what `read` does, off the I/O threads.
    pub async fn read_aside(self: &Arc<Self>, request: &Arc<Request>, models: &BTreeMap<String, Value>) {
        if is_readable(request) {
            let root = root(request, models);
            let style = chat_style(models);
            let tokenizer = self.clone();
            let request = request.clone();
            let permit = THREADS.acquire().await;
            let hash = move || {
                tokenizer.hash(&request, root, style);
                drop(permit);
            };
            _ = tokio::task::spawn_blocking(hash).await;
        }
    }

    fn hash(&self, request: &Request, mut chain: Chain, style: ChatStyle) {
        let Some(ids) = self.ids(request, style) else { return };
        let mut blocks = Vec::new();
        chain.extend(ids, |block| blocks.push(block));
        _ = request.prompt.set(Prompt { tokens: chain.tokens, blocks });
    }

    fn ids(&self, request: &Request, style: ChatStyle) -> Option<Vec<u32>> {
        let body = &request.body;
        if ["image_data", "video_data", "audio_data", "content_parts", "features"]
            .iter()
            .any(|media| body.get(media).is_some())
        {
            return None;
        }
        let is_chat = request.route.kind == Kind::Chat;
        let given = match request.route.kind {
            _ if request.route == TOKENS => body.get("token_ids"),
            Kind::Completion => body.get("prompt"),
            _ => body.get("input_ids"),
        };
        let text = match given.or_else(|| body.get("text").filter(|_| !is_chat)) {
            Some(prompt) if prompt.inside_array().is_some() => return serde_json::from_slice(prompt.text()).ok(),
            Some(prompt) => prompt.as_str()?,
            None => self.template.as_ref().filter(|_| is_chat)?.render(body, style)?.into(),
        };
        let mut options = EncodeOptions::default();
        (options.padding, options.truncation) = (Off, Off);
        // A template writes the special tokens itself.
        options.add_special_tokens = body.get("add_special_tokens").map_or(!is_chat, |add| add.is_true());
        let encodings = self.vocabulary.as_ref()?.encoder.encode(&*text, &options).wait().ok()?;
        Some(encodings.first()?.ids().to_vec())
    }
}

fn is_readable(request: &Request) -> bool {
    matches!(request.route.kind, Kind::Chat | Kind::Completion | Kind::Generate)
        && request.route != CHAT_BATCH
        && request.body.size() <= MAX_BODY
}

/// The style of the engine that the pool's models name as their owner.
fn chat_style(models: &BTreeMap<String, Value>) -> ChatStyle {
    engine::events::chat_style(models.values().find_map(engine::probe::owner).unwrap_or_default())
}

/// Where the prompt starts: each adapter and each salt has a cache of its own.
fn root(request: &Request, models: &BTreeMap<String, Value>) -> Chain {
    let adapter = request.model.as_deref().and_then(|model| match models.get(model) {
        Some(card) => card["parent"].is_string().then_some(model),
        // SGLang's `base:adapter`, whose events name the adapter alone.
        None => Some(model.rsplit_once(':')?.1),
    });
    let adapter = adapter.map(Into::into).or_else(|| request.string("lora_path"));
    let mut chain = Chain::default();
    for name in [adapter, request.cache_salt(), request.string("extra_key")].into_iter().flatten() {
        chain.mark(key(&*name));
    }
    chain
}
