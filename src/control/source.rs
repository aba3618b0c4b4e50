//! Where a config comes from, and the way from there to its settings.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;

use super::hook;
use super::settings::Settings;
use crate::config::{Config, ConfigError, Files, Source};
use crate::error::Diagnostic;
use crate::policy::{CandidatePolicy, Policy};
use crate::scheduler::try_out;

#[derive(Clone, Default)]
pub struct ConfigSource {
    pub file: Option<PathBuf>,
    /// What stands in for a file.
    pub flags: Config,
    pub listen: Option<SocketAddr>,
    pub admin: Option<SocketAddr>,
}

impl ConfigSource {
    /// Also gives the files that were read on the way, whether or not it succeeds.
    pub fn load(&self, running: Option<&Settings>) -> (Files, Result<Settings, Diagnostic>) {
        let mut files = self.file.as_deref().map(Files::beside).unwrap_or_default();
        // A bad save must not end the process, even if a library that reads one of its files panics.
        let settings = catch_unwind(AssertUnwindSafe(|| self.read(&mut files, running)));
        (
            files,
            settings.unwrap_or_else(|_| Err(Diagnostic::new("the config", "loading it panicked, as the log shows"))),
        )
    }

    fn read(&self, files: &mut Files, running: Option<&Settings>) -> Result<Settings, Diagnostic> {
        let (source, mut config) = match &self.file {
            Some(file) => {
                let text = files.read(file.file_name().unwrap_or_default())?;
                let source = Source { name: file.display().to_string(), text };
                let config = source.parse()?;
                (source, config)
            }
            None => (Source { name: "the command line".into(), text: String::new() }, self.flags.clone()),
        };
        config.server.listen = self.listen.unwrap_or(config.server.listen);
        config.server.admin = self.admin.unwrap_or(config.server.admin);
        // What is safe depends on where the process really listens.
        let needs_restart = running.is_some_and(|running| running.config.server != config.server);
        config.server = running.map_or(config.server, |running| running.config.server.clone());
        config.validate().map_err(|config_error| source.locate(config_error))?;

        let mut policies = BTreeMap::new();
        for (name, pool) in &config.pools {
            let mut load = |spec, params, key: &[&str]| {
                Policy::load(spec, params, files).map_err(|error| match error.position {
                    Some(_) => error,
                    None => source.locate(ConfigError::new(&[&["pools", name], key].concat(), error)),
                })
            };
            let mut policy = load(&pool.policy, &pool.params, &["policy"])?;
            if let Some(stated) = &pool.candidate {
                let candidate = Arc::new(load(&stated.policy, &stated.params, &["candidate", "policy"])?);
                try_out(&candidate, &config, pool)?;
                policy = policy.with_candidate(CandidatePolicy { policy: candidate, share: stated.share });
            }
            let policy = Arc::new(policy);
            try_out(&policy, &config, pool)?;
            policies.insert(name.clone(), policy);
        }
        let hook = hook::load(&config, &policies, &source, files)?;
        Settings::new(config, policies, hook, needs_restart, files, running)
            .map_err(|config_error| source.locate(config_error))
    }
}
