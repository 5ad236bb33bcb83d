//! What joins two API servers: a TCP balancer before them, and the first one's way to etcd.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use tokio::io::copy_bidirectional;
use tokio::net::TcpStream;
use tokio::sync::watch;

use crate::testbed::admin::FirstServer;
use crate::testbed::error::Result;
use crate::testbed::listener::{Listener, bind};

pub(super) struct Network {
    pub(super) first: watch::Sender<FirstServer>,
    pub(super) way_to_etcd: Listener,
    _balancer: Listener,
}

impl Network {
    pub(super) fn start(front: SocketAddr, servers: [SocketAddr; 2], etcd: SocketAddr) -> Result<Self> {
        let (first, state) = watch::channel(FirstServer::InService);
        let balancer = Listener::start("balancer", bind(front)?, move |client| {
            let skipped = usize::from(*state.borrow() != FirstServer::InService);
            async move { join(client, &servers[skipped..]).await }
        })?;
        let state = first.subscribe();
        let way_to_etcd =
            Listener::start("way-to-etcd", bind((Ipv4Addr::LOCALHOST, 0).into())?, move |client| {
                carry_unless_cut(client, etcd, state.clone())
            })?;
        Ok(Self { first, way_to_etcd, _balancer: balancer })
    }
}

/// To the first of `servers` that is up.
async fn join(mut client: TcpStream, servers: &[SocketAddr]) -> io::Result<()> {
    let mut server = connect(servers).await?;
    copy_bidirectional(&mut client, &mut server).await.map(drop)
}

async fn connect(servers: &[SocketAddr]) -> io::Result<TcpStream> {
    let server = TcpStream::connect(servers).await?;
    server.set_nodelay(true).map(|()| server)
}

/// A cut connection stays open and says nothing. When the cut ends it is closed, so that no request
/// from that time reaches etcd.
async fn carry_unless_cut(
    mut client: TcpStream,
    etcd: SocketAddr,
    mut state: watch::Receiver<FirstServer>,
) -> io::Result<()> {
    let carry = async { copy_bidirectional(&mut client, &mut connect(&[etcd]).await?).await };
    tokio::select! {
        biased;
        _ = state.wait_for(|state| *state == FirstServer::CutFromEtcd) => {}
        carried = carry => return carried.map(drop),
    }
    let _ = state.wait_for(|state| *state != FirstServer::CutFromEtcd).await;
    Ok(())
}
