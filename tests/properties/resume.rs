//! The rewriter alone, with streams that are cut at any byte. A failure names its seed.

#[path = "../gateway/resume/model.rs"]
mod model;

use fastrand::Rng;
use http::{HeaderMap, Method};
use serde_json::{Value, json};
use shunter::engine::resume::{Dialect, Terms};
use shunter::pipeline::{Break, Rewriter};
use shunter::request::{Request, Route};

use self::model::{ANSWER_TOKENS, CHAT, COMPLETIONS, GENERATE, Model};

fn parse(path: &str, body: impl Into<bytes::Bytes>) -> Request {
    Request::parse(Route::find(&Method::POST, path).unwrap(), HeaderMap::new(), body.into(), None).unwrap()
}

/// Sends `request` to the model as the gateway would.
fn ask(model: Model, request: &Request, rewriter: &Rewriter) -> String {
    let body = model.dialect.edits(request, rewriter.has_prefix()).joined(&request.body);
    model.stream(request.route.path, &serde_json::from_slice(&body).unwrap())
}

fn random_case(random: &mut Rng) -> (Model, &'static str, Value) {
    let dialect = random.choice([Dialect::Vllm, Dialect::Sglang, Dialect::LlamaCpp]).unwrap();
    let model = Model { trims: random.u8(..4) == 0, is_incremental: random.bool(), ..Model::new(dialect) };
    let path = random.choice([CHAT, COMPLETIONS, if dialect == Dialect::Sglang { GENERATE } else { CHAT }]).unwrap();
    let seed = random.u64(..1000);
    let mut body = model::request(path, seed);
    let limit = random.bool().then(|| random.usize(1..=ANSWER_TOKENS));
    if path == GENERATE {
        body["sampling_params"]["max_new_tokens"] = limit.unwrap_or(99).into();
        if random.bool() {
            body["text"] = Value::Null;
            body["input_ids"] = vec![seed; 5].into();
        }
        return (model, path, body);
    }
    body["max_tokens"] = limit.into();
    body["stream_options"] = json!({"include_usage": random.bool()});
    body["stop"] = random.choice([json!(null), json!(null), json!(" a!"), json!("\nUser:")]).unwrap();
    if path == CHAT && random.u8(..4) == 0 {
        body["tools"] = json!([]);
    }
    (model, path, body)
}

#[test]
fn a_stream_that_is_cut_at_any_bytes_reads_as_the_uncut_one() {
    let (mut from_prefix, mut given_up) = (0, 0);
    for seed in 0..1500 {
        let random = &mut Rng::with_seed(seed);
        let (model, path, body) = random_case(random);
        let original = parse(path, body.to_string());
        let mut rewriter = Rewriter::new(Terms::of(&original).unwrap(), model.dialect);
        let mut stream = ask(model, &original, &rewriter);
        let (mut got, mut is_whole) = (Vec::new(), true);
        for cuts_left in (0..=random.usize(1..4)).rev() {
            let end = if cuts_left == 0 { stream.len() } else { random.usize(..=stream.len()) };
            let mut tried = rewriter.clone();
            for chunk in stream.as_bytes()[..end].chunks(random.usize(1..400)) {
                tried.push(chunk);
                got.extend(tried.take_output());
            }
            assert_eq!(tried.broken(), None, "seed {seed}");
            if !tried.is_joined() {
                continue;
            }
            if let Some(ending) = tried.conclusion() {
                got.extend(ending);
                break;
            }
            let fitting = tried.points().into_iter().find_map(|point| {
                let (body, next) = tried.continued(&original, point).unwrap();
                let stream = ask(model, &parse(path, body), &next);
                let mut trial = next.clone();
                trial.push(stream.as_bytes());
                (trial.broken() != Some(Break::Misfit)).then_some((next, stream))
            });
            is_whole = fitting.is_some();
            let Some(next) = fitting else { break };
            (rewriter, stream) = next;
            from_prefix += usize::from(rewriter.has_prefix());
        }
        if is_whole {
            assert_eq!(model.read(&got), model.expected(path, &body), "seed {seed}: {model:?} {body}");
        } else {
            // Such a stream may begin with one token twice, which looks like the other form.
            assert!(path == GENERATE && model.is_incremental, "seed {seed}: {model:?} {body}");
            given_up += 1;
        }
    }
    assert!(from_prefix > 1000 && given_up < 30, "{from_prefix} from a prefix, {given_up} given up");
}

#[test]
fn reasoning_is_carried_only_when_it_is_over_and_the_template_renders_it() {
    let original = parse(CHAT, model::request(CHAT, 1).to_string());
    let event = |delta: Value, prompt: u32, output: u32| {
        let usage = json!({"prompt_tokens": prompt, "completion_tokens": output});
        format!("data: {}\n\n", json!({"choices": [{"delta": delta}], "usage": usage}))
    };
    let mut first = Rewriter::new(Terms::of(&original).unwrap(), Dialect::Vllm);
    first.push(event(json!({"reasoning": "Let me think."}), 5, 6).as_bytes());
    assert_eq!(first.points(), []);
    first.push(event(json!({"content": "It"}), 5, 8).as_bytes());
    let [point] = first.points()[..] else { panic!("{:?}", first.points()) };
    let (body, second) = first.continued(&original, point).unwrap();
    let last = &serde_json::from_slice::<Value>(&body).unwrap()["messages"][1];
    assert_eq!(*last, json!({"role": "assistant", "content": "It", "reasoning": "Let me think."}));
    for (delta, prompt, fits) in [("content", 13, true), ("content", 6, false), ("reasoning", 13, false)] {
        let mut second = second.clone();
        second.push(event(json!({delta: " is"}), prompt, 1).as_bytes());
        assert_eq!((second.is_joined(), second.has_output()), (fits, fits), "{delta} after {prompt}");
    }
}
