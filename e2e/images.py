"""python3 images.py FOLDER [--fault-proxy BINARY]

Packs the images that the suite needs beside dogwatch's, from programs on this machine, with no
registry and no container engine. It needs image/ on PYTHONPATH.
"""

import argparse
import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import oci

NOBODY = "65532:65532"
JOVYAN = 1000
# The loader's index of libraries, and the loader itself, which some programs need although `ldd`
# calls them static.
LOADER = [Path("/etc/ld.so.cache"), *Path("/").glob("lib*/ld-linux-*.so.*")]
SLEEP = ["/bin/sh", "-c", "trap exit TERM; sleep 2147483647 & wait"]


class Layer:
    def __init__(self, tar: tarfile.TarFile) -> None:
        self._tar = tar
        self._copied: set[Path] = set()

    def copy(self, source: Path, target: str | Path) -> None:
        self._tar.add(source.resolve(), str(target), filter=owned_by_root)
        self._copied.add(Path(target))

    def write(self, target: str, content: str) -> None:
        oci.add_file(self._tar, target.lstrip("/"), io.BytesIO(content.encode()))

    def link(self, target: str | Path, points_to: str | Path) -> None:
        entry = tarfile.TarInfo(str(target).lstrip("/"))
        entry.type, entry.linkname = tarfile.SYMTYPE, str(points_to)
        self._tar.addfile(entry)

    def folder(self, target: str, owner: int, mode: int = 0o755) -> None:
        entry = tarfile.TarInfo(target.lstrip("/"))
        entry.type, entry.uid, entry.mode = tarfile.DIRTYPE, owner, mode
        self._tar.addfile(entry)

    def program(self, source: Path, target: str | Path) -> None:
        self.copy(source, target)
        self.libraries_of([source])

    def libraries_of(self, files: list[Path]) -> None:
        """Each library keeps the path that it has here, wherever this system puts them."""
        listing = subprocess.run(["ldd", *files], capture_output=True, text=True).stdout
        needed = {Path(os.path.normpath(each)) for each in re.findall(r"\s(/\S+) \(0x", listing)}
        for library in sorted(needed | {each for each in LOADER if each.exists()}):
            if self._copied.isdisjoint([library, *library.parents]):
                self.copy(library, library)

    def environment_of(self, program: str, target: str) -> None:
        """The virtual environment that `program` comes from, and the Python under it."""
        environment = on_path(program).resolve().parent.parent
        if not (environment / "pyvenv.cfg").exists():
            sys.exit(f"{program} must be in a virtual environment of its own; see e2e/README.md")
        python = (environment / "bin/python").resolve()
        stdlib = python.parent.parent / "lib" / python.name
        self.program(python, python)
        self.copy(stdlib, stdlib)
        for part in ("etc", "lib", "pyvenv.cfg"):
            if (environment / part).exists():
                self.copy(environment / part, f"{target}/{part}")
        self.link(f"{target}/bin/python", python)
        # A wheel's own libraries have been copied with it.
        self._copied.add(environment)
        self.libraries_of([*stdlib.rglob("*.so"), *environment.glob("lib/**/*.so")])

    def shell(self) -> None:
        self.program(on_path("busybox"), "/bin/busybox")
        for applet in ("du", "httpd", "nc", "sh", "sleep", "timeout", "wget"):
            self.link(f"/bin/{applet}", "busybox")


def owned_by_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = 0
    entry.mode |= 0o555 if entry.mode & 0o100 else 0o444
    entry.mtime = int(entry.mtime)  # kept, or Python would distrust its compiled files
    return entry


def on_path(name: str) -> Path:
    # Debian puts nft in a folder that only root has on PATH.
    folders = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])
    return Path(
        shutil.which(name, path=folders) or sys.exit(f"{name} is not on PATH; see e2e/README.md")
    )


@contextmanager
def image(folder: Path, name: str, entrypoint: list[str], user: str = NOBODY) -> Iterator[Layer]:
    with tempfile.TemporaryFile(dir=folder) as layer:
        with tarfile.open(fileobj=layer, mode="w") as tar:
            yield Layer(tar)
        settings = {"Entrypoint": entrypoint, "User": user, "Env": ["PATH=/bin:/usr/local/bin"]}
        oci.write(folder / f"{name}.tar", f"localhost/{name}:e2e", layer, settings)


def jupyter(folder: Path) -> None:
    entrypoint = ["/opt/jupyter/bin/python", "-m", "jupyter_server"]
    with image(folder, "jupyter", entrypoint, f"{JOVYAN}:100") as layer:
        layer.shell()  # for du, which measures the workspace
        layer.environment_of("jupyter-server", "/opt/jupyter")
        layer.write("/etc/passwd", f"jovyan:x:{JOVYAN}:100::/home/jovyan:/bin/sh\n")
        layer.folder("/home/jovyan", JOVYAN)
        layer.folder("/tmp", 0, 0o1777)


def kopf(folder: Path) -> None:
    """With no client library, which is the kopf that is hardest to redirect."""
    with image(folder, "kopf", SLEEP) as layer:
        layer.shell()
        layer.environment_of("old-kopf", "/opt/kopf")
        layer.program(on_path("kubectl"), "/bin/kubectl")
        layer.write("/etc/passwd", f"operator:x:{NOBODY}::/:/bin/sh\n")


def proxy(folder: Path, name: str) -> None:
    with image(folder, name, [f"/bin/{name}"]) as layer:
        layer.program(on_path(name), f"/bin/{name}")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fault-proxy", type=Path)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)

    jupyter(args.folder)
    kopf(args.folder)
    proxy(args.folder, "oauth2-proxy")
    proxy(args.folder, "traefik")
    with image(args.folder, "pause", SLEEP) as layer:
        layer.shell()
    with image(args.folder, "tools", SLEEP) as layer:
        layer.shell()
        layer.program(on_path("nft"), "/bin/nft")
        if args.fault_proxy:
            layer.program(args.fault_proxy, "/bin/fault-proxy")


if __name__ == "__main__":
    main()
