"""The cluster's cgroups. They nest below the caller's, so the caller's limits still apply."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from . import NodeError

ROOT = Path("/sys/fs/cgroup")
# By default a cgroup competes as one thread, and the whole cluster would starve beside a build.
CPU_SHARES = 32 * 1024


@dataclass(frozen=True)
class Hierarchy:
    mount_point: Path
    filesystem: str
    options: str
    own_cgroup: Path


def hierarchies() -> list[Hierarchy]:
    found = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        mount_point = ROOT / (controllers.removeprefix("name=") or "unified")
        options = f"none,{controllers}" if controllers.startswith("name=") else controllers
        if mount_point.is_dir():
            filesystem = "cgroup" if controllers else "cgroup2"
            own_cgroup = mount_point / path.lstrip("/")
            found.append(Hierarchy(mount_point, filesystem, options or "rw", own_cgroup))
    if not any(hierarchy.options == "memory" for hierarchy in found):
        raise NodeError("this machine has only cgroup v2; use the kind provider")
    return found


@contextmanager
def nested() -> Iterator[Callable[[], None]]:
    """Makes a cgroup in each hierarchy, and yields the function by which a process joins."""
    name = f"dogwatch-e2e-{os.urandom(4).hex()}"
    folders = [hierarchy.own_cgroup / name for hierarchy in hierarchies()]

    try:
        make(folders)
        for folder in folders:
            if (folder / "cpu.shares").exists():
                (folder / "cpu.shares").write_text(str(CPU_SHARES))
        yield lambda: join(folders)
    finally:
        remove(folders)


def make(folders: list[Path]) -> None:
    for folder in folders:
        folder.mkdir()
        for inherited in ("cpuset.cpus", "cpuset.mems"):  # these start empty
            if (folder / inherited).exists():
                (folder / inherited).write_text((folder.parent / inherited).read_text())


def join(folders: list[Path]) -> None:
    for folder in folders:
        (folder / "cgroup.procs").write_text(str(os.getpid()))


def remove(folders: list[Path]) -> None:
    """Only an empty cgroup can go, so this also waits for the last process in them."""
    deadline = time.monotonic() + 120
    while left := [folder for folder in folders if folder.exists()]:
        if time.monotonic() > deadline:
            raise NodeError(f"processes remain in {left[0]}")
        for folder in left:
            for cgroup, _, _ in os.walk(folder, topdown=False):
                with suppress(OSError):
                    if (freezer := Path(cgroup, "freezer.state")).exists():
                        freezer.write_text("THAWED")  # a frozen process ignores SIGKILL
                    os.rmdir(cgroup)
        time.sleep(0.1)
