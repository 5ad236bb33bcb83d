#!/usr/bin/env python3
"""Renders the chart into the folders beside it. With --check it only says if they are current."""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
CHART = HERE.parent / "charts/dogwatch"
OPTIONS = {
    "base": ["--namespace=dogwatch"],
    "crds": ["--set=crds.enabled=true", "--show-only=templates/crds.yaml"],
    "kubeflow": ["--namespace=kubeflow", f"--values={CHART}/values-kubeflow.yaml"],
}


def render(options: list[str]) -> str:
    command = ["helm", "template", "dogwatch", str(CHART), "--kube-version=1.34.0", *options]
    command.append(r"--set=commonLabels.app\.kubernetes\.io/managed-by=kustomize")
    text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return f"# Generated from the chart by kustomize/generate.py. Patch it; do not edit it.\n{text}"


def main() -> None:
    if sys.argv[1:] not in ([], ["--check"]):
        sys.exit("usage: kustomize/generate.py [--check]")
    for folder, options in OPTIONS.items():
        file, text = HERE / folder / "dogwatch.yaml", render(options)
        if not sys.argv[1:]:
            file.write_text(text)
        elif file.read_text() != text:
            sys.exit(f"{file} differs from the chart; run kustomize/generate.py")


if __name__ == "__main__":
    main()
