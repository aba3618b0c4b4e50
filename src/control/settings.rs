//! A config with everything that it names read, compiled and tried.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use rustls::sign::CertifiedKey;

use super::tls;
use crate::config::{Config, ConfigError, Files, Kubernetes, Secret};
use crate::events::Tokenizer;
use crate::observe::Destinations;
use crate::policy::Policy;
use crate::replicas::Store;
use crate::request::salt;
use crate::scheduler::Pool;
use crate::upstream::Authorities;

pub const ADMIN_TOKEN_VARIABLE: &str = "SHUNTER_ADMIN_TOKEN";

pub struct Settings {
    pub config: Config,
    pub policies: BTreeMap<String, Arc<Policy>>,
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

pub struct Tenant {
    pub name: Arc<str>,
    pub trusted: bool,
    pub max_concurrent: Option<usize>,
    /// Its open requests, a count that outlives a reload.
    pub open: Arc<AtomicUsize>,
    /// The bytes of its bodies in memory, which likewise do.
    pub buffered: Arc<AtomicUsize>,
    pub cache_salt: Arc<str>,
    /// Whether some other tenant has another salt.
    pub needs_salt: bool,
}

impl Settings {
    /// For a pool that follows cache events and whose script reads prompts.
    pub fn tokenizer(&self, pool: &Pool) -> Option<&Arc<Tokenizer>> {
        self.tokenizers.get(&*pool.name).filter(|_| pool.policy.reads_prompt)
    }

    /// Reads the keys, certificates and tokenizers that the config names.
    pub(super) fn new(
        config: Config,
        policies: BTreeMap<String, Arc<Policy>>,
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
            tenants: tenants(&config, files, running)?,
            destinations: Destinations::new(&config.telemetry, files)?,
            cluster: cluster(&config.kubernetes, files)?,
            config,
            policies,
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

fn tenants(
    config: &Config,
    files: &mut Files,
    running: Option<&Settings>,
) -> Result<HashMap<String, Arc<Tenant>>, ConfigError> {
    let former: HashMap<_, _> = running.iter().flat_map(|r| r.tenants.values()).map(|t| (&*t.name, t)).collect();
    if config.tenants.is_empty() && !former.is_empty() {
        return Err(ConfigError::new(
            &["tenants"],
            "every client key is gone, which would let anyone in; that takes a restart",
        ));
    }
    let needs_salt = config.separates_caches();
    let mut by_key = HashMap::new();
    for (name, stated) in &config.tenants {
        let config_error = |error| ConfigError::new(&["tenants", name, "keys"], error);
        let former = former.get(name.as_str());
        let tenant = Tenant {
            name: name.as_str().into(),
            trusted: stated.trusted,
            max_concurrent: stated.max_concurrent,
            open: former.map(|former| former.open.clone()).unwrap_or_default(),
            buffered: former.map(|former| former.buffered.clone()).unwrap_or_default(),
            cache_salt: salt::of_tenant(name, stated.cache_group.as_deref()),
            needs_salt,
        };
        let (tenant, keys) = (Arc::new(tenant), stated.keys.read(files).map_err(config_error)?);
        if keys.is_empty() {
            return Err(config_error("a tenant needs a key".into()));
        }
        for key in keys {
            if let Some(other) = by_key.insert(key, tenant.clone()).filter(|other| other.name != tenant.name) {
                return Err(config_error(format!("one of these keys also belongs to `{}`", other.name)));
            }
        }
    }
    Ok(by_key)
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
