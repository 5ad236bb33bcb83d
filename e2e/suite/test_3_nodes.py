"""A whole node fails. The fixture `invariants` then checks that each namespace had one writer."""

import re
import time
from contextlib import ExitStack

import pytest
import yaml

import sleeper
import toolbox
from audit import sender, writes
from chart import BINARY, CHART
from cluster import Refused, is_ready, run, throughout, until
from nodes import node_of, workers
from release import LEASE_PERIOD, NAME, NAMESPACE, TEAMS, tool

pytestmark = pytest.mark.full
WRAPPED = "dogwatch-e2e-nodes"


@pytest.fixture
def victim(release, nodes, stopwatch):
    """The replica that serves the first team, and its node. It has just written there."""
    release.spread_out()
    stopwatch.last_served(stopwatch.submit_everywhere())
    name = release.holder(TEAMS[0])
    return name, node_of(release.pods()[name])


@pytest.fixture
def served_again(release, stopwatch, audit, victim):
    """Gives a returned replica the time and the work for a stray write."""
    yield
    for _ in throughout(3):
        stopwatch.last_served(stopwatch.submit_everywhere())
    release.settle()
    if audit:
        writers = set(map(sender, writes(audit.unchecked(), TEAMS[:1])))
        assert writers > {victim[0]}, "the check for one writer needs both replicas' writes"


@pytest.fixture
def wrapped(cluster, nodes, pytestconfig):
    """Runs three wrapped replicas, and returns the function that lists their pods."""
    cluster.create("namespaces", {"metadata": {"name": WRAPPED}})
    manifests = yaml.safe_dump_all(sleeper.injected("sleeper", pytestconfig.getoption("--image")))
    run("kubectl", "apply", "--namespace", WRAPPED, "--filename=-", stdin=manifests)
    run("kubectl", "rollout", "status", "--namespace", WRAPPED, "deployment/sleeper")
    yield lambda: cluster.items("pods", WRAPPED)
    run("kubectl", "delete", "namespace", WRAPPED)


def ready_elsewhere(pods, node):
    return sum(is_ready(pod) and node_of(pod) != node for pod in pods)


def advice():
    findings = tool("doctor")["findings"]
    concerns = [each for each in findings if each["topic"] == "ring" and each["severity"] != "ok"]
    return [f"{each['message']}: {each['fix']}" for each in concerns]


@pytest.mark.parametrize("fault", ["frozen", "cut_off"])
def test_a_node_is_away_for_a_while(nodes, victim, takeover, served_again, fault):
    name, node = victim
    with ExitStack() as outage, takeover(name, f"node {fault.replace('_', ' ')}"):
        outage.enter_context(getattr(nodes, fault)(node))


def test_the_replicas_of_a_crashed_node_are_replaced(
    release, nodes, wrapped, victim, takeover, served_again, measured
):
    name, node = victim
    assert node in map(node_of, wrapped())
    with ExitStack() as outage:
        start = time.monotonic()
        with takeover(name, "node crashed"):
            outage.enter_context(nodes.crashed(node))
        until("the node to be marked", lambda: nodes.is_marked(node))
        marked = time.monotonic()
        measured("node crashed: until it is marked", marked - start)
        for what, pods in {"chart": lambda: release.pods().values(), "inject": wrapped}.items():
            until("three ready replicas", lambda pods=pods: ready_elsewhere(pods(), node) == 3)
            assert measured(f"from then until replaced: {what}", time.monotonic() - marked) <= 60

        # The lost pod is still there, Terminating, and holds up neither a drain nor an upgrade.
        assert name in release.pods()
        budget = ["kubectl", "get", "--namespace", NAMESPACE, f"poddisruptionbudget/{NAME}"]
        allowed = "--output=jsonpath={.status.disruptionsAllowed}"
        until("the budget to allow an eviction", lambda: run(*budget, allowed) == "1")
        release.helm("upgrade", NAME, str(CHART), "--reuse-values", "--wait", "--set=podLabels.a=b")


def test_a_node_is_drained(release, nodes, wrapped, victim, stopwatch, served_again, measured):
    _, node = victim
    drain = ["kubectl", "drain", node, "--ignore-daemonsets", f"--pod-selector=!{toolbox.LABEL}"]
    try:
        # `inject` and the chart's page both name this flag.
        with pytest.raises(Refused, match=f"--delete-emptydir-data.*{WRAPPED}/sleeper"):
            run(*drain)
        with stopwatch.churn() as waits:
            start = time.monotonic()
            run(*drain, "--delete-emptydir-data")
            measured("node drained: until kubectl returns", time.monotonic() - start)
            release.settle()
        assert measured("node drained", max(waits)) <= 3
        until("the wrapped replicas", lambda: ready_elsewhere(wrapped(), node) == 3)
    finally:
        run("kubectl", "uncordon", node)


def test_a_broken_pod_network_leaves_the_replica_its_api_server(cluster, release, nodes, victim):
    name, node = victim
    neighbour = toolbox.Toolbox(cluster, "neighbour", {"nodeName": node})

    def reached():
        addresses = {replica: pod["status"]["podIP"] for replica, pod in release.pods().items()}
        return {it for it, ip in addresses.items() if neighbour.reaches(f"http://{ip}:8080/livez")}

    with nodes.cut_off_from_pods(node):
        assert reached() == {name}
        for _ in throughout(LEASE_PERIOD + 1):
            assert name in [
                member["identity"] for member in tool("status")["members"] if member["live"]
            ]
    assert reached() == set(release.pods())
    cluster.delete("pods", toolbox.NAMESPACE, "neighbour")


def test_status_names_a_replica_that_a_hanging_kubelet_does_not_end(
    cluster, release, nodes, victim, served_again
):
    name, node = victim
    with nodes.kubelet_hung(node):
        cluster.delete("pods", NAMESPACE, name)
        problems = until("status to name it", lambda: tool("status")["problems"])
        (remedy,) = re.findall(f"{name}: .*{node}.*`dogwatch (drain .*)`", "\n".join(problems))
        assert name in release.holders().values()
        run(str(BINARY), *remedy.split())
        assert name not in release.holders().values()
        assert (tool("status")["problems"], advice()) == ([], [])


def test_doctor_warns_of_one_node_and_not_of_an_upgrade(cluster, release, nodes):
    first, *others = (each["metadata"]["name"] for each in workers(cluster))
    run("kubectl", "cordon", *others)
    try:
        release.upgrade("--set=minReadySeconds=0,podLabels.crowded=yes")
        assert {member["node"] for member in tool("status")["members"]} == {first}
        assert advice() == []
    finally:
        run("kubectl", "uncordon", *others)
    (warning,) = until("a warning", advice)
    assert f"all 3 replicas run on {first}" in warning

    release.helm("rollback", NAME, "--wait")
    assert advice() == []
    release.settle()
