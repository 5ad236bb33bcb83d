//! Looks at one Notebook: Jupyter's API, and CPU use if that is switched on.

use kube::Client;

use crate::operator::{
    idle::{
        Activity, Lane, Observation, Prober, Target, Unknown,
        jupyter::{self, Required},
        usage::cpu_activity,
    },
    notebook::resource::{Notebook, Service},
    write::children::is_owned_by,
};

/// `jupyter`, or `group-one` and `group-two` for code-server and RStudio.
const SERVER_TYPE: &str = "notebooks.kubeflow.org/server-type";

#[derive(Clone, Debug)]
pub struct Reading {
    pub observation: Observation,
    /// The server is not Jupyter, and CPU use is all there is to go by. It tells nothing of the past.
    pub by_cpu_alone: bool,
}

pub struct Signals<'a> {
    pub client: &'a Client,
    pub prober: &'a Prober,
    pub cluster_domain: &'a str,
    pub cpu_millicores: Option<f64>,
    pub service: Option<&'a Service>,
}

impl Signals<'_> {
    pub async fn observe(&self, notebook: &Notebook, pod: &str, lane: &mut Lane) -> Reading {
        if !self.service.is_some_and(|service| is_owned_by(&service.metadata, &notebook.metadata)) {
            let activity = Activity::Unknown(Unknown::NoService);
            let observation = Observation { activity, ..Observation::quiet(jiff::Timestamp::now()) };
            return Reading { observation, by_cpu_alone: false };
        }
        let target = Target {
            authority: notebook.service_host(self.cluster_domain),
            prefix: notebook.prefix(),
            token: None,
        };
        let mut observation = jupyter::observe(self.prober, &target, Required::Kernels, lane).await;
        let Some(threshold) = self.cpu_millicores.filter(|_| observation.activity != Activity::Busy) else {
            return Reading { observation, by_cpu_alone: false };
        };
        let cpu = cpu_activity(self.client, notebook.namespace(), pod, threshold).await;
        let by_cpu_alone =
            matches!(observation.activity, Activity::Unknown(why) if has_no_kernels(notebook, why));
        observation.activity = if by_cpu_alone { cpu } else { observation.activity.and(cpu) };
        Reading { observation, by_cpu_alone }
    }
}

pub fn is_declared_other_than_jupyter(notebook: &Notebook) -> bool {
    notebook.annotation(SERVER_TYPE).is_some_and(|kind| kind != "jupyter")
}

/// A Jupyter that merely refuses us may have a kernel that is busy without using CPU.
fn has_no_kernels(notebook: &Notebook, why: Unknown) -> bool {
    match notebook.annotation(SERVER_TYPE) {
        None => why == Unknown::Status(404),
        Some(_) => is_declared_other_than_jupyter(notebook) && why.is_refusal(),
    }
}
