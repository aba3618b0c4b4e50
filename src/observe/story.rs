//! Tells in words what became of one request, and where its time went.

use super::line::Line;
use crate::scheduler::HoldCause;

/// A shorter upload or wait is not worth a sentence.
const NOTABLE_MS: f64 = 20.0;
/// A hit that is off its prediction by this part of the prompt has another cause than a rough estimate.
const MISPREDICTED: f64 = 0.25;

pub fn story(line: &Line) -> Vec<String> {
    let opening = [Some(headline(line)), largest_part(line), Some(arrival(line)), upload(line), hold(line)];
    let failures = line.failed_attempts.iter().map(|attempt| {
        let (sent, lasted) = (time(attempt.sent_ms), time(attempt.ended_ms - attempt.sent_ms));
        let target = target(&attempt.worker, attempt.rank);
        format!("At {sent} it was sent to {target}, and that attempt ended after {lasted}: {}.", attempt.error)
    });
    let closing = [fallback(line), placement(line), load(line), hits(line), answer(line)];
    opening.into_iter().flatten().chain(failures).chain(closing.into_iter().flatten()).collect()
}

fn headline(line: &Line) -> String {
    let (id, took) = (&line.request_id, time(line.duration_ms));
    let first_token = line.first_token_ms.map(|ms| format!(" Its first token came after {}.", time(ms)));
    let outcome = match (line.status, &line.cause) {
        (499, _) => format!("The client of request {id} left after {took}."),
        (status, Some(cause)) => format!("Request {id} ended after {took} with {status}, `{cause}`."),
        (status @ 400.., None) => format!("Request {id} got the worker's own {status} after {took}."),
        (_, None) => format!("Request {id} was answered in {took}."),
    };
    outcome + first_token.as_deref().unwrap_or_default()
}

fn largest_part(line: &Line) -> Option<String> {
    let at_worker = line.sent_ms.filter(|_| !has_only_failed(line));
    let resumed_at = line.first_token_ms.zip(at_worker).map(|(first, sent)| first.max(sent));
    // An attempt that gave tokens before it failed counts as generating.
    let is_wasted = |sent_ms| line.first_token_ms.is_none_or(|first| sent_ms < first && line.resumes == 0);
    let failed = line.failed_attempts.iter().filter(|it| is_wasted(it.sent_ms)).map(|it| it.ended_ms - it.sent_ms);
    let parts = [
        ("receiving it from the client", line.upload_ms),
        ("waiting in the gateway's queue", line.queue_ms),
        ("attempts that failed", failed.sum()),
        ("waiting for the worker's first token", resumed_at.zip(at_worker).map_or(0.0, |(first, sent)| first - sent)),
        ("generating the answer", line.first_token_ms.map_or(0.0, |first| line.duration_ms - first)),
        ("waiting for the worker", at_worker.filter(|_| resumed_at.is_none()).map_or(0.0, |at| line.duration_ms - at)),
    ];
    let (part, ms) = parts.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).filter(|(_, ms)| *ms >= NOTABLE_MS)?;
    Some(format!("The largest part of its time, {} or {}, went to {part}.", time(ms), percent(ms, line.duration_ms)))
}

fn arrival(line: &Line) -> String {
    let tenant = line.tenant.as_ref().map(|tenant| format!(" from tenant {tenant}")).unwrap_or_default();
    let model = line.model.as_ref().map(|model| format!(" for the model `{model}`")).unwrap_or_default();
    let mut sentence = format!("It came to {} at {}{tenant}{model}", line.route, line.time);
    if line.request_bytes > 0 {
        sentence += &format!(", with a body of {}", bytesize::ByteSize::b(line.request_bytes as u64));
    }
    match (line.prompt_tokens.filter(|_| line.usage_estimated != Some(true)), line.estimated_tokens) {
        (Some(tokens), _) => format!("{sentence} and {tokens} prompt tokens."),
        (None, Some(tokens @ 1..)) => format!("{sentence} and about {tokens} prompt tokens."),
        (None, _) => sentence + ".",
    }
}

fn upload(line: &Line) -> Option<String> {
    (line.upload_ms >= NOTABLE_MS).then(|| format!("Its body took {} to arrive and be read.", time(line.upload_ms)))
}

fn hold(line: &Line) -> Option<String> {
    let held = format!("It was held for {}", time(line.queue_ms));
    let Some(hold) = &line.hold else {
        return (line.queue_ms >= NOTABLE_MS).then(|| format!("{held}, behind the requests that came before it."));
    };
    let awaited = hold.worker.as_ref().zip(hold.rank).map(|(url, rank)| target(url, rank));
    let awaited = HoldCause::named(&hold.cause).waits_for(awaited.as_deref());
    Some(format!(
        "{held}, mostly waiting for {awaited}. The queue then had up to {}.",
        count(hold.queue_length as u64, "request")
    ))
}

fn fallback(line: &Line) -> Option<String> {
    let cause = match line.fallback.as_deref()? {
        "no_worker" => "its route had no worker",
        "too_long" => "it was too long for its route",
        "spilled" => "its route had held it for `spill_after`",
        _ => "it had failed where it was",
    };
    Some(format!("It went on to pool {}, since {cause}.", line.pool.as_ref()?))
}

fn placement(line: &Line) -> Option<String> {
    let main = target(line.worker.as_ref().filter(|_| !has_only_failed(line))?, line.rank?);
    let mut sentence = match line.sent_ms {
        Some(ms) => format!("At {} it was sent to ", time(ms)),
        None => "It was sent to ".into(),
    };
    match line.prefill_worker.as_ref().zip(line.prefill_rank) {
        Some((url, rank)) => sentence += &format!("{} for prefill and {main} for decode", target(url, rank)),
        None => sentence += &main,
    }
    sentence += &format!(" in pool {}", line.pool.as_ref()?);
    if let Some(model) = &line.worker_model {
        sentence += &format!(", as `{model}`");
    }
    match (&line.policy, line.side.as_deref()) {
        (Some(policy), Some("candidate")) => sentence += &format!(", by the candidate policy {policy}"),
        (None, Some("candidate")) => sentence += ", by the candidate policy",
        (Some(policy), _) => sentence += &format!(", by the policy {policy}"),
        (None, _) => {}
    }
    Some(sentence + ".")
}

fn load(line: &Line) -> Option<String> {
    let load = line.load?;
    let which = if line.prefill_worker.is_some() { "The prefill target" } else { "That target" };
    let (open, usage) = (count(load.open.into(), "other request"), percent(load.kv_usage.into(), 1.0));
    let mut sentence = format!(
        "{which} had {open} open, {} tokens to prefill first, and {usage} of its KV cache in use.",
        load.queued_tokens
    );
    if load.others > 0 {
        let others = count(load.others.into(), "other target");
        sentence += &match (load.others_least_open, load.others_most_open) {
            (least, most) if least == most => format!(" The {others} had {least} open."),
            (least, most) => format!(" The {others} had from {least} to {most} open."),
        };
    }
    Some(sentence)
}

fn hits(line: &Line) -> Option<String> {
    let share = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
    let predicted = line.predicted_cached_tokens.zip(line.estimated_tokens);
    let predicted = predicted.map(|(cached, tokens)| share(cached.into(), tokens.into()));
    let reported = line.cached_tokens.zip(line.prompt_tokens).map(|(cached, tokens)| share(cached, tokens));
    let expected = |share| format!("The gateway expected {} of its prompt to be cached", percent(share, 1.0));
    Some(match (predicted, reported) {
        (Some(predicted), Some(reported)) => {
            let verdict = match predicted - reported {
                MISPREDICTED.. => " The engine had evicted the rest, or its cache is smaller than the gateway thinks.",
                _ => "",
            };
            format!("{}, and the engine reports {}.{verdict}", expected(predicted), percent(reported, 1.0))
        }
        (Some(predicted), None) => format!("{}. The engine did not say how much was.", expected(predicted)),
        (None, Some(reported)) => format!("The engine had {} of its prompt cached.", percent(reported, 1.0)),
        (None, None) => return None,
    })
}

fn answer(line: &Line) -> Option<String> {
    let about = if line.usage_estimated == Some(true) { "about " } else { "" };
    let output = line.output_tokens?;
    let mut sentence = format!("Its answer had {about}{}", count(output, "token"));
    if let Some(ms) = line.first_token_ms.map(|first| line.duration_ms - first).filter(|ms| *ms >= NOTABLE_MS) {
        sentence += &format!(", which came at {:.0} a second", output as f64 * 1e3 / ms);
    }
    if line.resumes > 0 {
        sentence += &format!(". The stream went on at another worker {}", count(line.resumes.into(), "time"));
    }
    Some(sentence + ".")
}

/// Whether the last attempt is among those that failed, and so has been told already.
fn has_only_failed(line: &Line) -> bool {
    line.failed_attempts.last().is_some_and(|attempt| Some(attempt.sent_ms) == line.sent_ms)
}

fn target(url: &str, rank: i64) -> String {
    format!("{url} rank {rank}")
}

fn time(ms: f64) -> String {
    match ms {
        ..10.0 => format!("{ms:.1} ms"),
        ..1000.0 => format!("{ms:.0} ms"),
        _ => format!("{:.1} s", ms / 1e3),
    }
}

fn percent(part: f64, whole: f64) -> String {
    format!("{:.0}%", (100.0 * part / whole).min(100.0))
}

fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
