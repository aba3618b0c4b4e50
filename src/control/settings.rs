//! A config with everything that it names read, compiled and tried.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use rustls::sign::CertifiedKey;

use super::tenants::{self, Tenant};
use super::tls;
use crate::config::{Config, ConfigError, Files, Kubernetes, Secret};
use crate::events::Tokenizer;
use crate::observe::Destinations;
use crate::policy::{Hook, HookOutcome, Policy};
use crate::replicas::Store;
use crate::request::Request;
use crate::scheduler::Pool;
use crate::upstream::Authorities;

pub const ADMIN_TOKEN_VARIABLE: &str = "SHUNTER_ADMIN_TOKEN";

pub struct Settings {
    pub config: Config,
    pub policies: BTreeMap<String, Arc<Policy>>,
    pub hook: Option<Arc<Hook>>,
    /// By pool.
    pub worker_keys: BTreeMap<String, Arc<str>>,
    /// By pool.
    pub admin_keys: BTreeMap<String, String>,
    /// By pool, for those with `cache_events`.
    pub tokenizers: BTreeMap<String, Arc<Tokenizer>>,
    /// By key.
    pub tenants: HashMap<String, Arc<Tenant>>,
    pub admin_token: Option<String>,
    pub certificate: Option<Arc<CertifiedKey>>,
    pub worker_ca: Option<Authorities>,
    pub destinations: Option<Arc<Destinations>>,
    pub store: Option<Store>,
    /// The file's `[kubernetes]`, with its paths resolved.
    pub cluster: Kubernetes,
    /// The file's `[server]` differs from the one in force.
    pub needs_restart: bool,
}

impl Settings {
    /// For a pool that follows cache events and whose script reads prompts.
    pub fn tokenizer(&self, pool: &Pool) -> Option<&Arc<Tokenizer>> {
        self.tokenizers.get(&*pool.name).filter(|_| pool.policy.reads_prompt)
    }

    /// Runs `on_request`, if there is one. `path` is the client's, where the route stands for many.
    pub fn run_hook(&self, request: Request, path: Option<String>) -> HookOutcome {
        self.with_hook(request, |hook, request| hook.run(request, path))
    }

    /// The same, with what the hook did in words.
    pub fn explain_hook(&self, request: Request) -> HookOutcome {
        self.with_hook(request, Hook::explain)
    }

    fn with_hook(&self, request: Request, run: impl FnOnce(&Hook, Request) -> HookOutcome) -> HookOutcome {
        let Some(hook) = &self.hook else { return HookOutcome { request, result: Ok(()), steps: Vec::new() } };
        let mut outcome = run(hook, request);
        // A tokenizer reads only a prompt that has no hashes yet.
        if !self.tokenizers.is_empty() {
            outcome.request.prompt.take();
        }
        outcome
    }

    /// Reads the keys, certificates and tokenizers that the config names.
    pub(super) fn new(
        config: Config,
        policies: BTreeMap<String, Arc<Policy>>,
        hook: Option<Arc<Hook>>,
        needs_restart: bool,
        files: &mut Files,
        running: Option<&Self>,
    ) -> Result<Self, ConfigError> {
        let (mut worker_keys, mut tokenizers) = (BTreeMap::new(), BTreeMap::new());
        let mut admin_keys = BTreeMap::new();
        for (name, pool) in &config.pools {
            if let Some(secret) = &pool.admin_key {
                let key = secret.read_one(files).map_err(ConfigError::at(&["pools", name, "admin_key"]))?;
                admin_keys.insert(name.clone(), key);
            }
            if let Some(secret) = &pool.api_key {
                let key = secret.read_one(files).map_err(ConfigError::at(&["pools", name, "api_key"]))?;
                worker_keys.insert(name.clone(), key.into());
            }
            if let Some(stated) = &pool.cache_events {
                let running = running.and_then(|running| running.tokenizers.get(name)).map(Arc::as_ref);
                let tokenizer = Tokenizer::load(stated, files, running).map_err(ConfigError::at(&[
                    "pools",
                    name,
                    "cache_events",
                ]))?;
                tokenizers.insert(name.clone(), tokenizer.into());
            }
        }
        let certificate = config.server.tls.as_ref().map(|stated| tls::certificate(stated, files));
        let worker_ca = config.server.worker_ca.as_ref().map(|path| tls::authorities(path, files));
        let worker_ca = worker_ca.transpose().map_err(ConfigError::at(&["server", "worker_ca"]))?;
        let store = config.replicas.as_ref().map(|replicas| Store::read(replicas, files));
        Ok(Self {
            admin_token: admin_token(&config, files)?,
            certificate: certificate.transpose().map_err(ConfigError::at(&["server", "tls"]))?,
            store: store.transpose().map_err(ConfigError::at(&["replicas", "store"]))?,
            tenants: tenants::by_key(&config, files, running.map(|running| &running.tenants))?,
            destinations: Destinations::new(&config.telemetry, files)?,
            cluster: cluster(&config.kubernetes, files)?,
            config,
            policies,
            hook,
            worker_ca,
            worker_keys,
            admin_keys,
            tokenizers,
            needs_restart,
        })
    }
}

fn admin_token(config: &Config, files: &mut Files) -> Result<Option<String>, ConfigError> {
    let (admin, stated) = (config.server.admin, config.access.admin_token.clone());
    match stated.or_else(|| Secret::from_env(ADMIN_TOKEN_VARIABLE)) {
        Some(secret) => secret.read_one(files).map(Some).map_err(ConfigError::at(&["access", "admin_token"])),
        None if admin.ip().is_loopback() => Ok(None),
        None => {
            let remedy = format!("set `access.admin_token` or {ADMIN_TOKEN_VARIABLE}");
            Err(ConfigError::new(
                &["server", "admin"],
                format!("the admin listener at {admin} needs a token; {remedy}"),
            ))
        }
    }
}

/// Checks the files now, so that `check` finds a mistake, but keeps only their paths, so that they can rotate.
fn cluster(stated: &Kubernetes, files: &mut Files) -> Result<Kubernetes, ConfigError> {
    let ca = stated.ca.as_ref().map(|path| tls::authorities(path, files).map(|_| files.locate(path)));
    let ca = ca.transpose().map_err(ConfigError::at(&["kubernetes", "ca"]))?;
    let mut token = stated.token.clone();
    if let Some(token) = &mut token {
        token.read_one(files).map_err(ConfigError::at(&["kubernetes", "token"]))?;
        if let Secret::File { file } = token {
            *file = files.locate(&file);
        }
    }
    Ok(Kubernetes { ca, token, ..stated.clone() })
}
