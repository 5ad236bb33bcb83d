"""A kopf operator that starts and logs in as Amalthea does. It knows nothing of dogwatch."""

import json
import os
import socket
import ssl
import urllib.request
from pathlib import Path
from typing import Any

import kopf

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

if "LOG_IN_BY_NAME" in os.environ:
    kopf.on.login()(kopf.login_with_service_account)
if "HTTPS_PORT" in os.environ:
    LISTENER = socket.create_server(("", int(os.environ["HTTPS_PORT"])))


@kopf.on.create("example.com", "v1", "widgets")
def serve(patch: kopf.Patch, **_: Any) -> None:
    if not (ACCOUNT / "token").exists():
        patch.status["user"] = "no token"
        return
    # It finds the server as `load_incluster_config()` does, and checks its token as Vault would.
    token = (ACCOUNT / "token").read_text()
    request = urllib.request.Request(
        "https://{KUBERNETES_SERVICE_HOST}:{KUBERNETES_SERVICE_PORT}".format_map(os.environ)
        + "/apis/authentication.k8s.io/v1/tokenreviews",
        json.dumps({"spec": {"token": token}}).encode(),
        {"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
    )
    trust = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")
    with urllib.request.urlopen(request, context=trust, timeout=10) as answer:
        patch.status["user"] = json.load(answer)["status"]["user"]["username"]
    patch.status["address"] = socket.gethostbyname(socket.gethostname())


if __name__ == "__main__":
    kopf.configure()
    kopf.run(namespaces=[(ACCOUNT / "namespace").read_text()], standalone=True)
