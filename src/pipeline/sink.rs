//! Where an answer's chunks go, and how a request can end short of a whole answer.

use bytes::Bytes;

use crate::error::Refusal;

/// Readers of server-sent events skip a line that starts with a colon.
pub const COMMENT: Bytes = Bytes::from_static(b": keep-alive\n\n");

/// Why a request ends without a worker's whole answer.
#[derive(Debug)]
pub enum Stop {
    /// If the answer has begun, it is cut.
    Refused(Refusal),
    ClientLeft,
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

pub trait BodySink: Send {
    /// Ends once the client has taken the chunk.
    fn write(&mut self, chunk: Bytes) -> impl Future<Output = Result<(), Stop>> + Send;

    /// Ends when the client goes away. It is safe to cancel.
    fn closed(&mut self) -> impl Future<Output = ()> + Send;
}
