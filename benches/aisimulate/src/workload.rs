//! The traffic, in the simulator's terms. Every router gets the same, with no session ids.

use std::ops::Range;

use aisimulate_core::replay::loadgen::{SessionTrace, Trace, TurnTrace};
use anyhow::{Context, Result, ensure};
use shunter::workbench::Arrival;
use shunter::workbench::sessions::Sessions;

use crate::Options;

/// What an id stands for in each format, and what all sessions start with, as `shunter replay` takes them.
const MOONCAKE_ID_TOKENS: usize = 512;
const SESSION_ID_TOKENS: u32 = 64;
const SHARED_TOKENS: u32 = 12_288;
/// `Sessions` cuts its prompts into blocks of this size.
const BLOCK_TOKENS: usize = 256;
/// The simulator takes at least this long for a token.
const LEAST_TOKEN_MS: f64 = 1.0;

pub struct Workload {
    pub trace: Trace,
    pub closed_loop: Option<ClosedLoop>,
}

#[derive(Clone, Copy)]
pub struct ClosedLoop {
    pub agents: usize,
    pub duration_ms: f64,
}

impl Workload {
    pub fn read(options: &Options) -> Result<Self> {
        let file = options.trace.display().to_string();
        let text = std::fs::read_to_string(&options.trace).with_context(|| format!("cannot read {file}"))?;
        let has_sessions = Sessions::is_their_format(&text);
        ensure!(has_sessions == options.agents.is_some(), "a file of sessions needs --agents, and a trace takes none");
        let Some(agents) = options.agents else {
            let trace = Trace::from_mooncake(&options.trace, MOONCAKE_ID_TOKENS)?.normalize_session_starts()?;
            return Ok(Self { trace: trace.speed_up_timing(options.rate)?, closed_loop: None });
        };
        let sessions = Sessions::parse(&file, &text, SESSION_ID_TOKENS, SHARED_TOKENS)?;
        let closed_loop = ClosedLoop { agents: agents.get(), duration_ms: 1e3 * f64::from(options.seconds) };
        Ok(Self { trace: closed_loop.trace(&sessions), closed_loop: Some(closed_loop) })
    }

    /// The time in which answers count, if it is not the whole run.
    pub fn window_ms(&self) -> Option<Range<f64>> {
        self.closed_loop.map(|closed| closed.duration_ms / 4.0..closed.duration_ms)
    }
}

impl ClosedLoop {
    /// Enough sessions to keep every agent going to the end, however fast they are answered.
    fn trace(self, recorded: &Sessions) -> Trace {
        let session = |number| SessionTrace {
            session_id: format!("{number}"),
            first_arrival_timestamp_ms: None,
            turns: (0..).map_while(|index| recorded.turn(number, index)).map(turn).collect(),
        };
        let least_ms = |turn: &TurnTrace| turn.delay_after_previous_ms + LEAST_TOKEN_MS * turn.max_output_tokens as f64;
        let mut sessions = Vec::from_iter((0..self.agents).map(session));
        let mut unfilled_ms = self.agents as f64 * self.duration_ms;
        while unfilled_ms > 0.0 {
            let next = session(sessions.len());
            unfilled_ms -= next.turns.iter().map(least_ms).sum::<f64>();
            sessions.push(next);
        }
        Trace { block_size: BLOCK_TOKENS, sessions }
    }
}

fn turn(Arrival { at, prompt, output, .. }: Arrival) -> TurnTrace {
    // The simulator wants an id for a last, partial block too.
    let ids = prompt.blocks.iter().map(|block| block.hash as u32).chain([prompt.tokens]);
    TurnTrace {
        input_length: prompt.tokens as usize,
        max_output_tokens: output.max(1) as usize,
        hash_ids: ids.take((prompt.tokens as usize).div_ceil(BLOCK_TOKENS)).collect(),
        delay_after_previous_ms: 1e3 * at,
        synthetic_session_id: true,
        ..TurnTrace::default()
    }
}
