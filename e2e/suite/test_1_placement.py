"""Where the real scheduler puts the replicas. These nodes are objects with no kubelet."""

from collections import Counter
from contextlib import suppress
from itertools import count

import pytest
import yaml

import sleeper
from chart import ROOT, Manifest, render
from cluster import Refused, is_ready, path, until
from nodes import node_of

NAMESPACE = "dogwatch-e2e-placement"
# The label of these nodes, and the taint that keeps other pods off them.
PAPER = "dogwatch.dev/e2e-paper"
ZONE = "topology.kubernetes.io/zone"
READY = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
NUMBERS = count()


@pytest.fixture(scope="module")
def templates(cluster, pytestconfig):
    cluster.create("namespaces", {"metadata": {"name": NAMESPACE}})
    until("an account", lambda: cluster.get("serviceaccounts", NAMESPACE, "default"))
    base = yaml.safe_load_all((ROOT / "kustomize/base/dogwatch.yaml").read_text())
    manifests = {
        "chart": render(release="chart"),
        "kustomize": Manifest(filter(None, base)),
        "inject": Manifest(sleeper.injected("inject", pytestconfig.getoption("--image"))),
    }
    yield {name: manifest.one("Deployment")["spec"] for name, manifest in manifests.items()}
    cluster.delete("namespaces", "", NAMESPACE)


def make_node(cluster, layout, name, zone, is_busy):
    labels = {PAPER: layout, "kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}
    room = {"cpu": "2", "memory": "8Gi", "pods": "110"}
    node = {
        "metadata": {"name": name, "labels": labels | ({ZONE: zone} if zone else {})},
        "status": READY["status"] | {"capacity": room, "allocatable": room},
    }
    cluster.create("nodes", node)
    # This replaces the taint `not-ready`, which every new Node gets.
    taints = [{"key": PAPER, "effect": "NoSchedule"}]
    cluster.patch("nodes", "", name, {"spec": {"taints": taints}})
    if is_busy:
        resources = {"requests": {"cpu": "600m", "memory": "6Gi"}}
        containers = [{"name": "load", "image": "none", "resources": resources}]
        spec = {"nodeName": name, "containers": containers}
        cluster.create("pods", {"metadata": {"namespace": NAMESPACE, "name": name}, "spec": spec})


@pytest.fixture
def lay_out(cluster, templates):
    """Makes a node for each zone, and the Deployments. Only the first `idle` nodes are empty."""
    layout = f"paper-{next(NUMBERS)}"

    def make(zones, idle):
        nodes = {f"{layout}-{index}": zone for index, zone in enumerate(zones)}
        for index, (name, zone) in enumerate(nodes.items()):
            make_node(cluster, layout, name, zone, is_busy=index >= idle)
        for name, spec in templates.items():
            pod = spec["template"]["spec"]
            pod |= {"serviceAccountName": "default", "nodeSelector": {PAPER: layout}}
            pod["tolerations"] = [{"key": PAPER, "operator": "Exists"}]
            metadata = {"namespace": NAMESPACE, "name": name}
            cluster.create(
                "deployments", {"metadata": metadata, "spec": spec | {"minReadySeconds": 0}}
            )
        return nodes

    yield make
    for name in templates:
        cluster.delete("deployments", NAMESPACE, name)
    until("the pods to go", lambda: not act_as_kubelet(cluster))
    cluster.request("DELETE", f"{path('nodes')}?labelSelector={PAPER}")
    cluster.request("DELETE", f"{path('pods', NAMESPACE)}?gracePeriodSeconds=0")


def act_as_kubelet(cluster):
    """Starts and ends pods at once. Returns those of each Deployment, as they were before."""
    found = {}
    for pod in cluster.items("pods", NAMESPACE, "pod-template-hash"):
        name = pod["metadata"]["name"]
        found.setdefault(name.partition("-")[0], []).append(pod)
        with suppress(Refused):  # it has just gone
            if "deletionTimestamp" in pod["metadata"]:
                cluster.delete("pods", NAMESPACE, name, "gracePeriodSeconds=0")
            elif node_of(pod) and not is_ready(pod):
                running = {"status": READY["status"] | {"phase": "Running"}}
                cluster.patch("pods", NAMESPACE, f"{name}/status", running)
    return found


def placements(cluster, templates):
    """Yields each Deployment's nodes after the installation, and again after an upgrade."""
    for release in (None, "next"):

        def is_current(pod, release=release):
            return is_ready(pod) and pod["metadata"]["annotations"].get("release") == release

        def rolled_out():
            found = act_as_kubelet(cluster)
            states = [list(map(is_current, found.get(name, []))) for name in templates]
            return found if states == [[True] * 3] * len(templates) else None

        change = {"spec": {"template": {"metadata": {"annotations": {"release": release}}}}}
        for name in templates:
            cluster.patch("deployments", NAMESPACE, name, change)
        found = until("the rollouts", rolled_out)
        yield {name: list(map(node_of, pods)) for name, pods in found.items()}


@pytest.mark.parametrize(
    ("zones", "most"),
    [
        pytest.param(["", "", ""], 1, id="no-zones"),
        pytest.param(["a", "", ""], 1, id="one-zoned", marks=pytest.mark.full),
        pytest.param(["", "a", "a"], 1, id="two-zoned", marks=pytest.mark.full),
        pytest.param(["a", "a", "b"], 1, id="two-zones", marks=pytest.mark.full),
        pytest.param([""], 3, id="one-node", marks=pytest.mark.full),
    ],
)
def test_each_node_gets_its_share_of_the_replicas(cluster, templates, lay_out, zones, most):
    lay_out(zones, idle=1)
    for nodes in placements(cluster, templates):
        fullest = {name: max(Counter(each).values()) for name, each in nodes.items()}
        assert fullest == dict.fromkeys(templates, most)


@pytest.mark.full
def test_each_zone_gets_a_replica_though_one_has_all_the_idle_nodes(cluster, templates, lay_out):
    zones = lay_out(["a", "a", "a", "b", "c"], idle=3)
    for nodes in placements(cluster, templates):
        used = {name: "".join(sorted(map(zones.get, each))) for name, each in nodes.items()}
        assert used == dict.fromkeys(templates, "abc")
