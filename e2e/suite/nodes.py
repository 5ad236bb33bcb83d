"""Faults of whole nodes. A provider only switches a node's power, freezes it and runs commands."""

import shlex
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from cluster import Cluster, Object, is_ready, run, until

TABLE = "table ip dogwatch_e2e_node"
# Both providers give each node one card, of this name.
CARD = "eth0"


def workers(cluster: Cluster) -> list[Object]:
    return cluster.items("nodes", labels="!node-role.kubernetes.io/control-plane")


def node_of(pod: Object) -> str:
    return str(pod["spec"].get("nodeName", ""))


class Nodes:
    """Each fault lasts for a `with` block, whose end waits until the node takes pods again."""

    def __init__(self, cluster: Cluster, command: str) -> None:
        self._cluster = cluster
        self._command = shlex.split(command)

    def _ask(self, *arguments: str) -> str:
        return run(*self._command, *arguments)

    @contextmanager
    def _between(self, node: str, cause: list[str], repair: list[str]) -> Iterator[None]:
        self._ask(*cause)
        try:
            yield
        finally:
            self._ask(*repair)
        self._await_return(node)

    @contextmanager
    def crashed(self, node: str) -> Iterator[None]:
        """A power cut. The node is cut off first, or its peers would see its sockets close."""
        self._ask(*dropping(node, "0.0.0.0/0"))
        with self._between(node, ["crash", node], ["boot", node]):
            yield

    def frozen(self, node: str) -> AbstractContextManager[None]:
        """Its processes stand still, while its kernel goes on accepting packets."""
        return self._between(node, ["freeze", node], ["thaw", node])

    def cut_off(self, node: str, peers: str = "0.0.0.0/0") -> AbstractContextManager[None]:
        repair = ["exec", node, "nft", f"delete {TABLE}"]
        return self._between(node, dropping(node, peers), repair)

    def cut_off_from_pods(self, node: str) -> AbstractContextManager[None]:
        """A broken pod network: its pods reach the API server and each other, and no other pod."""
        others = [each for each in workers(self._cluster) if each["metadata"]["name"] != node]
        return self.cut_off(node, ", ".join(each["spec"]["podCIDR"] for each in others))

    def kubelet_hung(self, node: str) -> AbstractContextManager[None]:
        """Its pods go on running, and none starts or ends."""
        pid = self._ask("exec", node, "pidof", "kubelet").strip()
        stop, resume = (["exec", node, "sh", "-c", f"kill -{it} {pid}"] for it in ("STOP", "CONT"))
        return self._between(node, stop, resume)

    def is_marked(self, node: str) -> bool:
        """Whether the control plane has given the node up, and has begun to count down its pods."""
        taints = self._cluster.get("nodes", "", node)["spec"].get("taints", [])
        return any(taint["effect"] == "NoExecute" for taint in taints)

    def _await_return(self, node: str) -> None:
        def is_back() -> bool:
            now = self._cluster.get("nodes", "", node)
            return is_ready(now) and not now["spec"].get("taints")

        until(f"the kubelet of {node}", lambda: run("kubectl", "get", f"--raw={health(node)}"))
        until(f"{node} to take pods", is_back)


def health(node: str) -> str:
    return f"/api/v1/nodes/{node}/proxy/healthz"


def dropping(node: str, peers: str) -> list[str]:
    """The command that makes a node drop, in silence, all packets from and to `peers`."""
    inward = (
        f"type filter hook prerouting priority -300; iifname {CARD} ip saddr {{ {peers} }} drop;"
    )
    outward = (
        f"type filter hook postrouting priority 0; oifname {CARD} ip daddr {{ {peers} }} drop;"
    )
    rules = f"{TABLE} {{ chain inward {{ {inward} }}; chain outward {{ {outward} }}; }}"
    return ["exec", node, "nft", rules]
