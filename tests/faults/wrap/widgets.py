"""A kopf operator as its tutorial would have it. It knows nothing of dogwatch."""

import time
from typing import Any

import kopf


@kopf.on.create("example.com", "v1", "widgets")
async def serve(spec: kopf.Spec, patch: kopf.Patch, **_: Any) -> None:
    # Each of these keeps kopf from doing anything else, its watches included.
    if "blockSeconds" in spec:
        print("effect: begun", flush=True)
        time.sleep(spec["blockSeconds"])
    busy_until = time.monotonic() + spec.get("busySeconds", 0)
    while time.monotonic() < busy_until:
        pass
    patch.status["served"] = True
