//! A Service sends calls to every ready pod, and a standby is ready although it may run no operator. So while the
//! operator does not run here, `wrap` listens on its ports, and passes each connection on to a replica where it
//! does. During a hand-over there is none, and connections wait for the next.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::observe::admin_port;
use crate::protocol::{Moment, millis, secs};
use crate::wrap::instance::Instance;
use crate::wrap::shared::Shared;

const MOST_CONNECTIONS: usize = 1024;
const CONNECTING: Duration = secs(1);
const RETRY: Duration = millis(100);

/// The API server waits no longer than this for a webhook.
const LONGEST_WAIT: Duration = secs(30);

/// A Service goes on sending calls to a pod for a moment after that has been told to end.
const LINGER: Duration = secs(2);

pub(super) struct Ports {
    shared: Arc<Shared>,
    listeners: BTreeMap<SocketAddr, AbortOnDropHandle<()>>,
    connections: TaskTracker,
}

impl Ports {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, listeners: BTreeMap::new(), connections: TaskTracker::new() }
    }

    /// Listens where the operator has been seen to. Returns whether a port is still taken, as it is until an
    /// operator that is finishing closes it.
    pub(super) fn stand_in(&mut self) -> bool {
        let ports = self.shared.state.lock().calls.ports.clone();
        let mut wanted = self.shared.options.service_addresses();
        wanted.retain(|addr| ports.contains(&addr.port()) && !self.listeners.contains_key(addr));
        wanted.retain(|&addr| {
            let Ok((_, listener)) = admin_port::listen(addr) else { return true };
            self.shared.state.lock().calls.relayed.insert(addr);
            self.shared.instance().inspect(|it| it.condition.lock().open.retain(|&open| open != addr));
            let accepting = accept(listener, addr, Arc::clone(&self.shared), self.connections.clone());
            self.listeners.insert(addr, AbortOnDropHandle::new(tokio::spawn(accepting)));
            false
        });
        !wanted.is_empty()
    }

    /// Frees the ports for the operator. Connections that wait are passed on to it once it is ready.
    pub(super) async fn free(&mut self) {
        for listener in std::mem::take(&mut self.listeners).into_values() {
            listener.abort();
            let _ = listener.await;
        }
        self.shared.state.lock().calls.relayed.clear();
    }

    /// Serves the last calls of a pod that ends.
    pub(super) async fn linger(mut self) {
        self.stand_in();
        if !self.listeners.is_empty() {
            sleep(LINGER).await;
            self.free().await;
            self.connections.close();
            // A connection that is kept alive for later calls would never end.
            let _ = timeout(LINGER, self.connections.wait()).await;
        }
    }
}

async fn accept(listener: TcpListener, addr: SocketAddr, shared: Arc<Shared>, connections: TaskTracker) {
    let accepting = async {
        loop {
            match listener.accept().await {
                Ok((near, _)) if connections.len() < MOST_CONNECTIONS => {
                    connections.spawn(pass_on(near, addr.port(), Arc::clone(&shared)));
                }
                // Most likely the process has no file to spare, and trying again at once would spin.
                _ => sleep(RETRY).await,
            }
        }
    };
    // A NetworkPolicy may keep replicas from each other. That must show in the readiness before a call fails.
    let testing = async {
        while !shared.state.lock().calls.has_reached && connect(&shared, addr.port()).await.is_none() {
            sleep(RETRY * 5).await;
        }
    };
    let ((), ()) = tokio::join!(accepting, testing);
}

async fn pass_on(mut near: TcpStream, port: u16, shared: Arc<Shared>) {
    let began = Moment::now();
    let mut far = loop {
        let awaited_until = shared.state.lock().calls.awaited_until.min(began + LONGEST_WAIT);
        match connect(&shared, port).await {
            Some(far) => break far,
            None if Moment::now() < awaited_until => sleep(RETRY).await,
            None => return,
        }
    };
    let _ = [&near, &far].map(|stream| stream.set_nodelay(true));
    let _ = tokio::io::copy_bidirectional(&mut near, &mut far).await;
}

async fn connect(shared: &Shared, port: u16) -> Option<TcpStream> {
    let listeners = shared.state.lock().listeners();
    for addr in listeners.into_iter().filter(|addr| addr.port() == port) {
        if let Ok(Ok(stream)) = timeout(CONNECTING, TcpStream::connect(addr)).await {
            shared.state.lock().calls.has_reached = true;
            return Some(stream);
        }
    }
    None
}

/// Notes each of the Service's addresses in the instance's condition once the operator listens there.
pub(super) async fn find_open(shared: Arc<Shared>, instance: Arc<Instance>) {
    let is_ours = |addr| shared.state.lock().calls.relayed.contains(&addr);
    let find = async |addr| {
        while is_ours(addr)
            || !matches!(timeout(CONNECTING, TcpStream::connect(addr)).await, Ok(Ok(_)))
            || is_ours(addr)
        {
            sleep((Moment::now().since(instance.started) / 20).clamp(RETRY, secs(1))).await;
        }
        instance.condition.lock().open.push(addr);
    };
    futures::future::join_all(shared.options.service_addresses().into_iter().map(find)).await;
}
