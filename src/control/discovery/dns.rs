//! Makes a worker of each address of a name.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::findings::Findings;
use crate::config::WorkerConfig;

/// The system's resolver does not tell how long an answer holds.
const INTERVAL: Duration = Duration::from_secs(2);

pub(super) async fn follow(named: WorkerConfig, findings: Arc<Findings>) {
    loop {
        match tokio::net::lookup_host(format!("{}:0", named.url.host())).await {
            Ok(addresses) => {
                let addresses = Vec::from_iter(addresses.map(|address| address.ip()));
                // A host with both kinds of address would otherwise count as two workers.
                let has_ipv4 = addresses.iter().any(IpAddr::is_ipv4);
                let urls = addresses.into_iter().filter(|ip| ip.is_ipv4() == has_ipv4).map(|ip| named.url.at(ip));
                findings.set_all(urls.map(|url| (url.to_string(), WorkerConfig { url, ..named.clone() })).collect());
                findings.set_problem(None);
            }
            Err(error) => findings.fail(error.to_string()),
        }
        tokio::time::sleep(INTERVAL).await;
    }
}
