"""Plots nibble's speed over vLLM's, with a bar and both figures for every row of a CSV file.

The file has the columns model, work, vllm and nibble. A work's name ends with its unit, as in those of
`nibble bench suite`. Rows that lack a figure are left out.
"""

import argparse
import csv
import math
import sys
from dataclasses import dataclass
from pathlib import Path

from chart import COLOURS, INK, document, stroke, text

WIDTH, TOP, ROW = 760, 84, 18
NAMES, THEIRS, OURS, LEFT, RIGHT = 10, 300, 364, 390, 700
LONGEST_BAR = 4  # A larger speed-up is cut off, or it would leave the others too short to compare.
FASTER, SLOWER = COLOURS[:2]
TITLES = {
    "flash": "GLM-4.7-Flash, 4 bits",
    "flash-mtp3": "GLM-4.7-Flash with three drafts",
    "quarter": "A quarter of GLM-4.7, 4 and 8 bits",
    "command-a": "Command A, 4 bits",
    "qwen3-30b-fp8": "Qwen3-30B-A3B, FP8",
    "glm-air": "GLM-4.5-Air, 4 bits",
    "llama-8b": "Llama 3.1 8B, 4 bits",
}


@dataclass(frozen=True)
class Row:
    work: str
    theirs: float
    ours: float

    @property
    def speedup(self) -> float:
        return self.ours / self.theirs if self.work.endswith("/s") else self.theirs / self.ours


def read_models(path: Path) -> dict[str, list[Row]]:
    models: dict[str, list[Row]] = {}
    with path.open(newline="", encoding="utf-8-sig") as file:
        for line in csv.DictReader(file):
            if line["vllm"] and line["nibble"]:
                row = Row(line["work"], float(line["vllm"]), float(line["nibble"]))
                if not (0 < row.theirs < math.inf and 0 < row.ours < math.inf):
                    raise ValueError(f"{line['model']}, {row.work}: expected figures above 0")
                models.setdefault(line["model"], []).append(row)
    if not models:
        raise ValueError("no row has both figures")
    return models


def figure(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def across(speedup: float) -> float:
    return LEFT + (RIGHT - LEFT) * min(speedup, LONGEST_BAR) / LONGEST_BAR


def draw_row(row: Row, y: float) -> list[str]:
    end = across(row.speedup)
    outline = [(LEFT, y - 10), (end, y - 10), (end, y + 2), (LEFT, y + 2)]
    if row.speedup > LONGEST_BAR:
        outline.insert(2, (end + 8, y - 4))
    corners = " ".join(f"{x:.1f},{height:.1f}" for x, height in outline)
    return [
        text(NAMES, y, row.work),
        text(THEIRS, y, figure(row.theirs), "end"),
        text(OURS, y, figure(row.ours), "end"),
        f'<polygon points="{corners}" fill="{FASTER if row.speedup >= 1 else SLOWER}"/>',
        text(max(end, across(1)) + (14 if row.speedup > LONGEST_BAR else 6), y, f"{figure(row.speedup)}x"),
    ]


def plot(models: dict[str, list[Row]], subtitle: str) -> str:
    parts = [text(NAMES, 20, "nibble's speed over vLLM's", size=16), text(NAMES, 39, subtitle)]
    parts += [text(THEIRS, TOP - 18, "vLLM", "end"), text(OURS, TOP - 18, "nibble", "end")]
    y = TOP
    for model, rows in models.items():
        parts.append(f'<g font-weight="bold">{text(NAMES, y, TITLES.get(model, model))}</g>')
        for row in rows:
            y += ROW
            parts += draw_row(row, y)
        y += ROW + 10
    bottom = y - ROW
    for level in range(LONGEST_BAR + 1):
        parts.append(text(across(level), TOP - 18, f"{level}x", "middle"))
    parts.append(stroke([(across(1), TOP - 12), (across(1), bottom)], f'stroke="{INK}" stroke-width="1.5"'))
    return document(parts, WIDTH, bottom + 6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="CSV with the columns model, work, vllm and nibble")
    parser.add_argument("out", type=Path, help="the SVG file to write")
    parser.add_argument("--subtitle", default="", help="such as the hardware and vLLM's version")
    arguments = parser.parse_args()
    try:
        models = read_models(arguments.figures)
    except KeyError as column:
        sys.exit(f"{arguments.figures}: no column {column}; expected model, work, vllm and nibble")
    except (OSError, ValueError) as error:
        sys.exit(f"{arguments.figures}: {error}")
    arguments.out.write_text(plot(models, arguments.subtitle), encoding="utf-8")


if __name__ == "__main__":
    main()
