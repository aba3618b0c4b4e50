//! The real binary, over real sockets. Each module is one topic.

mod support;

mod access;
mod agents;
#[cfg(feature = "kv-events")]
mod cache_events;
mod chaos;
mod discovery;
mod explain;
mod failure;
mod health;
mod keep_alive;
mod lifecycle;
mod limits;
mod lookup;
mod manual;
mod metrics;
mod outage;
mod packaging;
mod page;
mod pieces;
mod pingora;
mod policies;
mod probing;
mod protocols;
mod quarantine;
mod ranks;
mod registration;
mod reload;
mod replicas;
mod requests;
mod resume;
mod retries;
mod routes;
mod routing;
mod setup;
mod status;
mod stub;
mod telemetry;
mod tenants;
mod tls;
mod trainers;
mod versions;
mod workbench;
