//! Lets a stream go on at another worker. A pool without `resume` runs none of this.
//!
//! `rewriter` follows the answer and joins its parts, and `moves` gets each further part from a worker.

mod budget;
mod event;
mod lookout;
mod moves;
mod rewriter;
mod transcript;

use std::sync::Arc;

use bytes::Bytes;

use self::budget::Allowance;
use self::lookout::Lookout;
pub use self::lookout::Sighting;
pub use self::rewriter::{Break, Rewriter};
use super::answer::Answer;
use super::failure::Cause;
use super::search::{Search, with_body};
use crate::clock::Seconds;
use crate::config::Limits;
use crate::control::Gateway;
use crate::engine::resume::{Dialect, Terms};
use crate::error::Refusal;
use crate::fleet::{Target, Worker};
use crate::request::Request;
use crate::throttle::throttled;
use crate::upstream::Reply;

pub enum Moved {
    /// The pump has a new answer to go on with.
    Elsewhere,
    /// The answer needs no more tokens, only these last bytes.
    Concluded(Bytes),
    Nowhere,
}

/// A stream that may have to go on elsewhere.
pub struct Resumable {
    pub rewriter: Rewriter,
    lookout: Lookout,
    /// A copy of the request, for as long as the stream can be resumed.
    kept: Option<(Arc<Request>, Allowance)>,
    pool: Arc<str>,
    /// The times that a worker has failed it.
    failures: u32,
}

impl Resumable {
    /// `None` if the request's answer could not be resumed, or there is no room to keep its body.
    pub fn of(search: &Search, gateway: &Arc<Gateway>, limits: &Limits) -> Option<Box<Self>> {
        let request = search.request();
        let terms = Terms::of(request)?;
        let Some(allowance) = Allowance::new(request.body.size(), limits.resume_bytes.bytes()) else {
            warn_of_budget();
            return None;
        };
        // The client's own bytes would go on counting as a buffered body.
        let copy = with_body(request, Bytes::copy_from_slice(request.body.text())).ok()?;
        let pool = search.served.pool.name.clone();
        Some(Box::new(Self {
            rewriter: Rewriter::new(terms, Dialect::Unknown),
            lookout: Lookout::new(gateway.clone(), pool.clone()),
            kept: Some((copy.into(), allowance)),
            pool,
            failures: 0,
        }))
    }

    /// Whether this is a stream that `address` has asked for.
    pub fn follows(&self, answer: &Answer) -> bool {
        let is_suited = self.rewriter.terms().suit(Dialect::of(&answer.target.worker));
        is_suited && answer.lease.is_some() && answer.reply.is_event_stream
    }

    /// The next events for the client, which may be none. Safe to cancel.
    pub async fn next(&mut self, reply: &mut Reply) -> Result<Bytes, Cause> {
        if !self.rewriter.has_output() && self.rewriter.broken().is_none() {
            feed(&mut self.rewriter, reply).await?;
            if let Some((request, allowance)) = &mut self.kept
                && !allowance.grow_to(request.body.size() + self.rewriter.size())
            {
                warn_of_budget();
                self.kept = None;
                self.rewriter.stop_recording();
            }
        }
        match self.rewriter.broken() {
            Some(Break::Failed(detail)) if !self.rewriter.has_output() => Err(Cause::broken(detail)),
            Some(Break::Misfit) if !self.rewriter.has_output() => Err(Cause::broken("its stream contradicts itself")),
            _ => Ok(self.rewriter.take_output()),
        }
    }

    pub fn next_look(&self) -> Seconds {
        self.lookout.due()
    }

    pub fn look(&mut self, target: &Target, now: Seconds) -> Option<Sighting> {
        if now < self.lookout.due() {
            return None;
        }
        let sighting = self.lookout.look(target, now);
        sighting.filter(|_| self.rewriter.is_resumable())
    }
}

/// The search as `worker` is to be sent it, with what `rewriter` needs of its stream. `None` if it is not followed.
pub fn address(search: &Search, worker: &Worker, rewriter: &mut Rewriter) -> Result<Option<Search>, Refusal> {
    let dialect = Dialect::of(worker);
    if !rewriter.terms().suit(dialect) {
        return Ok(None);
    }
    rewriter.set_dialect(dialect);
    let request = search.request();
    let mut edited = with_body(request, dialect.edits(request, rewriter.has_prefix()).joined(&request.body).into())?;
    edited.prompt = request.prompt.clone();
    let mut search = search.clone();
    search.routing.request = edited.into();
    Ok(Some(search))
}

/// Gives the rewriter the reply's next chunk. Safe to cancel.
async fn feed(rewriter: &mut Rewriter, reply: &mut Reply) -> Result<(), Cause> {
    let shows_cuts = !reply.ends_by_closing();
    rewriter.push(&reply.next().await?);
    if reply.remaining() == Some(0) {
        rewriter.end(shows_cuts);
    }
    Ok(())
}

fn warn_of_budget() {
    throttled!(warn, "a stream cannot be resumed, since `limits.resume_bytes` is used up");
}
