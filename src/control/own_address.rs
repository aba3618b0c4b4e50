//! Recognises the gateway's own listener, which as a worker would send each request round in a circle.

use std::net::{IpAddr, SocketAddr, UdpSocket};

/// Whether a connection to `address` would reach the socket that is bound to `listen`.
pub fn is_own(address: SocketAddr, listen: SocketAddr) -> bool {
    let takes_any = listen.ip().is_unspecified() && (listen.is_ipv6() || address.is_ipv4());
    address.port() == listen.port() && (address.ip() == listen.ip() || (takes_any && is_this_host(address)))
}

/// The system sends to one of its own addresses from that same address. Connecting a UDP socket sends nothing.
fn is_this_host(address: SocketAddr) -> bool {
    let any = if address.is_ipv4() { IpAddr::from([0u8; 4]) } else { IpAddr::from([0u8; 16]) };
    let source = || {
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect(address)?;
        socket.local_addr()
    };
    address.ip().is_loopback() || source().is_ok_and(|source| source.ip() == address.ip())
}
