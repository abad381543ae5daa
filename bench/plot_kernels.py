"""Plots nibble's speed-up over the faster of Marlin and Machete against M, with a line for each shape.

Both CSV files have the columns of `nibble bench kernels`. Only 4-bit weights in groups of 128, with zero
points, are plotted.
"""

import argparse
import csv
import math
import sys
from pathlib import Path

from chart import chart

FORMAT = "w4a16_g128_zp"
SPEEDUPS = [0.125, 0.25, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 8, 16]

Times = dict[tuple[str, int], float]  # Microseconds by shape and M.
Lines = dict[str, list[tuple[int, float]]]  # M and speed-up by shape.


def read_fastest(path: Path, peers: list[str]) -> Times:
    times: Times = {}
    with path.open(newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            if row["op"] == "gemm" and row["format"] == FORMAT and row["peer"] in peers:
                point, time = (row["shape"], int(row["M"])), float(row["microseconds"])
                if not 0 < time < math.inf:
                    raise ValueError(f"{row['shape']} at M = {row['M']} has the time {time}")
                times[point] = min(time, times.get(point, math.inf))
    if not times:
        raise ValueError(f"no {FORMAT} rows of {' or '.join(peers)}")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ours", type=Path, help="CSV with rows of nibble")
    parser.add_argument("peers", type=Path, help="CSV with rows of marlin and machete")
    parser.add_argument("out", type=Path, help="the SVG file to write")
    arguments = parser.parse_args()

    def read(path: Path, *peers: str) -> Times:
        try:
            return read_fastest(path, list(peers))
        except KeyError as column:
            sys.exit(f"{path}: no column {column}; expected those of `nibble bench kernels`")
        except (OSError, TypeError, ValueError) as error:
            sys.exit(f"{path}: {error}")

    ours, theirs = read(arguments.ours, "nibble"), read(arguments.peers, "marlin", "machete")
    lines: Lines = {}
    # Backwards, so that Command A's shapes come last and are the dashed ones.
    for shape, m in sorted(ours.keys() & theirs.keys(), reverse=True):
        lines.setdefault(shape, []).append((m, theirs[shape, m] / ours[shape, m]))
    if not lines:
        sys.exit(f"{arguments.ours} and {arguments.peers} have no shape and M in common")
    titles = "Speed-up over the faster of Marlin and Machete", "4-bit weights, groups of 128, zero points"
    levels = {speedup: f"{speedup:g}x" for speedup in SPEEDUPS}
    arguments.out.write_text(chart(lines, *titles, "M (tokens)", levels), encoding="utf-8")


if __name__ == "__main__":
    main()
