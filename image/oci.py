"""Writes an image of one layer as an archive that containerd, skopeo and `docker load` read."""

import hashlib
import io
import json
import platform
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

MEDIA_TYPE = "application/vnd.oci.image"


def add_file(tar: tarfile.TarFile, name: str, content: IO[bytes], mode: int = 0o644) -> None:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = content.seek(0, io.SEEK_END), mode
    content.seek(0)
    tar.addfile(entry, content)


def as_json(value: object) -> io.BytesIO:
    return io.BytesIO(json.dumps(value).encode())


def write(path: Path, tag: str, layer: io.BufferedRandom, settings: Mapping[str, object]) -> None:
    """`layer` is a plain tar. `settings` are the image's own, such as `User` and `Entrypoint`."""
    with tarfile.open(path, "w") as archive:

        def add_blob(kind: str, content: io.BufferedRandom | io.BytesIO) -> dict[str, object]:
            size = content.seek(0, io.SEEK_END)
            content.seek(0)
            digest = hashlib.file_digest(content, "sha256").hexdigest()
            add_file(archive, f"blobs/sha256/{digest}", content)
            return {"mediaType": f"{MEDIA_TYPE}.{kind}", "digest": f"sha256:{digest}", "size": size}

        def place(blob: dict[str, object]) -> str:
            return f"blobs/{blob['digest']}".replace(":", "/")

        files = add_blob("layer.v1.tar", layer)
        description = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "os": "linux",
            "rootfs": {"type": "layers", "diff_ids": [files["digest"]]},
            "config": settings,
        }
        config = add_blob("config.v1+json", as_json(description))
        parts = {
            "schemaVersion": 2,
            "mediaType": f"{MEDIA_TYPE}.manifest.v1+json",
            "config": config,
            "layers": [files],
        }
        manifest = add_blob("manifest.v1+json", as_json(parts))
        manifest["annotations"] = {
            "io.containerd.image.name": tag,
            "org.opencontainers.image.ref.name": tag,
        }
        add_file(archive, "index.json", as_json({"schemaVersion": 2, "manifests": [manifest]}))
        add_file(archive, "oci-layout", as_json({"imageLayoutVersion": "1.0.0"}))
        for_docker = {"Config": place(config), "RepoTags": [tag], "Layers": [place(files)]}
        add_file(archive, "manifest.json", as_json([for_docker]))
