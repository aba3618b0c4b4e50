//! A number that is the same for every turn of one conversation, on every gateway.

use std::ops::ControlFlow;

use twox_hash::XxHash3_64;

use super::{Request, mix};
use crate::json::{self, Object, Token};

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
    let tenant = with_text(0, request.tenant.as_deref().unwrap_or_default().as_bytes());
    if let Some(session) = request.session() {
        return Conversation { key: with_text(tenant, session.as_bytes()), stage: Stage::Known };
    }
    let mut key = with_text(tenant, request.string("user").unwrap_or_default().as_bytes());
    let mut stage = Stage::Bare;
    let prompt = request.route.prompt.iter().filter(|name| !matches!(**name, "tools" | "system" | "instructions"));
    for field in prompt.filter_map(|name| request.body.get(name)) {
        let mut has_user_spoken = false;
        read_messages(&request.body, field.text(), |speaker, words| {
            match speaker {
                Speaker::Operator => stage = Stage::First,
                Speaker::User => (has_user_spoken, key) = (true, mix(key ^ words)),
                // A greeting that comes first answers nothing.
                Speaker::Model if !has_user_spoken => stage = Stage::First,
                Speaker::Model => {
                    stage = Stage::Known;
                    return ControlFlow::Break(());
                }
            }
            ControlFlow::Continue(())
        });
    }
    Conversation { key, stage }
}

#[derive(Clone, Copy)]
enum Speaker {
    Operator,
    User,
    Model,
}

/// Visits each message of a field, with a hash of what it says in whichever form. A prompt that is no message counts
/// as the user's. Labels are left out, as clients move them from turn to turn.
fn read_messages(body: &Object, field: &[u8], mut visit: impl FnMut(Speaker, u64) -> ControlFlow<()>) {
    let message_depth = usize::from(field.starts_with(b"["));
    let (mut speaker, mut words, mut name) = (Speaker::User, 0, &b""[..]);
    let mut scratch = Vec::new();
    let mut is_over = false;
    body.walk(field, |token, span, depth| {
        if is_over || depth < message_depth {
            return;
        }
        let text = &field[span];
        match (token, name) {
            (Token::Open, _) if depth == message_depth && text == b"{" => speaker = Speaker::Model,
            (Token::Key, _) => name = text,
            (Token::String { .. }, b"\"role\"") if depth == message_depth + 1 => match text {
                b"\"system\"" | b"\"developer\"" => speaker = Speaker::Operator,
                b"\"user\"" => speaker = Speaker::User,
                _ => {}
            },
            (Token::String { .. }, b"\"role\"" | b"\"type\"" | b"\"ttl\"" | b"\"id\"") => {}
            (Token::String { usual: false }, _) => words = with_text(words, json::respell(text, &mut scratch)),
            (Token::String { usual: true } | Token::Integers, _) => words = with_text(words, text),
            _ => {}
        }
        if depth == message_depth && token != Token::Open {
            is_over = visit(speaker, words).is_break();
            (speaker, words, name) = (Speaker::User, 0, b"");
        }
    });
}

fn with_text(hash: u64, text: &[u8]) -> u64 {
    mix(hash ^ XxHash3_64::oneshot(text))
}
