"""An operator that is one loop over a watch. README.md says what it does."""

import os
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from kubernetes import client, config, watch

GROUP, VERSION, PLURAL = "example.com", "v1", "widgets"


class Ok(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_: Any) -> None:
        pass


def listen(variable: str) -> None:
    if variable in os.environ:
        host, port = os.environ[variable].split(":")
        server = ThreadingHTTPServer((host, int(port)), Ok)
        threading.Thread(target=server.serve_forever, daemon=True).start()


def serve(api: client.CustomObjectsApi, widget: dict[str, Any]) -> None:
    name, namespace = widget["metadata"]["name"], widget["metadata"]["namespace"]
    print("effect:", name, flush=True)
    time.sleep(widget.get("spec", {}).get("blockSeconds", 0))
    patch = {"status": {"served": True}}
    api.patch_namespaced_custom_object(GROUP, VERSION, namespace, PLURAL, name, patch)


def main() -> None:
    time.sleep(int(os.environ.get("START_SECONDS", "0")))
    config.load_config()
    api = client.CustomObjectsApi()
    listen("HTTP_ADDR")
    listen("LEADER_ADDR")
    stopping = threading.Event()
    # Any error ends the process, and the kubelet starts another.
    for event in watch.Watch().stream(api.list_cluster_custom_object, GROUP, VERSION, PLURAL):
        if event["type"] == "ADDED" and "status" not in event["object"]:
            signal.signal(signal.SIGTERM, lambda *_: stopping.set())
            serve(api, event["object"])
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if stopping.is_set():
            return


main()
