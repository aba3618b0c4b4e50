//! Asks a Kubernetes API server about one selection of pods.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use crate::config::{Files, Kubernetes, Pods, Secret};
use crate::control::client::{ControlRequest, escape};
use crate::control::tls;
use crate::error::excerpt;
use crate::upstream::{Dialer, Endpoint, Reply};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// The server no longer has the changes since our version.
pub const GONE: u64 = 410;

pub struct ApiServer {
    endpoint: Arc<Endpoint>,
    dialer: Dialer,
    token: Option<Secret>,
    path: String,
    selector: String,
}

impl ApiServer {
    pub fn new(cluster: &Kubernetes, pods: &Pods) -> Result<Self> {
        let account = Path::new(SERVICE_ACCOUNT);
        let mut files = Files::default();
        let Kubernetes { url, mut ca, mut token, timeout } = cluster.clone();
        let url = match url {
            Some(url) => url,
            // The service account's token is for this server only.
            None => {
                let variable = |name| std::env::var(name).context("this is not a pod; set `kubernetes.url`");
                let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
                let host = if host.contains(':') { format!("[{host}]") } else { host };
                ca.get_or_insert(account.join("ca.crt"));
                token.get_or_insert(Secret::File { file: account.join("token") });
                format!("https://{host}:{port}").parse().map_err(anyhow::Error::msg)?
            }
        };
        let ca = ca.map(|path| tls::authorities(&path, &mut files)).transpose()?;
        let namespace = pods.namespace.clone().or_else(|| files.read(account.join("namespace")).ok());
        let namespace = escape(namespace.as_deref().map_or("default", str::trim));
        Ok(Self {
            endpoint: Endpoint::new(url),
            dialer: Dialer { authorities: ca, timeout: timeout.0 },
            token,
            path: format!("/api/v1/namespaces/{namespace}/pods"),
            selector: pods.selector.clone(),
        })
    }

    /// `None` if the answer is `GONE`. Any other but a success fails.
    pub async fn get(&self, query: &[(&str, &str)]) -> Result<Option<Reply>> {
        // Read each time, since tokens rotate.
        let token = self.token.as_ref().map(|token| token.read_one(&mut Files::default()));
        let token = token.transpose().map_err(anyhow::Error::msg)?;
        let request = ControlRequest::get(&self.path)
            .query(&[("labelSelector", &self.selector)])
            .query(query)
            .bearer(token.as_deref());
        let mut reply = request.send(&self.endpoint, &self.dialer).await.context(self.endpoint.url.to_string())?;
        let code = reply.status.as_u16().into();
        if !reply.status.is_success() && code != GONE {
            let status = serde_json::from_slice(&reply.collect(1 << 20).await?).unwrap_or_default();
            let error = ApiError::new(code, &status);
            bail!(ApiError { retry_after: retry_after(&reply).or(error.retry_after), ..error });
        }
        Ok((code != GONE).then_some(reply))
    }
}

/// A call that the API server has refused.
#[derive(Debug)]
pub struct ApiError {
    code: u64,
    message: String,
    /// How long the server wants to be left alone.
    pub retry_after: Option<Duration>,
}

impl ApiError {
    /// Reads a `Status` object.
    pub fn new(code: u64, status: &Value) -> Self {
        let message = excerpt(status["message"].as_str().unwrap_or_default()).into();
        Self { code, message, retry_after: status["details"]["retryAfterSeconds"].as_u64().map(Duration::from_secs) }
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the API server answered {}: {:?}", self.code, self.message)
    }
}

impl std::error::Error for ApiError {}

fn retry_after(reply: &Reply) -> Option<Duration> {
    let seconds = reply.head.as_ref()?.headers.get(http::header::RETRY_AFTER)?.to_str().ok()?.parse().ok()?;
    Some(Duration::from_secs(seconds))
}
