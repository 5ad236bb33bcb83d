"""Operators that know nothing of dogwatch, injected and run in real pods."""

import json
import time

import pytest
import yaml

from chart import BINARY, ROOT
from cluster import is_ready, restarts, run, until
from release import LEASE_PERIOD, SUITE

DOGWATCH = str(BINARY)
NAMESPACE = "dogwatch-e2e-wrap"
OPERATOR = ROOT / "tests/faults/wrap"
WIDGETS = f"/apis/example.com/v1/namespaces/{NAMESPACE}/widgets"

# Without KUBECONFIG, client-go looks where it would in any pod.
THROUGH_THE_KUBELET = """
unset KUBECONFIG
kubectl port-forward target 9000:4180 &
kubectl exec target -- sh -c 'echo hello >/proc/1/fd/1; echo exec works'
echo "logs say: $(kubectl logs target)"
until wget -qO- http://127.0.0.1:9000/ping; do sleep 1; done
echo port-forward works
wait
"""


def kubectl(*arguments, stdin=""):
    return run("kubectl", "--namespace", NAMESPACE, *arguments, stdin=stdin)


@pytest.fixture(scope="module")
def deploy(cluster, pytestconfig):
    """Puts the Deployment of wrap.yaml, as `change` leaves it, through `dogwatch inject`."""
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.create("namespaces", {"metadata": {"name": NAMESPACE, "labels": labels}})
    kubectl("apply", "--filename", str(OPERATOR / "widgets.yaml"))
    kubectl("create", "configmap", "operator", "--from-file", str(OPERATOR / "widgets.py"))

    def deploy(change, *flags):
        *others, deployment = yaml.safe_load_all((SUITE / "wrap.yaml").read_text())
        change(deployment, deployment["spec"]["template"]["spec"])
        image = pytestconfig.getoption("--image")
        manifests = yaml.safe_dump_all([*others, deployment])
        wrapped = run(DOGWATCH, "inject", "--image", image, *flags, stdin=manifests)
        kubectl("apply", "--filename=-", stdin=wrapped)
        kubectl("rollout", "status", "deployment", deployment["metadata"]["name"])

    yield deploy
    cluster.delete("namespaces", "", NAMESPACE)


def holder(cluster):
    lease = cluster.get("leases", NAMESPACE, "widgets-shard-00")
    return lease["spec"].get("holderIdentity", "").rpartition("_")[0]


def serve(cluster, name):
    widget = {"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": name}}
    cluster.request("POST", WIDGETS, widget)
    until(f"{name} to be served", lambda: cluster.request("GET", f"{WIDGETS}/{name}").get("status"))


def test_kopf_is_taken_over_when_its_watch_goes_silent(cluster, deploy, measured):
    def add_fault_proxy(_, pod):
        values = yaml.safe_load((SUITE / "values-fault-proxy.yaml").read_text())
        (proxy,) = values["initContainers"]
        # Its kubeconfig names the token in the usual place, which is now the operator's.
        move = "s,/var/run/secrets/kubernetes.io/serviceaccount,/var/run/dogwatch/account,"
        edit = {"name": "edit", "command": ["busybox", "sed", "-i", move, "/tmp/kubeconfig"]}
        alike = {field: proxy[field] for field in ("image", "securityContext", "volumeMounts")}
        pod["initContainers"] = [proxy, edit | alike]
        pod["volumes"] += values["volumes"]
        pod["containers"][0]["volumeMounts"] += values["volumeMounts"]
        pod["containers"][0]["env"] = [{"name": "DOGWATCH_KUBECONFIG", "value": "/tmp/kubeconfig"}]

    deploy(add_fault_proxy)
    serve(cluster, "before")
    ring = ["--namespace", NAMESPACE, "--ring=widgets"]

    def is_settled():
        status = run(DOGWATCH, "status", *ring, "--output=json")
        return "widgets.example.com" in status and json.loads(status)["shards"][0]["standbys"]

    until("a standby", is_settled)
    assert f"the ServiceAccount {NAMESPACE}/operator has every" in run(DOGWATCH, "doctor", *ring)

    victim, start = holder(cluster), time.monotonic()
    silence = "http://127.0.0.1:6444/inject/silence?verb=watch&resource=widgets"
    kubectl(
        "exec", victim, "--container=fault-proxy", "--", "wget", "-qO-", "--post-data=", silence
    )
    until("a successor", lambda: holder(cluster) not in ("", victim))
    assert measured("wrapped kopf: watch stuck", time.monotonic() - start) <= LEASE_PERIOD
    serve(cluster, "after")
    assert f"[{NAMESPACE}/after] Handler 'serve' succeeded" in kubectl("logs", holder(cluster))

    pods = cluster.items("pods", NAMESPACE, "app=widgets")
    assert len(pods) == 3 and not any(map(restarts, pods))
    assert all(is_ready(pod) for pod in pods if pod["metadata"]["name"] != victim)


def test_an_in_cluster_client_reaches_pods_through_the_proxy(cluster, deploy):
    def use_kubectl(deployment, pod):
        deployment["metadata"]["name"] = "client"
        deployment["spec"]["selector"]["matchLabels"]["app"] = "client"
        deployment["spec"]["template"]["metadata"]["labels"]["app"] = "client"
        pod["containers"][0] |= {"command": ["sh", "-c"], "args": [THROUGH_THE_KUBELET]}

    *_, deployment = yaml.safe_load_all((SUITE / "wrap.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    server = {"name": "server", "image": "localhost/session-proxy:e2e"}
    server["securityContext"] = pod["containers"][0]["securityContext"]
    target = {"securityContext": pod["securityContext"], "containers": [server]}
    metadata = {"namespace": NAMESPACE, "name": "target"}
    until("an account", lambda: cluster.get("serviceaccounts", NAMESPACE, "default"))
    cluster.create("pods", {"metadata": metadata, "spec": target})
    cluster.ready_pod(NAMESPACE, "target")

    deploy(use_kubectl, "--replicas=1")
    until("the port-forward", lambda: "port-forward works" in kubectl("logs", "deployment/client"))
    output = kubectl("logs", "deployment/client")
    assert "exec works" in output and "logs say: hello" in output
