//! Timeouts, retries and health checks: the gateway's, and what a pool changes of them.

use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::Deserialize;

use super::values::Period;

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Timeouts {
    /// To open a connection to a worker.
    pub connect: Period,
    /// From sending a streamed request to its first event.
    pub first_byte: Period,
    /// From sending a request that is not streamed to its answer.
    pub whole_answer: Period,
    /// Between two chunks of an answer.
    pub idle: Period,
    /// For a client to send a head, or to send or take the next chunk. A whole upload may take ten times this.
    pub client: Period,
    /// In the queue behind `hold`.
    pub queue: Period,
    /// For open requests to end once the gateway is told to stop.
    pub drain: Period,
    /// A stream that has been silent this long gets a comment, so that load balancers leave it open.
    pub keep_alive: Period,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            connect: Period::seconds(5),
            first_byte: Period::seconds(600),
            whole_answer: Period::seconds(7200),
            idle: Period::seconds(600),
            client: Period::seconds(60),
            queue: Period::seconds(600),
            drain: Period::seconds(3600),
            keep_alive: Period::seconds(15),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Retries {
    /// Tries for one request, the first included.
    pub attempts: NonZeroU32,
    /// Retries that a pool earns with each request. One that never reached a worker is free.
    pub budget: f64,
}

impl Default for Retries {
    fn default() -> Self {
        Self { attempts: NonZeroU32::new(3).expect("not zero"), budget: 0.2 }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Health {
    /// Between health checks, each of which also reads the engine's load.
    pub interval: Period,
    /// For a worker to answer a check. One that is slow gets longer.
    pub timeout: Period,
    /// Failed checks in a row that mark a worker down. A refused connection does so at once.
    pub down_after: NonZeroU32,
    /// Failed requests in a row that eject a target.
    pub eject_after: NonZeroU32,
    /// How long it stays ejected. Each relapse doubles this, up to 64 times.
    pub eject_for: Period,
}

impl Default for Health {
    fn default() -> Self {
        let three = NonZeroU32::new(3).expect("not zero");
        Self {
            interval: Period::seconds(1),
            timeout: Period::seconds(5),
            down_after: three,
            eject_after: three,
            eject_for: Period::seconds(5),
        }
    }
}

/// The timeouts that differ for one pool.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PoolTimeouts {
    pub connect: Option<Period>,
    pub first_byte: Option<Period>,
    pub whole_answer: Option<Period>,
    pub idle: Option<Period>,
    pub queue: Option<Period>,
}

/// The rules for retries that differ for one pool.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PoolRetries {
    pub attempts: Option<NonZeroU32>,
    pub budget: Option<f64>,
}

/// The rules for health that differ for one pool.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PoolHealth {
    pub interval: Option<Period>,
    pub timeout: Option<Period>,
    pub down_after: Option<NonZeroU32>,
    pub eject_after: Option<NonZeroU32>,
    pub eject_for: Option<Period>,
}

/// What holds for one pool.
#[derive(Clone)]
pub struct Rules {
    pub timeouts: Timeouts,
    pub retries: Retries,
    pub health: Health,
}

impl PoolTimeouts {
    pub(super) fn over(&self, general: &Timeouts) -> Timeouts {
        Timeouts {
            connect: self.connect.unwrap_or(general.connect),
            first_byte: self.first_byte.unwrap_or(general.first_byte),
            whole_answer: self.whole_answer.unwrap_or(general.whole_answer),
            idle: self.idle.unwrap_or(general.idle),
            queue: self.queue.unwrap_or(general.queue),
            ..*general
        }
    }
}

impl PoolRetries {
    pub(super) fn over(&self, general: &Retries) -> Retries {
        Retries { attempts: self.attempts.unwrap_or(general.attempts), budget: self.budget.unwrap_or(general.budget) }
    }
}

impl PoolHealth {
    pub(super) fn over(&self, general: &Health) -> Health {
        Health {
            interval: self.interval.unwrap_or(general.interval),
            timeout: self.timeout.unwrap_or(general.timeout),
            down_after: self.down_after.unwrap_or(general.down_after),
            eject_after: self.eject_after.unwrap_or(general.eject_after),
            eject_for: self.eject_for.unwrap_or(general.eject_for),
        }
    }
}
