//! Stands in for cache events in a build without them, where no config can turn them on.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail};
use serde_json::Value;

use crate::config::{CacheEvents, Files};
use crate::engine::pages::Pages;
use crate::fleet::{Fleet, Target};
use crate::request::Request;

pub enum Tokenizer {}

impl Tokenizer {
    pub fn load(_: &CacheEvents, _: &mut Files, _: Option<&Self>) -> Result<Self> {
        bail!("this binary was built without the feature `kv-events`")
    }

    pub fn read(&self, _: &Request, _: &BTreeMap<String, Value>) {}

    pub async fn read_aside(self: &Arc<Self>, _: &Arc<Request>, _: &BTreeMap<String, Value>) {}
}

#[derive(Default)]
pub struct Subscription {}

impl Subscription {
    pub async fn renew(&mut self, _: &str, _: &Arc<Fleet>, _: &[Target], _: &CacheEvents, _: &impl Pages) {}
}
