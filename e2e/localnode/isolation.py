"""Furnishes the new namespaces so that the daemons change nothing on the machine."""

import os
import socket
import subprocess
from pathlib import Path

from . import CONTROL_PLANE_IP, SERVICE_CIDR, cgroups

# Runs a command as process 1 of new namespaces. The kernel ends a pid namespace with its first
# process, and --kill-child ends that process with `unshare`.
UNSHARE = (
    *("unshare", "--cgroup", "--ipc", "--mount", "--net", "--pid", "--uts"),
    *("--kill-child", "--mount-proc"),
)
# The kubelet, containerd and the CNI plugins insist on paths under these.
PRIVATE_FOLDERS = ("/run", "/var/lib", "/var/log")
# No namespace covers these, and the kubelet sets them.
MACHINE_WIDE_SYSCTLS = (
    "kernel/keys/root_maxbytes",
    "kernel/keys/root_maxkeys",
    "kernel/panic",
    "kernel/panic_on_oops",
    "vm/overcommit_memory",
    "vm/panic_on_oom",
)


def isolate(name: str, disk: Path | None = None) -> None:
    """For the control plane and again for each worker, whose new /proc has none of the shadows."""
    socket.sethostname(name)
    private_sys()
    for folder in PRIVATE_FOLDERS:
        if disk and folder == "/var/lib":
            run("mount", "--no-mtab", "--bind", disk, folder)
        else:
            run("mount", "--no-mtab", "-t", "tmpfs", "-o", "mode=755", "tmpfs", folder)
    for setting in MACHINE_WIDE_SYSCTLS:
        sysctl = Path("/proc/sys", setting)
        shadow(sysctl, sysctl.read_text())
    shadow(Path("/etc/resolv.conf"), f"nameserver {CONTROL_PLANE_IP}\n")
    for variable in [each for each in os.environ if each.lower().endswith("_proxy")]:
        del os.environ[variable]  # no proxy can be reached from here


def private_sys() -> None:
    """A /sys with this namespace's devices, and the node's cgroups as the roots."""
    hierarchies = cgroups.hierarchies()
    run("umount", "--lazy", "/sys")
    run("mount", "-t", "sysfs", "sysfs", "/sys")
    run("mount", "-t", "tmpfs", "tmpfs", cgroups.ROOT)
    for each in hierarchies:
        each.mount_point.mkdir()
        run("mount", "-t", each.filesystem, "-o", each.options, "cgroup", each.mount_point)


def shadow(path: Path, content: str) -> None:
    copy = Path("/run/shadows", path.name)
    copy.parent.mkdir(exist_ok=True)
    copy.write_text(content)
    run("mount", "--bind", copy, path)


def take_address(device: str, address: str, filter_bridges: bool) -> None:
    """A worker's bridge passes its pods' packets to kube-proxy's rules. The switch must not."""
    run("ip", "link", "set", "lo", "up")
    run("ip", "address", "add", f"{address}/24", "dev", device)
    run("ip", "route", "add", SERVICE_CIDR, "dev", device, "src", address)
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    Path("/proc/sys/net/bridge/bridge-nf-call-iptables").write_text(str(int(filter_bridges)))


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, timeout=60)
