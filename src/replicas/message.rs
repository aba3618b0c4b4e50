//! What goes through the store, as MessagePack: counts, hashes and tenants' names, never a prompt or a session's name.
//!
//! Targets go by `Worker::target_id`. Times go as ages, or with their sender's clock, so no two clocks need agree.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::clock::Seconds;
use crate::fleet::{Footprint, KnownSessions};

/// Part of each key, so that releases which differ in these types or in how they hash do not hear each other.
pub const VERSION: u32 = 3;

/// Drawn anew by each process.
pub type GatewayId = u64;

/// The changes in a gateway's load since its last delta. An empty one says that it is alive.
#[derive(Serialize, Deserialize)]
pub struct Delta {
    pub from: GatewayId,
    /// One more than the last, unless changes were lost.
    pub number: u64,
    pub changes: Vec<Change>,
    /// Every lease that is open after these changes, for those who have not followed them all.
    pub full_sync: Option<Vec<Opening>>,
    /// Goes with a full sync, for those who have only just started.
    pub sessions: Option<KnownSessions>,
    pub wants_full_sync: bool,
}

/// Each `u64` that comes first is the number of a lease.
#[derive(Serialize, Deserialize)]
pub enum Change {
    Opened(Opening),
    Answered(u64),
    /// The prompt's tokens and the cached ones among them, by the engine's count. Only for a turn of a session.
    UsageReported(u64, u64, u64),
    Completed(u64, u64),
    Closed(u64),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Opening {
    pub lease: u64,
    pub target: u64,
    pub tokens: u32,
    pub work: u32,
    pub visible: bool,
    pub tenant: Option<Arc<str>>,
    pub footprint: Option<Footprint>,
    pub age: Seconds,
}

/// Where something went. Unlike load, this stays true after its gateway has gone.
#[derive(Serialize, Deserialize)]
pub struct Memory {
    pub from: GatewayId,
    pub target: u64,
    pub of: Subject,
}

#[derive(Serialize, Deserialize)]
pub enum Subject {
    /// Its tokens, and each block's hash and end.
    Prompt(u32, Vec<(u64, u32)>),
    /// The hashes of blocks that never got there.
    Retraction(Vec<u64>),
    Session(u64),
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec(message).expect("writing to memory")
}
