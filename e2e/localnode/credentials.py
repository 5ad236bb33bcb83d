"""One run's keys and kubeconfigs. Every client has a certificate from the same authority."""

import base64
import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from . import CONTROL_PLANE_IP


@dataclass(frozen=True)
class KeyPair:
    certificate: Path
    key: Path


class Authority:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.root = self._generate("ca", "/CN=e2e", "-addext", "keyUsage=keyCertSign")

    def issue(self, name: str, subject: str, *alternative_names: str) -> KeyPair:
        options: list[str | Path] = ["-CA", self.root.certificate, "-CAkey", self.root.key]
        options += ["-addext", "basicConstraints=CA:FALSE"]
        if alternative_names:
            options += ["-addext", "subjectAltName=" + ",".join(alternative_names)]
        return self._generate(name, subject, *options)

    def kubeconfig(self, name: str, subject: str) -> Path:
        """It names no other file, so it can be copied to a worker."""
        pair = self.issue(f"{name}-client", subject)
        cluster = {
            "server": f"https://{CONTROL_PLANE_IP}:6443",
            "certificate-authority-data": encoded(self.root.certificate),
        }
        user = {
            "client-certificate-data": encoded(pair.certificate),
            "client-key-data": encoded(pair.key),
        }
        return write_json(
            self._folder / f"{name}.kubeconfig",
            {
                "apiVersion": "v1",
                "kind": "Config",
                "clusters": [{"name": "local", "cluster": cluster}],
                "users": [{"name": "local", "user": user}],
                "contexts": [{"name": "local", "context": {"cluster": "local", "user": "local"}}],
                "current-context": "local",
            },
        )

    def _generate(self, name: str, subject: str, *options: str | Path) -> KeyPair:
        pair = KeyPair(self._folder / f"{name}.crt", self._folder / f"{name}.key")
        request = ["openssl", "req", "-x509", "-days", "2", "-subj", subject]
        new_key = ["-noenc", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        subprocess.run(
            [*request, *new_key, "-keyout", pair.key, "-out", pair.certificate, *options],
            check=True,
            capture_output=True,
        )
        return pair


def encoded(file: Path) -> str:
    return base64.b64encode(file.read_bytes()).decode()


def write_json(path: Path, content: object) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, default=str))
    return path
