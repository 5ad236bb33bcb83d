"""python3 -m localnode --logs DIR --images DIR [--workers COUNT] -- COMMAND...

Runs COMMAND beside a new cluster, as its administrator, and exits with its status.
The cluster has its own network, with no route out, and leaves nothing behind but its logs.
"""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

from . import NodeError, cgroups, isolation, worker
from .cluster import start_cluster
from .supervisor import Supervisor

INSIDE = "LOCALNODE_INSIDE"
NEEDS = Path(__file__).resolve().parent.parent / "needs"


def check_machine(paths: list[Path]) -> None:
    if subprocess.call([NEEDS, "local"]):
        raise NodeError("this machine cannot run it")
    for path in paths:
        if any(path.is_relative_to(folder) for folder in isolation.PRIVATE_FOLDERS):
            raise NodeError(f"{path} would be hidden by the node's own /run, /var/lib or /var/log")


def launch() -> int:
    """Starts this program again as process 1 of new namespaces, and cleans up after it."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    tied = ["setpriv", "--pdeathsig=KILL", *isolation.UNSHARE]  # to end with us, however we go
    os.environ[INSIDE] = "1"
    with cgroups.nested() as join:
        return subprocess.call([*tied, *sys.orig_argv], preexec_fn=join)


def serve(logs: Path, images: Path, count: int, command: list[str]) -> int:
    isolation.isolate("control-plane")
    logs.mkdir(parents=True, exist_ok=True)
    supervisor = Supervisor(logs)
    workers = [worker.Worker(number + 1) for number in range(count)]
    start_cluster(supervisor, workers, sorted(images.glob("*.tar")))
    return supervisor.run_to_end(command)


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--logs", type=Path, required=True, help="for the logs and audit.log")
    parser.add_argument("--images", type=Path, required=True, help="image archives to load")
    parser.add_argument("--workers", type=int, choices=range(1, worker.MOST + 1), default=1)
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    logs, images = args.logs.resolve(), args.images.resolve()
    try:
        if os.environ.pop(INSIDE, None) and os.getpid() == 1:
            return serve(logs, images, args.workers, args.command)
        check_machine([logs, images, Path.cwd()])
        return launch()
    except NodeError as error:
        print(f"local cluster: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


sys.exit(main())
