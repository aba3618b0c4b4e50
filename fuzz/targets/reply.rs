//! A worker's reply: chunked framing, the facts picked from it, and SGLang's errors and logprobs.
#![no_main]

use bytes::BytesMut;
use shunter::engine::sglang::{PromptLogprobs, failure_within};
use shunter::pipeline::Watcher;
use shunter::request::Kind;
use shunter::upstream::Framing;

fn decode(wire: &[u8], piece: usize) -> Option<(Vec<u8>, Framing)> {
    let (mut framing, mut buffer, mut body) = (Framing::ChunkSize, BytesMut::new(), Vec::new());
    for piece in wire.chunks(piece) {
        buffer.extend_from_slice(piece);
        body.extend(framing.decode(&mut buffer).ok()?);
    }
    Some((body, framing))
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [piece, reply @ ..] = input else { return };
    let piece = 1 + usize::from(*piece);
    assert_eq!(decode(reply, piece), decode(reply, usize::MAX));

    let mut watcher = Watcher::new(Kind::Responses, true, true);
    let ids = reply.chunks(piece).filter_map(|piece| {
        watcher.observe(piece);
        watcher.id.take()
    });
    assert!(ids.count() <= 1);

    assert!(failure_within(reply).is_none_or(|failure| failure.status.as_u16() >= 400));
    let logprobs = PromptLogprobs::from_reply(reply);
    _ = (logprobs.merge(reply, true), logprobs.merge(reply, false));
});
