"""A wrapped operator's account, and the name `kubernetes.default.svc`, in real pods."""

from collections.abc import Callable, Iterator

import pytest
import yaml

from chart import BINARY, ROOT
from cluster import Cluster, Object, restarts, run, until
from release import SUITE

Serve = Callable[[str, Callable[[Object, Object], None]], tuple[Object, Object]]

PREFIX = "dogwatch-e2e-identity"
KOPF = ["/opt/kopf/bin/python", "-m", "kopf", "run", "--standalone", "--namespace=$(NAMESPACE)"]
SCRIPT = "/operator/identity_operator.py"
ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


@pytest.fixture
def serve(cluster: Cluster, pytestconfig: pytest.Config) -> Iterator[Serve]:
    """Wraps the operator with no flag, as `change` leaves its pod and its container. Returns the
    pod, and the status that the operator gives a Widget."""
    made = []

    def serve(name: str, change: Callable[[Object, Object], None]) -> tuple[Object, Object]:
        namespace = f"{PREFIX}-{name}"
        manifests = (SUITE / "wrap.yaml").read_text().replace("dogwatch-e2e-wrap", namespace)
        objects = list(yaml.safe_load_all(manifests))
        role, deployment = (
            next(each for each in objects if each["kind"] == kind)
            for kind in ("ClusterRole", "Deployment")
        )
        reviews = {"apiGroups": ["authentication.k8s.io"], "resources": ["tokenreviews"]}
        role["rules"].append(reviews | {"verbs": ["create"]})
        pod = deployment["spec"]["template"]["spec"]
        operator = pod["containers"][0]
        operator |= {"command": KOPF, "args": [SCRIPT], "livenessProbe": None}
        operator["env"] = [{"name": "NAMESPACE", "value": namespace}]
        change(pod, operator)

        level = "privileged" if pod.get("hostNetwork") else "restricted"
        labels = {"pod-security.kubernetes.io/enforce": level}
        cluster.create("namespaces", {"metadata": {"name": namespace, "labels": labels}})
        made.append(namespace)
        kubectl = ["kubectl", "--namespace", namespace]
        run(*kubectl, "apply", "--filename", str(ROOT / "tests/faults/wrap/widgets.yaml"))
        run(
            *kubectl, "create", "configmap", "operator", f"--from-file={SUITE}/identity_operator.py"
        )
        flags = [
            "--container=operator",
            "--replicas=1",
            "--image",
            pytestconfig.getoption("--image"),
        ]
        wrapped = run(str(BINARY), "inject", *flags, stdin=yaml.safe_dump_all(objects))
        run(*kubectl, "apply", "--filename=-", stdin=wrapped)

        widgets = f"/apis/example.com/v1/namespaces/{namespace}/widgets"
        widget = {"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": "a"}}
        until("the kind", lambda: cluster.request("POST", widgets, widget))

        def served() -> Object | None:
            status: Object = cluster.request("GET", f"{widgets}/a").get("status", {})
            return status if "user" in status else None

        status = until("the Widget to be served", served)
        (running,) = cluster.items("pods", namespace)
        assert not restarts(running)
        return running, status

    yield serve
    for namespace in made:
        cluster.delete("namespaces", "", namespace)


def test_an_operator_that_dials_the_service_s_name_reaches_wrap_and_its_sidecar_does_not(
    serve: Serve,
) -> None:
    def as_amalthea(pod: Object, operator: Object) -> None:
        alike = {field: operator[field] for field in ("image", "securityContext")}
        pod["containers"].append({"name": "sidecar"} | alike)
        operator["command"] = KOPF[:1]
        operator["env"].append({"name": "LOG_IN_BY_NAME", "value": "yes"})

    pod, status = serve("by-name", as_amalthea)
    namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
    assert status["user"] == f"system:serviceaccount:{namespace}:operator"
    assert status["address"] == pod["status"]["podIP"]

    def issuer(container: str) -> str:
        script = (
            "import socket, ssl; name = 'kubernetes.default.svc';"
            f"trust = ssl.create_default_context(cafile='{ACCOUNT}/ca.crt');"
            "link = trust.wrap_socket(socket.create_connection((name, 443)), server_hostname=name);"
            "print(link.getpeercert()['issuer'])"
        )
        return run(
            "kubectl", "exec", "-n", namespace, name, "-c", container, "--", KOPF[0], "-c", script
        )

    assert "dogwatch wrap" in issuer("operator") and "dogwatch wrap" not in issuer("sidecar")


def test_kopf_with_no_client_library_has_its_token(serve: Serve) -> None:
    _, status = serve("plain", lambda pod, operator: None)
    assert status["user"].endswith(":operator")


@pytest.mark.full
def test_kopf_works_where_the_name_cannot_be_had(serve: Serve) -> None:
    def listen(pod: Object, operator: Object) -> None:
        lowest = {"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}
        pod["securityContext"]["sysctls"] = [lowest]
        operator["env"].append({"name": "HTTPS_PORT", "value": "443"})

    assert serve("listening", listen)[1]["user"] == "no token"
    assert serve("host", lambda pod, _: pod.update(hostNetwork=True))[1]["user"] == "no token"
