//! A client's body: the scan, the prompt's hashing and the splice, held against `serde_json`.
#![no_main]

use serde::de::IgnoredAny;
use shunter::engine::sanitize::strips_field;
use shunter::json::{Edits, MAX_DEPTH, Object};
use shunter::request::{Prompt, Request, Route, conversation};

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let text = str::from_utf8(body).map(|text| text.strip_prefix('\u{feff}').unwrap_or(text));
    let is_object =
        text.is_ok_and(|text| serde_json::from_str::<IgnoredAny>(text).is_ok() && text.trim_start().starts_with('{'));
    let Ok(object) = Object::parse(body.to_vec().into()) else {
        return assert!(!is_object || body.len() > 2 * MAX_DEPTH);
    };
    assert!(is_object || text.is_ok_and(|text| text.contains("NaN") || text.contains("Infinity")));

    let mut edits = Edits::default();
    edits.set("stream", false);
    let spliced = Object::parse(edits.apply(&object, |name| strips_field(name, false)).concat().into()).unwrap();
    assert_eq!(spliced.fields().filter(|(name, _)| *name == b"stream" || strips_field(name, false)).count(), 1);

    for path in ["/v1/chat/completions", "/generate"] {
        let route = Route::find(&http::Method::POST, path).unwrap();
        if let Ok(request) = Request::parse(route, Default::default(), body.to_vec().into(), None) {
            _ = (request.session(), request.max_tokens(), request.samples_several(), conversation::key(&request));
            assert!(request.prompt().blocks.iter().all(|block| block.end <= request.prompt().tokens));
            // A field that is set anew is scanned anew, with no help from the first pass.
            let mut copy = Object::parse(body.to_vec().into()).unwrap();
            for (name, value) in route.prompt.iter().filter_map(|name| Some((name, object.get(name)?))) {
                copy.set(name, value.text());
            }
            assert_eq!(&Prompt::of(route, &copy), request.prompt());
        }
    }
});
