"""Draws speed against memory from the benchmark's JSON, as SVG on standard output."""

import argparse
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

SPEED_TABLE = "Warm replay, ns an event"
MEMORY_TABLE = "Peak reserved over peak live"
COLUMN = "geometric mean"

WIDTH, HEIGHT = 760, 460
LEFT, RIGHT, TOP, BOTTOM = 70, 620, 50, 400
LINE_HEIGHT = 15
QUARRY_COLOUR, PEER_COLOUR = "#c2410c", "#475569"


@dataclass(frozen=True)
class Point:
    name: str
    memory: float
    nanoseconds: float
    colour: str


def points_of(report: dict[str, Any]) -> Iterator[Point]:
    for name, speeds in report["tables"].get(SPEED_TABLE, {}).items():
        if COLUMN in speeds:
            memory = report["tables"][MEMORY_TABLE][name][COLUMN]
            if name in report["peers"]:
                yield Point(name, memory, speeds[COLUMN], PEER_COLOUR)
            else:
                yield Point(f"Quarry {name}", memory, speeds[COLUMN], QUARRY_COLOUR)


def text(x: float, y: float, content: str, attributes: str = 'text-anchor="middle"') -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(content)}</text>'


def grid_line(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<path d="M{x1:.0f} {y1:.0f}L{x2:.0f} {y2:.0f}" stroke="#e2e8f0"/>'


def draw(points: list[Point], device: str) -> Iterator[str]:
    quarters = max(1, math.ceil((max(point.memory for point in points) - 1) * 4))
    times = [point.nanoseconds for point in points]
    ticks = [digit * 10**power for power in range(9) for digit in (1, 2, 5)]
    least = max(tick for tick in ticks if tick < min(times))
    most = min(tick for tick in ticks if tick > max(times))

    def x_of(memory: float) -> float:
        return LEFT + (RIGHT - LEFT) * (memory - 1) * 4 / quarters

    def y_of(nanoseconds: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * math.log(nanoseconds / least, most / least)

    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" '
        'font-family="sans-serif" font-size="13" fill="#0f172a">'
    )
    yield f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>'
    yield text(LEFT, 28, f"Replaying real programs on {device}", 'font-size="16"')
    for memory in (1 + quarter / 4 for quarter in range(quarters + 1)):
        yield grid_line(x_of(memory), TOP, x_of(memory), BOTTOM)
        yield text(x_of(memory), BOTTOM + 20, f"{memory:g}")
    for tick in (tick for tick in ticks if least <= tick <= most):
        yield grid_line(LEFT, y_of(tick), RIGHT, y_of(tick))
        yield text(LEFT - 8, y_of(tick) + 4, f"{tick:,}", 'text-anchor="end"')
    yield text((LEFT + RIGHT) / 2, BOTTOM + 45, "peak reserved over peak live (less is better)")
    rotated = 'text-anchor="middle" transform="rotate(-90)"'
    yield text(-(TOP + BOTTOM) / 2, 18, "ns an event, warm (less is better)", rotated)

    labels: list[tuple[float, float]] = []
    for point in sorted(points, key=lambda point: -point.nanoseconds):
        x, y = x_of(point.memory), y_of(point.nanoseconds)
        # A label moves down until it is clear of those above it.
        label_y = max([y, *(ly + LINE_HEIGHT for lx, ly in labels if abs(lx - x) < 150)])
        labels.append((x, label_y))
        yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="5" fill="{point.colour}"/>'
        yield text(x + 10, label_y + 4, point.name, f'fill="{point.colour}"')
    yield "</svg>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the file that tools/bench --json wrote")
    report = json.loads(parser.parse_args().results.read_text())
    points = list(points_of(report))
    if not points:
        parser.error("the results hold no complete replay")
    print("\n".join(draw(points, report["device"])))


if __name__ == "__main__":
    main()
