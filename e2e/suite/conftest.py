"""One release serves the whole suite. Files run in order, and the last uninstalls it."""

import subprocess
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import pytest

import toolbox
from audit import AuditLog, forbidden
from cluster import Cluster, connect, restarts, run, until
from nodes import Nodes, workers
from release import LEASE_PERIOD, NAME, NAMESPACE, TEAMS, Release
from workload import Stopwatch

Measured = Callable[[str, float], float]
TIMES = pytest.StashKey[list[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--scope", choices=["cluster", "listed"], default="cluster")
    parser.addoption("--image", default="localhost/dogwatch:e2e", help="the image under test")
    parser.addoption("--audit-log", type=Path, help="a log made with e2e/audit-policy.yaml")
    parser.addoption("--node-command", help="a program that acts as e2e/kind/node does")


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    for line in terminalreporter.config.stash.get(TIMES, []):
        terminalreporter.write_line(line)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """The cluster is gone by the time anyone reads a failure, so the report takes the evidence."""
    report = yield
    if report.failed:
        replicas = f"--namespace={NAMESPACE} --selector=app.kubernetes.io/instance={NAME}"
        for arguments in (
            "get nodes",
            "get pods --all-namespaces --output=wide",
            "get events --all-namespaces --field-selector=type=Warning",
            f"logs {replicas} --prefix --tail=60",
            f"logs --namespace={NAMESPACE}-wrap --selector=app --prefix --tail=60",
        ):
            output = subprocess.run(["kubectl", *arguments.split()], capture_output=True, text=True)
            report.sections.append((f"kubectl {arguments}", output.stdout + output.stderr))
    return report


@pytest.fixture
def measured(pytestconfig: pytest.Config) -> Measured:
    """Passes a time through, and prints it after the run."""

    def record(what: str, seconds: float) -> float:
        pytestconfig.stash.setdefault(TIMES, []).append(f"{seconds:5.1f} s  {what}")
        return seconds

    return record


@pytest.fixture(scope="session")
def cluster() -> Iterator[Cluster]:
    levels = {NAMESPACE: "restricted", toolbox.NAMESPACE: "privileged"}
    levels |= dict.fromkeys(TEAMS, "baseline")
    with connect() as cluster:
        for name, level in levels.items():
            labels = {"pod-security.kubernetes.io/enforce": level}
            cluster.create("namespaces", {"metadata": {"name": name, "labels": labels}})
        until("an account", lambda: cluster.get("serviceaccounts", toolbox.NAMESPACE, "default"))
        yield cluster
        run("helm", "uninstall", NAME, "--namespace", NAMESPACE, "--ignore-not-found")
        for name in levels:
            cluster.delete("namespaces", "", name)


@pytest.fixture(scope="session")
def audit(pytestconfig: pytest.Config) -> AuditLog | None:
    file = pytestconfig.getoption("--audit-log")
    return AuditLog(file) if file else None


@pytest.fixture(scope="session")
def release(cluster: Cluster, audit: AuditLog | None, pytestconfig: pytest.Config) -> Release:
    release = Release(cluster, pytestconfig.getoption("--scope"), pytestconfig.getoption("--image"))
    release.upgrade()
    return release


@pytest.fixture(scope="session")
def stopwatch(cluster: Cluster) -> Stopwatch:
    return Stopwatch(cluster)


@pytest.fixture(scope="session")
def client(cluster: Cluster) -> toolbox.Toolbox:
    return toolbox.Toolbox(cluster, "client", {})


@pytest.fixture(scope="session")
def nodes(cluster: Cluster, pytestconfig: pytest.Config) -> Nodes:
    command = pytestconfig.getoption("--node-command")
    if not command or len(workers(cluster)) < 3:
        pytest.skip("faults of nodes need --node-command and three workers")
    return Nodes(cluster, command)


@pytest.fixture
def takeover(
    release: Release, stopwatch: Stopwatch, measured: Measured
) -> Callable[[str, str], AbstractContextManager[None]]:
    """Times from the start of the block that causes the fault."""

    @contextmanager
    def expect(victim: str, fault: str) -> Iterator[None]:
        assert victim in map(release.holder, TEAMS)
        start = time.monotonic()
        yield
        served = stopwatch.last_served(stopwatch.submit_everywhere())
        assert measured(fault, served - start) <= LEASE_PERIOD
        until("the victim to hold no shard", lambda: victim not in release.holders().values())

    return expect


@pytest.fixture(autouse=True)
def invariants(
    release: Release, audit: AuditLog | None, request: pytest.FixtureRequest
) -> Iterator[None]:
    """Whatever a test does, no replica restarts, only holders write, and the rights are enough."""
    yield
    pods = release.pods()
    assert not [name for name, pod in pods.items() if restarts(pod)]
    if audit:
        # Replicas renew their Leases all the time, so a log with nothing new is the wrong log.
        until("the audit log to grow", lambda: not pods or audit.unchecked())
        requests = audit.take()
        assert not audit.strays(requests)
        assert request.node.get_closest_marker("revokes_rights") or not forbidden(requests)
