//! Loopback ports for servers that open their own sockets.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::Range;

use socket2::{Domain, Socket, Type};

/// Below Linux's ephemeral port range, to avoid collisions with outgoing connections.
const PORT_RANGE: Range<u16> = 12_000..32_000;

/// A free TCP port, reserved across all test processes until this value is dropped.
#[derive(Debug)]
pub struct Port {
    addr: SocketAddr,
    /// The UDP port of the same number serves as a machine-wide lock.
    _lock: UdpSocket,
}

impl Port {
    pub fn reserve() -> Self {
        (0..PORT_RANGE.len())
            .find_map(|_| Self::try_reserve(fastrand::u16(PORT_RANGE)))
            .expect("no loopback port is free")
    }

    /// Two ports that are `distance` apart.
    pub fn reserve_pair(distance: u16) -> (Self, Self) {
        let try_reserve_pair = |low_port| {
            Some((
                Self::try_reserve(low_port)?,
                Self::try_reserve(low_port + distance)?,
            ))
        };
        (0..PORT_RANGE.len())
            .find_map(|_| {
                try_reserve_pair(fastrand::u16(PORT_RANGE.start..PORT_RANGE.end - distance))
            })
            .expect("no loopback port is free")
    }

    fn try_reserve(number: u16) -> Option<Self> {
        let addr = SocketAddr::from((Ipv4Addr::LOCALHOST, number));
        let lock = UdpSocket::bind(addr).ok()?;
        // The probe socket never listens, so the server can bind even if a forked child inherits
        // it.
        let probe = Socket::new(Domain::IPV4, Type::STREAM, None).ok()?;
        probe.set_reuse_address(true).ok()?;
        probe.bind(&addr.into()).ok()?;
        Some(Self { addr, _lock: lock })
    }

    pub fn addr(&self) -> SocketAddr {
        self.addr
    }

    pub fn number(&self) -> u16 {
        self.addr.port()
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number().fmt(f)
    }
}
