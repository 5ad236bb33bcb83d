"""Does what the words in $PUPPET say, and marks each ConfigMap whose name starts with "job"."""

import http.server
import json
import os
import signal
import ssl
import sys
import threading
import time
import urllib.request

told = dict(word.partition("=")[::2] for word in os.environ.get("PUPPET", "").split())
if "broken" in told:
    sys.exit(9)

with open(os.environ["KUBECONFIG"]) as file:
    config = json.load(file)
cluster, token = config["clusters"][0]["cluster"], config["users"][0]["user"]["token"]
tls = ssl.create_default_context(cafile=cluster["certificate-authority"])
opener = urllib.request.build_opener(
    urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
)
leads, ending = threading.Event(), threading.Event()


def call(method, path, body=None, agent="puppet"):
    headers = {
        "Authorization": f"Bearer {token}",
        "User-Agent": agent,
        "Content-Type": "application/merge-patch+json",
    }
    request = urllib.request.Request(
        cluster["server"] + path, body and json.dumps(body).encode(), headers, method=method
    )
    try:
        return json.load(opener.open(request, timeout=30))
    except OSError:
        return {}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        is_sick = os.path.exists(f"{os.environ['TMPDIR']}/sick-{os.getpid()}")
        self.send_response(
            500 if is_sick or (self.path == "/leads" and not leads.is_set()) else 200
        )
        self.end_headers()

    def log_message(self, *_):
        pass


def serve(word):
    if word in told:
        server = http.server.ThreadingHTTPServer((told["ip"], int(told[word])), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()


signal.signal(
    signal.SIGTERM,
    lambda *_: (ending.set(), "elects" in told and not leads.is_set() and os._exit(0)),
)
if "minds_pauses" in told:
    signal.signal(signal.SIGCONT, lambda *_: os._exit(5))
time.sleep(float(told.get("starts_in", 0)))
while "injects" in told and not call(
    "PATCH", "/api/v1/namespaces/team/configmaps/authority", {"data": {"ca": told["injects"]}}
):
    if "frail" in told:
        sys.exit(4)
    time.sleep(0.2)
serve("port")
lease = "/apis/coordination.k8s.io/v1/namespaces/team/leases/puppet"
while "elects" in told and call("GET", lease, agent="puppet/leader-election").get("spec", {}).get(
    "holderIdentity"
):
    time.sleep(0.2)
leads.set()
time.sleep(float(told.get("syncs_for", 0)))
serve("leader_port")
while not ending.wait(0.1):
    for item in call("GET", "/api/v1/configmaps").get("items", []):
        name, namespace = item["metadata"]["name"], item["metadata"]["namespace"]
        if name == "poison":
            sys.exit(3)
        if name.startswith("job") and "data" not in item:
            call(
                "PATCH",
                f"/api/v1/namespaces/{namespace}/configmaps/{name}",
                {"data": {"done": "yes"}},
            )
if "lingers" in told:
    time.sleep(float(told["lingers"]))
    call("GET", "/api/v1/configmaps")
