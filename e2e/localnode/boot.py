"""Process 1 of a worker. It sets up the network and runs containerd, the kubelet and kube-proxy."""

import sys
from pathlib import Path

from . import daemons, isolation
from .isolation import run
from .supervisor import Supervisor
from .worker import SETUP, Worker


def main(worker: Worker) -> None:
    others = [each for each in Worker.all() if each != worker]
    logs = (worker.disk / SETUP / "logs").resolve()
    isolation.isolate(worker.name, worker.disk)
    (logs / "pods").mkdir(exist_ok=True)
    run("mount", "--mkdir", "--bind", logs / "pods", "/var/log/pods")
    # For pods' volumes. `unshare` has already cut propagation to the control plane.
    run("mount", "--make-rshared", "/")

    node = Supervisor(logs)
    node.until_success("ip", "link", "set", "eth0", "up")
    isolation.take_address("eth0", worker.address, filter_bridges=True)
    for other in others:
        run("ip", "route", "add", other.pod_cidr, "via", other.address)

    setup = Path("/var/lib", SETUP)
    daemons.start_containerd(node, worker.pod_cidr)
    node.until_success("ctr", "version")
    daemons.start_kubelet(node, setup, worker.address)
    daemons.start_proxy(node, setup / "proxy.kubeconfig", worker.name)
    node.run_to_end(["sleep", "infinity"])


main(Worker(int(sys.argv[1])))
