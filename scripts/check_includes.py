"""Fails if a file of src/ includes a layer above or beside its own.

    python scripts/check_includes.py [ROOT]

The layers are the table of folders in docs/dev/architecture.md, so that the page cannot drift from the code.
"""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

PAGE = "docs/dev/architecture.md"
ROW = re.compile(r"\| `([\w/]+)` \|[^|]*\|([^|]*)\|")
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)')

Layers = dict[str, set[str]]


def read_layers(page: str) -> Layers:
    """For each folder, all that it may include: itself, what it builds on, and what those may."""
    table = page.partition("| Builds on |")[2].partition("\n\n")[0]
    direct = {folder: set(re.findall(r"`(.+?)`", below)) for folder, below in ROW.findall(table)}
    layers: Layers = {}
    for folder in graphlib.TopologicalSorter(direct).static_order():
        layers[folder] = {folder}.union(*(layers[below] for below in direct[folder]))
    return layers


def layer_of(path: Path, layers: Layers) -> str | None:
    if path == Path("main.c"):
        return "cli"
    return next((str(folder) for folder in path.parents if str(folder) in layers), None)


def faults(source: Path, layers: Layers) -> Iterator[str]:
    for file in sorted(path for path in source.rglob("*") if re.fullmatch(r"\.(c|cc|cu|cuh|h)", path.suffix)):
        name = file.relative_to(source)
        own = layer_of(name, layers)
        if not own:
            yield f"src/{name}: its folder has no row in {PAGE}"
            continue
        for number, line in enumerate(file.read_text().splitlines(), 1):
            match = INCLUDE.match(line)
            places = [(folder / match[1]).resolve() for folder in (file.parent, source)] if match else []
            header = next((place for place in places if place.is_file()), None)
            if not header:
                continue
            other = layer_of(header.relative_to(source), layers) if header.is_relative_to(source) else None
            if other not in layers[own]:
                yield f"src/{name}:{number}: {own} may not include {other or header}; see {PAGE}"


def main() -> None:
    root = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parent.parent).resolve()
    try:
        layers = read_layers((root / PAGE).read_text())
    except graphlib.CycleError as cycle:
        sys.exit(f"{PAGE}: the layers form a cycle: {', '.join(cycle.args[1])}")
    except KeyError as folder:
        sys.exit(f"{PAGE}: a layer builds on {folder}, which has no row")
    sys.exit("\n".join(faults(root / "src", layers)) or None)


if __name__ == "__main__":
    main()
