//! A replica whose operator is not at work proves that it could watch what the others' do.

use std::sync::Arc;

use http::{HeaderMap, StatusCode};

use super::chain::{Chain, Reader, Window, accepting};
use super::encoding::Encoding;
use super::refusal::Refusal;
use super::shared::Shared;
use super::watched::Watched;
use super::watchers::SharedProgress;
use crate::feed::skim;
use crate::protocol::{LONGEST_REQUEST, Moment};
use crate::runtime::supervisor::Task;

/// It runs until this is dropped.
pub(super) struct Probe {
    pub(super) progress: SharedProgress,
    _task: Task,
}

struct Discard;

impl Reader for Discard {}

impl Probe {
    pub(super) fn start(shared: &Arc<Shared>, watched: &Watched, progress: SharedProgress) -> Self {
        let headers = accepting(HeaderMap::new(), Encoding::Json, Some("PartialObjectMetadata"));
        let chain = Chain::new(shared, watched.clone(), headers, Arc::clone(&progress));
        let name = format!("probe of {}", watched.0.resource);
        Self { progress, _task: shared.context().supervisor.spawn(name, prove(Arc::clone(shared), chain)) }
    }
}

async fn prove(shared: Arc<Shared>, mut chain: Chain) {
    loop {
        chain.pause().await;
        if !chain.cursor.is_empty() {
            if let Window::Gone = chain.window(&mut Discard).await {
                chain.cursor.clear();
            }
            continue;
        }
        match current_version(&shared, &chain.watched).await {
            Ok(version) => chain.cursor = version,
            Err(refusal) if refusal.code() == StatusCode::NOT_FOUND => chain.note_absence(),
            Err(refusal) => chain.note_failed_list(&refusal),
        }
    }
}

/// From the smallest LIST that there is.
pub(super) async fn current_version(shared: &Shared, watched: &Watched) -> Result<String, Refusal> {
    let headers = accepting(HeaderMap::new(), Encoding::Json, Some("PartialObjectMetadataList"));
    let request = watched.request(&[("limit", "1")], &headers);
    let answer = shared.context().feed_pool.call(request, Moment::now() + LONGEST_REQUEST).await?;
    if !answer.status().is_success() {
        return Err(answer.into());
    }
    let version = skim(answer.body()).map(|meta| meta.resource_version.into_owned());
    version
        .filter(|it| !it.is_empty())
        .ok_or_else(|| Refusal::new(StatusCode::BAD_GATEWAY, "a list has no version"))
}
