//! Two workers' streams, as the rewriter joins them.
#![no_main]

use bytes::Bytes;
use http::{HeaderMap, Method};
use shunter::engine::resume::{Dialect, Terms};
use shunter::pipeline::Rewriter;
use shunter::request::{Request, Route};

const BODY: &str = r#"{"stream":true,"messages":[{"role":"user"}],"prompt":"p","text":"p","max_tokens":9,"stop":"éa"}"#;
const PATHS: [&str; 3] = ["/v1/chat/completions", "/v1/completions", "/generate"];
const DIALECTS: [Dialect; 4] = [Dialect::Vllm, Dialect::Sglang, Dialect::LlamaCpp, Dialect::Unknown];

/// Whatever comes in, only whole events come out, and the same ones however it is cut into chunks.
fn relay(rewriter: &mut Rewriter, stream: &[u8], chunk: usize) {
    let mut at_once = rewriter.clone();
    at_once.push(stream);
    stream.chunks(chunk).for_each(|chunk| rewriter.push(chunk));
    let output = rewriter.take_output();
    assert!(output.is_empty() || output.ends_with(b"\n\n") || output.ends_with(b"\n\r\n"));
    assert!(output.is_empty() || rewriter.is_joined());
    assert_eq!(output, at_once.take_output());
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [choice, chunk, streams @ ..] = input else { return };
    let (choice, chunk) = (usize::from(*choice), 1 + usize::from(*chunk));
    let route = Route::find(&Method::POST, PATHS[choice % 3]).unwrap();
    let request = Request::parse(route, HeaderMap::new(), Bytes::from_static(BODY.as_bytes()), None).unwrap();
    let mut first = Rewriter::new(Terms::of(&request).unwrap(), DIALECTS[choice % 4]);
    let mut streams = streams.splitn(2, |byte| *byte == b'|');
    relay(&mut first, streams.next().unwrap_or_default(), chunk);
    let rest = streams.next().unwrap_or_default();
    _ = first.conclusion();
    for (body, mut second) in first.points().into_iter().filter_map(|point| first.continued(&request, point)) {
        assert!(Request::parse(route, HeaderMap::new(), body, None).is_ok());
        relay(&mut second, rest, chunk);
        second.end(true);
        _ = (second.points(), second.conclusion());
    }
});
