//! A pool's workers, from its config, a gateway's status and the times in a trace, whichever of them there are.

use std::num::NonZeroU16;

use super::hardware::Hardware;
use super::model::{Basis, WorkerModel};
use super::observed::{ObservedPool, ObservedTarget};
use super::profile::Profile;
use super::timings::{Timings, WorkerTimings};
use super::{calibrate, parallel};
use crate::config::{Engine, PoolConfig, Role, WorkerConfig};
use crate::fleet::Measured;

/// On average a first token waits for half of the step that is under way, and then takes a step of its own.
const STEPS_IN_DELAY: f64 = 1.5;

/// One worker, and what is known of it.
pub struct Entry<'a> {
    config: WorkerConfig,
    targets: &'a [ObservedTarget],
    timings: Option<&'a WorkerTimings<'a>>,
}

/// The workers that the config lists, and those that the gateway has discovered.
pub fn list<'a>(stated: &PoolConfig, observed: Option<&'a ObservedPool>, timings: &'a Timings<'a>) -> Vec<Entry<'a>> {
    let mut configs = Vec::from_iter(stated.workers.iter().filter(|worker| !worker.drain).cloned());
    if discovers(stated) {
        configs.extend(unlisted(stated, observed).filter_map(|target| {
            let config = WorkerConfig::new(target.url.parse().ok()?, None);
            Some(WorkerConfig { labels: target.labels.clone(), weight: target.measured.weight, ..config })
        }));
    }
    let entry = |config: WorkerConfig| {
        let url = config.url.as_str();
        let mut workers = observed.into_iter().flat_map(ObservedPool::workers);
        let targets = workers.find(|targets| targets[0].url == url && targets[0].is_described());
        Entry { targets: targets.unwrap_or_default(), timings: timings.worker(url), config }
    };
    configs.into_iter().map(entry).collect()
}

pub fn discovers(stated: &PoolConfig) -> bool {
    stated.registration || !stated.dns.is_empty() || !stated.kubernetes.is_empty()
}

/// The first target of each worker that takes work at the gateway, and that the config does not list.
pub fn unlisted<'a>(
    stated: &PoolConfig,
    observed: Option<&'a ObservedPool>,
) -> impl Iterator<Item = &'a ObservedTarget> {
    let is_listed = |url: &str| stated.workers.iter().any(|worker| worker.url.as_str() == url);
    let firsts = observed.into_iter().flat_map(ObservedPool::workers).map(|targets| &targets[0]);
    firsts.filter(move |target| target.takes_work() && !is_listed(&target.url))
}

/// A worker of which too little is known takes after the most similar one, and failing that after the flags.
pub fn model(entries: &[Entry], stated: &PoolConfig, hardware: &Hardware) -> Vec<WorkerModel> {
    let assumed = WorkerModel {
        engine: stated.engine.unwrap_or(Engine::Vllm),
        ..WorkerModel::assumed(entries[0].config.clone(), hardware.profile())
    };
    let mut workers = parallel::map(entries, |entry| entry.model(&assumed, Basis::Assumed));
    let mut known = Vec::from_iter(workers.iter().filter(|worker| worker.basis != Basis::Assumed).cloned());
    known.sort_by(|a, b| a.profile.chat_time().total_cmp(&b.profile.chat_time()));
    for (worker, entry) in workers.iter_mut().zip(entries).filter(|(worker, _)| worker.basis == Basis::Assumed) {
        let likeness = |other: &WorkerModel| {
            let labels =
                worker.config.labels.iter().filter(|(name, value)| other.config.labels.get(*name) == Some(value));
            (other.role() == worker.role(), labels.count())
        };
        let best = known.iter().map(likeness).max();
        let similar = Vec::from_iter(known.iter().filter(|other| Some(likeness(other)) == best));
        if let Some(median) = similar.get(similar.len() / 2) {
            *worker = entry.model(median, Basis::Borrowed);
        }
    }
    workers
}

impl Entry<'_> {
    /// What is not known of it is taken from `like`, in which case its basis is `otherwise`.
    fn model(&self, like: &WorkerModel, otherwise: Basis) -> WorkerModel {
        let described = self.targets.first();
        let mut config = self.described_config();
        if otherwise == Basis::Borrowed {
            config.dp_size = config.dp_size.or(like.config.dp_size);
        }
        let sized = self.sized(like.profile, config.kv_tokens);
        config.kv_tokens.get_or_insert(sized.kv_tokens);

        let (learned, basis) = self.learned(sized, config.role, otherwise);
        let fitted = self.timings.and_then(|timings| calibrate::fit(&timings.timed(sized.cache_tokens), learned));
        WorkerModel {
            config,
            engine: described.map_or(like.engine, |target| target.engine),
            models: described.map_or(&like.models, |target| &target.measured.models).clone(),
            context_tokens: described.map_or(like.context_tokens, |target| target.context_tokens),
            profile: fitted.unwrap_or(learned),
            basis: if fitted.is_some() { Basis::Timed } else { basis },
        }
    }

    /// Its config, completed as the gateway would by asking it.
    fn described_config(&self) -> WorkerConfig {
        let mut config = self.config.clone();
        if let Some(first) = self.targets.first() {
            config.role.get_or_insert(first.role);
            config.dp_start_rank.get_or_insert(first.rank);
            config.dp_size = config.dp_size.or(u16::try_from(self.targets.len()).ok().and_then(NonZeroU16::new));
            config.kv_tokens = config.kv_tokens.or(first.measured.kv_tokens);
        } else if let Some(WorkerTimings { ranks, role }) = self.timings {
            config.role = config.role.or(*role);
            config.dp_start_rank =
                config.dp_start_rank.or(ranks.keys().next().and_then(|rank| (*rank).try_into().ok()));
            config.dp_size = config.dp_size.or(u16::try_from(ranks.len()).ok().and_then(NonZeroU16::new));
        }
        config
    }

    /// `like`, with this worker's memory. That is counted in the gateway's estimates of tokens, as a trace is.
    fn sized(&self, like: Profile, stated: Option<u64>) -> Profile {
        let ratio = self.timings.and_then(WorkerTimings::estimate_ratio).unwrap_or(1.0);
        let kv_tokens = stated.map_or(like.kv_tokens, |tokens| ((tokens as f64 * ratio) as u64).max(1));
        // The gateway lowers its limit on any sign of a miss, to be safe. Only hits can raise it, so those are believed.
        let learned = self.mean(|measured| Some(measured.learned_kv_tokens? as f64 / measured.kv_tokens? as f64));
        let learned = stated.zip(learned).map_or(0, |(tokens, factor)| (tokens as f64 * factor) as u64);
        let otherwise = if stated.is_some() { kv_tokens.max(learned) } else { like.cache_tokens };
        let cache_tokens = self.timings.and_then(|timings| timings.cache_tokens(kv_tokens)).unwrap_or(otherwise);
        Profile { kv_tokens, cache_tokens, ..like }
    }

    /// The profile by what the gateway has learned, and by `like` for the rest.
    fn learned(&self, like: Profile, role: Option<Role>, otherwise: Basis) -> (Profile, Basis) {
        let prefill_rate = self.mean(|measured| measured.prefill_rate);
        let decode_rate = self.mean(|measured| measured.decode_rate);
        let step = decode_rate.map_or(like.step, |rate| 1.0 / rate);
        // The gateway's rate includes the fixed cost of the steps that a long prompt takes.
        let without_steps = |rate: f64| 1.0 / (1.0 / rate - step / f64::from(like.step_tokens)).max(0.5 / rate);
        let delay = self.mean(|measured| measured.delay_seconds);
        let profile = Profile {
            step,
            prefill_rate: prefill_rate.map_or(like.prefill_rate, without_steps),
            delay: delay.map_or(like.delay, |delay| (delay - STEPS_IN_DELAY * step).max(0.0)),
            max_running: self
                .mean(|measured| measured.max_running.map(f64::from))
                .map(|most| most.ceil() as u32)
                .or(like.max_running),
            ..like
        };
        let is_learned = match role.unwrap_or_default() {
            Role::Regular => prefill_rate.is_some() && decode_rate.is_some(),
            Role::Prefill => prefill_rate.is_some(),
            Role::Decode => decode_rate.is_some(),
        };
        (profile, if is_learned { Basis::Learned } else { otherwise })
    }

    /// The mean over the ranks that have a usable figure.
    fn mean(&self, figure: impl Fn(&Measured) -> Option<f64>) -> Option<f64> {
        let figures = self.targets.iter().filter_map(|target| figure(&target.measured));
        let figures = Vec::from_iter(figures.filter(|figure| (1e-6..1e12).contains(figure)));
        (!figures.is_empty()).then(|| figures.iter().sum::<f64>() / figures.len() as f64)
    }
}
