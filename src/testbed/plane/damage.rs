//! What can go wrong between a control plane and its etcd.

use std::path::Path;
use std::{fs, io};

use super::ControlPlane;
use super::network::Network;
use crate::testbed::admin::FirstServer;
use crate::testbed::error::{Context, Error, Result};
use crate::testbed::guard::Scratch;
use crate::testbed::servers::ETCD_DATA;
use crate::testbed::wait::retry;

/// What etcd held at one moment. Dropping it removes its files.
#[derive(Debug)]
pub struct Snapshot(Scratch);

impl ControlPlane {
    /// Makes everything between the first API server and etcd vanish, and has the balancer send new
    /// connections to the second. Those that are open stay with the first, which goes on serving
    /// watches from its caches. It needs [two API servers](super::ControlPlaneBuilder::two_api_servers).
    pub fn cut_first_api_server(&self) -> Result<()> {
        self.network()?.first.send_replace(FirstServer::CutFromEtcd);
        Ok(())
    }

    /// Ends the cut, waits until the first API server is ready, and sends new connections there again.
    pub async fn mend_first_api_server(&self) -> Result<()> {
        let first = &self.network()?.first;
        first.send_replace(FirstServer::Recovering);
        retry("the first API server to reach etcd", &[], || self.api_servers[0].ready()).await?;
        first.send_replace(FirstServer::InService);
        Ok(())
    }

    fn network(&self) -> Result<&Network> {
        self.network
            .as_ref()
            .ok_or_else(|| Error::new("this control plane was started without two_api_servers()"))
    }

    /// Copies etcd's data. etcd is paused meanwhile, for a fraction of a second.
    pub fn snapshot_etcd(&self) -> Result<Snapshot> {
        let snapshot = Scratch::new()?;
        let etcd = self.etcd.lock();
        etcd.iter().for_each(|etcd| etcd.pause());
        let copied = copy_folder(&self.dir().join(ETCD_DATA), snapshot.path());
        etcd.iter().for_each(|etcd| etcd.resume());
        copied.cannot("copy etcd's data").map(|()| Snapshot(snapshot))
    }

    /// Kills the API servers and etcd, puts the snapshot in place, and returns when all are ready again.
    ///
    /// As after a plain `etcdctl snapshot restore`, the revision goes back and its numbers are used again.
    pub async fn restore_etcd(&self, snapshot: &Snapshot) -> Result<()> {
        self.kill_api_server();
        self.etcd.lock().take();
        self.restores.lock().push(jiff::Timestamp::now());
        let data = self.dir().join(ETCD_DATA);
        fs::remove_dir_all(&data)
            .and_then(|()| copy_folder(snapshot.0.path(), &data))
            .cannot("restore etcd's data")?;
        self.start_etcd().await?;
        self.restart_api_server().await
    }
}

fn copy_folder(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if entry.file_type()?.is_dir() {
            copy_folder(&from, &to)?;
        } else if from.extension().is_none_or(|extension| extension != "tmp") {
            // A `.tmp` file is empty room that etcd has set aside for its next log, and is not worth copying.
            fs::copy(from, to)?;
        }
    }
    Ok(())
}
