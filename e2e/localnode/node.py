"""python3 -m localnode.node crash|boot|freeze|thaw NODE
python3 -m localnode.node exec NODE COMMAND...

Acts on one worker of the cluster in which it is run. e2e/kind/node does the same for kind.
"""

import os
import sys

from . import NodeError
from .worker import Worker

ACTIONS = {each.__name__: each for each in (Worker.crash, Worker.boot, Worker.freeze, Worker.thaw)}


def main() -> None:
    workers = {each.name: each for each in Worker.all()}
    match sys.argv[1:]:
        case [_, name, *_] if name not in workers:
            raise NodeError(f"there is no {name}; the workers are: {', '.join(workers) or 'none'}")
        case ["exec", name, program, *arguments]:
            os.execvp("nsenter", [*workers[name].entering(), program, *arguments])
        case [action, name] if action in ACTIONS:
            ACTIONS[action](workers[name])
        case _:
            sys.exit(f"usage: {__doc__}")


try:
    main()
except NodeError as error:
    sys.exit(f"local cluster: {error}")
