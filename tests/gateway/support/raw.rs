//! A client that sends exactly the bytes that it is given.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::within;

pub struct Raw {
    pub socket: TcpStream,
    unread: Vec<u8>,
}

impl From<TcpStream> for Raw {
    fn from(socket: TcpStream) -> Self {
        Self { socket, unread: Vec::new() }
    }
}

impl Raw {
    pub async fn connect(address: &str) -> Self {
        let socket = TcpStream::connect(address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        socket.into()
    }

    /// Says whether the other side took it all.
    pub async fn send(&mut self, bytes: impl AsRef<[u8]>) -> bool {
        within("a write", self.socket.write_all(bytes.as_ref())).await.is_ok()
    }

    /// Reads up to and including `marker`.
    pub async fn until(&mut self, marker: &str) -> String {
        loop {
            if let Some(at) = memchr::memmem::find(&self.unread, marker.as_bytes()) {
                return String::from_utf8_lossy(self.unread.drain(..at + marker.len()).as_slice()).into();
            }
            assert!(self.read().await, "closed before `{marker}`, after: {}", String::from_utf8_lossy(&self.unread));
        }
    }

    /// Reads until the other side closes or resets.
    pub async fn rest(&mut self) -> String {
        while self.read().await {}
        String::from_utf8_lossy(&std::mem::take(&mut self.unread)).into()
    }

    async fn read(&mut self) -> bool {
        within("a read", self.socket.read_buf(&mut self.unread)).await.is_ok_and(|count| count > 0)
    }
}
