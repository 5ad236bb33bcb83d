"""The chart accepts exactly the values with which a replica starts.

CHART_CASES says how many generated values are tried for each setting.
"""

import json
import os
import random
import select
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from tempfile import NamedTemporaryFile, TemporaryDirectory

import pytest

from chart import BINARY, Unrenderable, render

CASES = int(os.environ.get("CHART_CASES", "4"))
BOTH_KINDS = {"jupyterServer": {"enabled": True, "networkPolicy": {"enabled": False}}}


def joined(*choices):
    """Makes text from one choice of each part."""
    return lambda dice: "".join(map(dice.choice, choices))


def repeated(part, separators):
    return lambda dice: dice.choice(separators).join(part(dice) for _ in range(dice.randint(1, 2)))


def one_of(*values):
    return lambda dice: dice.choice(values)


def quoted(make):
    return lambda dice: dice.choice(["{}", "{}", "{}", " {} ", '"{}"']).format(make(dice))


NUMBERS = ["0", "1", "2", "5", "12", "24", "90", "300", "010", "36500", "99999999999", "-1"]
FRACTIONS = ["", "", "", "", ".5", ".25", ".123", ".0", "."]
UNITS = ["s", "s", "m", "m", "h", "h", "d", "ms", "ns", " min", "H", "M", " hours", "y", "x", ""]
DURATION = quoted(repeated(joined(NUMBERS, FRACTIONS, UNITS), ["", " "]))
CPU = quoted(
    joined(["0", "1", "4", "5", "100", "4000", ".5", "4.1", "-1"], ["", "m", "m", "n", "e-1"])
)
LABEL = joined(["a", "team", "0", "-", "A", "a_"], ["", "", "-b", "-", " b", "x" * 62])
HOST = quoted(joined(["", "", "*.", "."], ["a", "A", "cluster", "a_b"], ["", ".local", ".", "..b"]))
KEYS = ["a", "app.io/b", "!a", "-a", "a/b/c"]
TESTS = ["", "=b", " != b", "==", " in (b, c)", " notin (b)", " in b", ">1", ": b", "=b-"]
LEVEL = joined(["", "", "hyper=", "a::b = "], ["info", "DEBUG", "off", "3", "loud", "warning", ""])
COUNT = one_of(-1, 0, 1, 256, 257, 2**32 - 1, 2**32)
IMAGE = quoted(one_of("traefik:v3", "a b", "example.org/a@sha256:0"))

# Each value's variable, how to make values for it, and some that are always tried.
SETTINGS = {
    "ring.name": ("RING", LABEL, ["x" * 63]),
    "ring.shards": ("SHARDS", COUNT, []),
    "ring.leaseDuration": ("LEASE_DURATION", DURATION, ["1s", "4s", "5s", "0.5m", "5m", "5m1ns"]),
    "ring.auditPeriod": ("AUDIT_PERIOD", DURATION, ["999ms", "1s"]),
    "ring.predecessorLease": ("PREDECESSOR_LEASE", repeated(LABEL, ["/"]), ["a/b.c", "a/b..c"]),
    "scope.namespaceSelector": ("NAMESPACE_SELECTOR", repeated(joined(KEYS, TESTS), [","]), []),
    "clusterDomain": ("CLUSTER_DOMAIN", HOST, []),
    "applyEdits": ("APPLY_EDITS", quoted(one_of("default", "Next-Start", "later")), []),
    "culling.maxStopsPerMinute": ("CULL_MAX_STOPS_PER_MINUTE", COUNT, []),
    "culling.probeTimeout": ("PROBE_TIMEOUT", DURATION, ["0s"]),
    "log.format": ("LOG_FORMAT", one_of("json", "TEXT", "logfmt"), []),
    "log.level": ("LOG_LEVEL", repeated(LEVEL, [","]), []),
    "notebook.routing.mode": ("ROUTING", quoted(one_of("none", "Istio", "nginx")), []),
    "notebook.routing.gateway": ("GATEWAY", repeated(LABEL, ["/"]), ["a/b/c"]),
    "notebook.routing.host": ("GATEWAY_HOST", HOST, ["*"]),
    "notebook.culling.idleTime": ("CULL_IDLE_TIME", DURATION, ["1.5h", "Never", 0, 1440, "100y"]),
    "notebook.culling.idleTimeGpu": ("CULL_IDLE_TIME_GPU", DURATION, ["off"]),
    "notebook.culling.idleTimeMin": ("CULL_IDLE_TIME_MIN", DURATION, ["never"]),
    "notebook.culling.idleTimeMax": ("CULL_IDLE_TIME_MAX", DURATION, ["23.75h", "1day", "0s"]),
    "notebook.culling.checkPeriod": ("IDLENESS_CHECK_PERIOD", DURATION, []),
    "notebook.culling.warningTime": ("CULL_WARNING_TIME", DURATION, []),
    "notebook.culling.unreachableTime": ("CULL_UNREACHABLE_TIME", DURATION, []),
    "notebook.culling.failedTime": ("CULL_FAILED_TIME", DURATION, []),
    "notebook.culling.cpuThreshold": ("CULL_CPU_THRESHOLD", CPU, ["off", 0.5, "4001m"]),
    "jupyterServer.proxyImage": ("JUPYTER_PROXY_IMAGE", IMAGE, []),
    "jupyterServer.oauth2ProxyImage": ("JUPYTER_OAUTH2_PROXY_IMAGE", IMAGE, []),
    "jupyterServer.schedulerName": ("JUPYTER_SCHEDULER_NAME", HOST, []),
    "jupyterServer.retryPeriod": ("JUPYTER_RETRY_PERIOD", DURATION, []),
    "jupyterServer.idleCheckPeriod": ("JUPYTER_IDLE_CHECK_PERIOD", DURATION, []),
    "jupyterServer.resourceUsage.period": ("JUPYTER_RESOURCE_USAGE_PERIOD", DURATION, []),
    "jupyterServer.cpuThreshold": ("JUPYTER_CPU_THRESHOLD", CPU, [0]),
    "jupyterServer.restartLimit": ("JUPYTER_RESTART_LIMIT", COUNT, []),
    "jupyterServer.initRestartLimit": ("JUPYTER_INIT_RESTART_LIMIT", COUNT, []),
    "jupyterServer.metricsLabels": (
        "JUPYTER_METRICS_LABELS",
        lambda dice: dice.sample(["a/b", "a.b", "team", "le", "", "1st", "status-to"], 2),
        [["a/b", "team"]],
    ),
    "jupyterServer.extraChildResources": (
        "JUPYTER_EXTRA_CHILD_RESOURCES",
        lambda dice: [
            {"name": dice.choice(["jobs", "Job", "*"]), "group": dice.choice(["", "a.b", "a."])}
        ],
        [],
    ),
}


def rendered(path, value):
    """The variables that the chart makes of a value, or None if it refuses it by name."""
    try:
        return render(f"--set-json={path}={json.dumps(value)}", **BOTH_KINDS).variables()
    except Unrenderable as error:
        assert path.rpartition(".")[2] in str(error)
        return None


def refusal(variables):
    """Why a replica does not start, or None if it gets as far as calling its API server."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        NamedTemporaryFile("w") as kubeconfig,
        TemporaryDirectory() as volume,
    ):
        cluster = {
            "name": "c",
            "cluster": {"server": f"http://127.0.0.1:{server.getsockname()[1]}"},
        }
        context = {"name": "c", "context": {"cluster": "c"}}
        json.dump(
            {"current-context": "c", "contexts": [context], "clusters": [cluster]}, kubeconfig
        )
        kubeconfig.flush()
        local = {"DOGWATCH_ADMIN_ADDR": "127.0.0.1:0", "DOGWATCH_IDENTITY": "a"}
        variables = (
            variables | local | {"KUBECONFIG": kubeconfig.name, "DOGWATCH_STATE_DIR": volume}
        )
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen([BINARY, "run"], env=variables, **pipes) as replica:
            # It prints nothing, so its standard output becomes readable only when it ends.
            ready, _, _ = select.select([server, replica.stdout], [], [], 60)
            replica.kill()
            assert ready, "it neither ran nor ended"
            return None if server in ready else replica.stderr.read().decode()


@pytest.fixture(scope="module")
def defaults():
    return render(**BOTH_KINDS).variables()


@pytest.mark.parametrize("path", SETTINGS)
def test_both_accept_or_both_refuse(path, defaults):
    suffix, make, always = SETTINGS[path]
    variable, dice = f"DOGWATCH_{suffix}", random.Random(path)
    values = {json.dumps(value): value for value in always + [make(dice) for _ in range(CASES)]}

    def check(value):
        text = value if isinstance(value, str) else json.dumps(value)
        why, variables = refusal(defaults | {variable: text}), rendered(path, value)
        assert (variables is None) == (why is not None), f"{value!r}: {why}"
        if variables and isinstance(value, str):
            assert variables.get(variable, "") == value

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(check, values.values()))


@pytest.mark.parametrize(
    "host", ["", "0.0.0.0", "[::]", "[fd00::1]", "::", "localhost", "1.2.3.256", "[:::]"]
)
def test_both_read_the_same_addresses(host):
    # With no kubeconfig it ends after reading the address, and before it would listen there.
    variables = {"DOGWATCH_ADMIN_ADDR": f"{host}:8080", "KUBECONFIG": "/nonexistent"}
    said = subprocess.run([BINARY, "run"], env=variables, capture_output=True, text=True).stderr
    assert (rendered("admin.host", host) is None) == ("--admin-addr" in said), said


def test_a_removed_idle_time_is_the_default_and_a_slip_in_extra_env_is_refused():
    assert "DOGWATCH_CULL_IDLE_TIME" not in rendered("notebook.culling.idleTime", None)
    with pytest.raises(Unrenderable, match="DOGWATCH_CULL_DRY_RUN is set from"):
        render(extraEnv=[{"name": "DOGWATCH_CULL_DRYRUN", "value": "true"}])
