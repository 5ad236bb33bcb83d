"""The manifests for Kustomize, as real Kustomize builds them."""

import os
import subprocess

import pytest
import yaml

from chart import KUBEFLOW, ROOT, Manifest, render

# As Kubeflow's own manifests do, this gets its names from a prefix.
STOCK = {
    "namePrefix": "notebook-controller-",
    "namespace": "kubeflow",
    "resources": ["objects.yaml"],
}
STOCK_OBJECTS = [
    {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "deployment"}, "spec": {}},
    {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "service-account"}},
]


def build(folder, **kustomization):
    if kustomization:
        (folder / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    command = ["kubectl", "kustomize", folder]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return Manifest(yaml.safe_load_all(done.stdout))


def test_the_base_is_the_chart_with_its_namespace_and_deleting_it_deletes_no_notebook():
    base, chart = build(ROOT / "kustomize/base"), render("--namespace=dogwatch")
    added = {each["kind"] for each in base} - {each["kind"] for each in chart}
    assert added == {"Namespace"}
    crds = build(ROOT / "kustomize/crds")
    assert [each["metadata"]["name"] for each in crds] == ["notebooks.kubeflow.org"]
    assert base.pod()["spec"] == chart.pod()["spec"]


def test_the_overlay_admits_the_other_signals_only_where_the_mesh_denies_by_default(tmp_path):
    deny_all = {
        "apiVersion": "security.istio.io/v1beta1",
        "kind": "AuthorizationPolicy",
        "metadata": {"name": "global-deny-all", "namespace": "istio-system"},
        "spec": {},
    }
    (tmp_path / "mesh.yaml").write_text(yaml.safe_dump(deny_all))
    (tmp_path / "stock").mkdir()
    (tmp_path / "stock/objects.yaml").write_text(yaml.safe_dump_all(STOCK_OBJECTS))
    build(tmp_path / "stock", **STOCK)
    overlay = [os.path.relpath(ROOT / "kustomize/kubeflow", tmp_path)]
    assert not build(tmp_path, resources=["stock"], components=overlay).all("AuthorizationPolicy")

    manifest = build(tmp_path, resources=["stock", "mesh.yaml"], components=overlay)
    account = "cluster.local/ns/kubeflow/sa/notebook-controller-service-account"
    operation = {"methods": ["GET"], "paths": ["*/api/terminals", "*/api/status"]}
    assert manifest.one("AuthorizationPolicy")["spec"] == {
        "rules": [
            {"from": [{"source": {"principals": [account]}}], "to": [{"operation": operation}]}
        ]
    }


def test_the_overlay_stops_the_stock_controller_and_keeps_its_objects(tmp_path):
    (tmp_path / "stock").mkdir()
    (tmp_path / "stock/objects.yaml").write_text(yaml.safe_dump_all(STOCK_OBJECTS))
    stock = build(tmp_path / "stock", **STOCK)
    # The example of the manual.
    manual = (ROOT / "docs/migrate-kubeflow.md").read_text()
    example = yaml.safe_load(manual.partition("```yaml")[2].partition("```")[0])
    example["components"] = [os.path.relpath(ROOT / "kustomize/kubeflow", tmp_path)]
    manifest = build(tmp_path, **example | {"resources": ["stock"]})

    ours, theirs = manifest.all("Deployment")
    assert (theirs["metadata"], theirs["spec"]) == (
        stock.one("Deployment")["metadata"],
        {"replicas": 0},
    )
    assert manifest.one("ServiceAccount") == stock.one("ServiceAccount")
    assert not manifest.all("CustomResourceDefinition")
    pod = ours["spec"]["template"]["spec"]
    assert pod["serviceAccountName"] == stock.one("ServiceAccount")["metadata"]["name"]
    assert pod["containers"][0]["image"] == "registry.example.org/dogwatch:0.2.0"
    culling = {
        "notebook": {"culling": {"enabled": True, "idleTime": "6h"}},
        "culling": {"dryRun": True},
    }
    assert (
        Manifest([ours]).variables()
        == render(*KUBEFLOW, "--namespace=kubeflow", **culling).variables()
    )

    # Where it finds no controller to stop, it must not let two run.
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        build(tmp_path, components=example["components"])
    assert "notebook-controller-deployment" in refusal.value.stderr
