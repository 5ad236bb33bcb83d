"""The chart as platform teams use it: inside their own chart, and rendered over and over."""

import shutil

import pytest
import yaml

from chart import CHART, EVERYTHING, render

CRD = "CustomResourceDefinition"


@pytest.fixture
def parent(tmp_path):
    dependency = {"name": "dogwatch", "version": "*", "condition": "dogwatch.enabled"}
    about = {"apiVersion": "v2", "name": "platform", "version": "1.0.0"}
    (tmp_path / "Chart.yaml").write_text(yaml.safe_dump(about | {"dependencies": [dependency]}))
    shutil.copytree(CHART, tmp_path / "charts/dogwatch")
    return tmp_path


def test_it_is_a_subchart_that_its_parent_turns_on_and_off(parent):
    shared = {"global": {"imageRegistry": "example.org"}}
    manifest = render(chart=parent, dogwatch={"enabled": True, "replicaCount": 5}, **shared)
    assert manifest == render(replicaCount=5)
    assert render(chart=parent, dogwatch={"enabled": False}, **shared) == []


def test_a_name_and_common_labels_reach_every_object_and_no_selector():
    labels = {"cost-centre": "007", "app.kubernetes.io/managed-by": "argo"}
    manifest = render(*EVERYTHING, release="blue", nameOverride="sessions", commonLabels=labels)
    for each in [*manifest, manifest.pod()]:
        expected = labels | {"app.kubernetes.io/name": "sessions"}
        assert expected.items() <= each["metadata"]["labels"].items()
    deployment = manifest.one("Deployment")
    assert deployment["metadata"]["name"] == "blue-sessions"
    assert "cost-centre" not in deployment["spec"]["selector"]["matchLabels"]


def test_an_extra_object_stays_as_written_unless_it_is_a_template():
    text = {"alert": "{{ $labels.job }} is down"}
    literal = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": text}
    template = "apiVersion: v1\nkind: Secret\nmetadata:\n  name: {{ .Release.Name }}-b"
    manifest = render(extraObjects=[literal, template], commonLabels={"team": "x"})
    assert manifest.one("ConfigMap")["data"] == text
    assert manifest.one("ConfigMap")["metadata"]["labels"]["team"] == "x"
    assert manifest.one("Secret")["metadata"]["name"] == "dogwatch-b"


def test_the_render_after_a_sync_equals_the_first():
    first = render(*EVERYTHING)
    # Argo CD tells Helm of every API that the cluster has by then.
    apis = [
        f"--api-versions={crd['spec']['group']}/{version['name']}{kind}"
        for crd in first.all(CRD)
        for version in crd["spec"]["versions"]
        for kind in ("", f"/{crd['spec']['names']['kind']}")
    ]
    assert len(first.all(CRD)) == 2
    assert render(*EVERYTHING, *apis, "--is-upgrade") == first


def test_nothing_that_sessions_rest_on_can_be_pruned():
    manifest = render(*EVERYTHING)
    policies = [each for each in manifest if each["metadata"]["name"].endswith("-jupyterservers")]
    assert policies
    for each in manifest.all(CRD) + policies:
        assert each["metadata"]["annotations"] == {
            "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
            "helm.sh/resource-policy": "keep",
            "kustomize.toolkit.fluxcd.io/prune": "disabled",
        }


def test_a_crd_that_comes_from_elsewhere_can_be_left_out():
    manifest = render(*EVERYTHING, crds={"except": ["notebooks.kubeflow.org"]})
    assert manifest.one(CRD)["spec"]["group"] == "amalthea.dev"
