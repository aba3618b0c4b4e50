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
            Purpose::Preflight => return self.answer_preflight(downstream).await,
            Purpose::Ready => respond::readiness(gateway)?,
            _ => respond::ALIVE,
        };
        self.write_json(downstream, respond::json_head(StatusCode::OK), body).await
    }

    pub async fn refuse(&mut self, downstream: &mut impl Downstream, refusal: &Refusal) -> Result<(), Stop> {
        self.write_json(downstream, respond::refusal_head(refusal), refusal.to_json().into()).await
    }

    async fn answer_preflight(&mut self, downstream: &mut impl Downstream) -> Result<(), Stop> {
        let mut head = Box::new(ResponseHeader::build_no_case(StatusCode::OK, None).expect("a valid status"));
        self.stamp(&mut head);
        self.client.cors.answer_preflight(&downstream.head().headers, &mut head)?;
        downstream.write_head(head, Some(0)).await?;
        downstream.finish(Bytes::new()).await
    }

    async fn write_json(
        &mut self,
        downstream: &mut impl Downstream,
        mut head: Box<ResponseHeader>,
        body: Bytes,
    ) -> Result<(), Stop> {
        // The tenant is charged what the summary will say, whichever way the request ends.
        self.account.count_usage();
        self.release();
        self.stamp(&mut head);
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
