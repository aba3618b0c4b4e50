//! Why a request to a worker failed. The text is fit for clients: it names no address.

use std::{fmt, io};

use pingora::ErrorType;
use rustix::io::Errno;

pub const REFUSED: &str = "connection refused";
pub const TIMED_OUT: &str = "timed out";
const NO_ROUTE: &str = "no route to the host";

#[derive(Debug)]
pub enum Error {
    /// The gateway lacks what it takes to open a connection.
    Local(&'static str),
    /// The worker never saw the request.
    Connect(&'static str),
    Transfer(io::Error),
}

impl Error {
    /// Whether the fault is the gateway's own, and so says nothing about the worker.
    pub fn is_local(&self) -> bool {
        matches!(self, Self::Local(_))
    }

    pub(super) fn of_connect(error: &io::Error) -> Self {
        Self::shortage(error).unwrap_or(Self::Connect(match error.kind() {
            io::ErrorKind::ConnectionRefused => REFUSED,
            io::ErrorKind::TimedOut => TIMED_OUT,
            io::ErrorKind::HostUnreachable | io::ErrorKind::NetworkUnreachable => NO_ROUTE,
            _ => "no socket could be opened",
        }))
    }

    /// Reads an error of Pingora's connector or forwarding, whose own text holds the address.
    pub fn of_pingora(error: &pingora::Error) -> Self {
        if let Some(shortage) = error.root_cause().downcast_ref().and_then(Self::shortage) {
            return shortage;
        }
        match error.etype() {
            ErrorType::ConnectRefused => Self::Connect(REFUSED),
            ErrorType::ConnectTimedout | ErrorType::TLSHandshakeTimedout => Self::Connect(TIMED_OUT),
            ErrorType::ConnectNoRoute => Self::Connect(NO_ROUTE),
            ErrorType::InvalidCert | ErrorType::TLSHandshakeFailure | ErrorType::HandshakeError => {
                Self::Connect("the TLS handshake failed, or the certificate is not trusted")
            }
            other => Self::Transfer(io::Error::other(other.as_str())),
        }
    }

    fn shortage(error: &io::Error) -> Option<Self> {
        match Errno::from_io_error(error)? {
            Errno::MFILE | Errno::NFILE => Some(Self::Local("the gateway is out of file descriptors")),
            Errno::NOBUFS | Errno::NOMEM => Some(Self::Local("the gateway is out of memory for sockets")),
            _ => None,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Local(cause) | Self::Connect(cause) => write!(f, "cannot connect: {cause}"),
            Self::Transfer(cause) => write!(f, "the connection broke: {cause}"),
        }
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Transfer(error)
    }
}
