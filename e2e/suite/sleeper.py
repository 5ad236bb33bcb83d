"""The smallest Deployment that `dogwatch inject` can wrap."""

import json

import yaml

from chart import BINARY
from cluster import Object, run


def injected(name: str, image: str) -> list[Object]:
    labels = {"app": name}
    sleep = ["sh", "-c", "trap exit TERM; sleep 2147483647 & wait"]
    pod = {"containers": [{"name": name, "image": "localhost/tools:e2e", "command": sleep}]}
    template = {"metadata": {"labels": labels}, "spec": pod}
    deployment = {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    }
    output = run(str(BINARY), "inject", "--image", image, stdin=json.dumps(deployment))
    return list(filter(None, yaml.safe_load_all(output)))
