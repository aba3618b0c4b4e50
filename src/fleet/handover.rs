//! What a fleet has learned, in a form that the next process can take over in an upgrade, or a new replica in part.
//!
//! Targets go by their ids. Load is left out: the old process finishes its requests, and the engines report them.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::context::{Footprint, History};
use super::curve::Sample;
use super::loads::Loads;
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
    sessions: KnownSessions,
    pace: PoolPace,
}

#[derive(Serialize, Deserialize)]
struct TargetLearned {
    id: u64,
    blocks: Vec<(u64, u32)>,
    samples: Vec<Sample>,
    pace: Pace,
}

#[derive(Serialize, Deserialize)]
pub struct KnownSessions {
    /// The sender's clock.
    at: Seconds,
    habits: Habits,
    /// The paused ones, and of each target's the oldest first.
    contexts: Vec<Context>,
}

#[derive(Serialize, Deserialize)]
struct Context {
    target: u64,
    footprint: Footprint,
    history: History,
}

impl Fleet {
    pub fn learned(&self, targets: &[Target], now: Seconds) -> Learned {
        let of_target = |target: &Target| {
            let blocks = self.index.lock().guesses(target.slot);
            let loads = self.loads.lock();
            let load = &loads.slots[target.slot];
            TargetLearned { id: target.id, blocks, samples: load.speed.samples(), pace: load.pace.clone() }
        };
        let targets = targets.iter().map(of_target).collect();
        let shared_ends = self.index.lock().shared_ends();
        let sticky = self.sticky.lock().iter().rev().map(|(session, target)| (*session, *target)).collect();
        let loads = self.loads.lock();
        let mut sessions = loads.known_sessions(now);
        // The new process will hear no more of the running turns, so they are taken to have just ended.
        for load in &loads.slots {
            for turn in load.turns.values() {
                let history = turn.history_at_end(now);
                sessions.contexts.push(Context { target: load.id, footprint: turn.footprint, history });
            }
        }
        Learned { at: now, targets, shared_ends, sticky, sessions, pace: loads.pace.clone() }
    }

    pub fn known_sessions(&self, now: Seconds) -> KnownSessions {
        self.loads.lock().known_sessions(now)
    }

    /// Takes a replica's word for the sessions, if it has seen much more of them.
    pub fn catch_up(&self, known: KnownSessions, now: Seconds) {
        let mut loads = self.loads.lock();
        if known.habits.experience() > 2 * loads.sessions.experience() {
            loads.adopt_sessions(known, now);
        }
    }

    /// For a fleet that has served nothing yet. What is said of other targets than these is dropped.
    pub fn take_over(&self, learned: Learned, targets: &[Target], now: Seconds) {
        let slots: HashMap<_, _> = targets.iter().map(|target| (target.id, target.slot)).collect();
        let shift = now - learned.at;
        let loads = &mut *self.loads.lock();
        let mut index = self.index.lock();
        loads.adopt_sessions(learned.sessions, now);
        loads.pace = learned.pace;
        for TargetLearned { id, blocks, samples, pace } in learned.targets {
            let Some(&slot) = slots.get(&id) else { continue };
            index.restore(slot, &blocks);
            let load = &mut loads.slots[slot];
            load.pace = pace;
            for sample in samples {
                let sample = Sample { sent: sample.sent + shift, ..sample };
                load.speed.saw_first_token(sample, false, &mut loads.speed, targets.len());
            }
        }
        learned.shared_ends.into_iter().for_each(|hash| index.restore_shared_end(hash));
        let mut sticky = self.sticky.lock();
        for (session, target) in learned.sticky {
            sticky.put(session, target);
        }
    }
}

impl Loads {
    fn known_sessions(&self, now: Seconds) -> KnownSessions {
        let mut contexts = Vec::new();
        for load in &self.slots {
            for (footprint, ended) in load.residents.paused() {
                let history = self.sessions.get(footprint.anchor).map(|session| session.history).unwrap_or_default();
                contexts.push(Context { target: load.id, footprint, history: History { ended, ..history } });
            }
        }
        KnownSessions { at: now, habits: self.sessions.habits(), contexts }
    }

    fn adopt_sessions(&mut self, known: KnownSessions, now: Seconds) {
        let slots: HashMap<_, _> = self.slots.iter().enumerate().map(|(slot, load)| (load.id, slot)).collect();
        let shift = now - known.at;
        self.sessions.restore(known.habits, now);
        for Context { target, footprint, history } in known.contexts {
            let Some(&slot) = slots.get(&target) else { continue };
            if self.sessions.get(footprint.anchor).is_some() {
                continue;
            }
            let history = History { started: history.started + shift, ended: history.ended + shift, ..history };
            self.slots[slot].residents.start(&footprint);
            self.slots[slot].residents.pause(footprint, 0, history.ended);
            self.sessions.end_turn(&footprint, Session { history, home: slot });
        }
    }
}
