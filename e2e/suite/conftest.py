"""One release serves the whole suite. Files run in order, and the last uninstalls it."""

import subprocess
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

import pytest

import toolbox
from audit import AuditLog, forbidden
from cluster import Cluster, connect, restarts, run, until
from release import NAME, NAMESPACE, TEAMS, Release
from workload import Stopwatch

Measured = Callable[[str, float], float]
TIMES = pytest.StashKey[list[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--scope", choices=["cluster", "listed"], default="cluster")
    parser.addoption("--image", default="localhost/dogwatch:e2e", help="the image under test")
    parser.addoption("--audit-log", type=Path, help="a log made with e2e/audit-policy.yaml")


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
            "get pods --all-namespaces",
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


@pytest.fixture(autouse=True)
def invariants(
    release: Release, audit: AuditLog | None, request: pytest.FixtureRequest
) -> Iterator[None]:
    """Whatever a test does, no replica restarts and the chart's rights are enough."""
    yield
    refused = forbidden(audit.take()) if audit else set()
    assert not [name for name, pod in release.pods().items() if restarts(pod)]
    assert not refused or request.node.get_closest_marker("revokes_rights"), refused
