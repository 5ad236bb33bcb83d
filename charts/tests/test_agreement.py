"""The chart, the binary and the manual say the same things."""

import json
import re
import subprocess
import tomllib

import yaml

from chart import BINARY, CHART, EVERYTHING, ROOT, render


def dogwatch(*arguments):
    return subprocess.run([BINARY, *arguments], check=True, capture_output=True, text=True).stdout


def leaves(schema, prefix=""):
    """The dotted names of the values. Kubernetes' own structures count as one."""
    if schema.get("additionalProperties") is not False:
        return {prefix.rstrip(".")}
    return set().union(
        *(leaves(sub, f"{prefix}{key}.") for key, sub in schema["properties"].items())
    )


def test_the_crds_are_the_binarys():
    def by_name(crds):
        return {crd["metadata"]["name"]: crd["spec"] for crd in crds}

    expected = by_name(filter(None, yaml.safe_load_all(dogwatch("crds"))))
    actual = by_name(render(*EVERYTHING).all("CustomResourceDefinition"))
    assert actual == expected


def test_the_binary_reads_every_variable_that_the_chart_sets():
    known = set(re.findall(r"DOGWATCH_\w+", dogwatch("run", "--help")))
    templates = "".join(file.read_text() for file in (CHART / "templates").iterdir())
    assert set(re.findall(r"DOGWATCH_\w+", templates)) <= known


def test_the_chart_has_the_crates_version():
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]["version"]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version


def test_the_manual_lists_exactly_the_charts_values():
    manual = (ROOT / "docs/install.md").read_text().partition("\n## Values")[2]
    first_cells = "".join(re.findall(r"^\|[^|]*", manual, re.MULTILINE))
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert set(re.findall(r"`(.+?)`", first_cells)) == leaves(schema) - {"enabled", "global"}


def test_every_alert_has_a_runbook_entry_and_a_unit_test():
    groups = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]
    alerts = [rule["alert"] for group in groups for rule in group["rules"]]
    runbook = (ROOT / "docs/runbook.md").read_text()
    assert re.findall(r"^## (Dogwatch\w+)$", runbook, re.MULTILINE) == alerts
    tests = yaml.safe_load((ROOT / "charts/tests/alerts.yaml").read_text())["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if case.get("exp_alerts")} == set(alerts)
