"""Operators that know nothing of dogwatch, injected and run in real pods."""

import base64
import json
import time

import pytest
import yaml

from chart import BINARY, ROOT
from cluster import Refused, is_ready, restarts, run, throughout, until
from release import LEASE_PERIOD, SUITE, tool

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
until wget -qO/dev/null http://127.0.0.1:9000/sh; do sleep 1; done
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
    files = (OPERATOR / "widgets.py", SUITE / "wrap_webhook.py")
    kubectl("create", "configmap", "operator", *(f"--from-file={file}" for file in files))

    def deploy(change, *flags, beside=()):
        *others, deployment = yaml.safe_load_all((SUITE / "wrap.yaml").read_text())
        change(deployment, deployment["spec"]["template"]["spec"])
        image = pytestconfig.getoption("--image")
        manifests = yaml.safe_dump_all([*others, *beside, deployment])
        wrapped = run(DOGWATCH, "inject", "--image", image, *flags, stdin=manifests)
        kubectl("apply", "--filename=-", stdin=wrapped)
        kubectl("rollout", "status", "deployment", deployment["metadata"]["name"])

    yield deploy
    # These operators watch every namespace, and would serve the Widgets of later tests.
    kubectl("delete", "deployments", "--all", "--cascade=foreground")
    cluster.delete("namespaces", "", NAMESPACE)


def holder():
    return tool("status", "--ring=widgets", namespace=NAMESPACE)["shards"][0]["holder"] or ""


def widget(name, **spec):
    metadata = {"name": name}
    return {"apiVersion": "example.com/v1", "kind": "Widget", "metadata": metadata, "spec": spec}


def serve(cluster, name):
    cluster.request("POST", WIDGETS, widget(name))
    await_served(cluster, name)


def await_served(cluster, name):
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

    victim, start = holder(), time.monotonic()
    silence = "http://127.0.0.1:6444/inject/silence?verb=watch&resource=widgets"
    kubectl(
        "exec", victim, "--container=fault-proxy", "--", "wget", "-qO-", "--post-data=", silence
    )
    # On a quiet kind, a stuck watch shows only once it has missed an event.
    cluster.request("POST", WIDGETS, widget("after"))
    until("a successor", lambda: holder() not in ("", victim))
    assert measured("wrapped kopf: watch stuck", time.monotonic() - start) <= LEASE_PERIOD
    await_served(cluster, "after")
    assert f"[{NAMESPACE}/after] Handler 'serve' succeeded" in kubectl("logs", holder())

    pods = cluster.items("pods", NAMESPACE, "app=widgets")
    assert len(pods) == 3 and not any(map(restarts, pods))
    assert all(is_ready(pod) for pod in pods if pod["metadata"]["name"] != victim)


def live_pods(cluster):
    pods = cluster.items("pods", NAMESPACE, "app=widgets")
    return {p["metadata"]["name"]: p for p in pods if "deletionTimestamp" not in p["metadata"]}


def as_it_is(*_):
    pass


@pytest.mark.full
def test_a_broken_version_stalls_its_rollout_and_a_good_one_goes_through(cluster, deploy):
    deploy(as_it_is)
    old = set(live_pods(cluster))

    def roll_out(*arguments):
        operator = {"name": "operator", "args": ["run", "-A", *arguments]}
        change = {"spec": {"template": {"spec": {"containers": [operator]}}}}
        kubectl("patch", "deployment", "widgets", "--patch", json.dumps(change))

    liveness = "--liveness=http://0.0.0.0:8080/healthz"
    roll_out(liveness, "/operator/missing.py")
    (broken,) = until("a new pod", lambda: set(live_pods(cluster)) - old)
    until("it to have tried", lambda: "missing.py" in kubectl("logs", broken))
    for number, _ in enumerate(throughout(2 * LEASE_PERIOD)):
        serve(cluster, f"stalled-{number}")
        pods = live_pods(cluster)
        assert set(pods) == {*old, broken} and not is_ready(pods[broken])
    assert holder() in old
    with pytest.raises(Refused, match="timed out"):
        kubectl("rollout", "status", "deployment", "widgets", "--timeout=1s")
    until("kubectl to show why", lambda: "exit" in kubectl("events", f"--for=pod/{broken}"))

    roll_out(liveness, "--verbose", "/operator/widgets.py")
    kubectl("rollout", "status", "deployment", "widgets")
    serve(cluster, "mended")
    assert not set(live_pods(cluster)) & {*old, broken}


@pytest.mark.full
def test_a_pod_that_is_deleted_in_a_step_finishes_it(cluster, deploy):
    deploy(as_it_is)
    serve(cluster, "before-the-step")
    victim = holder()
    cluster.request("POST", WIDGETS, widget("step", blockSeconds=6))
    until("the step to begin", lambda: "effect: begun" in kubectl("logs", victim))
    cluster.delete("pods", NAMESPACE, victim)
    await_served(cluster, "step")
    until("a successor", lambda: holder() not in ("", victim))
    serve(cluster, "after-the-step")
    assert "effect: begun" not in kubectl("logs", holder())


@pytest.mark.full
def test_standbys_answer_a_service_and_the_admission_webhook(cluster, deploy, client, tmp_path):
    host, key, certificate = f"widgets.{NAMESPACE}.svc", tmp_path / "key", tmp_path / "certificate"
    request = f"req -x509 -nodes -newkey rsa:2048 -subj /CN=it -addext subjectAltName=DNS:{host}"
    run("openssl", *request.split(), "-keyout", str(key), "-out", str(certificate))
    kubectl("create", "secret", "generic", "tls", f"--from-file={tmp_path}")
    manifests = (SUITE / "wrap-webhook.yaml").read_text()
    authority = base64.b64encode(certificate.read_bytes()).decode()

    def add_webhook(_, pod):
        pod["volumes"].append({"name": "tls", "secret": {"secretName": "tls"}})
        operator = pod["containers"][0]
        operator["volumeMounts"].append({"name": "tls", "mountPath": "/tls"})
        operator["args"].append("/operator/wrap_webhook.py")
        operator["readinessProbe"] = {"tcpSocket": {"port": 9443}, "periodSeconds": 1}

    def create(name, **spec):
        labelled = widget(name, **spec)
        labelled["metadata"]["labels"] = {"admit": "true"}
        cluster.request("POST", f"{WIDGETS}?dryRun=All", labelled)

    deploy(add_webhook, beside=yaml.safe_load_all(manifests.replace("AUTHORITY", authority)))
    try:
        serve(cluster, "before-the-calls")
        pods = live_pods(cluster)
        standbys = set(pods) - {holder()}
        assert len(standbys) == 2
        for address in [pod["status"]["podIP"] for pod in pods.values()] + [host] * 20:
            assert client.fetch(f"http://{address}:8080/healthz") == {}

        # The API server keeps one connection to a webhook, which might by chance be the holder's.
        kubectl("label", "pod", *standbys, "standby=true")
        cluster.patch("services", NAMESPACE, "widgets", {"spec": {"selector": {"standby": "true"}}})

        def endpoints():
            (found,) = cluster.items("endpointslices", NAMESPACE)
            return {each["targetRef"]["name"] for each in found["endpoints"]}

        until("the Service to have only standbys", lambda: endpoints() == standbys)
        time.sleep(2)  # for kube-proxy
        for _ in range(20):
            create("admitted")
        with pytest.raises(Refused, match="a Widget may not be bad"):
            create("refused", bad=True)
    finally:
        kubectl("delete", "validatingwebhookconfiguration", NAMESPACE)


def test_an_in_cluster_client_reaches_pods_through_the_proxy(cluster, deploy):
    def use_kubectl(deployment, pod):
        deployment["metadata"]["name"] = "client"
        deployment["spec"]["selector"]["matchLabels"]["app"] = "client"
        deployment["spec"]["template"]["metadata"]["labels"]["app"] = "client"
        pod["containers"][0] |= {"command": ["sh", "-c"], "args": [THROUGH_THE_KUBELET]}

    *_, deployment = yaml.safe_load_all((SUITE / "wrap.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    server = {"name": "server", "image": "localhost/tools:e2e"}
    server["command"] = ["sh", "-c", "trap exit TERM; httpd -f -p 4180 -h /bin & wait"]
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
