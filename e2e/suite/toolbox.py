"""Helper pods, through which the suite acts inside the cluster with only a kubeconfig."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cluster import Cluster, Object, Refused, run

NAMESPACE = "dogwatch-e2e-tools"
# On each of these pods, with its name. No controller would replace one, so a drain must spare them.
LABEL = "toolbox"
# Fails if the URL after it does not answer in time. BusyBox's wget crashes on its own option -T.
TRY_URL = ("timeout", "3", "wget", "-qO/dev/null")


class Toolbox:
    def __init__(self, cluster: Cluster, name: str, spec: Object, **container: object) -> None:
        self._name = name
        containers = [{"name": "tools", "image": "localhost/tools:e2e", **container}]
        metadata = {"namespace": NAMESPACE, "name": name, "labels": {LABEL: name}}
        cluster.create("pods", {"metadata": metadata, "spec": {"containers": containers, **spec}})
        cluster.ready_pod(NAMESPACE, name)

    def run(self, *command: str) -> str:
        return run("kubectl", "exec", "--namespace", NAMESPACE, self._name, "--", *command)

    def fetch(self, url: str, *options: str) -> Any:
        return json.loads(self.run("wget", "-qO-", *options, url))

    def reaches(self, url: str) -> bool:
        try:
            self.run(*TRY_URL, url)
        except Refused:
            return False
        return True


@contextmanager
def firewall(cluster: Cluster, pod: Object) -> Iterator["Firewall"]:
    wall = Firewall(cluster, pod)
    try:
        yield wall
    finally:
        wall.restore()


class Firewall:
    """Drops one pod's packets to the API server, on its node. The kubelet still reaches it."""

    TABLE = "table ip dogwatch_e2e"

    def __init__(self, cluster: Cluster, pod: Object) -> None:
        self._address = pod["status"]["podIP"]
        self._port = cluster.get("endpointslices", "default", "kubernetes")["ports"][0]["port"]
        self._node = Toolbox(
            cluster,
            f"firewall-{pod['metadata']['name']}",
            {"hostNetwork": True, "nodeName": pod["spec"]["nodeName"]},
            securityContext={"runAsUser": 0, "capabilities": {"add": ["NET_ADMIN"]}},
        )

    def cut(self) -> None:
        # Priority 0 comes after the Service's address is translated, so the port is the real one.
        hook = "type filter hook prerouting priority 0"
        rule = f"ip saddr {self._address} tcp dport {self._port} drop"
        self._node.run("nft", f"{self.TABLE} {{ chain cut {{ {hook}; {rule}; }}; }}")

    def restore(self) -> None:
        self._node.run("nft", f"add {self.TABLE}; delete {self.TABLE}")
