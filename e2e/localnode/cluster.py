"""The order in which a cluster starts."""

import json
import os
import shutil
from pathlib import Path

from . import API_SERVICE_IP, CONTROL_PLANE_IP, POD_CIDR, SWITCH, daemons
from .credentials import Authority
from .daemons import STATE
from .isolation import run, take_address
from .supervisor import Supervisor
from .worker import SETUP, Worker

IMAGE_STORE = Path("/var/lib/containerd")


def start_cluster(plane: Supervisor, workers: list[Worker], images: list[Path]) -> None:
    make_switch(workers)
    STATE.mkdir(mode=0o700)
    authority = Authority(STATE)
    admin = authority.kubeconfig("admin", "/O=system:masters/CN=admin")
    proxy = authority.kubeconfig("proxy", "/CN=system:kube-proxy")
    os.environ.update(KUBECONFIG=str(admin), KUBECACHEDIR=str(STATE / "cache"))

    daemons.start_api_server(plane, authority)
    unpack(plane, images)
    for worker in workers:
        make_disk(worker, authority, proxy, plane.logs / worker.name)
    plane.until_success("kubectl", "get", "--raw=/readyz")

    daemons.start_controllers(plane, authority)
    daemons.start_dns(plane, admin)
    for worker in workers:
        worker.boot()
        plane.checks.append(worker.check)
    for worker in workers:
        plane.until_success("kubectl", "wait", "--for=condition=Ready", f"node/{worker.name}")
        pods = json.dumps({"spec": {"podCIDR": worker.pod_cidr}})
        plane.until_success("kubectl", "patch", f"node/{worker.name}", "--patch", pods)
    # The API server calls webhooks through their Services, so the control plane needs a kube-proxy
    # too. That insists on being some Node's, and the control plane has none.
    daemons.start_proxy(plane, proxy, workers[0].name)

    plane.until_success("kubectl", "get", "serviceaccount/default", "configmap/kube-root-ca.crt")
    by_service = ["kubectl", f"--server=https://{API_SERVICE_IP}", "--request-timeout=1s"]
    for place in ([], *(worker.entering() for worker in workers)):
        kubeconfig = Path("/var/lib", SETUP, proxy.name) if place else proxy
        plane.until_success(*place, *by_service, "--kubeconfig", kubeconfig, "get", "--raw=/readyz")
    plane.until_success("busybox", "nslookup", "-type=a", "kubernetes.default.svc.cluster.local")


def make_switch(workers: list[Worker]) -> None:
    # A bridge with no MAC of its own borrows one from a port, and changes it when that port goes.
    run("ip", "link", "add", SWITCH, "up", "address", "02:00:00:00:00:ff", "type", "bridge")
    take_address(SWITCH, CONTROL_PLANE_IP, filter_bridges=False)
    for worker in workers:
        run("ip", "route", "add", worker.pod_cidr, "via", worker.address)


def unpack(plane: Supervisor, images: list[Path]) -> None:
    """Unpacks the images once for all workers, which saves most of a worker's time and memory."""
    daemons.start_containerd(plane, POD_CIDR)
    for image in images:
        plane.until_success("ctr", "--namespace=k8s.io", "images", "import", image)
    plane.stop("containerd")


def make_disk(worker: Worker, authority: Authority, proxy: Path, logs: Path) -> None:
    setup, store = worker.disk / SETUP, worker.disk / IMAGE_STORE.name
    setup.mkdir(parents=True)
    logs.mkdir(exist_ok=True)
    (setup / "logs").symlink_to(logs)
    kubelet = authority.kubeconfig("kubelet", f"/O=system:nodes/CN=system:node:{worker.name}")
    for file in (authority.root.certificate, kubelet, proxy):
        shutil.copy(file, setup)
    # containerd changes no file of an image, so the workers can share those. It does change its
    # databases.
    run("cp", "--archive", "--link", IMAGE_STORE, store)
    for database in IMAGE_STORE.glob("*/*.db"):
        run("cp", "--remove-destination", database, store / database.relative_to(IMAGE_STORE))
