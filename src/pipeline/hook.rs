//! Acts on what `on_request` has made of a request.

use std::sync::Arc;

use super::exchange::Exchange;
use crate::error::{Diagnostic, Refusal};
use crate::policy::{HookOutcome, HookStop};
use crate::request::Request;
use crate::throttle::throttled;

impl Exchange {
    /// Gives the edited request, unless the hook has rejected it or failed.
    pub(super) fn obey_hook(
        &mut self,
        HookOutcome { request, result, .. }: HookOutcome,
    ) -> Result<Arc<Request>, Refusal> {
        self.account.summary.tag = request.tag.clone();
        if let Err(HookStop::Failed(error)) = &result {
            self.note_hook_failure(error, &request);
        }
        result.map_err(|stop| stop.refusal())?;
        Ok(request.into())
    }

    /// Script errors are shown by pool, so this one goes to the pool that the request was for.
    fn note_hook_failure(&self, error: &Diagnostic, request: &Request) {
        throttled!(error, "on_request: {error}");
        let snapshot = self.pipeline.gateway.snapshot.load();
        if let Some(served) = snapshot.pool_for(request.model.as_deref()).ok().or(snapshot.pools.first()) {
            served.pool.state.script_errors.record(error);
        }
    }
}
