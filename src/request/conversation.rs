//! A number that is the same for every turn of one conversation, on every gateway.

use twox_hash::XxHash3_64;

use super::{Request, mix};
use crate::json::{self, Token, Value};

pub struct Conversation {
    pub key: u64,
    pub stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// The request has a session id or an earlier answer, so its key is that of the turns before.
    Known,
    /// The user's first words, after a system prompt.
    First,
    /// The user's words alone: a first turn, or a whole history in one piece of text.
    Bare,
}

pub fn key(request: &Request) -> u64 {
    of(request).key
}

/// The key comes from the session's id, or else from what the user said before the first answer. The system prompt is
/// left out, since many conversations share one, and some clients change theirs with each turn.
pub fn of(request: &Request) -> Conversation {
    let mut key = 0;
    let mut add = |text: &[u8]| key = mix(key ^ XxHash3_64::oneshot(text));
    add(request.tenant.as_deref().unwrap_or_default().as_bytes());
    if let Some(session) = request.session() {
        add(session.as_bytes());
        return Conversation { key, stage: Stage::Known };
    }
    add(request.string("user").unwrap_or_default().as_bytes());
    let mut stage = Stage::Bare;
    let prompt = request.route.prompt.iter().filter(|name| !matches!(**name, "tools" | "system" | "instructions"));
    for field in prompt.filter_map(|name| request.body.get(name)) {
        let mut has_user_spoken = false;
        let mut is_answered = false;
        field.for_each_item(|item| match speaker(item) {
            _ if is_answered => {}
            Speaker::Operator => stage = Stage::First,
            Speaker::User => {
                has_user_spoken = true;
                for_each_text(item, &mut add);
            }
            // A greeting that comes first answers nothing.
            Speaker::Model if !has_user_spoken => stage = Stage::First,
            Speaker::Model => (is_answered, stage) = (true, Stage::Known),
        });
    }
    Conversation { key, stage }
}

enum Speaker {
    Operator,
    User,
    Model,
}

/// A prompt that is no message counts as the user's.
fn speaker(item: Value) -> Speaker {
    let mut speaker = if item.text().starts_with(b"{") { Speaker::Model } else { Speaker::User };
    item.for_each_field(|name, value| match (name, value.text()) {
        ("role", b"\"system\"" | b"\"developer\"") => speaker = Speaker::Operator,
        ("role", b"\"user\"") => speaker = Speaker::User,
        _ => {}
    });
    speaker
}

/// Visits what a message says, in whichever form. Its labels are left out, as clients move them from turn to turn.
fn for_each_text(item: Value, visit: &mut impl FnMut(&[u8])) {
    let text = item.text();
    let mut is_label = false;
    let on_token = |token, span: std::ops::Range<usize>, _| match token {
        Token::Key => is_label = matches!(&text[span], b"\"role\"" | b"\"type\"" | b"\"ttl\"" | b"\"id\""),
        Token::String { .. } if !is_label => visit(json::unescape(&text[span.start + 1..span.end - 1]).as_bytes()),
        Token::Integers => visit(&text[span]),
        _ => {}
    };
    // A run of token ids is no value by itself.
    if json::walk(text, on_token).is_err() {
        visit(text);
    }
}
