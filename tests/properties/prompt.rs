use http::{HeaderMap, Method};
use serde_json::{Value, json};
use shunter::json::Object;
use shunter::request::{Prompt, Request, Route, conversation, route};

use crate::{documents, for_seeds};

fn prompt(path: &str, body: impl ToString) -> Prompt {
    let route = Route::find(&Method::POST, path).unwrap();
    Request::parse(route, HeaderMap::new(), body.to_string().into(), None).unwrap().prompt().clone()
}

fn chat(body: impl ToString) -> Prompt {
    prompt("/v1/chat/completions", body)
}

fn shared_blocks(a: &Prompt, b: &Prompt) -> usize {
    a.blocks.iter().zip(&b.blocks).take_while(|(a, b)| a == b).count()
}

#[test]
fn spelling_makes_no_difference_and_a_later_turn_extends_an_earlier() {
    for_seeds(200, |rng| {
        let [first, second] = [(); 2].map(|()| documents::text(rng, 3000));
        let plain = chat(json!({"messages": [{"role": "user", "content": first}]}));
        let parts = format!(r#"[ {{"text": {}, "type": "text"}} ]"#, documents::string(rng, &first));
        assert_eq!(chat(format!(r#"{{"messages": [{{"content": {parts}, "role": "user"}}], "n": 1}}"#)), plain);

        let longer =
            chat(json!({"messages": [{"role": "user", "content": first}, {"role": "assistant", "content": second}]}));
        assert_eq!(shared_blocks(&plain, &longer), plain.blocks.len());
    });
}

#[test]
fn whatever_splits_the_engines_cache_splits_ours() {
    let base = json!({"model": "m", "messages": [{"role": "user", "content": "word ".repeat(400)}]});
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    for (key, value) in [
        ("model", json!("m:adapter")),
        ("cache_salt", json!("s")),
        ("lora_path", json!("a")),
        ("extra_key", json!("k")),
        ("tools", tools),
    ] {
        let mut changed = base.clone();
        changed[key] = value;
        assert_eq!(shared_blocks(&chat(&base), &chat(changed)), 0, "{key}");
    }
}

#[test]
fn a_token_id_is_one_token_and_an_image_about_a_thousand() {
    let ids = Vec::from_iter((0..5000u32).map(|id| id * 31));
    let compact = prompt("/generate", json!({"input_ids": ids}));
    assert_eq!(compact.tokens, 5000);
    assert_eq!(prompt("/generate", format!(r#"{{"input_ids": {ids:?}}}"#)), compact);
    assert_eq!(prompt("/generate", serde_json::to_string_pretty(&json!({"input_ids": ids})).unwrap()), compact);

    let image = |last: char| -> Value {
        let url = format!("data:image/png;base64,{}{last}", "A".repeat(500_000));
        json!({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]})
    };
    assert_eq!(chat(image('A')).tokens, 1024);
    assert_eq!(shared_blocks(&chat(image('A')), &chat(image('B'))), 0);
}

#[test]
fn token_ids_of_any_length_read_alike_in_a_run_and_one_by_one() {
    for_seeds(200, |rng| {
        let ids = Vec::from_iter((0..300).map(|_| (rng.u32(..) >> rng.u32(..32)).to_string()));
        // A space before the comma ends a run.
        let [apart, runs @ ..] = [" ,", ",", ", ", ",   "]
            .map(|separator| prompt("/generate", format!(r#"{{"input_ids":[{}]}}"#, ids.join(separator))));
        assert_eq!(apart.tokens, 300);
        assert!(runs.iter().all(|run| *run == apart));
    });
}

#[test]
fn a_field_reads_alike_in_the_scanned_text_and_set_afterwards() {
    for_seeds(200, |rng| {
        let mut text = || {
            let words = documents::text(rng, 3000);
            documents::string(rng, &words)
        };
        let messages =
            format!(r#"[{{"content": {}, "cache_control": {}}}, {{"content": {}}}]"#, text(), text(), text());
        let before = text();
        let mut edited = Object::parse(format!(r#"{{"user": {before}}}"#).into()).unwrap();
        edited.set("messages", messages.as_bytes());
        assert_eq!(Prompt::of(route::CHAT, &edited), chat(format!(r#"{{"user": {before}, "messages": {messages}}}"#)));
    });
}

#[test]
fn a_conversation_keeps_its_key_whatever_its_spelling_system_prompt_and_later_turns() {
    let key =
        |body: String| conversation::key(&Request::parse(route::CHAT, HeaderMap::new(), body.into(), None).unwrap());
    for_seeds(200, |rng| {
        let [system, first, answer] = [(); 3].map(|()| documents::text(rng, 3000));
        let opening = |words: &str| key(json!({"messages": [{"role": "user", "content": words}]}).to_string());
        let parts = format!(r#"[{{"text": {}, "type": "text"}}]"#, documents::string(rng, &first));
        let messages = [
            json!({"role": "system", "content": system}).to_string(),
            format!(r#"{{"content": {parts}, "role": "user"}}"#),
            json!({"role": "assistant", "content": answer}).to_string(),
            json!({"role": "user", "content": "And then?"}).to_string(),
        ];
        assert_eq!(key(format!(r#"{{"messages": [{}]}}"#, messages.join(","))), opening(&first));
        assert_ne!(opening(&format!("{first}a{first}")), opening(&format!("{first}b{first}")));
    });
}
