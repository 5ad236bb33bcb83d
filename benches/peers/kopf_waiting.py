"""A kopf operator whose handler waits, as one that calls a cloud would, and then sets a status."""

import os
import time
from typing import Any

import kopf

WAIT_SECONDS = float(os.environ["WAIT_SECONDS"])


@kopf.on.startup()
def configure(settings: kopf.OperatorSettings, **_: Any) -> None:
    settings.execution.max_workers = 4
    settings.posting.enabled = False
    settings.persistence.progress_storage = kopf.AnnotationsProgressStorage()


@kopf.on.create("kubeflow.org", "v1", "notebooks")
def serve(patch: kopf.Patch, **_: Any) -> None:
    time.sleep(WAIT_SECONDS)
    patch.status.update(readyReplicas=0, containerState={}, conditions=[])
