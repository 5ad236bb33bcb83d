"""What guards a JupyterServer: real Traefik, real oauth2-proxy and the chart's NetworkPolicy."""

import json

import pytest

import toolbox
from cluster import Refused, restarts, run, throughout, until
from release import SUITE, TEAMS
from workload import JUPYTER, jupyter_server, token_of

pytestmark = pytest.mark.full
TEAM = TEAMS[3]
PYTHON = "/opt/jupyter/bin/python"
ISSUER = f"http://issuer.{toolbox.NAMESPACE}.svc.cluster.local:8000"


@pytest.fixture(scope="module")
def browser(cluster):
    """The identity provider's pod, which is also where the user sits."""
    command = [PYTHON, "-c", (SUITE / "issuer.py").read_text(), ISSUER]
    probe = {"tcpSocket": {"port": 8000}, "periodSeconds": 1}
    spec = {"terminationGracePeriodSeconds": 0}
    pod = toolbox.Toolbox(
        cluster, "issuer", spec, image=JUPYTER, command=command, readinessProbe=probe
    )
    service = {"selector": {toolbox.LABEL: "issuer"}, "ports": [{"port": 8000}]}
    metadata = {"namespace": toolbox.NAMESPACE, "name": "issuer"}
    cluster.create("services", {"metadata": metadata, "spec": service})
    until("the issuer's Service", lambda: pod.fetch(ISSUER))

    def browse(session, command, *arguments):
        url = f"http://{session}.{TEAM}.svc.cluster.local:4180/{session}"
        words = [each if isinstance(each, str) else json.dumps(each) for each in arguments]
        script = (SUITE / "browser.py").read_text()
        return json.loads(pod.run(PYTHON, "-c", script, url, command, *words))

    yield browse
    cluster.delete("pods", toolbox.NAMESPACE, "issuer")


@pytest.fixture
def start(cluster):
    """Starts a session and returns its token's header. No container of it may restart."""
    started = []

    def start(name, **spec):
        cluster.create("jupyterservers", jupyter_server(TEAM, name, **spec))
        started.append((name, cluster.ready_pod(TEAM, f"{name}-0")["metadata"]["uid"]))
        return {"Authorization": f"token {token_of(cluster, TEAM, name)}"}

    yield start
    for name, uid in started:
        pod = cluster.get("pods", TEAM, f"{name}-0")
        cluster.delete("jupyterservers", TEAM, name)
        cluster.await_no_pod(TEAM, f"{name}-0")
        assert (pod["metadata"]["uid"], restarts(pod)) == (uid, 0)


def test_a_kernels_websocket_passes_through_traefik(browser, start):
    token = start("plain")
    assert until("an answer", lambda: browser("plain", "get", {})) == 403
    assert browser("plain", "run", token, "print(6 * 7)") == "42\n"


def test_oauth2_proxy_admits_the_listed_addresses_until_they_are_revoked(cluster, browser, start):
    ann, bob, eve = (f"{name}@example.org" for name in ("ann", "bob", "eve"))
    oidc = {"enabled": True, "issuerUrl": ISSUER, "clientId": "e2e", "authorizedEmails": [ann, bob]}
    token = start("guarded", auth={"oidc": oidc | {"clientSecret": {"value": "unchecked"}}})

    def login(email):
        status, cookies = browser("guarded", "login", email)
        return status, cookies | token

    def is_admitted(headers):
        return browser("guarded", "get", headers) == 200

    assert until("an answer", lambda: browser("guarded", "get", token)) == 302
    statuses, (as_ann, as_bob, as_eve) = zip(*map(login, (ann, bob, eve)), strict=True)
    assert statuses == (302, 302, 403)
    assert list(map(is_admitted, (as_ann, as_bob, as_eve))) == [True, True, False]
    assert browser("guarded", "run", as_ann, "print(6 * 7)") == "42\n"

    fewer = {"spec": {"auth": {"oidc": {"authorizedEmails": [ann]}}}}
    cluster.patch("jupyterservers", TEAM, "guarded", fewer)
    until("the revoked address's cookie to be refused", lambda: not is_admitted(as_bob))
    assert login(bob)[0] == 403
    assert is_admitted(as_ann)


@pytest.fixture
def enforced(cluster, client):
    """Skips the test unless a policy that admits nothing does shut a pod off."""
    serve = ["sh", "-c", "exec httpd -f -p 8000 -h /bin"]
    toolbox.Toolbox(cluster, "shut", {"terminationGracePeriodSeconds": 0}, command=serve)
    url = f"http://{cluster.get('pods', toolbox.NAMESPACE, 'shut')['status']['podIP']}:8000/sh"
    until("the pod to answer", lambda: client.reaches(url))
    spec = {"podSelector": {"matchLabels": {toolbox.LABEL: "shut"}}, "policyTypes": ["Ingress"]}
    metadata = {"namespace": toolbox.NAMESPACE, "name": "shut"}
    cluster.create("networkpolicies", {"metadata": metadata, "spec": spec})
    is_open = all(client.reaches(url) for _ in throughout(10))
    cluster.delete("pods", toolbox.NAMESPACE, "shut")
    if is_open:
        pytest.skip("this cluster enforces no NetworkPolicy")


def test_the_policy_leaves_only_the_proxys_port_open(cluster, client, release, enforced, start):
    start("fenced")
    session = cluster.get("pods", TEAM, "fenced-0")["status"]["podIP"]
    until("the proxy's port", lambda: client.reaches(f"http://{session}:4180/fenced/api"))
    assert not client.reaches(f"http://{session}:8888/fenced/api")

    replica = f"http://{next(iter(release.pods().values()))['status']['podIP']}:8080/livez"
    assert client.reaches(replica)
    in_the_session = ["kubectl", "exec", "--namespace", TEAM, "fenced-0", "--"]
    with pytest.raises(Refused, match="exit code 143"):
        run(*in_the_session, *toolbox.TRY_URL, replica)
