"""Fails if imports in src/ run in a circle or against the layers, or if the protocol can do I/O."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Module = tuple[str, ...]

# The library's modules, lowest first. Each may import only from earlier rows.
LAYERS = [
    {"protocol", "objects", "error"},
    {"runtime", "settings"},
    {"observe"},
    {"client"},
    {"feed"},
    {"lease"},
    {"gate"},
    {"ring"},
    {"controller", "wrap"},
    {"membership", "inspect"},
    {"testbed"},
]
IMPURE = re.compile(
    r"\b(tokio|kube|hyper|tracing|rustix|std::(fs|net|io|process)|Instant|SystemTime)\b|::now\(\)"
)
PATH = re.compile(r"\b(?:crate|super|self)(?:::\w+)+")
USE = re.compile(r"^\s*(?:pub(?:\([^)]*\))? )?use ([^;]+);", re.MULTILINE)


def code_of(file: Path) -> str:
    """Without comments, and without the tests at its end."""
    return re.sub(r"//.*", "", re.split(r"#\[cfg\(test\)\]\nmod \w+ \{", file.read_text())[0])


def expand(tree: str) -> Iterator[str]:
    """The paths in a `use` tree such as `a::{b, c::d}`."""
    group = re.search(r"([\w:]*)\{([^{}]*)\}", tree)
    if group is None:
        yield from (path.strip().removesuffix("::self") for path in tree.split(",") if path.strip())
        return
    paths = ",".join(group[1] + item.strip() for item in group[2].split(",") if item.strip())
    yield from expand(tree[: group.start()] + paths + tree[group.end() :])


def used_in(code: str) -> list[str]:
    return [path for tree in USE.findall(code) for path in expand(tree)]


class Crate:
    def __init__(self, root: Path, files: list[Path]) -> None:
        def module(file: Path) -> Module:
            parts = file.relative_to(root).with_suffix("").parts
            return parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts

        files = [file for file in files if file.stem not in ("fixtures", "tests")]
        self.code = {module(file): code_of(file) for file in files}
        self.reexports: dict[Module, Module] = {}
        for name, code in self.code.items():
            for path in used_in(code):
                self.reexports[(*name, re.split(r"::| as ", path)[-1])] = self.absolute(name, path)

    def absolute(self, module: Module, path: str) -> Module:
        first, *rest = path.split(" as ")[0].split("::")
        if first == "super":
            return self.absolute(
                module[:-1], "::".join(rest if rest[0] == "super" else ["self", *rest])
            )
        if first in ("crate", "self"):
            return (*(module if first == "self" else ()), *rest)
        return (*module, first, *rest) if (*module, first) in self.code else ()

    def owner(self, path: Module) -> Module:
        """The module that defines what `path` names."""
        module = max(
            (path[:end] for end in range(len(path) + 1) if path[:end] in self.code), key=len
        )
        target = self.reexports.get(path[: len(module) + 1]) if path != module else None
        return self.owner(target) if target else module

    def imports(self) -> Iterator[tuple[Module, Module]]:
        for module, code in self.code.items():
            for path in used_in(code) + PATH.findall(USE.sub("", code)):
                if target := self.absolute(module, path):
                    yield module, self.owner(target)


def circles(crate: Crate) -> Iterator[str]:
    """Among the files and folders that share a folder. Each may use its folder's own `mod.rs`."""
    folders: dict[Module, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for source, target in crate.imports():
        for depth, (one, other) in enumerate(zip(source, target, strict=False)):
            if one != other:
                folders[source[:depth]][one].add(other)
                break
    for folder, graph in folders.items():
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            circle = " -> ".join(reversed(error.args[1]))
            yield f"a circle in {'::'.join(('crate', *folder))}: {circle}"


def breaches(library: Crate) -> Iterator[str]:
    height = {name: row for row, names in enumerate(LAYERS) for name in names}
    for name in {module[0] for module in library.code if module} - height.keys():
        yield f"{name} is in no layer"
    for source, target in set(library.imports()):
        crosses = source and target and source[0] != target[0]
        if crosses and height.get(source[0], len(LAYERS)) <= height.get(target[0], -1):
            yield f"{'::'.join(source)} imports {'::'.join(target)}, which is not below it"
    for module, code in library.code.items():
        if module[:1] == ("protocol",) and (found := IMPURE.search(code)):
            yield f"{'::'.join(module)} must be pure, but has {found[0]}"


def main(src: Path) -> int:
    binary_root = src / "bin/dogwatch"
    binary = Crate(binary_root, sorted(binary_root.rglob("*.rs")))
    library = Crate(
        src, [file for file in sorted(src.rglob("*.rs")) if binary_root not in file.parents]
    )
    problems = sorted({*circles(library), *circles(binary), *breaches(library)})
    for problem in problems:
        print(problem, file=sys.stderr)
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main(Path(__file__).parent.parent / "src"))
