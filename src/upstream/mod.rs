//! HTTP/1.1 to one worker. A request takes one write, and a waiting stream no buffer.

mod connection;
mod dial;
mod endpoint;
mod error;
mod framing;
mod idle;
mod reply;

pub use connection::TURN_BYTES;
pub use dial::{Authorities, Dialer};
pub use endpoint::Endpoint;
pub use error::{Error, REFUSED};
pub use framing::Framing;
pub use reply::{Reply, is_hop_by_hop};
