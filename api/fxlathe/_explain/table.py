"""The layer table, with repeated layers grouped, for the terminal and the page."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fxlathe._explain.layers import Layer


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


def grouped(named: Iterable[tuple[str, Any]]) -> list[tuple[str, int, Any]]:
    """One name, a count and the facts, for equal facts whose names differ only in numbers."""
    groups: dict[tuple[Any, ...], list[list[str]]] = {}
    for name, facts in named:
        pattern = tuple(None if part.isdecimal() else part for part in name.split("."))
        groups.setdefault((pattern, facts), []).append(name.split("."))
    return [
        (".".join(map(_ranges, zip(*names, strict=True))), len(names), facts)
        for (_, facts), names in groups.items()
    ]


def _cells(layer: Layer, count: int) -> dict[str, str]:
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
    return {heading: printable(cell or "-") for heading, cell in cells.items()}


HEADINGS = tuple(_cells(Layer(""), 0))


def rows_of(layers: Sequence[Layer]) -> Iterator[tuple[dict[str, str], str | None]]:
    """The cells of each row by their headings, and its reason."""
    for name, count, facts in grouped((x.name, dataclasses.astuple(x)[1:]) for x in layers):
        layer = Layer(name, *facts)
        yield _cells(layer, count), layer.reason


def as_text(layers: Sequence[Layer]) -> Iterator[str]:
    """The table's lines. Each reason stands under its row."""
    rows = [({heading: heading for heading in HEADINGS}, None), *rows_of(layers)]
    widths = {heading: max(len(cells[heading]) for cells, _ in rows) for heading in HEADINGS}
    pads = {"count": str.rjust, "bits": str.rjust}
    for cells, reason in rows:
        yield "  ".join(pads.get(x, str.ljust)(cells[x], widths[x]) for x in HEADINGS).rstrip()
        if reason:
            yield f"    {reason}"
