//! Keeps a stream's connection from falling silent before its answer begins. From then on, the pump does.

use std::pin::pin;
use std::time::Duration;

use super::client::Client;
use super::downstream::Downstream;
use super::sink::{COMMENT, Stop};
use super::{headers, respond};
use crate::clock::{self, Seconds};

#[derive(Default)]
pub struct KeepAlive {
    interval: Seconds,
    /// When the next comment is due. Only a stream gets any.
    pub due: Option<Seconds>,
    /// Whether the client has the head of a stream, after which an error can only be an event.
    pub has_committed: bool,
}

impl KeepAlive {
    pub fn every(interval: Seconds, since: Seconds) -> Self {
        Self { interval, due: Some(since + interval), has_committed: false }
    }

    /// Takes over from a pump, which last wrote to the client at `written`.
    pub fn restart(&mut self, written: Seconds) {
        self.due = Some(written + self.interval);
        self.has_committed = true;
    }

    /// Awaits `work` unless the client leaves, and sends each comment that falls due meanwhile.
    pub async fn during<T>(
        &mut self,
        downstream: &mut impl Downstream,
        client: &Client,
        work: impl Future<Output = T>,
    ) -> Result<T, Stop> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                done = &mut work => return Ok(done),
                () = downstream.closed() => return Err(Stop::ClientLeft),
                () = sleep_until(self.due) => {}
            }
            if !std::mem::replace(&mut self.has_committed, true) {
                let mut head = respond::stream_head();
                headers::for_client(&mut head, client, None);
                downstream.write_head(head, None).await?;
            }
            downstream.write(COMMENT).await?;
            self.due = Some(clock::now() + self.interval);
        }
    }
}

async fn sleep_until(due: Option<Seconds>) {
    match due {
        Some(due) => tokio::time::sleep(Duration::from_secs_f64((due - clock::now()).max(0.0))).await,
        None => std::future::pending().await,
    }
}
