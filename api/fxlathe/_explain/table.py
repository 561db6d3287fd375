"""The rows of the layer table, with repeated layers grouped, for the terminal and the page."""

import dataclasses
import itertools
from collections.abc import Sequence

from fxlathe._explain.facts import Layer

HEADINGS = (
    "layer",
    "count",
    "matched",
    "shape",
    "format",
    "bits",
    "rotation",
    "sharding",
    "fused",
    "kernel",
)
NUMERIC = ("count", "bits")


@dataclasses.dataclass(frozen=True)
class Row:
    cells: tuple[str, ...]
    reason: str | None
    on_kernels: bool


def _ranges(numbers: Sequence[str]) -> str:
    """`{0-2,5}` for 0, 1, 2 and 5."""
    values = sorted({int(number) for number in numbers})
    if len(values) == 1:
        return numbers[0]
    runs = (list(run) for _, run in itertools.groupby(enumerate(values), lambda p: p[1] - p[0]))
    spans = (f"{run[0][1]}-{run[-1][1]}" if len(run) > 1 else str(run[0][1]) for run in runs)
    return "{" + ",".join(spans) + "}"


def _cells(layers: Sequence[Layer]) -> tuple[str, ...]:
    first = layers[0]
    columns = zip(*(layer.name.split(".") for layer in layers), strict=True)
    name = ".".join(_ranges(parts) if parts[0].isdecimal() else parts[0] for parts in columns)
    cells = (
        name,
        str(len(layers)),
        first.kind + (f", {first.pieces} pieces" if first.pieces > 1 else ""),
        "x".join(map(str, first.shape or ())),
        first.format,
        None if first.bits is None else f"{first.bits:.2f}",
        first.rotation,
        first.sharding,
        ", ".join(first.fused),
        first.kernel,
    )
    return tuple(cell or "-" for cell in cells)


def grouped_rows(layers: Sequence[Layer]) -> list[Row]:
    """One row for the layers that differ only in the numbers in their names."""
    groups: dict[object, list[Layer]] = {}
    for layer in layers:
        pattern = tuple(None if part.isdecimal() else part for part in layer.name.split("."))
        groups.setdefault((pattern, dataclasses.replace(layer, name="")), []).append(layer)
    return [Row(_cells(group), group[0].reason, group[0].on_kernels) for group in groups.values()]


def printable(text: str) -> str:
    """A model's names must not move a terminal's cursor, or start a line of their own."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def as_text(rows: Sequence[Row]) -> list[str]:
    """The table's lines. Each reason stands under its row."""
    table = [HEADINGS, *(tuple(map(printable, row.cells)) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = []
    for cells, reason in zip(table, (None, *(row.reason for row in rows)), strict=True):
        padded = (
            cell.rjust(width) if heading in NUMERIC else cell.ljust(width)
            for heading, cell, width in zip(HEADINGS, cells, widths, strict=True)
        )
        lines.append("  ".join(padded).rstrip())
        if reason:
            lines.append(f"    {printable(reason)}")
    return lines
