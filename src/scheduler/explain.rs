//! Where a request would go and why, with nothing sent or changed.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::decide::PickResult;
use super::decision::HoldCause;
use super::eligible::Shortage;
use super::pool::Pool;
use crate::clock::Seconds;
use crate::policy::{Conditions, RoutingRequest, Selection, TARGET_FACTS, Verdict};

#[derive(Serialize, Deserialize)]
pub struct Explanation {
    pub pool: String,
    pub policy: String,
    pub tokens: u32,
    /// Why the script was not asked at all.
    pub refusal: Option<String>,
    pub legs: Vec<LegExplanation>,
}

#[derive(Serialize, Deserialize)]
pub struct LegExplanation {
    pub leg: String,
    pub verdict: String,
    pub script_error: Option<String>,
    pub targets: Vec<Candidate>,
}

#[derive(Serialize, Deserialize)]
pub struct Candidate {
    pub url: String,
    pub chosen: bool,
    /// Whether a request that is held waits for it.
    #[serde(default)]
    pub awaited: bool,
    /// Why it was left out, if not for its score.
    pub ruled_out: Option<String>,
    /// Its value in the column that the script chose by.
    pub score: Option<f64>,
    pub facts: Map<String, Value>,
}

impl Pool {
    pub fn explain(&self, routing: &RoutingRequest, now: Seconds) -> Explanation {
        let queue_length = self.state.waiting();
        let held_tokens = self.state.queue.held_tokens().filter(|_| queue_length > 0);
        let conditions = Conditions { queue_length, held_tokens, is_explained: true, ..Conditions::default() };
        let (legs, refusal) = match self.consult(routing, &conditions, now) {
            Ok(picks) => (picks.iter().map(|picked| picked.explain(self)).collect(), None),
            Err(Shortage::NoWorkerYet) => (Vec::new(), Some("It would wait for a worker to come up.".into())),
            Err(Shortage::Refused(refusal)) => (Vec::new(), Some(format!("{}: {}", refusal.status, refusal.message))),
        };
        let (pool, policy) = (self.name.to_string(), self.policy.for_side(routing.side).name.clone());
        Explanation { pool, policy, tokens: routing.request.prompt().tokens, refusal, legs }
    }
}

impl PickResult {
    fn explain(&self, pool: &Pool) -> LegExplanation {
        let context = &self.context;
        let scores = self.effects.choice.as_ref().map(|choice| &choice.scores);
        let columns: Vec<_> = TARGET_FACTS.iter().map(|fact| (fact, fact.read(context, &context.targets))).collect();
        let awaited = self.effects.best_target().filter(|_| matches!(self.verdict, Verdict::Hold(_)));
        let winner = self.position().or(awaited);
        let ruled_out = |position: &u32| {
            let mut selections = self.effects.selections.iter();
            let led_to_winner = |it: &Selection| winner.is_none_or(|winner| it.after.contains(&winner));
            selections.find(|it| led_to_winner(it) && it.before.contains(position) && !it.after.contains(position))
        };
        let name = |position: u32| {
            let target = &context.targets[position as usize];
            format!("{} rank {}", target.worker.url(), target.rank())
        };
        let candidate = |position: &u32| {
            let at = *position as usize;
            let facts = columns.iter().map(|(fact, values)| {
                (fact.name.into(), if fact.whole { Value::from(values[at] as i64) } else { values[at].into() })
            });
            Candidate {
                url: context.targets[at].worker.url().into(),
                chosen: self.position() == Some(*position),
                awaited: awaited == Some(*position),
                ruled_out: ruled_out(position).map(|selection| selection.reason.into()),
                score: scores.map(|scores| scores[at]),
                facts: facts.collect(),
            }
        };
        let verdict = match &self.verdict {
            Verdict::Go(position) if !pool.waits_for_share(context, *position) => format!("go to {}", name(*position)),
            Verdict::Go(position) => {
                format!("hold, waiting for {}; then go to {}", HoldCause::Share.waits_for(None), name(*position))
            }
            Verdict::Hold(order) => {
                let waits_for = self.hold_cause().waits_for(awaited.map(name).as_deref());
                let class = Some(self.effects.class).filter(|class| *class != 0.0);
                let class = class.map(|class| format!(", in class {class}")).unwrap_or_default();
                format!(
                    "hold, waiting for {waits_for}; its order in the queue is {}{class}",
                    (order * 100.0).round() / 100.0
                )
            }
            Verdict::Reject(refusal) => format!("reject with {}: {}", refusal.status.as_u16(), refusal.message),
            Verdict::Skip => "skip".into(),
            Verdict::NoTarget => "reject with 503: the script selected from an empty set".into(),
        };
        LegExplanation {
            leg: context.leg.name().into(),
            verdict,
            script_error: self.error.as_ref().map(ToString::to_string),
            targets: context.eligible.iter().map(candidate).collect(),
        }
    }
}
