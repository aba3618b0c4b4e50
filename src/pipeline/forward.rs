//! The stages of a request whose body Pingora forwards unread.

use pingora::http::{RequestHeader, ResponseHeader};

use super::body;
use super::downstream::Downstream;
use super::exchange::Exchange;
use super::failure::{Cause, Failure, Fault, record_failure, record_refusal};
use super::passthrough::Passthrough;
use super::route::check_pool;
use super::search::{self, Search};
use super::sink::Stop;
use crate::clock;
use crate::error::Refusal;

impl Exchange {
    /// Extracts the rank from the headers, and places the request in the pool of this name.
    pub async fn place_unread(&mut self, downstream: &mut impl Downstream, pool: &str) -> Result<Passthrough, Stop> {
        let request = self.prepare_unread(downstream).await?;
        let served = search::pool_for(&self.pipeline.gateway, &request, Some(pool), &[])?;
        check_pool(self.client.tenant.as_deref(), &served)?;
        self.routed(&served);
        let mut search = Search::new(served, request, Some(pool.into()));
        let placed = self.place(downstream, &mut search).await;
        self.account.searched(&mut search);
        let placement = placed?;
        self.account.placed(&placement, &search.served.pool);
        Ok(Passthrough::new(&search, placement.main))
    }

    pub fn forward_head(&self, passthrough: &Passthrough, head: &RequestHeader) -> pingora::Result<RequestHeader> {
        passthrough.worker_head(head, &self.client)
    }

    /// Holds an upload of `size` bytes so far to the limits on a body.
    pub fn check_upload(&self, size: usize) -> Result<(), Refusal> {
        let summary = &self.account.summary;
        body::check_size(size, &self.settings.config.limits)?;
        body::check_pace(&self.settings.config, summary.started + summary.queued)
    }

    /// Takes note of the worker's head. The passthrough is given back if its answer is a good one.
    pub fn forward_answer(&mut self, mut passthrough: Passthrough, head: &mut ResponseHeader) -> Option<Passthrough> {
        self.stamp(head);
        let lease = &mut passthrough.lease;
        if Fault::of(head.status) == Fault::Unproven {
            // An upload cannot be tried elsewhere to see whose fault it is.
            let detail = "it answered with a server error";
            record_failure(lease.fleet(), lease.target(), self.health(), detail);
        } else if head.status.is_client_error() {
            record_refusal(passthrough.lease, head.status);
        } else {
            lease.first_token(clock::now());
            return Some(passthrough);
        }
        None
    }

    pub fn forward_failed(&mut self, passthrough: Option<&Passthrough>, cause: Cause) -> Refusal {
        let targets = Vec::from_iter(passthrough.map(|it| it.lease.target().clone()));
        if let (Cause::Unreached(_), [target]) = (&cause, &targets[..]) {
            target.worker.endpoint.suspect.notify_one();
        }
        self.fail(&Failure { targets, cause })
    }
}
