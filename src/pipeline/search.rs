//! A request's search for a target for each leg, within the pool that has its model.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::oneshot;

use crate::clock;
use crate::control::{Gateway, ServedPool, Settings};
use crate::engine::plan;
use crate::error::Refusal;
use crate::policy::RoutingRequest;
use crate::request::Request;
use crate::scheduler::{HoldLog, Outcome};

/// A request in search of a worker. It holds the body, so it ends with the last moment at which a retry could need it.
#[derive(Clone)]
pub struct Search {
    pub routing: RoutingRequest,
    /// The pool that it is being put to.
    pub served: Arc<ServedPool>,
    /// The pool that it must go to, whatever its model.
    bound: Option<Arc<str>>,
    /// Why it has been held, if it has waited.
    pub hold_log: Option<Arc<HoldLog>>,
}

/// The pool for a model under the workers' own name. It is found anew for each retry and after each wait.
pub fn pool_for(
    gateway: &Gateway,
    request: &Request,
    bound: Option<&str>,
    tried: &[u64],
) -> Result<Arc<ServedPool>, Refusal> {
    let snapshot = gateway.snapshot.load();
    match bound {
        Some(name) => snapshot.pool(name).ok_or_else(|| Refusal::unavailable("no_worker", "Its pool is gone.")),
        None => snapshot.untried_pool_for(request.model.as_deref(), tried),
    }
    .cloned()
}

/// A copy of a request around another body, or around the same one.
pub fn with_body(request: &Request, body: Bytes) -> Result<Request, Refusal> {
    let copy = Request::parse(request.route, request.headers.clone(), body, request.tenant.clone())?;
    Ok(Request {
        tenant_salt: request.tenant_salt.clone(),
        needs_salt: request.needs_salt,
        model: request.model.clone(),
        rank: request.rank,
        tag: request.tag.clone(),
        is_batch: request.is_batch,
        ..copy
    })
}

impl Search {
    /// Refuses what no worker of the pool could be sent, and reads the prompt as its workers would.
    pub async fn start(
        settings: &Settings,
        is_trusted: bool,
        served: Arc<ServedPool>,
        request: Arc<Request>,
        bound: Option<Arc<str>>,
    ) -> Result<Self, Refusal> {
        plan::validate(&request, is_trusted, served.pool.disaggregated)?;
        if let Some(tokenizer) = settings.tokenizer(&served.pool) {
            Box::pin(tokenizer.read_aside(&request, &served.models)).await;
        }
        Ok(Self::new(served, request, bound))
    }

    pub fn new(served: Arc<ServedPool>, request: Arc<Request>, bound: Option<Arc<str>>) -> Self {
        Self { routing: served.pool.routing(request, clock::now()), served, bound, hold_log: None }
    }

    pub fn request(&self) -> &Arc<Request> {
        &self.routing.request
    }

    pub fn has_attempts_left(&self) -> bool {
        self.routing.attempt < self.served.rules.retries.attempts.get()
    }

    /// Decides at once if it can. `None` means that the request must `wait`.
    pub fn submit(&mut self, gateway: &Gateway) -> Option<Outcome> {
        if self.routing.attempt > 1
            && let Err(refusal) = self.reroute(gateway)
        {
            return Some(Err(refusal));
        }
        self.served.pool.submit(&self.routing, clock::now())
    }

    /// Waits in the pool's queue. Dropping the future gives the place up.
    pub async fn wait(&mut self, gateway: &Gateway) -> Outcome {
        loop {
            let (deliver, delivery) = oneshot::channel();
            let deliver = Box::new(|outcome| _ = deliver.send(outcome));
            let ticket = self.served.pool.wait(self.routing.clone(), clock::now(), deliver);
            self.hold_log = Some(ticket.log.clone());
            let delivered = delivery.await;
            // A reload may have moved the model to another pool meanwhile.
            let former = self.served.clone();
            self.reroute(gateway)?;
            if let Ok(outcome) = delivered
                && self.served.pool.state.is(&former.pool.state)
            {
                return outcome;
            }
        }
    }

    /// Gets a target for each leg, at once or from the queue.
    pub async fn place(&mut self, gateway: &Gateway) -> Outcome {
        match self.submit(gateway) {
            Some(outcome) => outcome,
            None => self.wait(gateway).await,
        }
    }

    /// Rules out every rank of a worker, as they all sit behind one port.
    pub fn avoid_worker(&mut self, url: &str) {
        self.routing.tried.extend(self.served.pool.targets_of(url).iter().map(|rank| rank.id));
    }

    /// Looks the pool up anew, in the current snapshot.
    pub fn reroute(&mut self, gateway: &Gateway) -> Result<(), Refusal> {
        self.served = pool_for(gateway, self.request(), self.bound.as_deref(), &self.routing.tried)?;
        Ok(())
    }
}
