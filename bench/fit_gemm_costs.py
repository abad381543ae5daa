"""Fits the constants of src/backend/cuda/plan/gemm_cost.c to a sweep, and tells what its choices lose.

    nibble bench kernels --sweep --csv sweep.csv
    python bench/fit_gemm_costs.py sweep.csv

The sweep gives each tiling's time beside the work that the cost model counts for it. This minimizes the
squared relative error of the model's formula, by Gauss-Newton steps on the logarithms of its constants.
"""

import argparse
import csv
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

OVERHEADS = ["launch", "tile", "tile_results", "fix_up", "partial", "partial_results"]
TERMS = ["col_blocks", "tiles", "partials", "results", "reading"]
DAMPING = 0.05

Row = dict[str, str]
Vector = Any


def tile_of(row: Row) -> tuple[int, int, int]:
    """Tokens, rows and bits."""
    tokens, rows = re.findall(r"_(\d+)x(\d+)_", row["peer"])[0]
    return int(tokens), int(rows), int(row["bits"])


def least_squares(errors: Callable[[Vector], Vector], count: int) -> Vector:
    logs = np.log(np.full(count, 0.3))
    for _ in range(200):
        now = errors(np.exp(logs))
        slopes = np.stack([(errors(np.exp(logs + 1e-5 * unit)) - now) / 1e-5 for unit in np.eye(count)], 1)
        step = np.linalg.solve(slopes.T @ slopes + DAMPING * np.eye(count), -slopes.T @ now)
        logs += np.clip(step, -0.5, 0.5)
    return np.exp(logs)


def fit(kernel: str, rows: list[Row]) -> None:
    tiles = sorted({tile_of(row) for row in rows})
    own_tile = np.array([tiles.index(tile_of(row)) for row in rows])
    col_blocks, own_tiles, partials, results, reading = (
        np.array([float(row[t]) for row in rows]) for t in TERMS
    )
    times = np.array([float(row["microseconds"]) for row in rows])

    def errors(constants: Vector) -> Vector:
        launch, tile, tile_results, fix_up, partial, partial_results = constants[: len(OVERHEADS)]
        arithmetic = col_blocks * constants[len(OVERHEADS) :][own_tile] + own_tiles * (
            tile + tile_results * results
        )
        overlapped = (arithmetic**4 + reading**4) ** 0.25
        fixing = (partials > 0) * fix_up + partials * (partial + partial_results * results)
        return np.log((launch + overlapped + fixing) / times)

    constants = least_squares(errors, len(OVERHEADS) + len(tiles))
    print(f"{kernel}: {len(rows)} times, with an RMS error of {np.std(errors(constants)):.1%}")
    print(
        "  " + ", ".join(f".{name} = {value:.3f}F" for name, value in zip(OVERHEADS, constants, strict=False))
    )
    for (tokens, tile_rows, bits), cost in zip(tiles, constants[len(OVERHEADS) :], strict=True):
        print(f"  {tokens:3} x {tile_rows:3}, {bits:2} bits: {cost:.3f}")


def report_choices(rows: list[Row]) -> None:
    cases: dict[str, dict[str, float]] = defaultdict(dict)
    for row in rows:
        cases[f"{row['shape']},{row['M']},{row['format']}"][row["peer"]] = float(row["microseconds"])
    losses = sorted((times["nibble"] / min(times.values()), name) for name, times in cases.items())
    mean = np.exp(np.mean(np.log([loss for loss, _ in losses])))
    print(f"This build's choices take {mean:.3f} times as long as the best, on average. The worst:")
    for loss, name in reversed(losses[-8:]):
        print(f"  {name}: {loss:.2f} times {min(cases[name], key=cases[name].__getitem__)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sweep")
    with open(parser.parse_args().sweep, newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["microseconds"] != "nan"]
    for kernel in "mma", "wgmma":
        own = [row for row in rows if row["bits"] and row["peer"].startswith(kernel)]
        if own:
            fit(kernel, own)
    report_choices(rows)


if __name__ == "__main__":
    main()
