"""Plots nibble's speed-up over the faster of Marlin and Machete against M, with a line for each shape.

Both CSV files have the columns of `nibble bench kernels`. Only 4-bit weights in groups of 128, with zero
points, are plotted.
"""

import argparse
import csv
import itertools
import math
import sys
from html import escape
from pathlib import Path

FORMAT = "w4a16_g128_zp"
WIDTH, HEIGHT = 760, 420
LEFT, RIGHT, TOP, BOTTOM = 50, 560, 56, 370
# Mid-tones, which can be read on white and on black: a page cannot pass its theme to an image.
INK = "#7d8590"
COLOURS = ["#2f81f7", "#e16f24", "#2da44e", "#bf5af2", "#e5484d", "#12a5b0"]
DASHES = ["none", "6 3", "2 3"]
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


def text(x: float, y: float, words: str, anchor: str = "start", size: int = 12) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" font-size="{size}">{escape(words)}</text>'


def stroke(points: list[tuple[float, float]], style: str) -> str:
    coordinates = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{coordinates}" fill="none" {style}/>'


def plot(lines: Lines) -> str:
    """Both axes are logarithmic, so equal ratios are equal distances."""
    sizes = sorted({m for line in lines.values() for m, _ in line})
    speedups = [speedup for line in lines.values() for _, speedup in line]
    low, high = min(*speedups, 1) / 1.05, max(*speedups, 1) * 1.05

    def x(m: int) -> float:
        return LEFT + (RIGHT - LEFT) * math.log(m / sizes[0]) / math.log(max(sizes[-1] / sizes[0], 2))

    def y(speedup: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * math.log(speedup / low) / math.log(high / low)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
        f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" fill="{INK}">',
        text(LEFT, 20, "Speed-up over the faster of Marlin and Machete", size=16),
        text(LEFT, 39, "4-bit weights, groups of 128, zero points"),
        text((LEFT + RIGHT) / 2, BOTTOM + 40, "M (tokens)", "middle"),
        *(text(x(m), BOTTOM + 20, str(m), "middle") for m in sizes),
    ]
    for tick in (tick for tick in SPEEDUPS if low <= tick <= high):
        style = f'stroke="{INK}" stroke-opacity="{1 if tick == 1 else 0.25}"'
        parts.append(stroke([(LEFT, y(tick)), (RIGHT, y(tick))], style))
        parts.append(text(LEFT - 8, y(tick) + 4, f"{tick:g}x", "end"))
    styles = itertools.cycle(itertools.product(DASHES, COLOURS))
    for row, (shape, line) in enumerate(lines.items()):
        dash, colour = next(styles)
        style = f'stroke="{colour}" stroke-width="2" stroke-linejoin="round" stroke-dasharray="{dash}"'
        level = TOP + 10 + 22 * row
        parts.append(stroke([(x(m), y(speedup)) for m, speedup in line], style))
        parts.append(stroke([(RIGHT + 20, level), (RIGHT + 44, level)], style))
        parts.append(text(RIGHT + 52, level + 4, shape))
    return "\n".join([*parts, "</svg>\n"])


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
    arguments.out.write_text(plot(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
