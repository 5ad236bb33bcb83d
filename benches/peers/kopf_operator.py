"""A Notebook operator on kopf, with peering. It writes what src/lib.rs renders."""

import base64
import copy
import json
import os
import ssl
from pathlib import Path
from typing import Any

import aiohttp
import kopf

NAME_LABEL = "notebook-name"
LEASE_SECONDS = int(os.environ.get("LEASE_SECONDS", "15"))

# kopf's own login reads no token file, and the testbed's kubeconfig is JSON.
KUBECONFIG = json.loads(Path(os.environ["KUBECONFIG"]).read_text())
CLUSTER = KUBECONFIG["clusters"][0]["cluster"]
TOKEN = Path(KUBECONFIG["users"][0]["user"]["tokenFile"]).read_text()


@kopf.on.login()
async def login(**_: Any) -> kopf.ConnectionInfo:
    return kopf.ConnectionInfo(
        server=CLUSTER["server"], ca_data=CLUSTER["certificate-authority-data"], token=TOKEN
    )


@kopf.on.startup()
async def configure(settings: kopf.OperatorSettings, memo: kopf.Memo, **_: Any) -> None:
    settings.peering.lifetime = LEASE_SECONDS
    settings.peering.stealth = True
    # By default a silent watch is never given up.
    settings.watching.server_timeout = 10
    settings.watching.client_timeout = LEASE_SECONDS
    settings.posting.enabled = False
    settings.persistence.progress_storage = kopf.AnnotationsProgressStorage()
    authority = base64.b64decode(CLUSTER["certificate-authority-data"]).decode()
    memo.session = aiohttp.ClientSession(
        CLUSTER["server"],
        connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cadata=authority), limit=16),
        headers={"Authorization": f"Bearer {TOKEN}"},
        raise_for_status=True,
    )


@kopf.on.cleanup()
async def close(memo: kopf.Memo, **_: Any) -> None:
    await memo.session.close()


@kopf.index("kubeflow.org", "v1", "notebooks")
async def statuses(body: kopf.Body, **_: Any) -> dict[tuple[str | None, str | None], Any]:
    return {(body.meta.namespace, body.meta.name): dict(body.status)}


@kopf.on.create("kubeflow.org", "v1", "notebooks", backoff=1)
@kopf.on.update("kubeflow.org", "v1", "notebooks", backoff=1)
async def serve(body: kopf.Body, patch: kopf.Patch, memo: kopf.Memo, **_: Any) -> None:
    name, namespace = body.meta.name, body.meta.namespace
    pod = copy.deepcopy(body.spec["template"]["spec"])
    pod["securityContext"] = {"fsGroup": 100}
    server = pod["containers"][0]
    server["workingDir"] = "/home/jovyan"
    server["ports"] = [{"name": "notebook-port", "containerPort": 8888, "protocol": "TCP"}]
    prefix = {"name": "NB_PREFIX", "value": f"/notebook/{namespace}/{name}"}
    server.setdefault("env", []).append(prefix)
    selector = {"statefulset": name}
    labels = {**body.meta.labels, **selector, NAME_LABEL: name}
    template = {"metadata": {"labels": labels}, "spec": pod}
    statefulset = {"replicas": 1, "selector": {"matchLabels": selector}, "template": template}
    port = {"name": f"http-{name}", "port": 80, "protocol": "TCP", "targetPort": 8888}
    service = {"type": "ClusterIP", "selector": selector, "ports": [port]}
    metadata = {"name": name, "ownerReferences": [kopf.build_owner_reference(body)]}
    for root, version, kind, spec in [
        ("apis", "apps/v1", "StatefulSet", statefulset),
        ("api", "v1", "Service", service),
    ]:
        path = f"/{root}/{version}/namespaces/{namespace}/{kind.lower()}s/{name}"
        child = {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}
        await send(memo, f"{path}?fieldManager=kopf&force=true", "apply-patch+yaml", child)
    if not body.status:
        patch.status.update(readyReplicas=0, containerState={}, conditions=[])


@kopf.on.event("apps", "v1", "statefulsets")
async def statefulset_changed(body: kopf.Body, memo: kopf.Memo, **kwargs: Any) -> None:
    ready = body.status.get("readyReplicas", 0)
    for stored in kwargs["statuses"].get((body.meta.namespace, body.meta.name), []):
        if stored.get("readyReplicas", 0) != ready:
            await report(memo, body.meta.namespace, body.meta.name, {"readyReplicas": ready})


@kopf.on.event("v1", "pods", labels={NAME_LABEL: kopf.PRESENT})
async def pod_changed(body: kopf.Body, memo: kopf.Memo, **kwargs: Any) -> None:
    name = body.meta.labels[NAME_LABEL]
    conditions = [
        {"type": condition["type"], "status": condition["status"]}
        | dict.fromkeys(["lastProbeTime", "lastTransitionTime"], condition["lastTransitionTime"])
        for condition in body.status.get("conditions", [])
    ]
    state = body.status.get("containerStatuses", [{}])[0].get("state", {})
    news = {"containerState": state, "conditions": conditions}
    for stored in kwargs["statuses"].get((body.meta.namespace, name), []):
        if stored | news != stored:
            await report(memo, body.meta.namespace, name, news)


async def report(
    memo: kopf.Memo, namespace: str | None, name: str | None, status: dict[str, Any]
) -> None:
    path = f"/apis/kubeflow.org/v1/namespaces/{namespace}/notebooks/{name}/status"
    await send(memo, path, "merge-patch+json", {"status": status})


async def send(memo: kopf.Memo, path: str, patch_type: str, body: dict[str, Any]) -> None:
    headers = {"Content-Type": f"application/{patch_type}"}
    async with memo.session.patch(path, data=json.dumps(body), headers=headers) as answer:
        await answer.read()
