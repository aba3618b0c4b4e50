use serde::de::IgnoredAny;
use serde_json::{Map, Value};
use shunter::json::{Edits, MAX_DEPTH, MAX_FIELDS, Object};
use shunter::pipeline::{Editor, Meter};
use shunter::request::Kind;

use crate::{documents, for_seeds};

fn parse(text: impl AsRef<[u8]>) -> Result<Object, shunter::json::Error> {
    Object::parse(text.as_ref().to_vec().into())
}

#[test]
fn fields_read_as_serde_json_reads_them() {
    for_seeds(1500, |rng| {
        let text = documents::object(rng, 0);
        let (object, expected) = (parse(&text).unwrap(), serde_json::from_str::<Map<_, _>>(&text).unwrap());
        for (key, expected) in &expected {
            let value = object.get(key);
            assert_eq!(&value.map_or(Value::Null, |value| serde_json::from_slice(value.text()).unwrap()), expected);
            assert_eq!(value.and_then(|value| value.as_str()).as_deref(), expected.as_str());
        }
        assert!(object.fields().all(|(name, _)| expected.contains_key(str::from_utf8(name).unwrap())));
    });
}

#[test]
fn damaged_text_is_refused_exactly_when_serde_json_refuses_it() {
    for_seeds(6000, |rng| {
        let text = documents::object(rng, 1);
        let text = documents::damage(rng, &text);
        // `IgnoredAny` checks the grammar alone, and so takes lone surrogates and huge numbers as Python does.
        let is_json = str::from_utf8(&text).is_ok_and(|text| serde_json::from_str::<IgnoredAny>(text).is_ok());
        assert_eq!(
            parse(&text).is_ok(),
            is_json && text.trim_ascii_start().starts_with(b"{"),
            "{}",
            text.escape_ascii()
        );
    });
}

#[test]
fn a_splice_changes_its_fields_and_no_other_byte() {
    for_seeds(1500, |rng| {
        let text = documents::object(rng, 0);
        let (object, mut edits) = (parse(&text).unwrap(), Edits::default());
        assert_eq!(edits.joined(&object), text.as_bytes());

        edits.set("bootstrap_room", u64::MAX);
        edits.remove("stream");
        let spliced = edits.apply(&object, |name| name == b"rid").concat();
        serde_json::from_slice::<Value>(&spliced).unwrap();
        let fields = |object: &Object| {
            Vec::from_iter(object.fields().map(|(name, value)| (name.to_vec(), value.text().to_vec())))
        };
        let mut expected = fields(&object);
        expected.retain(|(name, _)| !matches!(&name[..], b"bootstrap_room" | b"stream" | b"rid"));
        expected.push(("bootstrap_room".into(), u64::MAX.to_string().into()));
        assert_eq!(fields(&parse(spliced).unwrap()), expected);
    });
}

#[test]
fn where_python_differs_from_serde_json_it_wins() {
    let huge = "9".repeat(400);
    let object = parse(format!(
        "\u{feff}{{\"a\":[NaN,Infinity,-Infinity,1e999,{huge}],\"s\":\"x\\ud83d\\u0041\",\"\\udc00\":1}}"
    ))
    .unwrap();
    assert_eq!(object.get("s").unwrap().as_str().unwrap(), "x\u{fffd}A");
    for refused in
        ["-NaN", "nan", "+1", "01", "[1,01,2,3]", "[1, 2 3,4]", "1.", "[1,]", "\"\t\"", "\"\\x41\"", "\"\\u12g4\""]
    {
        assert!(parse(format!("{{\"a\":{refused}}}")).is_err(), "{refused}");
    }
}

#[test]
fn limits_are_exact_and_named() {
    let nested = |depth: usize| parse(format!("{{\"a\":{}{}}}", "[".repeat(depth - 1), "]".repeat(depth - 1)));
    let wide = |fields: usize| parse(format!("{{{}}}", vec!["\"a\":0"; fields].join(",")));
    assert!(nested(MAX_DEPTH).is_ok() && wide(MAX_FIELDS).is_ok());
    assert!(nested(MAX_DEPTH + 1).err().unwrap().to_string().contains(&format!("more than {MAX_DEPTH} deep")));
    assert!(wide(MAX_FIELDS + 1).err().unwrap().to_string().contains(&format!("more than {MAX_FIELDS} top-level")));
}

#[test]
fn a_changed_object_reads_as_its_own_text_does() {
    for_seeds(1500, |rng| {
        let text = documents::object(rng, 0);
        let (mut object, mut expected) = (parse(&text).unwrap(), serde_json::from_str::<Map<_, _>>(&text).unwrap());
        for _ in 0..rng.usize(..6) {
            let keys = Vec::from_iter(expected.keys().cloned().chain(["new".into(), "a\"\n".into()]));
            let key = rng.choice(keys).unwrap();
            if rng.bool() {
                let value = documents::object(rng, 0);
                object.set(&key, value.trim().as_bytes());
                assert!(object.nested(object.get(&key).unwrap()).is_some());
                expected.insert(key, serde_json::from_str(&value).unwrap());
            } else {
                object.remove(&key);
                assert!(object.get(&key).is_none());
                expected.remove(&key);
            }
            assert_eq!(serde_json::from_slice::<Map<_, _>>(object.text()).unwrap(), expected);
        }
        let mut edits = Edits::default();
        edits.set("new", 1);
        expected.insert("new".into(), 1.into());
        assert_eq!(serde_json::from_slice::<Map<_, _>>(&edits.joined(&object)).unwrap(), expected);
    });
}

#[test]
fn an_editor_with_nothing_to_edit_keeps_whatever_comes_before_an_events_object() {
    for before in ["", " ", "\t ", "\u{feff}", "\u{feff} ", " \u{feff}"] {
        let stream = bytes::Bytes::from(format!("data:{before}{{\"model\":\"m\"}}\n\n"));
        let mut editor = Editor::new(Meter::new(Kind::Chat, 1), None, Default::default());
        assert_eq!(editor.lines(&stream), stream);
    }
}
