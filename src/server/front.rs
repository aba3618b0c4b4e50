//! Hands each new connection to Pingora as HTTP/1 or HTTP/2.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use pingora::apps::{HttpServerOptions, ServerApp};
use pingora::protocols::http::v2::server::default_h2_options;
use pingora::protocols::{ALPN, Stream};
use pingora::server::ShutdownWatch;
use pingora::server::configuration::ServerConf;
use pingora_proxy::{HttpProxy, http_proxy};
use tokio_util::task::TaskTracker;

use crate::control::Gateway;
use crate::proxy::{Proxy, Tap, with_head_deadlines};

const IDLE: Duration = Duration::from_secs(75);
/// One client connection may carry a whole batch job's streams.
const H2_STREAMS: u32 = 1024;

/// Pingora can sniff for cleartext HTTP/2 itself, but it waits for 24 bytes with no timeout, and a load balancer's
/// `GET /ready HTTP/1.0` has 23.
pub struct Front {
    gateway: Arc<Gateway>,
    negotiated: Arc<HttpProxy<Proxy>>,
    cleartext_h2: Arc<HttpProxy<Proxy>>,
    http2: TaskTracker,
}

impl Front {
    pub fn new(gateway: &Arc<Gateway>, http2: &TaskTracker) -> Self {
        let snapshot = gateway.snapshot.load();
        let ca_file = snapshot.settings.worker_ca.as_ref().map(|path| path.display().to_string());
        let conf = Arc::new(ServerConf { ca_file, max_retries: 1, ..ServerConf::default() });
        let proxy = Proxy::new(gateway.clone());
        let build = |h2c| {
            let (mut app, mut options, mut h2) =
                (http_proxy(&conf, proxy.clone()), HttpServerOptions::default(), default_h2_options());
            (options.h2c, options.h2_idle_timeout) = (h2c, Some(IDLE));
            // The default window of 64 KiB would make a long prompt take many round trips.
            h2.max_concurrent_streams(H2_STREAMS).initial_window_size(1 << 20).initial_connection_window_size(4 << 20);
            (app.server_options, app.h2_options) = (Some(options), Some(h2));
            Arc::new(app)
        };
        Self { gateway: gateway.clone(), negotiated: build(false), cleartext_h2: build(true), http2: http2.clone() }
    }
}

/// Pingora's `cleanup` is not passed on: it drops connections that await a request, which may be on its way.
#[async_trait]
impl ServerApp for Front {
    async fn process_new(self: &Arc<Self>, mut stream: Stream, shutdown: &ShutdownWatch) -> Option<Stream> {
        let mut start = [0; 4];
        tokio::time::timeout(IDLE, stream.try_peek(&mut start)).await.ok()?.ok()?;
        let is_cleartext_h2 = start == *b"PRI ";
        let patience = self.gateway.snapshot.load().settings.config.timeouts.client.0;
        if is_cleartext_h2 {
            tokio::time::timeout(patience, stream.try_peek(&mut [0; 24])).await.ok()?.ok()?;
        }
        let app = if is_cleartext_h2 { &self.cleartext_h2 } else { &self.negotiated };
        if is_cleartext_h2 || stream.selected_alpn_proto() == Some(ALPN::H2) {
            return self.http2.track_future(app.process_new(stream, shutdown)).await;
        }
        with_head_deadlines(patience.as_secs_f64(), app.process_new(Tap::wrap(stream), shutdown)).await
    }
}
