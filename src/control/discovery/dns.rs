//! Makes a worker of each address of a name.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::Findings;
use crate::config::WorkerConfig;

/// The system's resolver does not tell how long an answer holds.
const INTERVAL: Duration = Duration::from_secs(2);

pub(super) async fn follow(named: WorkerConfig, findings: Arc<Findings>) {
    loop {
        let answer = tokio::net::lookup_host(format!("{}:0", named.url.host())).await;
        findings.set_problem(answer.as_ref().err().map(ToString::to_string));
        if let Ok(addresses) = answer {
            let addresses: BTreeSet<_> = addresses.map(|address| address.ip()).collect();
            // A host with both kinds of address would otherwise count as two workers.
            let has_ipv4 = addresses.iter().any(IpAddr::is_ipv4);
            let urls = addresses.into_iter().filter(|ip| ip.is_ipv4() == has_ipv4).map(|ip| named.url.at(ip));
            findings.set_workers(urls.map(|url| WorkerConfig { url, ..named.clone() }).collect());
        }
        tokio::time::sleep(INTERVAL).await;
    }
}
