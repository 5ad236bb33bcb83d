import json
import os
import re
import subprocess
from itertools import product

import pytest
import yaml

from audit import forbidden
from chart import BINARY, CHART, EVERYTHING, KUBEFLOW, ROOT, render
from cluster import Refused, is_ready, run
from release import NAME, NAMESPACE

CRD = "CustomResourceDefinition"


def test_three_replicas_serve_every_namespace_with_the_charts_rights(release, stopwatch, audit):
    assert [is_ready(pod) for pod in release.pods().values()] == [True] * 3
    stopwatch.last_served(stopwatch.submit_everywhere())

    if not audit:
        pytest.skip("403s cannot be ruled out without --audit-log")
    requests = audit.unchecked()
    assert {"list", "watch", "create", "update"} <= {each["verb"] for each in requests}
    assert not forbidden(requests)


def test_only_cluster_scope_has_rights_outside_the_teams(release):
    account = f"--as=system:serviceaccount:{NAMESPACE}:{NAME}"
    rights = run("kubectl", "auth", "can-i", "--list", "--namespace=default", account)
    assert ("statefulsets" in rights) == (not release.listed)


def test_the_tools_find_the_ring_healthy(release):
    pods = release.pods()
    in_a_replica = ["kubectl", "exec", "--namespace", NAMESPACE, min(pods), "--", "dogwatch"]
    status = json.loads(run(*in_a_replica, "status", "-o", "json"))
    assert {member["identity"] for member in status["members"]} == set(pods)
    doctor = subprocess.run([BINARY, "doctor", "-o", "json"], capture_output=True, timeout=60)
    findings = json.loads(doctor.stdout)["findings"]
    # The suite measures disks, and that feature also wants a metrics API, which may be missing.
    expected = "the cluster does not serve pods.metrics.k8s.io"
    complaints = [each["message"] for each in findings if each["severity"] != "ok"]
    assert [each for each in complaints if not each.startswith(expected)] == []
    assert doctor.returncode == (1 if complaints else 0)


@pytest.mark.parametrize(
    "options",
    [
        [],
        KUBEFLOW,
        [*EVERYTHING, "--set=scope.namespaceSelector=team"],
        [*EVERYTHING, "--set=notebook.enabled=false"],
        ["--set=notebook.enabled=false,jupyterServer.enabled=true,scope.namespaces={a}"],
    ],
    ids=["default", "kubeflow", "everything", "jupyterserver-everything", "jupyterserver-listed"],
)
def test_the_chart_grants_what_doctor_demands_and_no_more(options):
    manifest = render(*options)
    roles = manifest.all("Role") + manifest.all("ClusterRole")
    granted = rights((role["kind"], rule) for role in roles for rule in role["rules"])

    # For an account with no rights at all, the fixes are the full list.
    doctor = [BINARY, "doctor", "-o", "json", "--service-account=no/one", "--", "--identity=x"]
    done = subprocess.run(doctor, env=os.environ | manifest.variables(), capture_output=True)
    assert done.stdout, done.stderr
    findings = json.loads(done.stdout)["findings"]
    fixes = [each["fix"] for each in findings if each["topic"] == "rights"]
    assert fixes, findings
    parts = [re.search(r"(\w*Role)\b.*?(\{.*\})", fix).groups() for fix in fixes]
    assert granted == rights((kind, yaml.safe_load(rule)) for kind, rule in parts)


def rights(rules):
    return {
        (kind, *right)
        for kind, rule in rules
        for right in product(rule["apiGroups"], rule["resources"], rule["verbs"])
    }


def test_the_api_server_accepts_every_optional_object():
    manifest = render(*EVERYTHING, f"--namespace={NAMESPACE}", release="trial")
    built_in = [each for each in manifest if "coreos.com" not in each["apiVersion"]]
    stream = yaml.safe_dump_all(each for each in built_in if each["kind"] != CRD)
    run("kubectl", "create", "--dry-run=server", "--warnings-as-errors", "-f", "-", stdin=stream)


@pytest.mark.parametrize("folder", ["base", "kubeflow"])
def test_the_api_server_accepts_the_manifests_for_kustomize(folder):
    objects = yaml.safe_load_all((ROOT / "kustomize" / folder / "dogwatch.yaml").read_text())
    objects = [each for each in objects if each and each["kind"] != CRD]
    for metadata in (each["metadata"] for each in objects):
        metadata["name"] += "-trial"
        if "namespace" in metadata:
            metadata["namespace"] = NAMESPACE
    stream = yaml.safe_dump_all(objects)
    run("kubectl", "create", "--dry-run=server", "--warnings-as-errors", "-f", "-", stdin=stream)


def test_the_image_resolves_names_and_has_certificate_authorities(release):
    account = "/var/run/secrets/kubernetes.io/serviceaccount"
    server = {"server": "https://kubernetes.default.svc"}
    clusters = {"own": server | {"certificate-authority": f"{account}/ca.crt"}, "public": server}
    kubeconfig = {
        "clusters": [{"name": name, "cluster": each} for name, each in clusters.items()],
        "users": [{"name": "pod", "user": {"tokenFile": f"{account}/token"}}],
        "contexts": [{"name": it, "context": {"cluster": it, "user": "pod"}} for it in clusters],
    }
    status = ["dogwatch", "status", "-n", NAMESPACE, "--kubeconfig=/dev/stdin"]
    in_a_replica = ["kubectl", "exec", "-i", "--namespace", NAMESPACE, min(release.pods()), "--"]
    assert "ok, " in run(*in_a_replica, *status, "--context=own", stdin=json.dumps(kubeconfig))
    # Without the image's authorities, it would not get as far as to doubt the cluster's own.
    with pytest.raises(Refused, match="UnknownIssuer"):
        run(*in_a_replica, *status, "--context=public", stdin=json.dumps(kubeconfig))


def test_a_second_release_leaves_the_crds_that_it_finds_alone(release):
    def crds_of(name):
        options = ["--dry-run=server", "--set=crds.enabled=true"]
        return release.helm("upgrade", "--install", name, str(CHART), *options).count(CRD)

    assert (crds_of(NAME), crds_of("second")) == (1, 0)
