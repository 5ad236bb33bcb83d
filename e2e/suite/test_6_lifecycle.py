"""Routine operations, which users must not notice."""

import pytest

from cluster import is_ready, restarts, throughout, until
from release import NAME, TEAMS
from workload import notebook


@pytest.fixture(scope="module")
def assert_undisturbed(cluster, release):
    """Runs a notebook in every namespace, and checks that each still has its first pod."""

    def state(team):
        pod = cluster.get("pods", team, "bystander-0")
        generation = cluster.get("statefulsets", team, "bystander")["metadata"]["generation"]
        leaving = "deletionTimestamp" in pod["metadata"]
        return pod["metadata"]["uid"], is_ready(pod), restarts(pod), leaving, generation

    for team in TEAMS:
        cluster.create("notebooks", notebook(team, "bystander", {}))
    uids = [cluster.ready_pod(team, "bystander-0")["metadata"]["uid"] for team in TEAMS]

    def check():
        assert [state(team) for team in TEAMS] == [(uid, True, 0, False, 1) for uid in uids]

    return check


def test_upgrade_rollback_and_scaling_keep_nobody_waiting(
    release, stopwatch, assert_undisturbed, measured
):
    with stopwatch.churn() as waits:
        original = release.pods().keys()
        # This setting changes how a new notebook pod is made, but must leave running ones alone.
        release.upgrade("--set=notebook.addFsGroup=false")
        upgraded = release.pods().keys()
        assert upgraded.isdisjoint(original)

        release.helm("rollback", NAME)
        release.settle()
        assert release.pods().keys().isdisjoint(upgraded)

        for replicas in (5, 2):
            release.upgrade("--reuse-values", f"--set=replicaCount={replicas}")
            assert len(set(release.holders().values())) == replicas

    assert len(waits) > 5 * len(TEAMS)
    assert measured(f"longest of {len(waits)} waits under churn", max(waits)) <= 3
    assert_undisturbed()


# Helm deletes the Roles while the replicas are still shutting down.
@pytest.mark.revokes_rights
def test_uninstalling_leaves_every_notebook_running(cluster, release, assert_undisturbed):
    release.helm("uninstall", NAME)
    until("the replicas to go", lambda: not release.pods())
    for _ in throughout(5):  # time for the garbage collector to do harm
        assert all(cluster.get("notebooks", team, "bystander") for team in TEAMS)
        assert_undisturbed()
