//! The ways into the queue and out of it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::hold_log::HoldLog;
use super::line::{Deliver, Line, Tenant};
use crate::clock::Seconds;
use crate::policy::{Conditions, RoutingRequest};
use crate::scheduler::decision::{Decision, Outcome};
use crate::scheduler::pool::{Pool, PoolState};

/// A place in the queue, given up on drop.
pub struct Ticket {
    state: PoolState,
    id: u64,
    tenant: Tenant,
    pub log: Arc<HoldLog>,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.state.edit_line(|line| line.remove(self.id));
        if let Some(tenant) = &self.tenant {
            self.state.fleet.tenants(|tenants| tenants.end_wait(tenant));
        }
    }
}

impl Pool {
    /// Decides at once if nobody is waiting. `None` means that the request must `wait`.
    pub fn submit(&self, routing: &RoutingRequest, now: Seconds) -> Option<Outcome> {
        if routing.attempt == 1 {
            self.state.fleet.note_arrival(routing.arrival_tokens);
        }
        if self.policy.reads_prompt {
            routing.request.prompt();
        }
        if self.state.waiting() > 0 {
            return None;
        }
        match self.decide(routing, &Conditions::default(), now) {
            Decision::Go(placement) => Some(Ok(placement)),
            Decision::Refuse(refusal) => Some(Err(refusal)),
            Decision::Hold(_) => None,
        }
    }

    /// Joins the queue, to be asked again at once: a change since `submit` signalled nobody, and only a pass knows who
    /// is ahead. A later pass calls `deliver`, or drops it if the pool is removed.
    pub fn wait(&self, routing: RoutingRequest, now: Seconds, deliver: Deliver) -> Ticket {
        let share = routing.request.tenant.as_deref().and_then(|tenant| self.shares.get(tenant)).map_or(1.0, |it| *it);
        let tenant = routing.request.tenant.clone();
        if let Some(tenant) = &tenant {
            self.state.fleet.tenants(|tenants| tenants.begin_wait(tenant, now));
        }
        let log = Arc::<HoldLog>::default();
        let id = self.state.edit_line(|line| line.push(routing, share, deliver, log.clone(), now));
        self.state.fleet.signal_change();
        Ticket { state: self.state.clone(), id, tenant, log }
    }
}

impl PoolState {
    /// Has the waiters asked again, under a new version of the pool.
    pub fn wake(&self) {
        self.queue.line.lock().generation += 1;
        self.fleet.signal_change();
    }

    /// For a pool that is gone: each waiter has to look for another.
    pub fn close(&self) {
        let emptied = self.edit_line(|line| {
            let emptied = std::mem::take(line);
            line.is_closed = true;
            emptied
        });
        self.wake();
        drop(emptied);
    }

    pub(super) fn deliver(&self, id: u64, outcome: Outcome) {
        let waiter = self.edit_line(|line| {
            let waiter = line.remove(id)?;
            if outcome.is_ok() {
                line.note_turn(&waiter.routing);
            }
            Some(waiter)
        });
        if let Some(waiter) = waiter {
            (waiter.deliver)(outcome);
        }
    }

    fn edit_line<T>(&self, edit: impl FnOnce(&mut Line) -> T) -> T {
        let mut line = self.queue.line.lock();
        let result = edit(&mut line);
        self.queue.length.store(line.waiters.len(), Ordering::Relaxed);
        self.fleet.set_watched(!line.waiters.is_empty());
        result
    }
}
