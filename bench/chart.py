"""The parts of our SVG plots, and line charts made of them."""

import itertools
import math
from collections.abc import Mapping, Sequence
from html import escape

WIDTH, HEIGHT = 760, 420
LEFT, RIGHT, TOP, BOTTOM = 50, 560, 56, 370
# Mid-tones, which can be read on white and on black: a page cannot pass its theme to an image.
INK = "#7d8590"
COLOURS = ["#2f81f7", "#e16f24", "#2da44e", "#bf5af2", "#e5484d", "#12a5b0"]
DASHES = ["none", "6 3", "2 3"]

Lines = Mapping[str, Sequence[tuple[int, float]]]


def text(x: float, y: float, words: str, anchor: str = "start", size: int = 12) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" font-size="{size}">{escape(words)}</text>'


def stroke(points: list[tuple[float, float]], style: str) -> str:
    coordinates = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{coordinates}" fill="none" {style}/>'


def document(parts: list[str], width: int, height: int) -> str:
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" fill="{INK}">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


def chart(lines: Lines, title: str, subtitle: str, x_name: str, levels: Mapping[float, str]) -> str:
    """Both axes are logarithmic, so equal ratios are equal distances.

    `levels` labels the horizontal rules. Those beyond the data are left out, and that at 1 is stressed.
    """
    xs = sorted({x for line in lines.values() for x, _ in line})
    ys = [y for line in lines.values() for _, y in line]
    low, high = min(ys) / 1.1, max(ys) * 1.1

    def across(x: int) -> float:
        return LEFT + (RIGHT - LEFT) * math.log(x / xs[0]) / math.log(max(xs[-1] / xs[0], 2))

    def up(y: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * math.log(y / low) / math.log(high / low)

    parts = [
        text(LEFT, 20, title, size=16),
        text(LEFT, 39, subtitle),
        text((LEFT + RIGHT) / 2, BOTTOM + 40, x_name, "middle"),
        *(text(across(x), BOTTOM + 20, str(x), "middle") for x in xs),
    ]
    for level in (level for level in levels if low <= level <= high):
        style = f'stroke="{INK}" stroke-opacity="{1 if level == 1 else 0.25}"'
        parts.append(stroke([(LEFT, up(level)), (RIGHT, up(level))], style))
        parts.append(text(LEFT - 8, up(level) + 4, levels[level], "end"))
    styles = itertools.cycle(itertools.product(DASHES, COLOURS))
    for row, (name, line) in enumerate(lines.items()):
        dash, colour = next(styles)
        style = f'stroke="{colour}" stroke-width="2" stroke-linejoin="round" stroke-dasharray="{dash}"'
        height = TOP + 10 + 22 * row
        parts.append(stroke([(across(x), up(y)) for x, y in line], style))
        parts.append(stroke([(RIGHT + 20, height), (RIGHT + 44, height)], style))
        parts.append(text(RIGHT + 52, height + 4, name))
    return document(parts, WIDTH, HEIGHT)
