//! The administrator's clients. Each API server learns of a change by itself, so whoever waits for one to take
//! effect must ask them all.

use kube::Client;
use tokio::sync::watch;

/// How the first of several API servers is doing. It is the one that a test can damage.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum FirstServer {
    InService,
    CutFromEtcd,
    /// It reaches etcd again, but gets no new connections yet.
    Recovering,
}

#[derive(Clone)]
pub(super) struct Admin {
    pub(super) client: Client,
    /// One for each API server.
    pub(super) clients: Vec<Client>,
    pub(super) first: Option<watch::Receiver<FirstServer>>,
}

impl Admin {
    /// A client for each API server that can learn of a change.
    pub(super) fn in_service(&self) -> &[Client] {
        let is_cut = self.first.as_ref().is_some_and(|it| *it.borrow() == FirstServer::CutFromEtcd);
        &self.clients[is_cut.into()..]
    }
}
