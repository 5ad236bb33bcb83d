"""The cluster that the kubeconfig names, reached through kubectl."""

import json
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.client import HTTPResponse
from typing import Any, TypeVar

Object = dict[str, Any]
T = TypeVar("T")

# Seconds to wait for anything on which the product makes no promise.
PATIENCE = 180
GROUPS = {
    "clusterroles": "apis/rbac.authorization.k8s.io/v1",
    "deployments": "apis/apps/v1",
    "endpointslices": "apis/discovery.k8s.io/v1",
    "jupyterservers": "apis/amalthea.dev/v1alpha1",
    "networkpolicies": "apis/networking.k8s.io/v1",
    "notebooks": "apis/kubeflow.org/v1",
    "roles": "apis/rbac.authorization.k8s.io/v1",
    "statefulsets": "apis/apps/v1",
}
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Refused(Exception):
    """A request or a command that did not succeed."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(f"{message} ({code})")
        self.code = code


def run(*command: str, stdin: str = "") -> str:
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=PATIENCE)
    if done.returncode:
        raise Refused(done.returncode, f"{' '.join(command)}\n{done.stdout}{done.stderr}")
    return done.stdout


def until(what: str, probe: Callable[[], T | None]) -> T:
    """Waits for `probe` to return something true. A refusal means "not yet"."""
    deadline = time.monotonic() + PATIENCE
    while True:
        last: object
        try:
            if last := (result := probe()):
                assert result is not None
                return result
        except Refused as refusal:
            last = refusal
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {PATIENCE} s for {what}; last saw {last}")
        time.sleep(0.25)


def throughout(seconds: float) -> Iterator[None]:
    """Ticks every second, for a check that must keep holding."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        yield
        time.sleep(1)


def path(resource: str, namespace: str = "", name: str = "") -> str:
    parts = [GROUPS.get(resource, "api/v1"), namespace and f"namespaces/{namespace}", resource]
    return "/" + "/".join(part for part in [*parts, name] if part)


def is_ready(pod: Object) -> bool:
    conditions = pod["status"].get("conditions", [])
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)


def restarts(pod: Object) -> int:
    return sum(each["restartCount"] for each in pod["status"].get("containerStatuses", []))


class Cluster:
    def __init__(self, url: str) -> None:
        self.url = url

    def open(self, method: str, target: str, body: Object | None = None) -> HTTPResponse:
        form = "application/merge-patch+json" if method == "PATCH" else "application/json"
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + target, data, {"Content-Type": form}, method=method
        )
        try:
            response: HTTPResponse = DIRECT.open(request, timeout=PATIENCE)
        except urllib.error.HTTPError as error:
            with error:
                raise Refused(error.code, f"{method} {target}: {error.read().decode()}") from None
        return response

    def request(self, method: str, target: str, body: Object | None = None) -> Object:
        with self.open(method, target, body) as response:
            reply: Object = json.load(response)
        return reply

    def get(self, resource: str, namespace: str, name: str) -> Object:
        return self.request("GET", path(resource, namespace, name))

    def items(self, resource: str, namespace: str = "", labels: str = "") -> list[Object]:
        target = f"{path(resource, namespace)}?labelSelector={labels}"
        return list(self.request("GET", target)["items"])

    def create(self, resource: str, body: Object) -> Object:
        return self.request("POST", path(resource, body["metadata"].get("namespace", "")), body)

    def patch(self, resource: str, namespace: str, name: str, change: Object) -> Object:
        return self.request("PATCH", path(resource, namespace, name), change)

    def delete(self, resource: str, namespace: str, name: str, query: str = "") -> None:
        self.request("DELETE", f"{path(resource, namespace, name)}?{query}")

    def ready_pod(self, namespace: str, name: str) -> Object:
        def ready() -> Object | None:
            pod = self.get("pods", namespace, name)
            return pod if is_ready(pod) else None

        return until(f"pod {namespace}/{name} to be ready", ready)

    def await_no_pod(self, namespace: str, name: str) -> None:
        until(
            f"pod {namespace}/{name} to go",
            lambda: all(pod["metadata"]["name"] != name for pod in self.items("pods", namespace)),
        )


@contextmanager
def connect() -> Iterator[Cluster]:
    """One `kubectl proxy`, as a kubectl process for each poll would starve a small node."""
    command = ["kubectl", "proxy", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as proxy:
        try:
            assert proxy.stdout
            banner = proxy.stdout.readline()
            assert banner.startswith("Starting to serve on "), "kubectl proxy did not start"
            yield Cluster(f"http://{banner.split()[-1]}")
        finally:
            proxy.terminate()
