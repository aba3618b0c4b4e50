//! The stream in which gateways tell each other who owns each stored response. A newcomer reads it from its start.

use std::convert::Infallible;

use bytes::Bytes;
use redis::streams::{StreamMaxlen, StreamReadOptions, StreamReadReply};
use redis::{AsyncCommands, RedisResult};
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;

use super::store::Store;

const STORE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(3);
const READ_MILLISECONDS: usize = 1000;
const ENTRIES_PER_READ: usize = 1024;
/// The stream goes once no response has been stored for a week.
const ABANDONED_AFTER: i64 = 7 * 86_400;
const FIELD: &str = "m";

/// One gateway's end of the stream, which outlasts its connections.
pub struct OwnersLink {
    store: Store,
    news: Receiver<Bytes>,
    /// The record that the store has not confirmed yet.
    unsent: Option<Bytes>,
}

impl OwnersLink {
    pub fn new(store: Store, news: Receiver<Bytes>) -> Self {
        Self { store, news, unsent: None }
    }

    /// Sends the news and has `enter` take every record, until the store fails. The stream keeps about `kept`.
    pub async fn share(&mut self, kept: usize, enter: impl Fn(&[u8])) -> RedisResult<Infallible> {
        let key = format!("{}:owners", self.store.stated.name);
        // A blocking read takes a connection to itself.
        let connect = || self.store.connect(STORE_TIMEOUT);
        let (mut reader, mut writer) = tokio::try_join!(connect(), connect())?;

        let write = async {
            loop {
                if let Some(record) = &self.unsent {
                    let mut commands = redis::pipe();
                    commands.xadd_maxlen(&key, StreamMaxlen::Approx(kept), "*", &[(FIELD, &record[..])]);
                    commands.expire(&key, ABANDONED_AFTER).exec_async(&mut writer).await?;
                    self.unsent = None;
                }
                match self.news.recv().await {
                    Ok(record) => self.unsent = Some(record),
                    Err(RecvError::Lagged(count)) => {
                        log::warn!("the replicas were not told of {count} stored responses")
                    }
                    Err(RecvError::Closed) => std::future::pending().await,
                }
            }
        };
        let read = async {
            let options = StreamReadOptions::default().block(READ_MILLISECONDS).count(ENTRIES_PER_READ);
            let mut last = String::from("0-0");
            loop {
                let reply: Option<StreamReadReply> = reader.xread_options(&[&key], &[&last], &options).await?;
                for entry in reply.unwrap_or_default().keys.into_iter().flat_map(|stream| stream.ids) {
                    enter(&entry.get::<Vec<u8>>(FIELD).unwrap_or_default());
                    last = entry.id;
                }
            }
        };
        tokio::select! {
            failure = write => failure,
            failure = read => failure,
        }
    }
}
