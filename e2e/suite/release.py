"""The Helm release under test, and its ring as `dogwatch status` shows it."""

import hashlib
import json
import subprocess
from collections import Counter
from itertools import count
from pathlib import Path

from chart import BINARY, CHART
from cluster import PATIENCE, Cluster, Object, Refused, is_ready, path, run, until
from nodes import node_of

SUITE = Path(__file__).resolve().parent
NAME = "dogwatch"
NAMESPACE = "dogwatch-e2e"
SHARDS = 12
LEASE_PERIOD = 15


def tool(*arguments: str, namespace: str = NAMESPACE) -> Object:
    """What one of dogwatch's tools reports, also if that is a problem."""
    command = [str(BINARY), *arguments, "--namespace", namespace, "--output=json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    if not done.stdout:
        raise Refused(done.returncode, done.stderr)
    report: Object = json.loads(done.stdout)
    return report


def shard_of(namespace: str) -> int:
    return int.from_bytes(hashlib.sha256(namespace.encode()).digest()[:8]) % SHARDS


def namespaces_in_distinct_shards(wanted: int) -> list[str]:
    found: dict[int, str] = {}
    names = (f"dogwatch-e2e-team-{number}" for number in count())
    while len(found) < wanted:
        name = next(names)
        found.setdefault(shard_of(name), name)
    return list(found.values())


# Enough for each of five replicas to serve one, in either scope.
TEAMS = namespaces_in_distinct_shards(6)


class Release:
    def __init__(self, cluster: Cluster, scope: str, image: str) -> None:
        self.cluster = cluster
        self.listed = scope == "listed"
        repository, _, tag = image.rpartition(":")
        self._values = {
            "image": {"repository": repository, "tag": tag},
            "scope": {"namespaces": TEAMS if self.listed else []},
            "jupyterServer": {"networkPolicy": {"namespaces": [] if self.listed else TEAMS}},
        }

    def helm(self, *arguments: str, stdin: str = "") -> str:
        return run("helm", "--namespace", NAMESPACE, *arguments, stdin=stdin)

    def upgrade(self, *options: str) -> str:
        values = ["--values", str(SUITE / "values.yaml"), "--values", "-", *options]
        output = self.helm(
            "upgrade", "--install", NAME, str(CHART), *values, stdin=json.dumps(self._values)
        )
        self.settle()
        return output

    def pods(self) -> dict[str, Object]:
        pods = self.cluster.items("pods", NAMESPACE, f"app.kubernetes.io/instance={NAME}")
        return {pod["metadata"]["name"]: pod for pod in pods}

    def holders(self) -> dict[int, str]:
        """The pod that holds each shard in scope, or "" for none."""
        shards = tool("status")["shards"]
        return {each["index"]: each["holder"] or "" for each in shards if each["inScope"]}

    def holder(self, namespace: str) -> str:
        return self.holders()[shard_of(namespace)]

    def settle(self, without: str = "") -> None:
        """Waits for the rollout to end and for the shards to be spread evenly."""

        def rolled_out() -> bool:
            deployment = self.cluster.get("deployments", NAMESPACE, NAME)
            status, wanted = deployment.get("status", {}), deployment["spec"]["replicas"]
            pods = self.pods()
            return (
                status.get("observedGeneration") == deployment["metadata"]["generation"]
                and status.get("updatedReplicas") == wanted == len(pods)
                and all(map(is_ready, pods.values()))
            )

        def balanced() -> bool:
            loads = Counter(self.holders().values())
            sharing = self.pods().keys() - {without}
            return set(loads) == sharing and max(loads.values()) - min(loads.values()) <= 1

        until("the rollout", rolled_out)
        until("an even spread of shards", balanced)

    def spread_out(self) -> None:
        """A replica that replaced one from a lost node stays where it is when that node returns."""
        self.settle()
        one_on_each = {node_of(pod): name for name, pod in self.pods().items()}
        for name in self.pods().keys() - one_on_each.values():
            self.cluster.delete("pods", NAMESPACE, name)
            self.cluster.await_no_pod(NAMESPACE, name)
            self.settle()
        assert len(set(map(node_of, self.pods().values()))) == len(self.pods())

    def admin_status(self, pod: str, endpoint: str) -> int:
        target = path("pods", NAMESPACE, f"{pod}:8080/proxy/{endpoint}")
        try:
            with self.cluster.open("GET", target) as response:
                return response.status
        except Refused as refusal:
            return refusal.code
