"""Renders the chart with real Helm."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

import yaml

Object = dict[str, Any]

ROOT = Path(__file__).resolve().parent.parent.parent
CHART = ROOT / "charts/dogwatch"
BINARY = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"), "debug/dogwatch")
# Turns on every feature that does not depend on the scope.
EVERYTHING = ("--values", str(Path(__file__).with_name("everything.yaml")))
KUBEFLOW = ("--values", str(CHART / "values-kubeflow.yaml"))


class Unrenderable(Exception):
    """Helm refused the values."""


class Manifest(list[Object]):
    def all(self, kind: str) -> list[Object]:
        return [each for each in self if each["kind"] == kind]

    def one(self, kind: str) -> Object:
        (only,) = self.all(kind)
        return only

    def pod(self) -> Object:
        template: Object = self.one("Deployment")["spec"]["template"]
        return template

    def variables(self) -> dict[str, str]:
        env = self.pod()["spec"]["containers"][0]["env"]
        return {each["name"]: each["value"] for each in env if "value" in each}


def render(
    *options: str, release: str = "dogwatch", chart: Path = CHART, **values: object
) -> Manifest:
    command = ["helm", "template", release, str(chart), "--namespace=ops", "--kube-version=1.34.0"]
    done = subprocess.run(
        [*command, *options, "--values", "-"],
        input=json.dumps(values),
        capture_output=True,
        text=True,
        timeout=120,
    )
    if done.returncode:
        raise Unrenderable(done.stderr)
    return Manifest(filter(None, yaml.safe_load_all(done.stdout)))
