//! Why one request has been held, kept where its client's task can read it however the wait ends.

use parking_lot::Mutex;

use crate::clock::Seconds;
use crate::fleet::Target;
use crate::scheduler::decision::HoldCause;

#[derive(Default)]
pub struct HoldLog(Mutex<Spells>);

#[derive(Default)]
struct Spells {
    /// The time for which each cause has held it, before the present spell.
    lasted: Vec<(HoldCause, Seconds)>,
    present: Option<(HoldCause, Seconds)>,
    awaited: Option<Target>,
    queue_length: usize,
}

/// The cause that has held a request for longest, its best target when it was last asked, and the longest queue.
pub struct HoldReason {
    pub cause: HoldCause,
    pub awaited: Option<Target>,
    pub queue_length: usize,
}

impl HoldLog {
    pub(super) fn note(&self, cause: HoldCause, awaited: Option<&Target>, queue_length: usize, now: Seconds) {
        let spells = &mut *self.0.lock();
        spells.queue_length = spells.queue_length.max(queue_length);
        if let Some(target) = awaited.filter(|new| spells.awaited.as_ref().is_none_or(|old| old.id != new.id)) {
            spells.awaited = Some(target.clone());
        }
        if spells.present.is_none_or(|(present, _)| present != cause) {
            spells.end_spell(now);
            spells.present = Some((cause, now));
        }
    }

    /// `None` if the script never held it.
    pub fn close(&self, now: Seconds) -> Option<HoldReason> {
        let spells = &mut *self.0.lock();
        spells.end_spell(now);
        let (cause, _) = *spells.lasted.iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
        Some(HoldReason { cause, awaited: spells.awaited.clone(), queue_length: spells.queue_length })
    }
}

impl Spells {
    fn end_spell(&mut self, now: Seconds) {
        let Some((cause, since)) = self.present.take() else { return };
        match self.lasted.iter_mut().find(|(known, _)| *known == cause) {
            Some((_, lasted)) => *lasted += now - since,
            None => self.lasted.push((cause, now - since)),
        }
    }
}
