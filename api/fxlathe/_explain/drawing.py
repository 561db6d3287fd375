"""Draws steps from top to bottom as SVG. An edge that skips rows gets a narrow lane in each."""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence
from html import escape

from fxlathe._explain.facts import Step
from fxlathe._explain.table import printable

_BOX_HEIGHT, _ROW_HEIGHT, _GAP, _MARGIN = 34, 52, 12, 8
_CHARACTER_WIDTH, _LONGEST_LABEL = 6.8, 28
_SWEEPS = 8


@dataclasses.dataclass(eq=False)
class _Cell:
    """A box, or with no step the place where an edge crosses a row."""

    row: int
    step: Step | None = None
    x: float = 0.0
    above: list["_Cell"] = dataclasses.field(default_factory=list)
    below: list["_Cell"] = dataclasses.field(default_factory=list)

    @property
    def width(self) -> float:
        if self.step is None:
            return 0.0
        return 16 + _CHARACTER_WIDTH * max(len(_short(self.step.op)), len(_short(self.step.detail)))


def _short(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"


def _rows_of(steps: Sequence[Step]) -> list[int]:
    """Each step as late as its readers allow, so that inputs stand beside their use."""
    rows: list[int] = []
    readers: list[list[int]] = [[] for _ in steps]
    for index, step in enumerate(steps):
        rows.append(max((rows[source] + 1 for source in step.inputs), default=0))
        for source in step.inputs:
            readers[source].append(index)
    for index in reversed(range(len(steps))):
        if readers[index] and not steps[index].inputs:
            rows[index] = min(rows[reader] for reader in readers[index]) - 1
    return rows


def _grid(steps: Sequence[Step]) -> list[list[_Cell]]:
    boxes = [_Cell(row, step) for row, step in zip(_rows_of(steps), steps, strict=True)]
    grid: list[list[_Cell]] = [[] for _ in range(1 + max(box.row for box in boxes))]
    lanes: dict[tuple[int, int], _Cell] = {}  # Edges from one step share theirs.
    for box, step in zip(boxes, steps, strict=True):
        grid[box.row].append(box)
        for source in step.inputs:
            path = [boxes[source]]
            for row in range(path[0].row + 1, box.row):
                if (source, row) not in lanes:
                    lanes[source, row] = _Cell(row)
                    grid[row].append(lanes[source, row])
                path.append(lanes[source, row])
            for upper, lower in itertools.pairwise([*path, box]):
                if lower not in upper.below:
                    upper.below.append(lower)
                    lower.above.append(upper)
    return grid


def _spread(row: list[_Cell]) -> None:
    """Pushes the cells of a row apart, moving them as little as it can (pooled violators)."""
    row.sort(key=lambda cell: cell.x)
    gaps = ((left.width + right.width) / 2 + _GAP for left, right in itertools.pairwise(row))
    offsets = list(itertools.accumulate(gaps, initial=0.0))
    pools: list[list[float]] = []
    for cell, offset in zip(row, offsets, strict=False):
        pools.append([cell.x - offset])
        while len(pools) > 1 and statistics.fmean(pools[-2]) > statistics.fmean(pools[-1]):
            pools[-2:] = [pools[-2] + pools[-1]]
    starts = (statistics.fmean(pool) for pool in pools for _ in pool)
    for cell, offset, start in zip(row, offsets, starts, strict=False):
        cell.x = start + offset


def _place(grid: list[list[_Cell]]) -> None:
    """Moves each cell toward its neighbours, sweeping down and up."""
    for sweep in range(2 * _SWEEPS):
        for row in grid[::-1] if sweep % 2 else grid:
            for cell in row:
                near = cell.below if sweep % 2 else cell.above
                near = cell.above + cell.below if sweep >= _SWEEPS else near
                cell.x = statistics.fmean([each.x for each in near] or [cell.x])
            _spread(row)


def _edges(cell: _Cell) -> str:
    top = _MARGIN + cell.row * _ROW_HEIGHT
    start, end = top + _BOX_HEIGHT, top + _ROW_HEIGHT
    middle = (start + end) / 2
    through = "" if cell.step else f"M{cell.x:.0f} {top}V{start}"
    return through + "".join(
        f"M{cell.x:.0f} {start}C{cell.x:.0f} {middle} {to.x:.0f} {middle} {to.x:.0f} {end}"
        for to in cell.below
    )


def _box(cell: _Cell, step: Step) -> str:
    top, left = _MARGIN + cell.row * _ROW_HEIGHT, cell.x - cell.width / 2
    kind = "ours" if step.ours else "op" if step.inputs else "input"
    return (
        f'<g class="{kind}"><rect x="{left:.0f}" y="{top}" width="{cell.width:.0f}" '
        f'height="{_BOX_HEIGHT}" rx="6"/>'
        f'<text x="{cell.x:.0f}" y="{top + 14}">{escape(_short(step.op))}</text>'
        f'<text class="detail" x="{cell.x:.0f}" y="{top + 28}">{escape(_short(step.detail))}</text>'
        "</g>"
    )


def draw(steps: Sequence[Step], label: str) -> str:
    """An `<svg>` element. The page's style sheet gives the colours."""
    if not steps:
        return ""
    grid = _grid(steps)
    _place(grid)
    cells = [cell for row in grid for cell in row]
    left = min(cell.x - cell.width / 2 for cell in cells) - _MARGIN
    width = max(cell.x + cell.width / 2 for cell in cells) + _MARGIN - left
    height = 2 * _MARGIN + (len(grid) - 1) * _ROW_HEIGHT + _BOX_HEIGHT
    boxes = "".join(_box(cell, cell.step) for cell in cells if cell.step)
    return (
        f'<svg role="img" aria-label="{escape(label)}" width="{width:.0f}" '
        f'viewBox="{left:.0f} 0 {width:.0f} {height}">'
        f'<path d="{"".join(map(_edges, cells))}"/>{boxes}</svg>'
    )
