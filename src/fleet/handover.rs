//! What a fleet has learned, in a form that the next process can take over in an upgrade.
//!
//! Targets go by their ids. Load is left out: the old process finishes its requests, and the engines report them.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::context::{Footprint, History};
use super::curve::Sample;
use super::pace::{Pace, PoolPace};
use super::sessions::{Habits, Session};
use super::state::Fleet;
use super::worker::Target;
use crate::clock::Seconds;

#[derive(Serialize, Deserialize)]
pub struct Learned {
    /// The old process's clock, from which all times here are moved to the new one's.
    at: Seconds,
    targets: Vec<TargetLearned>,
    shared_ends: Vec<u64>,
    /// Each session's hash and its target, oldest first.
    sticky: Vec<(u64, u64)>,
    habits: Habits,
    pace: PoolPace,
}

#[derive(Serialize, Deserialize)]
struct TargetLearned {
    id: u64,
    blocks: Vec<(u64, u32)>,
    samples: Vec<Sample>,
    pace: Pace,
    /// Oldest first. A running turn is taken to have just ended.
    contexts: Vec<(Footprint, History)>,
}

impl Fleet {
    pub fn learned(&self, targets: &[Target], now: Seconds) -> Learned {
        let of_target = |target: &Target| {
            let blocks = self.index.lock().guesses(target.slot);
            let loads = self.loads.lock();
            let load = &loads.slots[target.slot];
            let paused = load.residents.paused().map(|(footprint, ended)| {
                let history = loads.sessions.get(footprint.anchor).map(|session| session.history);
                (footprint, History { ended, ..history.unwrap_or_default() })
            });
            let running = load.turns.values().map(|turn| (turn.footprint, turn.history_at_end(now)));
            let contexts = paused.chain(running).collect();
            TargetLearned { id: target.id, blocks, samples: load.speed.samples(), pace: load.pace.clone(), contexts }
        };
        let targets = targets.iter().map(of_target).collect();
        let shared_ends = self.index.lock().shared_ends();
        let sticky = self.sticky.lock().iter().rev().map(|(session, target)| (*session, *target)).collect();
        let loads = self.loads.lock();
        Learned { at: now, targets, shared_ends, sticky, habits: loads.sessions.habits(), pace: loads.pace.clone() }
    }

    /// For a fleet that has served nothing yet. What is said of other targets than these is dropped.
    pub fn take_over(&self, learned: Learned, targets: &[Target], now: Seconds) {
        let slots: HashMap<_, _> = targets.iter().map(|target| (target.id, target.slot)).collect();
        let shift = now - learned.at;
        let loads = &mut *self.loads.lock();
        let mut index = self.index.lock();
        loads.sessions.restore(learned.habits, now);
        loads.pace = learned.pace;
        for TargetLearned { id, blocks, samples, pace, contexts } in learned.targets {
            let Some(&slot) = slots.get(&id) else { continue };
            index.restore(slot, &blocks);
            let load = &mut loads.slots[slot];
            load.pace = pace;
            for sample in samples {
                let sample = Sample { sent: sample.sent + shift, ..sample };
                load.speed.saw_first_token(sample, false, &mut loads.speed, targets.len());
            }
            for (footprint, history) in contexts {
                let history = History { started: history.started + shift, ended: history.ended + shift, ..history };
                load.residents.start(&footprint);
                load.residents.pause(footprint, 0, history.ended);
                loads.sessions.end_turn(&footprint, Session { history, home: slot });
            }
        }
        learned.shared_ends.into_iter().for_each(|hash| index.restore_shared_end(hash));
        let mut sticky = self.sticky.lock();
        for (session, target) in learned.sticky {
            sticky.put(session, target);
        }
    }
}
