//! Where the replicas meet.

use redis::IntoConnectionInfo;
use redis::io::tcp::TcpSettings;

use crate::config::{self, Files};

/// The `[replicas]` table, with its secret read.
#[derive(Clone, PartialEq)]
pub struct Store {
    url: String,
    pub(super) stated: config::Replicas,
}

impl Store {
    pub fn read(stated: &config::Replicas, files: &mut Files) -> Result<Self, String> {
        let store = Self { url: stated.store.read_one(files)?, stated: stated.clone() };
        store.client().map_err(|error| format!("expected redis://[user:password@]host:port ({error})"))?;
        Ok(store)
    }

    pub(super) fn client(&self) -> redis::RedisResult<redis::Client> {
        let promptly = TcpSettings::default().set_nodelay(true);
        redis::Client::open(self.url.as_str().into_connection_info()?.set_tcp_settings(promptly))
    }
}
