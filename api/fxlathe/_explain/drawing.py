"""Draws a graph from top to bottom as SVG, since Graphviz is a program that pip does not install.

Rows are laid out from the bottom up, each box above the middle of its readers. An edge that skips
rows gets a narrow lane in each, so it never crosses a box.
"""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from fxlathe._explain.table import printable

_BOX_HEIGHT, _ROW_HEIGHT, _GAP = 34, 56, 12
_CHARACTER_WIDTH, _LONGEST_LABEL = 6.8, 28


class Box(NamedTuple):
    title: str
    detail: str
    style: str
    """Its class in the page's style sheet."""
    inputs: tuple[int, ...]
    """The indices of the earlier boxes that it reads."""

    def width(self) -> float:
        return 16 + _CHARACTER_WIDTH * max(len(_short(self.title)), len(_short(self.detail)))

    def svg(self, x: float, top: int) -> str:
        return (
            f'<g class="{self.style}"><rect x="{x - self.width() / 2:.0f}" y="{top}" '
            f'width="{self.width():.0f}" height="{_BOX_HEIGHT}" rx="6"/>'
            f'<text x="{x:.0f}" y="{top + 14}">{escape(_short(self.title))}</text>'
            f'<text class="detail" x="{x:.0f}" y="{top + 28}">{escape(_short(self.detail))}</text>'
            "</g>"
        )


def _short(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"


def _spread(wanted: dict[int, float], widths: dict[int, float]) -> dict[int, float]:
    """Places that do not overlap: the mean of pushing all to the right, and all to the left."""
    order = sorted(wanted, key=wanted.__getitem__)
    gaps = ((widths.get(a, 0) + widths.get(b, 0)) / 2 + _GAP for a, b in itertools.pairwise(order))
    offsets = list(itertools.accumulate(gaps, initial=0.0))
    starts = [wanted[each] - offset for each, offset in zip(order, offsets, strict=True)]
    return {
        each: offsets[at] + (max(starts[: at + 1]) + min(starts[at:])) / 2
        for at, each in enumerate(order)
    }


def _shapes(boxes: Sequence[Box]) -> Iterator[tuple[str, float, int]]:
    """Each shape, with how far it reaches to a side and upwards. The bottom row's top is at 0."""
    rows = [0] * len(boxes)
    for index, box in reversed(list(enumerate(boxes))):
        for source in box.inputs:
            rows[source] = max(rows[source], rows[index] + 1)
    ends: dict[int, list[float]] = {}  # Where each box's edges enter the row below.
    for row in range(max(rows) + 1):
        top, bottom = -row * _ROW_HEIGHT, -row * _ROW_HEIGHT + _BOX_HEIGHT
        widths = {index: box.width() for index, box in enumerate(boxes) if rows[index] == row}
        wanted = {index: statistics.fmean(ends.get(index, [0])) for index in (*ends, *widths)}
        below, ends, bend = ends, {}, (_ROW_HEIGHT - _BOX_HEIGHT) // 2
        for index, x in _spread(wanted, widths).items():
            path = "" if index in widths else f"M{x:.0f} {top}V{bottom}"
            for shift in (end - x for end in below.get(index, ())):
                path += f"M{x:.0f} {bottom}c0 {bend} {shift:.0f} {bend} {shift:.0f} {2 * bend}"
            box = boxes[index].svg(x, top) if index in widths else ""
            yield f'<path d="{path}"/>{box}', abs(x) + widths.get(index, 0) / 2, top
            for source in boxes[index].inputs if index in widths else (index,):
                ends.setdefault(source, []).append(x)


def draw(boxes: Sequence[Box], label: str) -> str:
    """An `<svg>` element. The page's style sheet gives the colours."""
    if not boxes:
        return ""
    shapes, sides, tops = zip(*_shapes(boxes), strict=True)
    side, top = max(sides) + _GAP, min(tops) - _GAP
    return (
        f'<svg role="img" aria-label="{escape(label)}" width="{2 * side:.0f}" '
        f'viewBox="{-side:.0f} {top} {2 * side:.0f} {_BOX_HEIGHT + _GAP - top}">'
        f"{''.join(shapes)}</svg>"
    )
