//! Sessions for a closed loop: read from a file of them, or found in a trace of requests.

use foldhash::HashMap;
use serde::Deserialize;

use super::trace::{MAX_TOKENS, read_lines};
use super::workload::Arrival;
use crate::clock::Seconds;
use crate::error::Diagnostic;
use crate::fleet::Footprint;
use crate::request::{Block, Prompt, mix};

/// A prefix is a shared one if this many sessions of a trace have it.
const SHARED_BY: usize = 3;
/// The gateway cuts a long prompt into blocks of this size.
const BLOCK_TOKENS: u32 = 256;
/// A trace has only arrivals, so an answer is taken to have come at this pace.
const SECONDS_PER_OUTPUT_TOKEN: Seconds = 0.025;
const MAX_PAUSE: Seconds = 3e7;

/// Each is played again and again, with a context that is new but for the prefix which sessions share.
pub struct Sessions(Vec<Session>);

struct Session {
    turns: Vec<Arrival>,
    shared_tokens: u32,
}

#[derive(Deserialize)]
struct SessionLine {
    turns: Vec<TurnLine>,
}

#[derive(Deserialize)]
struct TurnLine {
    pause: Seconds,
    output: u32,
    /// Runs of ids, each a first id and a count. Ids are local to the session.
    blocks: Vec<(u64, u32)>,
}

impl Sessions {
    /// The defaults for `parse`.
    pub const ID_TOKENS: u32 = 64;
    pub const SHARED_TOKENS: u32 = 12_288;

    pub fn is_their_format(text: &str) -> bool {
        text.trim_start().lines().next().is_some_and(|line| line.contains("\"turns\""))
    }

    /// An id stands for `id_tokens` tokens, and every session starts with the same `shared_tokens`.
    pub fn parse(file: &str, text: &str, id_tokens: u32, shared_tokens: u32) -> Result<Self, Diagnostic> {
        let session = |line: SessionLine| {
            let turns = line.turns.iter().map(|turn| turn.arrival(id_tokens, shared_tokens));
            let turns = turns.collect::<Result<Vec<_>, _>>()?;
            if turns.is_empty() { Err("a session needs a turn".into()) } else { Ok(Session { turns, shared_tokens }) }
        };
        read_lines(file, text, session).map(Self)
    }

    /// Joins each request to the one whose prompt it continues, as the gateway does.
    pub fn find(arrivals: &[Arrival]) -> Self {
        let mut sessions = Vec::<Session>::new();
        let mut by_anchor = HashMap::<u64, (usize, Seconds)>::default();
        let mut users = HashMap::<u64, usize>::default();
        let shared_tokens = |users: &HashMap<u64, usize>, prompt: &Prompt| {
            let shared = prompt.blocks.iter().take_while(|block| users.get(&block.hash) >= Some(&SHARED_BY));
            shared.last().map_or(0, |block| block.end)
        };
        for arrival in arrivals {
            let shared = shared_tokens(&users, &arrival.prompt);
            let footprint = Footprint::of(&arrival.prompt, shared, |anchor| by_anchor.contains_key(&anchor));
            let last = footprint.and_then(|footprint| by_anchor.remove(&footprint.previous?));
            let (index, ended) = last.unwrap_or((sessions.len(), arrival.at));
            if last.is_none() {
                sessions.push(Session { turns: Vec::new(), shared_tokens: 0 });
                arrival.prompt.blocks.iter().for_each(|block| *users.entry(block.hash).or_default() += 1);
            }
            sessions[index].turns.push(Arrival { at: (arrival.at - ended).max(0.0), ..arrival.clone() });
            let ends = arrival.at + f64::from(arrival.output) * SECONDS_PER_OUTPUT_TOKEN;
            by_anchor.extend(footprint.map(|footprint| (footprint.anchor, (index, ends))));
        }
        for session in &mut sessions {
            session.shared_tokens = shared_tokens(&users, &session.turns[0].prompt);
        }
        Self(sessions)
    }

    pub fn turns_mut(&mut self) -> impl Iterator<Item = &mut Arrival> {
        self.0.iter_mut().flat_map(|session| &mut session.turns)
    }

    /// A turn of the session that is played as number `number`.
    pub fn turn(&self, number: usize, index: usize) -> Option<Arrival> {
        let session = &self.0[number % self.0.len()];
        let mut turn = session.turns.get(index)?.clone();
        let salt = mix(number as u64 + 1);
        for block in turn.prompt.blocks.iter_mut().filter(|block| block.end > session.shared_tokens) {
            block.hash = mix(block.hash ^ salt);
        }
        Some(Arrival { session: turn.session.map(|id| id ^ salt), ..turn })
    }
}

impl TurnLine {
    fn arrival(&self, id_tokens: u32, shared_tokens: u32) -> Result<Arrival, String> {
        let count: u64 = self.blocks.iter().map(|(_, count)| u64::from(*count)).sum();
        if count.saturating_mul(id_tokens.into()).max(self.output.into()) > MAX_TOKENS.into() {
            return Err(format!("a length is over {MAX_TOKENS} tokens"));
        }
        if !(0.0..MAX_PAUSE).contains(&self.pause) {
            return Err("a `pause` is in seconds, from 0 to a year".into());
        }
        let mut prompt = Prompt::default();
        let mut hash = 0;
        for id in
            self.blocks.iter().flat_map(|(first, count)| (0..*count).map(|offset| first.wrapping_add(offset.into())))
        {
            prompt.tokens += id_tokens;
            hash = mix(hash ^ if prompt.tokens <= shared_tokens { 0 } else { id }).wrapping_add(1);
            if prompt.tokens - prompt.blocks.last().map_or(0, |block| block.end) >= BLOCK_TOKENS {
                prompt.blocks.push(Block { hash, end: prompt.tokens });
            }
        }
        Ok(Arrival::new(self.pause, prompt, self.output))
    }
}
