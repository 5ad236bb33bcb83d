//! What the proxy itself costs. The benchmark takes the operator's part, with the kubeconfig of a script.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use dogwatch::testbed::{ControlPlane, Process};
use futures::{AsyncBufRead, AsyncBufReadExt, StreamExt, TryStreamExt};
use kube::config::Kubeconfig;
use kube::{Client, Config};
use serde_json::json;

use super::{BARE, LISTED, READ, SHARDED, STALLED, WRAPPED, WRITE, wrapped};
use crate::contender::{stop, usage};
use crate::samples::{Samples, quantile};
use crate::scenario::Effort;
use crate::stage::objects::{Name, population};
use crate::stage::{Stage, until};

const NOTEBOOKS: &str = "/apis/kubeflow.org/v1/notebooks";

pub async fn measure(effort: Effort, samples: &mut Samples) -> Result<()> {
    let stage = Stage::new(ControlPlane::builder().memory_gib(4), 1).await?;
    let names = population(0..effort.pick(20_000, 200));
    stage.add_namespaces(&names).await?;
    let (replica, client) = start(&stage, 1).await?;
    let direct = Client::try_from(stage.users[0].config())?;
    let probe = Name::new(0, "probe");
    stage.add_notebook(&probe).await?;
    for _ in 0..effort.runs() {
        latencies([(BARE, &direct), (WRAPPED, &client)], &probe, effort.pick(500, 50), samples).await?;
    }

    let stalled = watch(&client, "").await?;
    stage.add_notebooks(&names).await?;
    samples.add(STALLED, WRAPPED, usage(&replica).peak_mib()?);
    drop(stalled);
    read_all(&client, names.len() + 1).await?;
    samples.add(LISTED, WRAPPED, usage(&replica).peak_mib()?);
    stop(replica).await?;

    stage.forget_leaders().await?;
    let (replica, client) = start(&stage, 2).await?;
    read_all(&client, names.len() + 1).await?;
    samples.add(SHARDED, WRAPPED, usage(&replica).peak_mib()?);
    stop(replica).await
}

async fn start(stage: &Stage, shards: u16) -> Result<(Process, Client)> {
    let script = ["sh", "-c", r#"echo "at $KUBECONFIG"; exec sleep 3600"#];
    let replica = stage.spawn(wrapped(stage, 0, shards, &script))?;
    stage.balanced(1).await?;
    let printed =
        async || Ok(replica.log().lines().find_map(|line| Some(line.strip_prefix("at ")?.to_owned())));
    let kubeconfig = Kubeconfig::read_from(until("the script", Duration::from_millis(100), printed).await?)?;
    let config = Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await?;
    Ok((replica, dogwatch::tool_client(&config)?))
}

/// The two clients take turns, request by request.
async fn latencies(
    clients: [(&str, &Client); 2],
    probe: &Name,
    count: usize,
    samples: &mut Samples,
) -> Result<()> {
    let path = format!("/apis/kubeflow.org/v1/namespaces/{}/notebooks/{}", probe.namespace, probe.name);
    for what in [READ, WRITE] {
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..count {
            for ((_, client), times) in clients.iter().zip(&mut times) {
                let change = json!({"metadata": {"annotations": {"changed": jiff::Timestamp::now()}}});
                let request = match what {
                    READ => http::Request::get(&path).body(Vec::new())?,
                    _ => http::Request::patch(&path)
                        .header("content-type", "application/merge-patch+json")
                        .body(change.to_string().into())?,
                };
                let sent = Instant::now();
                client.request_text(request).await?;
                times.push(sent.elapsed().as_secs_f64() * 1000.0);
            }
        }
        for ((of, _), times) in clients.iter().zip(times) {
            samples.add(what, of, quantile(&times, 0.5).context("no request")?);
        }
    }
    Ok(())
}

async fn watch(client: &Client, query: &str) -> Result<impl AsyncBufRead + use<>> {
    Ok(client
        .request_stream(http::Request::get(format!("{NOTEBOOKS}?watch=true&{query}")).body(Vec::new())?)
        .await?)
}

async fn read_all(client: &Client, count: usize) -> Result<()> {
    let list = client.request_text(http::Request::get(NOTEBOOKS).body(Vec::new())?).await?;
    ensure!(list.matches(r#""kind":"Notebook""#).count() == count, "the list is not whole");
    let events =
        watch(client, "sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true")
            .await?;
    let last =
        events.lines().skip(count).boxed().try_next().await?.context("the streaming list is not whole")?;
    ensure!(last.contains("initial-events-end"), "the streaming list does not end after {count} objects");
    Ok(())
}
