//! Where the replicas meet.

use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, Client, ConnectionAddr, IntoConnectionInfo, RedisResult, TlsCertificates};

use crate::config::{self, Files};

/// The `[replicas]` table, with its secret and its certificates read.
#[derive(Clone, PartialEq)]
pub struct Store {
    url: String,
    /// As PEM. The system's are used if there are none.
    authorities: Option<String>,
    pub(super) stated: config::Replicas,
}

impl Store {
    pub fn read(stated: &config::Replicas, files: &mut Files) -> Result<Self, String> {
        let url = stated.store.read_one(files)?;
        let expected = |error| format!("expected redis://[user:password@]host:port, or rediss:// for TLS ({error})");
        match url.as_str().into_connection_info().map_err(expected)?.addr() {
            ConnectionAddr::TcpTls { insecure: true, .. } => {
                return Err("the store's certificate is always checked; name its authority in `ca`".into());
            }
            ConnectionAddr::TcpTls { .. } => {}
            _ if stated.ca.is_some() => return Err("`ca` is set, so the store's address starts with rediss://".into()),
            _ => {}
        }
        let authorities = stated.ca.as_ref().map(|path| files.read(path)).transpose();
        let store = Self { url, authorities: authorities.map_err(|error| error.to_string())?, stated: stated.clone() };
        if store.authorities.as_ref().is_some_and(|pem| !pem.contains("BEGIN CERTIFICATE")) {
            return Err("its `ca` is not PEM certificates".into());
        }
        store.client().map_err(|error| format!("its `ca` is not PEM certificates ({error})"))?;
        Ok(store)
    }

    pub(super) fn client(&self) -> RedisResult<Client> {
        let promptly = TcpSettings::default().set_nodelay(true);
        let address = self.url.as_str().into_connection_info()?.set_tcp_settings(promptly);
        match &self.authorities {
            Some(pem) => Client::build_with_tls(
                address,
                TlsCertificates { client_tls: None, root_cert: Some(pem.clone().into()) },
            ),
            None => Client::open(address),
        }
    }

    /// The connection itself, and then each command on it, may take `timeout`.
    pub(super) async fn connect(&self, timeout: Duration) -> RedisResult<MultiplexedConnection> {
        let limit = Some(timeout);
        let config = AsyncConnectionConfig::new().set_connection_timeout(limit).set_response_timeout(limit);
        self.client()?.get_multiplexed_async_connection_with_config(&config).await
    }
}
