//! A worker's reply: chunked framing, the facts picked from it, and SGLang's errors and logprobs.
#![no_main]

use bytes::BytesMut;
use shunter::engine::sglang::reply::{PromptLogprobs, failure_within};
use shunter::pipeline::ResponseInspector;
use shunter::request::Kind;
use shunter::upstream::Framing;

fn decode(wire: &[u8], chunk: usize) -> Option<(Vec<u8>, Framing)> {
    let (mut framing, mut buffer, mut body) = (Framing::ChunkSize, BytesMut::new(), Vec::new());
    for chunk in wire.chunks(chunk) {
        buffer.extend_from_slice(chunk);
        body.extend(framing.decode(&mut buffer).ok()?);
    }
    Some((body, framing))
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [chunk, reply @ ..] = input else { return };
    let chunk = 1 + usize::from(*chunk);
    assert_eq!(decode(reply, chunk), decode(reply, usize::MAX));

    let mut inspector = ResponseInspector::new(Kind::Responses, true, true);
    let ids = reply.chunks(chunk).filter_map(|chunk| {
        inspector.observe(chunk);
        inspector.id.take()
    });
    assert!(ids.count() <= 1);

    assert!(failure_within(reply).is_none_or(|failure| failure.status.as_u16() >= 400));
    let logprobs = PromptLogprobs::from_reply(reply);
    _ = (logprobs.merge(reply, true), logprobs.merge(reply, false));
});
