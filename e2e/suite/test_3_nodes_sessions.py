"""Sessions on a node that fails. Their user comes in through the API server, from no node."""

import json
import subprocess
import time
from contextlib import suppress

import pytest

from chart import BINARY
from cluster import PATIENCE, Refused, is_ready, path, run, throughout, until
from nodes import node_of
from release import TEAMS, tool
from workload import IDLE_TIME, JUPYTER, OPEN_JUPYTER, STOPPED, jupyter_server, notebook

pytestmark = pytest.mark.full
TEAM = TEAMS[4]
OUT_OF_SERVICE = "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"


class Lab:
    """A Notebook with real Jupyter, on the given node."""

    def __init__(self, cluster, name, node):
        self._cluster, self._name = cluster, name
        # No fault stops a pod with the only copy of its files, and no claim would be bound here.
        home = {"workingDir": "/files", "volumeMounts": [{"name": "files", "mountPath": "/files"}]}
        body = notebook(TEAM, name, {}, image=JUPYTER, args=OPEN_JUPYTER, **home)
        files = {"name": "files", "configMap": {"name": "kube-root-ca.crt"}}
        body["spec"]["template"]["spec"] |= {"nodeName": node, "volumes": [files]}
        cluster.create("notebooks", body)
        until("Jupyter to answer", self.use)

    def use(self):
        contents = f"{self._name}-0:8888/proxy/notebook/{TEAM}/{self._name}/api/contents"
        return self._cluster.request("GET", path("pods", TEAM, contents))

    def is_stopped(self):
        metadata = self._cluster.get("notebooks", TEAM, self._name)["metadata"]
        return STOPPED in metadata.get("annotations", {})


@pytest.fixture
def places(cluster, release, nodes):
    """The node of the replica that serves the team, and another."""
    release.spread_out()
    pods = release.pods()
    own = node_of(pods.pop(release.holder(TEAM)))
    yield own, node_of(pods.popitem()[1])
    for kind in ("notebooks", "jupyterservers"):
        cluster.request("DELETE", path(kind, TEAM))
    until("the sessions' pods to go", lambda: not cluster.items("pods", TEAM))
    release.settle()


def test_a_user_who_was_locked_out_has_half_the_limit_again(cluster, nodes, places, measured):
    lab = Lab(cluster, "away", places[1])
    with nodes.cut_off(places[1]):
        for _ in throughout(IDLE_TIME + 10):
            assert not lab.is_stopped()
        returned = time.monotonic()
    until("the idle notebook to be stopped", lab.is_stopped)
    assert (
        measured("from a node's return to the stop", time.monotonic() - returned) >= IDLE_TIME / 2
    )


@pytest.fixture
def stops_the_unreachable(release):
    release.upgrade("--set=minReadySeconds=0,notebook.culling.unreachableTime=5s")
    yield
    release.upgrade()


def test_a_replica_that_is_cut_off_from_a_notebook_gives_way_and_does_not_stop_it(
    cluster, release, nodes, stops_the_unreachable, places, measured
):
    near, far = Lab(cluster, "near", places[0]), Lab(cluster, "far", places[1])
    victim = release.holder(TEAM)

    def holders():
        for lab in (near, far):
            with suppress(Refused):
                lab.use()
        assert not far.is_stopped() and not near.is_stopped()
        return release.holders()

    with nodes.cut_off_from_pods(places[0]):
        start = time.monotonic()
        until("the replica to hold no shard", lambda: victim not in holders().values())
        measured("pod network broken: until the replica holds nothing", time.monotonic() - start)
        named = f"{victim}: reach pods in {TEAM}: no connection to node {places[1]}"
        until("status to name it", lambda: holders() and named in str(tool("status")["problems"]))

        # Now only the victim reaches `near`, and that must not bring the shard back to it.
        release.settle(without=victim)
        moved = holders()
        for _ in throughout(30):
            assert holders() == moved
    until("the replica to serve again", lambda: victim in holders().values())


def test_a_pod_that_is_stuck_on_a_lost_node_is_explained_and_the_remedy_works(
    cluster, nodes, places
):
    cluster.create("notebooks", notebook(TEAM, "stuck", {}))
    node = node_of(cluster.ready_pod(TEAM, "stuck-0"))

    def explanation():
        command = [BINARY, "explain", f"{TEAM}/stuck"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        return done.returncode == 1 and "stuck terminating" in done.stdout and done.stdout

    def events():
        return [each for each in cluster.items("events", TEAM) if each["reason"] == "PodStuck"]

    with nodes.crashed(node):
        cluster.delete("pods", TEAM, "stuck-0")
        assert node in until("an Event", events)[0]["message"]
        assert f"kubectl taint node {node} {OUT_OF_SERVICE}" in until("exit 1", explanation)
        assert node in json.dumps(cluster.get("notebooks", TEAM, "stuck")["status"])
        assert node_of(cluster.get("pods", TEAM, "stuck-0")) == node

        run("kubectl", "taint", "node", node, OUT_OF_SERVICE)
        try:
            until("it to move", lambda: node_of(cluster.ready_pod(TEAM, "stuck-0")) != node)
        finally:
            run("kubectl", "taint", "node", node, f"{OUT_OF_SERVICE}-")


def test_a_session_that_answers_outlasts_its_starting_threshold(cluster, nodes, places):
    def session():
        return cluster.get("jupyterservers", TEAM, "answers")

    def events():
        return [each for each in cluster.items("events", TEAM) if "answers" in each["message"]]

    cluster.create("jupyterservers", jupyter_server(TEAM, "answers"))
    pod = cluster.ready_pod(TEAM, "answers-0")
    until("it to run", lambda: session()["status"].get("state") == "running")
    limit = {"spec": {"culling": {"startingSecondsThreshold": 2}}}
    cluster.patch("jupyterservers", TEAM, "answers", limit)
    with nodes.kubelet_hung(node_of(pod)):
        until("the mark", lambda: not is_ready(cluster.get("pods", TEAM, "answers-0")))
        until("it to be spared", lambda: "NotCulled" in [each["reason"] for each in events()])
        for _ in throughout(10):
            assert not session()["spec"]["jupyterServer"].get("hibernated")
    assert cluster.ready_pod(TEAM, "answers-0")["metadata"]["uid"] == pod["metadata"]["uid"]
