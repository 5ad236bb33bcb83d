"""An admission webhook that kopf serves itself. It runs in the pods of test_5_wrap.py."""

from typing import Any

import kopf


@kopf.on.startup()
def configure(settings: kopf.OperatorSettings, **_: Any) -> None:
    settings.admission.server = kopf.WebhookServer(
        addr="0.0.0.0", port=9443, certfile="/tls/certificate", pkeyfile="/tls/key"
    )


@kopf.on.validate("example.com", "v1", "widgets")
def admit(spec: kopf.Spec, **_: Any) -> None:
    if spec.get("bad"):
        raise kopf.AdmissionError("a Widget may not be bad")
