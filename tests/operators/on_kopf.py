"""An operator on kopf. README.md says what it does."""

import time
from typing import Any

import kopf


@kopf.on.create("example.com", "v1", "widgets")
async def serve(name: str, spec: kopf.Spec, patch: kopf.Patch, **_: Any) -> None:
    print("effect:", name, flush=True)
    # This blocks all of kopf, as a call to a library without asyncio would.
    time.sleep(spec.get("blockSeconds", 0))
    patch.status["served"] = True
