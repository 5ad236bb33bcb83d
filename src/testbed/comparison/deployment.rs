//! The controllers' part: a Deployment's pods and rolling updates, and the endpoints of its Services.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use k8s_openapi::api::apps::v1::DeploymentSpec;
use k8s_openapi::api::core::v1::ServiceSpec;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::api::DynamicObject;
use tokio::time::sleep;

use super::pod::{Pod, Template};
use super::probe::port_number;
use crate::testbed::ControlPlane;
use crate::testbed::error::{Context, Error, Result};
use crate::testbed::wait::POLL;

/// What the manifests ask for.
#[derive(Clone)]
pub(super) struct Version {
    pub(super) template: Template,
    /// Those that its Services call.
    pub(super) ports: Vec<IntOrString>,
    replicas: usize,
    surge: usize,
    unavailable: usize,
    recreates: bool,
    min_ready: Duration,
}

impl Version {
    /// Takes objects as the API server has stored them, with their defaults filled in.
    pub(super) fn of(objects: &[DynamicObject]) -> Result<Self> {
        let of_kind = |kind: &'static str| {
            objects.iter().filter(move |it| it.types.as_ref().is_some_and(|it| it.kind == kind))
        };
        let [deployment] = of_kind("Deployment").collect::<Vec<_>>()[..] else {
            return Err(Error::new("the manifests must have exactly one Deployment"));
        };
        let spec: DeploymentSpec =
            serde_json::from_value(deployment.data["spec"].clone()).cannot("read the Deployment")?;
        let mut ports = Vec::new();
        for service in of_kind("Service") {
            let spec: ServiceSpec =
                serde_json::from_value(service.data["spec"].clone()).cannot("read a Service")?;
            ports.extend(spec.ports.into_iter().flatten().filter_map(|it| it.target_port));
        }
        let replicas = spec.replicas.unwrap_or(1).unsigned_abs() as usize;
        let rolling = spec.strategy.and_then(|it| it.rolling_update);
        let hundredths = |limit: Option<&IntOrString>| match limit {
            Some(IntOrString::Int(pods)) => pods.unsigned_abs() as usize * 100,
            Some(IntOrString::String(share)) => share.trim_end_matches('%').parse().unwrap_or(0) * replicas,
            None => 0,
        };
        Ok(Self {
            template: Template {
                spec: spec.template.spec.unwrap_or_default(),
                namespace: deployment.metadata.namespace.clone().unwrap_or_default(),
                labels: spec.template.metadata.and_then(|it| it.labels).unwrap_or_default(),
                first: "",
                variables: Vec::new(),
            },
            ports,
            replicas,
            surge: hundredths(rolling.as_ref().and_then(|it| it.max_surge.as_ref())).div_ceil(100),
            unavailable: hundredths(rolling.as_ref().and_then(|it| it.max_unavailable.as_ref())) / 100,
            recreates: rolling.is_none(),
            min_ready: Duration::from_secs(spec.min_ready_seconds.unwrap_or(0).unsigned_abs().into()),
        })
    }

    /// These pods, in the number and with the strategy of `other`.
    pub(super) fn counted_as(self, other: &Self) -> Self {
        Self { template: self.template, ..other.clone() }
    }

    pub(super) fn with_variable(mut self, name: &str, value: impl ToString) -> Self {
        self.template.variables.push((name.into(), value.to_string()));
        self
    }

    pub(super) fn beginning_with(mut self, command: &'static str) -> Self {
        self.template.first = command;
        self
    }
}

pub(super) struct Deployment<'a> {
    pub(super) plane: &'a ControlPlane,
    /// The revision's number, and what it asks for.
    wanted: RefCell<(usize, Version)>,
    /// Every pod that it has had, oldest first.
    pods: RefCell<Vec<Rc<Pod>>>,
}

impl<'a> Deployment<'a> {
    pub(super) fn new(plane: &'a ControlPlane, version: Version) -> Self {
        Self { plane, wanted: RefCell::new((1, version)), pods: RefCell::default() }
    }

    pub(super) fn version(&self) -> Version {
        self.wanted.borrow().1.clone()
    }

    pub(super) fn roll_out(&self, version: Version) {
        self.wanted.replace_with(|(revision, _)| (*revision + 1, version));
    }

    /// Changes to a version that has the same pods.
    pub(super) fn scale(&self, version: Version) {
        self.wanted.borrow_mut().1 = version;
    }

    pub(super) fn pods(&self) -> Vec<Rc<Pod>> {
        self.pods.borrow().clone()
    }

    /// The pods that are not deleted: those of the latest revision, and the older ones.
    fn new_and_old(&self) -> (Vec<Rc<Pod>>, Vec<Rc<Pod>>) {
        let live = self.pods().into_iter().filter(|pod| !pod.deleted.is_cancelled());
        live.partition(|pod| pod.revision == self.wanted.borrow().0)
    }

    fn is_available(&self, pod: &Pod) -> bool {
        pod.ready_since.lock().is_some_and(|since| since.elapsed() >= self.wanted.borrow().1.min_ready)
    }

    /// Whether `kubectl rollout status` would report success.
    pub(super) fn is_rolled_out(&self) -> bool {
        let (new, old) = self.new_and_old();
        old.is_empty()
            && new.iter().filter(|pod| self.is_available(pod)).count() == self.wanted.borrow().1.replicas
    }

    /// Where a call to this port of a Service goes. Each ready pod gets its `turn`.
    pub(super) fn endpoint(&self, port: &IntOrString, turn: usize) -> Option<SocketAddr> {
        let mut ready = self.pods();
        ready.retain(|pod| !pod.deleted.is_cancelled() && pod.ready_since.lock().is_some());
        let pod = &ready[turn.checked_rem(ready.len())?];
        Some((pod.ip, port_number(&pod.container, port).ok()?).into())
    }

    /// Runs the pods for as long as it is polled. Only a failure of the testbed ends it.
    pub(super) async fn run(&self) -> Error {
        let mut running = FuturesUnordered::new();
        loop {
            let next = self.next_pod(running.len());
            tokio::pin!(next);
            let started = loop {
                tokio::select! {
                    started = &mut next => break started,
                    Some(ended) = running.next() => if let Err(error) = ended {
                        return error;
                    },
                }
            };
            match started {
                Ok(pod) => running.extend(pod.map(async |pod| pod.supervise().await)),
                Err(error) => return error,
            }
        }
    }

    /// One step of the rollout: deletes the old pods that can be spared, and starts a new one if there is room.
    async fn next_pod(&self, running: usize) -> Result<Option<Rc<Pod>>> {
        sleep(POLL).await;
        let (revision, version) = self.wanted.borrow().clone();
        let (new, mut old) = self.new_and_old();
        old.sort_by_key(|pod| self.is_available(pod));
        let needed = if version.recreates { 0 } else { version.replicas.saturating_sub(version.unavailable) };
        let spare =
            (old.len() + new.iter().filter(|pod| self.is_available(pod)).count()).saturating_sub(needed);
        old.iter().take(spare).for_each(|pod| pod.deleted.cancel());

        let has_room = match version.recreates {
            true => running == new.len(),
            false => new.len() + old.len() < version.replicas + version.surge,
        };
        if new.len() >= version.replicas || !has_room {
            return Ok(None);
        }
        let pod = Rc::new(Pod::start(self.plane, &version.template, revision).await?);
        self.pods.borrow_mut().push(pod.clone());
        Ok(Some(pod))
    }
}
