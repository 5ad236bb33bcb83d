"""Sessions that run a real Jupyter server."""

import base64
import subprocess
import tarfile
from datetime import datetime

import pytest

from chart import BINARY
from cluster import Refused, restarts, throughout, until
from release import NAMESPACE, TEAMS
from workload import IDLE_TIME, JUPYTER, OPEN_JUPYTER, STOPPED, jupyter_server, notebook, token_of

LAST_ACTIVITY = "notebooks.kubeflow.org/last-activity"


def test_a_notebook_answers_is_culled_and_stays_up_when_started_again(cluster, client):
    team = TEAMS[0]
    api = f"http://lab.{team}.svc.cluster.local/notebook/{team}/lab/api"

    def lab():
        return cluster.get("notebooks", team, "lab")

    def stopped_at():
        return lab()["metadata"].get("annotations", {}).get(STOPPED)

    cluster.create("notebooks", notebook(team, "lab", {}, image=JUPYTER, args=OPEN_JUPYTER))
    until("the status to say ready", lambda: lab().get("status", {}).get("readyReplicas") == 1)
    until("Jupyter to answer", lambda: client.fetch(f"{api}/contents"))
    last_used = client.fetch(f"{api}/status")["last_activity"]

    stop = datetime.fromisoformat(until("the idle notebook to be stopped", stopped_at))
    idle = stop - datetime.fromisoformat(last_used)
    assert idle.total_seconds() >= IDLE_TIME - 1  # the annotation is in whole seconds
    cluster.await_no_pod(team, "lab-0")

    # Started with an ancient activity time, and unreachable while it boots.
    annotations = {STOPPED: None, LAST_ACTIVITY: "2020-01-01T00:00:00Z"}
    cluster.patch("notebooks", team, "lab", {"metadata": {"annotations": annotations}})
    pod = cluster.ready_pod(team, "lab-0")
    until("Jupyter to answer again", lambda: client.fetch(f"{api}/contents"))
    for _ in throughout(IDLE_TIME + 5):
        client.fetch(f"{api}/contents")  # someone is working
        assert not stopped_at()
    now = cluster.get("pods", team, "lab-0")
    assert (now["metadata"]["uid"], restarts(now)) == (pod["metadata"]["uid"], 0)

    cluster.delete("notebooks", team, "lab")
    cluster.await_no_pod(team, "lab-0")


def test_a_jupyterserver_starts_from_the_generated_config_and_wants_its_token(cluster, client):
    team = TEAMS[1]
    api = f"http://session.{team}.svc.cluster.local:4180/session/api"
    cluster.create("jupyterservers", jupyter_server(team, "session"))

    def in_state(state):
        return cluster.get("jupyterservers", team, "session")["status"].get("state") == state

    until("the session to run", lambda: in_state("running"))
    token = f"--header=Authorization: token {token_of(cluster, team, 'session')}"
    listing = until("an answer", lambda: client.fetch(f"{api}/contents", token))
    assert ".jupyter_config" in [entry["name"] for entry in listing["content"]]
    for wrong in ([], ["--header=Authorization: token guess"]):
        with pytest.raises(Refused, match="403"):
            client.fetch(f"{api}/contents", *wrong)

    def disk():
        pod = cluster.get("jupyterservers", team, "session")["status"]["mainPod"]
        return pod.get("resourceUsage", {}).get("disk")

    usage = until("the workspace to be measured in the pod", disk)
    assert usage["usedBytes"] + usage["availableBytes"] == usage["totalBytes"] == 100 * 2**20

    # Hibernated only if the probe reaches the pod with the generated token.
    limit = {"spec": {"culling": {"idleSecondsThreshold": 2}}}
    cluster.patch("jupyterservers", team, "session", limit)
    cluster.await_no_pod(team, "session-0")
    until("the status to follow", lambda: in_state("hibernated"))
    cluster.delete("jupyterservers", team, "session")
    until("its Secret to go", lambda: not cluster.items("secrets", team))


def test_a_bundle_has_every_replicas_account_and_no_secret(cluster, release, tmp_path):
    team, planted = TEAMS[2], "planted-secret-value"
    env = [{"name": "PASSWORD", "value": planted}]
    cluster.create("notebooks", notebook(team, "private", {}, env=env))
    # The API server refuses these two, and quotes the value as it does so.
    refused = [
        *env,
        {"name": "COPY", "valueFrom": {"secretKeyRef": {"name": planted + "!", "key": "a"}}},
    ]
    cluster.create("notebooks", notebook(team, "refused", {}, env=refused))
    patch = [
        {"op": "add", "path": "/statefulset/spec/template/spec/containers/0/env/-", "value": env[0]}
    ]
    spec = {
        "auth": {"token": planted},
        "jupyterServer": {"image": JUPYTER, "hibernated": True},
        "patches": [{"type": "application/json-patch+json", "patch": patch}],
    }
    cluster.create("jupyterservers", jupyter_server(team, "guarded", **spec))
    secret = {"metadata": {"namespace": NAMESPACE, "name": "beside"}, "stringData": {"a": planted}}
    cluster.create("secrets", secret)
    for name in ("private", "guarded"):
        until("its StatefulSet", lambda name=name: cluster.get("statefulsets", team, name))
    generated = cluster.get("secrets", team, "guarded")["data"].values()

    def refusals():
        events = cluster.items("events", team)
        return [each for each in events if each["involvedObject"]["name"] == "refused"]

    assert planted not in str(until("the refusal's Event", refusals))

    file = tmp_path / "bundle.tar.gz"
    done = subprocess.run([BINARY, "bundle", "--file", file], capture_output=True, timeout=120)
    assert done.returncode == 0, done
    with tarfile.open(file) as archive:
        texts = {each.name.partition("/")[2]: archive.extractfile(each).read() for each in archive}
    assert {"status.json", "doctor.json", "leases.json", "versions.json"} <= set(texts)
    for pod in release.pods():
        assert b"joined the ring" in texts[f"replicas/{pod}/log.txt"]
        assert b"dogwatch_shards_held" in texts[f"replicas/{pod}/metrics.txt"]
        assert b'"shards"' in texts[f"replicas/{pod}/shards.json"]
    secrets = [planted.encode(), b"eyJhbGciOi"]  # how every ServiceAccount token starts
    secrets += [
        form for each in generated if each for form in (each.encode(), base64.b64decode(each))
    ]
    assert [(name, each) for name, text in texts.items() for each in secrets if each in text] == []

    cluster.delete("jupyterservers", team, "guarded")
    for name in ("private", "refused"):
        cluster.delete("notebooks", team, name)
    cluster.await_no_pod(team, "private-0")
