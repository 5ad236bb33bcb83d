//! A standby's operator does not run, so the standby has no watches to prove. It would not know whether it
//! could do better than a holder whose watches fail. So it opens the holder's watches itself, for metadata
//! only, and discards their events.

use std::sync::Arc;

use http::{HeaderMap, StatusCode};
use tokio::sync::Semaphore;

use super::encoding::{Encoding, accepting};
use super::refusal::Refusal;
use super::shared::Shared;
use super::watched::Watched;
use crate::feed::chain::{Reader, SharedChain};
use crate::feed::skim;
use crate::feed::wire::{Event, Lines};
use crate::protocol::{Ending, LONGEST_REQUEST, Moment};
use crate::runtime::supervisor::Task;

/// It runs until this is dropped.
pub(super) struct Probe {
    pub(super) chain: Arc<SharedChain>,
    _task: Task,
}

struct Discard;

impl Reader for Discard {
    type Events = Lines;

    fn begin(&mut self, _: &HeaderMap) -> Lines {
        Lines::default()
    }

    fn take(&mut self, _: Event<'_>, advance: impl FnOnce()) -> Result<(), Ending> {
        advance();
        Ok(())
    }
}

impl Probe {
    /// If it takes over from a `former` watch of the operator's that has failed, it starts as failing. Each
    /// of its LISTs takes a permit from `lists`.
    pub(super) fn start(
        shared: &Arc<Shared>,
        watched: &Watched,
        former: Option<&Arc<SharedChain>>,
        lists: &Arc<Semaphore>,
    ) -> Self {
        let chain = SharedChain::new(&watched.0, shared.ring().timing(), Moment::now());
        former.into_iter().for_each(|former| chain.lock().inherit_failure(&former.lock()));
        // When a kind is uninstalled, the 404s are a fault on every replica until they are believed. A standby
        // that believed them first would seem to do better, and the operator would be restarted for nothing.
        chain.lock().absent_after *= 2;
        let name = format!("probe of {}", watched.0.resource);
        let proving = prove(Arc::clone(shared), watched.clone(), Arc::clone(&chain), Arc::clone(lists));
        Self { chain, _task: shared.replica.supervisor.spawn(name, proving) }
    }
}

async fn prove(shared: Arc<Shared>, watched: Watched, chain: Arc<SharedChain>, lists: Arc<Semaphore>) {
    let driver = shared.driver(&watched, Arc::clone(&chain));
    let headers = accepting(HeaderMap::new(), Encoding::Json, Some("PartialObjectMetadata"));
    loop {
        driver.pause().await;
        if chain.lock().cursor().is_some() {
            driver.watch(|query| watched.request(query, &headers), &mut Discard).await;
            continue;
        }
        let _turn = lists.acquire().await;
        let (sent, polled) = (Moment::now(), driver.upstream.polled());
        match current_version(&shared, &watched).await {
            Ok(version) => chain.lock().listed(version, polled, Moment::now()),
            Err(refusal) => _ = driver.list_failed(sent, refusal.ending),
        }
    }
}

/// The collection's present resourceVersion, from a LIST of one object's metadata.
pub(super) async fn current_version(shared: &Shared, watched: &Watched) -> Result<String, Refusal> {
    let headers = accepting(HeaderMap::new(), Encoding::Json, Some("PartialObjectMetadataList"));
    let request = watched.request(&[("limit", "1")], &headers);
    let answer = shared.replica.upstream.pool.call(request, Moment::now() + LONGEST_REQUEST).await?;
    if !answer.status().is_success() {
        return Err(answer.into());
    }
    let version = skim(answer.body()).map(|meta| meta.resource_version.into_owned());
    version
        .filter(|it| !it.is_empty())
        .ok_or_else(|| Refusal::new(StatusCode::BAD_GATEWAY, "a list has no version"))
}
