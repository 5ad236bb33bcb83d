"""What the chart renders. e2e/ checks what a cluster makes of it."""

import json

import pytest
import yaml

from chart import CHART, EVERYTHING, KUBEFLOW, Unrenderable, render

LISTED = {"namespaces": ["a", "007"]}


def test_the_defaults_are_three_replicas_that_roll_without_a_gap():
    manifest = render()
    spec = manifest.one("Deployment")["spec"]
    assert spec["replicas"] == 3
    assert spec["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    assert manifest.one("PodDisruptionBudget")["spec"]["selector"] == spec["selector"]
    spreads = manifest.pod()["spec"]["topologySpreadConstraints"]
    assert [each["labelSelector"] for each in spreads] == [spec["selector"]]
    assert manifest.one("FlowSchema")["spec"]["matchingPrecedence"] < 9000
    assert not manifest.all("CustomResourceDefinition")
    assert "secrets" not in json.dumps(manifest.one("ClusterRole"))


def test_a_lost_node_is_tolerated_for_30_s_unless_the_values_say_otherwise():
    def waits(*tolerations):
        found = render(tolerations=tolerations).pod()["spec"]["tolerations"]
        return [
            (each.get("key", "/").split("/")[1], each.get("tolerationSeconds")) for each in found
        ]

    unreachable = {"key": "node.kubernetes.io/unreachable", "operator": "Exists"}
    both = [("not-ready", 30), ("unreachable", 30)]
    assert waits() == both
    assert waits({"operator": "Exists", "effect": "NoSchedule"}) == [("", None), *both]
    assert waits(unreachable | {"tolerationSeconds": 5}) == [("unreachable", 5), ("not-ready", 30)]
    assert waits({"operator": "Exists"}) == [("", None)]


def test_only_an_anti_affinity_in_the_values_replaces_the_charts():
    assert set(render(*EVERYTHING).pod()["spec"]["affinity"]) == {"nodeAffinity", "podAntiAffinity"}
    own = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}}
    assert render(affinity=own).pod()["spec"]["affinity"] == own


def test_listed_scope_makes_nothing_cluster_wide():
    manifest = render(scope=LISTED, jupyterServer={"enabled": True})
    assert all("namespace" in each["metadata"] for each in manifest)
    assert [each["metadata"]["namespace"] for each in manifest.all("Role")] == ["ops", "a", "007"]
    assert manifest.variables()["DOGWATCH_NAMESPACE"] == "a,007"
    assert render(scope=LISTED, flowSchema={"enabled": True}).all("FlowSchema")


def test_every_role_is_bound_to_the_account_that_the_pods_use():
    manifest = render(*KUBEFLOW)
    account = "notebook-controller-service-account"
    assert not manifest.all("ServiceAccount")
    assert manifest.pod()["spec"]["serviceAccountName"] == account
    for kind in ("Role", "ClusterRole"):
        for role, binding in zip(manifest.all(kind), manifest.all(f"{kind}Binding"), strict=True):
            assert binding["metadata"] == role["metadata"]
            assert binding["roleRef"]["name"] == role["metadata"]["name"]
            assert binding["subjects"] == [
                {"kind": "ServiceAccount", "name": account, "namespace": "ops"}
            ]


def test_the_kubeflow_values_route_through_istio_and_keep_it_off_the_api_path():
    manifest = render(*KUBEFLOW)
    annotations = manifest.pod()["metadata"]["annotations"]
    assert manifest.variables()["DOGWATCH_ROUTING"] == "istio"
    assert manifest.pod()["metadata"]["labels"]["sidecar.istio.io/inject"] == "true"
    assert annotations["traffic.sidecar.istio.io/excludeOutboundPorts"] == "443"
    assert yaml.safe_load(annotations["proxy.istio.io/config"])["terminationDrainDuration"]


def test_the_session_policy_selects_the_labels_that_sessions_are_given():
    labels = {"app.kubernetes.io/name": "amalthea"}
    manifest = render(scope=LISTED, jupyterServer={"enabled": True, "selectorLabels": labels})
    assert json.loads(manifest.variables()["DOGWATCH_JUPYTER_SELECTOR_LABELS"]) == labels
    policies = manifest.all("NetworkPolicy")
    assert [each["metadata"]["namespace"] for each in policies] == LISTED["namespaces"]
    for spec in (each["spec"] for each in policies):
        selector = labels | {"app.kubernetes.io/component": "jupyterserver"}
        assert spec["podSelector"] == {"matchLabels": selector}
        assert spec["ingress"] == [{"ports": [{"protocol": "TCP", "port": 4180}]}]
        assert "10.0.0.0/8" in spec["egress"][1]["to"][0]["ipBlock"]["except"]


def test_monitoring_objects_are_about_this_release_only():
    manifest = render(*EVERYTHING, release="blue")
    assert manifest.one("PodMonitor")["metadata"]["name"] == "blue-dogwatch"
    assert manifest.one("PodMonitor")["metadata"]["labels"]["release"] == "prometheus"
    assert manifest.variables()["DOGWATCH_RING"] == "blue-dogwatch"
    for rule in manifest.one("PrometheusRule")["spec"]["groups"][0]["rules"]:
        assert rule["expr"].count("{") == rule["expr"].count('{job="ops/blue-dogwatch"') > 0
    dashboard = manifest.one("ConfigMap")["data"]["dogwatch.json"]
    assert dashboard == (CHART / "files/dashboard.json").read_text()


def test_one_replica_is_not_paged_for_having_no_spare():
    def alerts(replicas):
        groups = render(*EVERYTHING, replicaCount=replicas).one("PrometheusRule")["spec"]["groups"]
        return {rule["alert"] for rule in groups[0]["rules"]}

    assert alerts(2) - alerts(1) == {"DogwatchNoSpare", "DogwatchNoStandby"}


def test_standbys_and_the_state_volume_reach_the_container():
    def pod(**values):
        return render(**values).one("Deployment")["spec"]["template"]["spec"]

    def variables(pod):
        return {it["name"]: it.get("value") for it in pod["containers"][0]["env"]}

    assert "DOGWATCH_STANDBYS" not in variables(pod())
    assert variables(pod(ring={"standbys": 0}))["DOGWATCH_STANDBYS"] == "0"
    own = {"name": "own", "mountPath": "/own"}
    both = pod(volumes=[{"name": "own", "emptyDir": {}}], volumeMounts=[own])
    assert [volume["name"] for volume in both["volumes"]] == ["own", "dogwatch-state"]
    mounts = [mount["mountPath"] for mount in both["containers"][0]["volumeMounts"]]
    assert mounts == ["/own", variables(both)["DOGWATCH_STATE_DIR"]]
    without = pod(ring={"stateVolume": False})
    assert "volumes" not in without and "DOGWATCH_STATE_DIR" not in variables(without)


def test_the_dashboard_opens_with_what_users_feel():
    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    panels.sort(key=lambda panel: (panel["gridPos"]["y"], panel["gridPos"]["x"]))
    titles = ["Wait for service", "Shards without a holder", "Shards without a standby"]
    assert [panel["title"] for panel in panels[:3]] == titles


def test_rights_follow_a_value_however_it_is_spelt():
    def role(**notebook):
        return json.dumps(render(notebook=notebook).one("ClusterRole"))

    assert "virtualservices" in role(routing={"mode": "Istio"})
    assert "metrics.k8s.io" in role(culling={"enabled": True, "cpuThreshold": 0.5})
    assert "metrics.k8s.io" not in role(culling={"enabled": True, "cpuThreshold": "Off"})


def test_values_reach_the_container_as_typed():
    selector = "tier in (a, b),!frozen"
    variables = render(
        scope={"namespaceSelector": selector},
        culling={"maxStopsPerMinute": 1000000},
        notebook={"addFsGroup": False},
    ).variables()
    assert variables["DOGWATCH_NAMESPACE_SELECTOR"] == selector
    assert variables["DOGWATCH_CULL_MAX_STOPS_PER_MINUTE"] == "1000000"
    assert variables["DOGWATCH_ADD_FSGROUP"] == "false"
    assert variables["DOGWATCH_GATEWAY_HOST"] == "*"
    assert "" not in variables.values()


def test_a_digest_wins_over_the_tag():
    digest = "sha256:" + "0" * 64
    pod = render(image={"repository": "example.org/d", "tag": "1", "digest": digest}).pod()
    assert pod["spec"]["containers"][0]["image"] == f"example.org/d@{digest}"


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"replicas": 3}, "replicas"),
        ({"notebook": {"culling": {"idletime": "1h"}}}, "idletime"),
        ({"notebook": {"culling": {"idleTime": 1440}}}, "idleTime"),
        ({"notebook": {"culling": {"idleTime": "1440"}}}, "idleTime"),
        ({"notebook": {"routing": {"mode": "nginx"}}}, "mode"),
        ({"notebook": {"enabled": False}}, "nothing to serve"),
        ({"scope": {"namespaces": ["a,b"]}}, "namespaces"),
        ({"scope": {"namespaces": ["a", "a"]}}, "namespaces"),
        ({"scope": {"namespaces": ["a"], "namespaceSelector": "b"}}, "exclude each other"),
        ({"ring": {"predecessorLease": "no-namespace"}}, "predecessorLease"),
        ({"serviceAccount": {"create": False}}, "serviceAccount.name"),
        ({"jupyterServer": {"enabled": True}}, "networkPolicy.namespaces"),
        (
            {"scope": LISTED, "jupyterServer": {"enabled": True, "allowHostNetwork": True}},
            "allowHostNetwork",
        ),
        ({"commonLabels": {"app.kubernetes.io/instance": "x"}}, "commonLabels"),
        ({"enabled": False}, "parent chart"),
        ({"notebook": {"culling": {"idleTime": ""}}}, "idleTime is empty"),
        ({"notebook": {"culling": {"idleTimeMax": "6h"}}}, "idleTimeMax: 6h is below"),
        ({"ring": {"leaseDuration": "1s"}}, "leaseDuration.*below 5s"),
        ({"podLabels": {"app.kubernetes.io/name": "x"}}, "podLabels"),
        ({"extraEnv": [{"name": "DOGWATCH_KINDS", "value": "x"}]}, "DOGWATCH_KINDS"),
    ],
)
def test_a_bad_value_is_refused_by_name(values, named):
    with pytest.raises(Unrenderable, match=named):
        render(**values)
