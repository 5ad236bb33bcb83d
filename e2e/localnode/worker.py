"""A worker as the control plane sees it: a disk, a port on the switch and a power button."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from . import NETWORK, SWITCH, NodeError, cgroups, isolation
from .isolation import run
from .supervisor import PATIENCE

MOST = 9
DISKS = Path("/var/lib/workers")
# The folder on a worker's disk that has its credentials, and a link to the folder for its logs.
SETUP = "worker"


@dataclass(frozen=True)
class Worker:
    number: int

    @staticmethod
    def all() -> list["Worker"]:
        workers = map(Worker, range(1, MOST + 1))
        return [each for each in workers if each.disk.is_dir()]

    @property
    def name(self) -> str:
        return f"worker-{self.number}"

    @property
    def address(self) -> str:
        return f"{NETWORK}.{10 + self.number}"

    @property
    def pod_cidr(self) -> str:
        return f"10.244.{self.number}.0/24"

    @property
    def disk(self) -> Path:
        """Its /var/lib, which outlasts a crash."""
        return DISKS / self.name

    @property
    def _pid_file(self) -> Path:
        """Exists from a boot until a crash, and names the parent of the worker's process 1."""
        return Path("/run", f"{self.name}.pid")

    @property
    def _cgroups(self) -> list[Path]:
        return [each.mount_point / self.name for each in cgroups.hierarchies()]

    def boot(self) -> None:
        if self._pid_file.exists():
            raise NodeError(f"{self.name} is running already")
        folders = self._cgroups
        cgroups.make(folders)
        with (self.disk / SETUP / "logs/boot.log").open("ab") as log:
            pid = subprocess.Popen(
                [*isolation.UNSHARE, sys.executable, "-m", "localnode.boot", str(self.number)],
                cwd=Path(__file__).resolve().parent.parent,
                preexec_fn=lambda: cgroups.join(folders),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            ).pid
        self._pid_file.with_suffix(".new").write_text(str(pid))
        self._pid_file.with_suffix(".new").rename(self._pid_file)
        own = os.readlink("/proc/self/ns/net")
        self._wait("has no network", lambda: os.readlink(f"/proc/{pid}/ns/net") != own)
        # With a new MAC at each boot, its neighbours would go on sending to the old one.
        card = ["eth0", "address", f"02:00:00:00:00:{self.number:02x}", "netns", str(pid)]
        run("ip", "link", "add", self.name, "up", "master", SWITCH, "type", "veth", "peer", *card)

    def crash(self) -> None:
        """The cable goes first: after a power cut, no peer is told that a socket has closed."""
        pid = self._pid()
        run("ip", "link", "delete", self.name)
        self._pid_file.unlink()
        os.kill(pid, signal.SIGKILL)
        cgroups.remove(self._cgroups)

    def freeze(self) -> None:
        self._set_freezer("FROZEN")

    def thaw(self) -> None:
        self._set_freezer("THAWED")

    def entering(self) -> list[str]:
        """The words that make the command after them run on this worker."""
        shared = f"/proc/{self._pid()}/ns"
        return [
            "nsenter",
            f"--mount={shared}/mnt",
            f"--net={shared}/net",
            f"--pid={shared}/pid_for_children",
        ]

    def check(self) -> None:
        """Raises if the worker has ended although nobody crashed it."""
        try:
            # A process that has ended, but has not been reaped, has no command line.
            if Path(f"/proc/{self._pid()}/cmdline").read_bytes():
                return
        except (NodeError, OSError):
            pass
        if self._pid_file.exists():
            raise NodeError(f"{self.name} died; see {(self.disk / SETUP / 'logs').resolve()}")

    def _pid(self) -> int:
        try:
            return int(self._pid_file.read_text())
        except FileNotFoundError:
            raise NodeError(f"{self.name} is not running") from None

    def _set_freezer(self, state: str) -> None:
        self._pid()
        freezer = cgroups.ROOT / "freezer" / self.name / "freezer.state"
        freezer.write_text(state)
        self._wait(f"is not {state}", lambda: freezer.read_text().strip() == state)

    def _wait(self, complaint: str, is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not is_done():
            if time.monotonic() > deadline:
                raise NodeError(f"{self.name} {complaint} after {PATIENCE} s")
            time.sleep(0.02)
