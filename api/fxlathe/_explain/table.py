"""The layer table, with repeated layers grouped, for the terminal and the page."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fxlathe._explain.layers import Layer

NUMERIC = ("count", "bits")


class Row(NamedTuple):
    cells: dict[str, str]
    """By their headings."""
    reason: str | None = None


def printable(text: str) -> str:
    """A model's names must not move a terminal's cursor, or start a line of their own."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _ranges(parts: Sequence[str]) -> str:
    """`{0-2,5}` for 0, 1, 2 and 5."""
    if len(set(parts)) == 1:
        return parts[0]
    values = enumerate(sorted(set(map(int, parts))))
    runs = (list(run) for _, run in itertools.groupby(values, lambda pair: pair[1] - pair[0]))
    spans = (f"{run[0][1]}-{run[-1][1]}" if len(run) > 1 else str(run[0][1]) for run in runs)
    return "{" + ",".join(spans) + "}"


def grouped(named: Sequence[tuple[str, Any]]) -> list[tuple[str, int, Any]]:
    """One name, a count and the facts, for equal facts whose names differ only in numbers."""
    groups: dict[tuple[Any, ...], list[list[str]]] = {}
    for name, facts in named:
        pattern = tuple(None if part.isdecimal() else part for part in name.split("."))
        groups.setdefault((pattern, facts), []).append(name.split("."))
    return [
        (".".join(map(_ranges, zip(*names, strict=True))), len(names), facts)
        for (_, facts), names in groups.items()
    ]


def _row(layer: Layer, count: int) -> Row:
    cells = {
        "layer": layer.name,
        "count": str(count),
        "matched": layer.kind + (f", {layer.pieces} pieces" if layer.pieces > 1 else ""),
        "shape": "x".join(map(str, layer.shape or ())),
        "format": layer.format,
        "bits": None if layer.bits is None else f"{layer.bits:.2f}",
        "rotation": layer.rotation,
        "sharding": layer.sharding,
        "fused": ", ".join(layer.fused),
        "kernel": layer.kernel,
    }
    return Row({heading: printable(cell or "-") for heading, cell in cells.items()}, layer.reason)


def rows_of(layers: Sequence[Layer]) -> list[Row]:
    """The headings, and then the layers."""
    headings = Row({heading: heading for heading in _row(Layer(""), 0).cells})
    groups = grouped([(layer.name, dataclasses.astuple(layer)[1:]) for layer in layers])
    return [headings, *(_row(Layer(name, *facts), count) for name, count, facts in groups)]


def as_text(rows: Sequence[Row]) -> Iterator[str]:
    """The table's lines. Each reason stands under its row."""
    widths = {heading: max(len(row.cells[heading]) for row in rows) for heading in rows[0].cells}
    for cells, reason in rows:
        padded = (
            cell.rjust(widths[heading]) if heading in NUMERIC else cell.ljust(widths[heading])
            for heading, cell in cells.items()
        )
        yield "  ".join(padded).rstrip()
        if reason:
            yield f"    {printable(reason)}"
