//! All that the pipeline needs of a client's connection.

use bytes::Bytes;
use pingora::http::{RequestHeader, ResponseHeader};

use super::body::BodyBuffer;
use super::failure::Interruption;
use super::pump::ResponsePump;
use super::sink::{BodySink, Stop};

/// A pump that has paused, and what `ResponsePump::run` gave.
pub type Pumped = (Box<ResponsePump>, Result<Bytes, Interruption>);

pub trait Downstream: BodySink + Sized {
    fn head(&self) -> &RequestHeader;

    /// Reads the request's whole body through `buffer`, which holds it to the limits.
    fn read_body(&mut self, buffer: BodyBuffer) -> impl Future<Output = Result<Bytes, Stop>> + Send;

    /// Begins the answer, framed for a body of this `length`, or else of any.
    fn write_head(
        &mut self,
        head: Box<ResponseHeader>,
        length: Option<u64>,
    ) -> impl Future<Output = Result<(), Stop>> + Send;

    /// Writes the last chunk, which may be empty, and marks the answer as whole.
    fn finish(&mut self, chunk: Bytes) -> impl Future<Output = Result<(), Stop>> + Send;

    /// Runs `pump` into this sink, or into a quicker way to the same client.
    fn run(&mut self, mut pump: Box<ResponsePump>) -> impl Future<Output = Result<Pumped, Stop>> + Send {
        async move {
            let outcome = pump.run(self).await;
            Ok((pump, outcome))
        }
    }
}
