//! The frames of one message from an engine's publisher.

use anyhow::{Result, bail};
use bytes::Bytes;
use zeromq::ZmqMessage;

use crate::engine::event::key;

pub struct Batch {
    pub sequence: u64,
    pub payload: Bytes,
}

impl Batch {
    /// Live or replayed, a message ends with the same two frames.
    pub fn of(message: ZmqMessage) -> Result<Self> {
        let [.., sequence, payload] = &message.into_vec()[..] else { bail!("a message has only one frame") };
        let Ok(sequence) = sequence[..].try_into() else { bail!("a message has no sequence number") };
        Ok(Self { sequence: u64::from_be_bytes(sequence), payload: payload.clone() })
    }

    /// The payload starts with a time, so the identity differs between two lives of an engine.
    pub fn identity(&self) -> (u64, u64) {
        (self.sequence, key(&self.payload))
    }
}
