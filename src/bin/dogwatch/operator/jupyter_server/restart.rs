//! A JupyterServer's side of [a restart by annotation](crate::operator::restart).

use k8s_openapi::api::core::v1::Pod;
use kube::Api;

use super::{context::Context, family::Family, problem::Error, resource::JupyterServer, workload};
use crate::operator::{children, restart::Restart};

pub async fn tie(
    mut restart: Restart,
    server: &JupyterServer,
    family: &Family,
    context: &Context,
) -> Result<(), Error> {
    context.admit(server).await?;
    let pod = children::read_metadata(&pods(server, context), &family.pod_name(server)).await?;
    let pod = pod.filter(|pod| !server.is_hibernated() && family.is_own_pod(server, pod));
    context.servers.record(restart.tie(&context.server_api(server), server, pod.as_ref()).await?);
    Ok(())
}

pub async fn serve(
    restart: Restart,
    server: &JupyterServer,
    family: &Family,
    context: &Context,
) -> Result<(), Error> {
    context.admit(server).await?;
    let is_observed = || context.family(server).statefulset.is_none_or(|set| !workload::is_unobserved(&set));
    if let Some(note) =
        restart.delete_pod(&pods(server, context), &family.pod_name(server), is_observed).await?
    {
        context.post(server, &note).await;
    }
    context.servers.record(restart.close(&context.server_api(server), server).await?);
    Ok(())
}

fn pods(server: &JupyterServer, context: &Context) -> Api<Pod> {
    Api::namespaced(context.shared.client.clone(), server.ns())
}
