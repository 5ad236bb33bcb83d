"""The duties of process 1: start daemons, reap orphans, and stop if a daemon dies."""

import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from . import NodeError

PATIENCE = 120


class Supervisor:
    def __init__(self, logs: Path) -> None:
        self.logs = logs
        # Each raises if some part that is not a daemon has died.
        self.checks: list[Callable[[], None]] = []
        self._daemons: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, program: str, flags: dict[str, object]) -> None:
        with (self.logs / f"{program}.log").open("ab") as log:
            self._daemons[program] = subprocess.Popen(
                [program, *(f"--{name}={value}" for name, value in flags.items())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def stop(self, program: str) -> None:
        daemon = self._daemons.pop(program)
        daemon.terminate()
        daemon.wait(PATIENCE)

    def until_success(self, *command: str | Path) -> None:
        deadline = time.monotonic() + PATIENCE
        while True:
            self._check_daemons()
            attempt = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
            if attempt.returncode == 0:
                return
            if time.monotonic() > deadline:
                words = " ".join(map(str, command))
                raise NodeError(f"`{words}` kept failing: {attempt.stderr}See {self.logs}")
            time.sleep(0.5)

    def run_to_end(self, command: list[str]) -> int:
        """Results from a cluster with a part missing would mislead, so that ends the command."""
        child = subprocess.Popen(command)
        while True:
            pid, status = os.wait()
            if pid == child.pid:
                return os.waitstatus_to_exitcode(status)
            self._check_daemons()

    def _check_daemons(self) -> None:
        for program, daemon in self._daemons.items():
            if daemon.poll() is not None:
                raise NodeError(f"{program} exited; see {self.logs / program}.log")
        for check in self.checks:
            check()
