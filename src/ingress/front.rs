//! Hands each new connection to Pingora as HTTP/1 or HTTP/2.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use pingora::apps::{HttpServerApp, HttpServerOptions, ReusedHttpStream, ServerApp};
use pingora::protocols::http::ServerSession;
use pingora::protocols::http::v2::server::{H2Options, default_h2_options};
use pingora::protocols::{ALPN, Stream};
use pingora::server::ShutdownWatch;
use pingora::server::configuration::ServerConf;
use pingora_proxy::{HttpProxy, http_proxy};
use tokio_util::task::TaskTracker;

use super::connection::DownstreamStream;
use super::deadline::with_head_deadlines;
use super::phases::Proxy;
use crate::control::Gateway;
use crate::pipeline::Pipeline;

const H2_IDLE: Duration = Duration::from_secs(75);
/// One client connection may carry a whole batch job's streams.
const H2_STREAMS: u32 = 1024;

/// Pingora can sniff for cleartext HTTP/2 itself, but it waits for 24 bytes with no timeout, and a load balancer's
/// `GET /ready HTTP/1.0` has 23.
pub struct Front {
    gateway: Arc<Gateway>,
    proxy: Arc<HttpProxy<Proxy>>,
    http2: TaskTracker,
}

impl Front {
    pub fn new(gateway: &Arc<Gateway>, http2: &TaskTracker) -> Self {
        let conf = Arc::new(ServerConf { max_retries: 1, ..ServerConf::default() });
        let proxy =
            http_proxy(&conf, Proxy { pipeline: Pipeline::new(gateway.clone()), gateway: gateway.clone() }).into();
        Self { gateway: gateway.clone(), proxy, http2: http2.clone() }
    }
}

/// Pingora's `cleanup` is not passed on: it drops connections that await a request, which may be on its way.
#[async_trait]
impl ServerApp for Front {
    async fn process_new(self: &Arc<Self>, mut stream: Stream, shutdown: &ShutdownWatch) -> Option<Stream> {
        let timeout = self.gateway.snapshot.load().settings.config.timeouts.client;
        let mut start = [0; 4];
        tokio::time::timeout(timeout.0, stream.try_peek(&mut start)).await.ok()?.ok()?;
        if start == *b"PRI " || stream.selected_alpn_proto() == Some(ALPN::H2) {
            return self.http2.track_future(Http2::serve(self.proxy.clone(), stream, timeout.0, shutdown)).await;
        }
        with_head_deadlines(timeout.as_seconds(), self.proxy.process_new(DownstreamStream::wrap(stream), shutdown))
            .await
    }
}

/// One HTTP/2 connection. Pingora's idle timer starts only after the preface, so the first request has a deadline here.
struct Http2 {
    proxy: Arc<HttpProxy<Proxy>>,
    options: HttpServerOptions,
    has_asked: AtomicBool,
}

impl Http2 {
    async fn serve(
        proxy: Arc<HttpProxy<Proxy>>,
        stream: Stream,
        timeout: Duration,
        shutdown: &ShutdownWatch,
    ) -> Option<Stream> {
        let mut options = HttpServerOptions::default();
        (options.h2c, options.h2_idle_timeout) = (true, Some(H2_IDLE));
        let connection = Arc::new(Self { proxy, options, has_asked: false.into() });
        let mut served = connection.process_new(stream, shutdown);
        match tokio::time::timeout(timeout, &mut served).await {
            Err(_) if connection.has_asked.load(Ordering::Relaxed) => served.await,
            _ => None,
        }
    }
}

#[async_trait]
impl HttpServerApp for Http2 {
    async fn process_new_http(
        self: &Arc<Self>,
        session: ServerSession,
        shutdown: &ShutdownWatch,
    ) -> Option<ReusedHttpStream> {
        // Pingora takes a wrong preface for HTTP/1, which here would have no deadlines.
        session.as_http2()?;
        self.has_asked.store(true, Ordering::Relaxed);
        self.proxy.process_new_http(session, shutdown).await
    }

    fn h2_options(&self) -> Option<H2Options> {
        let mut h2 = default_h2_options();
        // The default window of 64 KiB would make a long prompt take many round trips.
        h2.max_concurrent_streams(H2_STREAMS).initial_window_size(1 << 20).initial_connection_window_size(4 << 20);
        Some(h2)
    }

    fn server_options(&self) -> Option<&HttpServerOptions> {
        Some(&self.options)
    }
}
