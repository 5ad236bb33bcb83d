#!/usr/bin/env python3
"""Builds dogwatch's image as an OCI archive, with no container engine.

The image has no base: only a static binary, this machine's CA certificates and the licence.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

import oci

ROOT = Path(__file__).resolve().parent.parent
CERTIFICATES = Path("/etc/ssl/certs/ca-certificates.crt")
# Older ones load their resolver at run time, so that a static binary could resolve no name.
OLDEST_GLIBC = (2, 34)
# The Dockerfile's last stage repeats these.
SETTINGS: dict[str, object] = {
    "Env": ["PATH=/usr/local/bin"],
    "User": "65532:65532",
    "ExposedPorts": {"8080/tcp": {}},
    "Entrypoint": ["/usr/local/bin/dogwatch"],
    "Cmd": ["run"],
}


def check_machine() -> None:
    name, version = platform.libc_ver()
    if name != "glibc" or tuple(map(int, version.split(".")[:2])) < OLDEST_GLIBC:
        sys.exit("this needs Linux with glibc 2.34 or later; elsewhere, use the Dockerfile")
    if not CERTIFICATES.is_file():
        sys.exit(f"{CERTIFICATES} is missing; install ca-certificates, or use the Dockerfile")


def static_binary(cargo_options: list[str]) -> Path:
    # The flag goes to the last crate alone, since a procedural macro cannot be static.
    command = ["cargo", "rustc", "--locked", "--bin=dogwatch", *cargo_options]
    command += ["--message-format=json-render-diagnostics", "--", "-Ctarget-feature=+crt-static"]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    messages = map(json.loads, done.stdout.splitlines())
    return next(Path(each["executable"]) for each in messages if each.get("executable"))


def add_contents(layer: tarfile.TarFile, binary: Path) -> None:
    """With no times and no owners, so that the same files give the same digest."""
    files = {
        CERTIFICATES.relative_to("/"): CERTIFICATES,
        Path("usr/local/bin/dogwatch"): binary,
        Path("usr/share/doc/dogwatch/LICENSE"): ROOT / "LICENSE",
    }
    for folder in sorted({folder for name in files for folder in name.parents[:-1]}):
        entry = tarfile.TarInfo(str(folder))
        entry.type, entry.mode = tarfile.DIRTYPE, 0o755
        layer.addfile(entry)
    for name, source in files.items():
        with source.open("rb") as content:
            oci.add_file(layer, str(name), content, 0o755 if source == binary else 0o644)


def main() -> None:
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]["version"]
    target = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tag", default=f"localhost/dogwatch:{version}", help="[%(default)s]")
    parser.add_argument(
        "--output",
        type=Path,
        default=target / "image",
        metavar="FOLDER",
        help="gets the archive dogwatch.tar, and its files in root/ [target/image]",
    )
    parser.add_argument("--source", metavar="URL", help="the repository, for the image's label")
    parser.add_argument(
        "cargo", nargs="*", default=["--profile=dist"], help="after -- [--profile=dist]"
    )
    args = parser.parse_args()
    if ":" not in args.tag.rpartition("/")[2]:
        parser.error(f"--tag must be REPOSITORY:TAG, such as {args.tag}:{version}")

    check_machine()
    binary = static_binary(args.cargo)
    labels = {"version": version, "licenses": "Apache-2.0", "source": args.source}
    labels = {f"org.opencontainers.image.{key}": text for key, text in labels.items() if text}
    args.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile() as layer:
        with tarfile.open(fileobj=layer, mode="w") as tar:
            add_contents(tar, binary)
        oci.write(args.output / "dogwatch.tar", args.tag, layer, SETTINGS | {"Labels": labels})
        layer.seek(0)
        unpack = ["tar", "--extract", "--preserve-permissions", "--one-top-level=root"]
        subprocess.run(unpack, cwd=args.output, input=layer.read(), check=True)
    print(f"{args.output / 'dogwatch.tar'} holds {args.tag}")


if __name__ == "__main__":
    main()
