//! Where a Notebook's activity is read: from Jupyter, through the Notebook's Service, and from the metrics API.

use std::time::Duration;

use crate::operator::control::culler::{Probe, Run};
use crate::operator::idle::jupyter::{self, Required};
use crate::operator::idle::usage::Threshold;
use crate::operator::idle::{Activity, Observation, Target, Unknown};
use crate::operator::notebook::resource::{Notebook, Service};
use crate::operator::notebook::settings::Culling;
use crate::operator::read::{clock, pods};
use crate::operator::write::children::is_owned_by;

/// `jupyter`, or `group-one` and `group-two` for code-server and RStudio.
const SERVER_TYPE: &str = "notebooks.kubeflow.org/server-type";

pub struct Signals {
    /// `None` unless the Notebook owns the Service that has its name. Behind someone else's Service is
    /// someone else's server, which must get no probe, and whose idleness must not stop this Notebook.
    target: Option<Target>,
    cpu: Option<Threshold>,
    period: Duration,
}

impl Signals {
    pub fn new(
        notebook: &Notebook,
        service: Option<&Service>,
        settings: &Culling,
        cluster_domain: &str,
    ) -> Self {
        let own = service.filter(|service| is_owned_by(&service.metadata, &notebook.metadata));
        let (authority, prefix) = (notebook.service_host(cluster_domain), notebook.prefix());
        Self {
            target: own.map(|_| Target { authority, prefix, token: None }),
            period: settings.period,
            cpu: settings
                .cpu_millicores
                .map(|millicores| Threshold { millicores, flag: "--cull-cpu-threshold" }),
        }
    }

    pub async fn observe(
        &self,
        run: &Run<Notebook>,
        Probe { client, prober, lane }: Probe<'_>,
    ) -> Observation {
        let is_jupyter = run.session.annotation(SERVER_TYPE).map(|kind| kind == "jupyter");
        let mut seen = match (prober, &self.target) {
            (Some(prober), Some(target)) => jupyter::observe(prober, target, Required::Kernels, lane).await,
            (Some(_), None) => Observation::unknown(Unknown::NoService),
            (None, _) if is_jupyter == Some(false) => Observation::unknown(Unknown::NotJupyter),
            (None, _) => Observation::quiet(clock::now()),
        };
        if let Some(prober) = prober {
            seen.witness = prober.witness(pods::node(&run.pod), &seen, self.period);
        }
        if let Some(threshold) = self.cpu.filter(|_| seen.activity != Activity::Busy) {
            // A Jupyter that merely refuses the probe may have a kernel that is busy without using CPU. So
            // CPU alone decides only for a server that is known to have no kernels.
            seen.by_cpu_alone = matches!(seen.activity, Activity::Unknown(why) if match is_jupyter {
                None => why == Unknown::Status(404),
                Some(is_jupyter) => !is_jupyter && why.is_refusal(),
            });
            let cpu = threshold.activity(client, &run.pod).await;
            seen.activity = if seen.by_cpu_alone { cpu } else { seen.activity.and(cpu) };
        }
        seen
    }
}
