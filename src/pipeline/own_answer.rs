//! Sends the answers that need no worker, and puts the gateway's headers on any answer.

use bytes::Bytes;
use http::{Method, StatusCode};
use pingora::http::ResponseHeader;

use super::admit::Purpose;
use super::downstream::Downstream;
use super::exchange::Exchange;
use super::sink::Stop;
use super::{headers, respond};
use crate::error::Refusal;

impl Exchange {
    /// Answers a request that needs no worker.
    pub async fn describe(&mut self, downstream: &mut impl Downstream, purpose: Purpose) -> Result<(), Stop> {
        let gateway = &self.pipeline.gateway;
        let body = match purpose {
            Purpose::Models(only) => {
                let tenant = self.client.tenant.as_deref();
                gateway.snapshot.load().model_list(only.as_deref(), tenant)?.to_string().into()
            }
            Purpose::Ready => respond::readiness(gateway)?,
            _ => respond::ALIVE,
        };
        self.write_json(downstream, StatusCode::OK, body).await
    }

    pub async fn refuse(&mut self, downstream: &mut impl Downstream, refusal: &Refusal) -> Result<(), Stop> {
        self.write_json(downstream, refusal.status, refusal.to_json().into()).await
    }

    async fn write_json(
        &mut self,
        downstream: &mut impl Downstream,
        status: StatusCode,
        body: Bytes,
    ) -> Result<(), Stop> {
        let mut head = respond::json_head(status);
        self.stamp(&mut head);
        self.release();
        downstream.write_head(head, Some(body.len() as u64)).await?;
        let body = if downstream.head().method == Method::HEAD { Bytes::new() } else { body };
        downstream.finish(body).await
    }

    /// Adds the gateway's own headers to an answer, and notes its status.
    pub(super) fn stamp(&mut self, head: &mut ResponseHeader) {
        self.account.summary.status = head.status;
        let shown = Some(&self.account.summary).filter(|_| self.settings.config.access.show_workers);
        headers::for_client(head, &self.client, shown);
    }
}
