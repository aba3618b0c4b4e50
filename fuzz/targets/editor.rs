//! An answer, as its usage is read and its model renamed.
#![no_main]

use bytes::Bytes;
use serde_json::Value;
use shunter::engine::usage::Unasked;
use shunter::pipeline::{Editor, Meter};
use shunter::request::Kind;

const KINDS: [Kind; 6] = [Kind::Chat, Kind::Completion, Kind::Generate, Kind::Responses, Kind::Messages, Kind::Pooling];

fn events(stream: &[u8]) -> Vec<Option<Value>> {
    let data = stream.split(|byte| *byte == b'\n').filter_map(|line| line.strip_prefix(b"data:"));
    data.map(|data| serde_json::from_slice(data).ok()).collect()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [choice, answer @ ..] = input else { return };
    let (choice, answer) = (usize::from(*choice), Bytes::copy_from_slice(answer));
    let editor = |name, unasked| Editor::new(Meter::new(KINDS[choice % 6], choice / 64), name, unasked);

    // An editor with nothing to edit changes no byte.
    assert_eq!(editor(None, Unasked::default()).whole(answer.clone()), answer);
    assert_eq!(editor(None, Unasked::default()).lines(&answer), answer);

    let is_json = |text: &[u8]| serde_json::from_slice::<Value>(text).is_ok();
    assert!(!is_json(&answer) || is_json(&editor(Some("a\"b"), Unasked::default()).whole(answer.clone())));

    // Lines give the same together as one by one, and an event that was JSON still is.
    let hidden = Unasked { running: true, total: choice % 2 == 0 };
    let (mut together, mut apart) = (editor(Some("a\"b"), hidden), editor(Some("a\"b"), hidden));
    let edited = together.lines(&answer);
    let lines = answer.split_inclusive(|byte| *byte == b'\n').map(|line| apart.lines(&answer.slice_ref(line)));
    assert_eq!(edited, lines.collect::<Vec<_>>().concat());
    assert_eq!(together.meter.usage(), apart.meter.usage());
    let broken = |stream| events(stream).iter().filter(|event| event.is_none()).count();
    assert!(broken(&edited) <= broken(&answer));
});
