//! A Notebook's side of [a restart by annotation](crate::operator::restart).

use k8s_openapi::api::core::v1::Pod;

use super::{Error, Pass};
use crate::operator::{
    children,
    notebook::{orphan, pod},
};

impl Pass<'_> {
    /// Ties a new request for a restart to the pod that runs now, and says whether there was one.
    pub async fn tie_restart(&mut self) -> Result<bool, Error> {
        let Some(mut restart) = self.restart.take_if(|restart| !restart.is_tied()) else { return Ok(false) };
        let (caches, failed) = (&self.context.caches, Error::trying("begin a restart"));
        self.admit().await?;
        let mut pod = None;
        let statefulset = caches.statefulset(self.notebook).filter(|it| orphan::is_own(self.notebook, it));
        if let Some(statefulset) = statefulset.filter(|_| !self.notebook.is_stopped()) {
            pod = children::read_metadata(&self.api::<Pod>(), &statefulset.pod_name())
                .await
                .map_err(&failed)?;
            pod.take_if(|pod| !pod::belongs_to(pod, &statefulset));
        }
        caches.notebooks.record(restart.tie(&self.api(), self.notebook, pod.as_ref()).await.map_err(failed)?);
        Ok(true)
    }

    /// Says whether there was a restart to serve.
    pub async fn serve_restart(&self) -> Result<bool, Error> {
        let Some(restart) = &self.restart else { return Ok(false) };
        let (notebook, caches, failed) =
            (self.notebook, &self.context.caches, Error::trying("restart the pod"));
        self.admit().await?;
        if let Some(statefulset) = caches.statefulset(notebook) {
            let is_observed = || {
                caches.statefulset(notebook).is_none_or(|it| {
                    it.progress().observed_generation.is_none_or(|seen| Some(seen) >= it.metadata.generation)
                })
            };
            let deleted = restart.delete_pod(&self.api(), &statefulset.pod_name(), is_observed).await;
            if let Some(note) = deleted.map_err(&failed)? {
                self.context.tell(notebook, &note).await;
            }
        }
        caches.notebooks.record(restart.close(&self.api(), notebook).await.map_err(failed)?);
        Ok(true)
    }
}
