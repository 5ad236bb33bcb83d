//! Loopback ports that stay free while their server is down.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use tokio::net::TcpSocket;

use super::error::{Context, Result};

/// A loopback port set aside for a server that must be told its port.
///
/// On Linux the port stays bound, without listening, for as long as this value lives. The kernel
/// gives it to no one else, even while the server is down, yet a server that sets `SO_REUSEADDR`
/// (those of Go, Rust and Tornado do) can listen on it. Elsewhere it is merely a port that was free.
#[derive(Debug)]
pub struct Port {
    addr: SocketAddr,
    _reservation: Option<TcpSocket>,
}

impl Port {
    /// Sets a free port aside.
    pub fn reserve() -> Result<Self> {
        let reserve = || -> io::Result<Self> {
            let socket = TcpSocket::new_v4()?;
            socket.set_reuseaddr(true)?;
            socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
            Ok(Self { addr: socket.local_addr()?, _reservation: cfg!(target_os = "linux").then_some(socket) })
        };
        reserve().cannot("reserve a port on 127.0.0.1")
    }

    /// `127.0.0.1` and the port.
    pub fn addr(&self) -> SocketAddr {
        self.addr
    }

    /// The port alone.
    pub fn number(&self) -> u16 {
        self.addr.port()
    }
}
