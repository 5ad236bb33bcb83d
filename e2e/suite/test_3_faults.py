"""One replica fails. Within the lease period, new Notebooks are served everywhere."""

import pytest

from cluster import run, until
from release import NAMESPACE, SUITE, TEAMS
from toolbox import firewall


@pytest.fixture(scope="module")
def fault_proxies(release):
    hurry = "--set=minReadySeconds=0"
    release.upgrade(hurry, "--values", str(SUITE / "values-fault-proxy.yaml"))
    yield
    release.upgrade(hurry)
    release.upgrade()


def control(pod, command):
    wget = ["wget", "-qO-", "--post-data=", f"http://127.0.0.1:6444/{command}"]
    run("kubectl", "exec", "--namespace", NAMESPACE, pod, "--container=fault-proxy", "--", *wget)


@pytest.mark.full
def test_a_pod_is_force_deleted(cluster, release, takeover):
    victim = release.holder(TEAMS[0])
    with takeover(victim, "pod force-deleted"):
        cluster.delete("pods", NAMESPACE, victim, "gracePeriodSeconds=0")
    release.settle()


def test_a_replica_is_cut_off_from_the_api_server(cluster, release, takeover):
    victim = release.holder(TEAMS[0])
    with firewall(cluster, release.pods()[victim]) as wall:
        with takeover(victim, "cut off from the API server"):
            wall.cut()
        until("it to admit the fault", lambda: release.admin_status(victim, "readyz") == 503)
        assert release.admin_status(victim, "livez") == 200
    cluster.ready_pod(NAMESPACE, victim)


@pytest.mark.parametrize("fault", ["silence", "forbidden"])
def test_a_replicas_watch_fails(cluster, release, takeover, fault_proxies, fault):
    victim = release.holder(TEAMS[0])
    with takeover(victim, f"watch: {fault}"):
        control(victim, f"inject/{fault}?verb=watch&resource=notebooks")
        if fault == "forbidden":
            control(victim, "reset-watches")  # or the open watch would deliver our Notebooks
    assert release.admin_status(victim, "livez") == 200
    control(victim, "lift")
    cluster.ready_pod(NAMESPACE, victim)
