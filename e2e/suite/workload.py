"""Notebooks, and a stopwatch for how long dogwatch takes to serve new ones."""

import base64
import json
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle

from cluster import Cluster, Object, path, until
from release import TEAMS

JUPYTER = "localhost/jupyter:e2e"
# As in Kubeflow's own images, the gateway authenticates and Jupyter does not.
OPEN_JUPYTER = [
    *("--ip=0.0.0.0", "--ServerApp.base_url=$(NB_PREFIX)"),
    *("--IdentityProvider.token=", "--ServerApp.allow_remote_access=True"),
]
STOPPED = "kubeflow-resource-stopped"
IDLE_TIME = 15  # as in values.yaml


def notebook(namespace: str, name: str, annotations: Object, **container: object) -> Object:
    """By default its pod merely sleeps. No probe can find that idle, so it is never culled."""
    containers = [{"name": name, "image": "localhost/pause:e2e", **container}]
    return {
        "apiVersion": "kubeflow.org/v1",
        "kind": "Notebook",
        "metadata": {"namespace": namespace, "name": name, "annotations": annotations},
        "spec": {"template": {"spec": {"containers": containers}}},
    }


def jupyter_server(namespace: str, name: str, **spec: object) -> Object:
    routing = {"host": "sessions.example.org", "path": f"/{name}"}
    return {
        "apiVersion": "amalthea.dev/v1alpha1",
        "kind": "JupyterServer",
        "metadata": {"namespace": namespace, "name": name},
        "spec": {"jupyterServer": {"image": JUPYTER}, "routing": routing, **spec},
    }


def token_of(cluster: Cluster, namespace: str, session: str) -> str:
    secret = cluster.get("secrets", namespace, session)
    return base64.b64decode(secret["data"]["jupyterServerAppToken"]).decode()


class Stopwatch:
    """A Notebook counts as served once its StatefulSet exists.

    These Notebooks are stopped, so that a time is dogwatch's and not the kubelet's.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._waiting: dict[str, str] = {}
        self.submitted: dict[str, float] = {}
        self.served: dict[str, float] = {}
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        version = ""
        while True:
            query = f"?watch=true&timeoutSeconds=60&resourceVersion={version}"
            try:
                with self._cluster.open("GET", path("statefulsets") + query) as events:
                    for line in events:
                        metadata = json.loads(line)["object"]["metadata"]
                        version = metadata.get("resourceVersion", "")
                        self.served.setdefault(metadata.get("name", ""), time.monotonic())
            except Exception:
                return  # the proxy has closed; any wait still running times out

    def submit(self, namespace: str) -> str:
        name = f"timed-{uuid.uuid4().hex[:8]}"
        self.submitted[name] = time.monotonic()
        self._cluster.create("notebooks", notebook(namespace, name, {STOPPED: "true"}))
        self._waiting[name] = namespace
        return name

    def submit_everywhere(self) -> list[str]:
        return [self.submit(namespace) for namespace in TEAMS]

    def last_served(self, names: list[str]) -> float:
        until("the Notebooks to be served", lambda: all(name in self.served for name in names))
        self._delete_served()
        return max(self.served[name] for name in names)

    def _delete_served(self) -> None:
        for name in [name for name in self._waiting if name in self.served]:
            self._cluster.delete("notebooks", self._waiting.pop(name), name)

    @contextmanager
    def churn(self) -> Iterator[list[float]]:
        """Creates and deletes four Notebooks a second. At the end, the list holds their waits."""
        stop = threading.Event()
        names: list[str] = []
        waits: list[float] = []

        def turn_over() -> None:
            for namespace in cycle(TEAMS):
                names.append(self.submit(namespace))
                self._delete_served()
                if stop.wait(0.25):
                    return

        with ThreadPoolExecutor() as pool:
            turning = pool.submit(turn_over)
            try:
                yield waits
            finally:
                stop.set()
            turning.result()
        self.last_served(names)
        waits.extend(self.served[name] - self.submitted[name] for name in names)
