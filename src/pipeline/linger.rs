//! Lets a prefill leg outlive its attempt, where decode frees its blocks only once prefill has sent the cache.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::runtime::Handle;

/// vLLM frees the blocks by itself after this long.
const MAX_LINGER: Duration = Duration::from_secs(480);

/// A prefill leg that goes on when it is dropped, if a decode worker awaits it then.
pub struct LingeringPrefill<T: Send + 'static> {
    /// `None` once it has ended.
    leg: Option<BoxFuture<'static, T>>,
    is_awaited: Option<Arc<AtomicBool>>,
    timeout: Duration,
}

impl<T: Send> LingeringPrefill<T> {
    /// With no `is_awaited`, dropping the leg always closes it. Otherwise it gets `timeout` more.
    pub fn new(
        leg: impl Future<Output = T> + Send + 'static,
        is_awaited: Option<Arc<AtomicBool>>,
        timeout: Duration,
    ) -> Self {
        Self { leg: Some(Box::pin(leg)), is_awaited, timeout: timeout.min(MAX_LINGER) }
    }
}

impl<T: Send> Future for LingeringPrefill<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<T> {
        let outcome = ready!(self.leg.as_mut().expect("a leg that has not ended").as_mut().poll(context));
        self.leg = None;
        Poll::Ready(outcome)
    }
}

impl<T: Send> Drop for LingeringPrefill<T> {
    fn drop(&mut self) {
        if let Some(leg) = self.leg.take()
            && self.is_awaited.as_ref().is_some_and(|is_awaited| is_awaited.load(Ordering::Relaxed))
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(tokio::time::timeout(self.timeout, leg));
        }
    }
}
