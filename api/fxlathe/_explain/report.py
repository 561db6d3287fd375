"""The result of `fxlathe.explain`, as text, as data and as a file."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from fxlathe._explain import page, table
from fxlathe._explain.blocks import Block
from fxlathe._explain.layers import Layer
from fxlathe.checkpoints.atomic import replacing
from fxlathe.compression.options import Options


def _size(count: float) -> str:
    unit = min((len(str(int(count))) - 1) // 3, 3)
    return f"{count / 1000**unit:.{min(unit, 1)}f} {('B', 'kB', 'MB', 'GB')[unit]}"


class Note(NamedTuple):
    where: str
    reason: str


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What the backend does with a model. Use `str()`, `to_dict()` or `save()`."""

    model: str
    options: Options
    instruction_set: str
    layers: list[Layer]
    graphs: int
    graph_breaks: list[Note]
    not_fused: list[Note]
    flops: int
    flops_on_kernels: int
    block: Block | None
    native_plans: int
    torch_ops: dict[str, int]

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data for JSON, with one entry for each layer."""
        # A table is not read whole, so it has no part in the share of bytes.
        weights = [layer for layer in self.layers if layer.kind != "embedding"]
        total = sum(layer.dense_bytes for layer in weights)
        ours = sum(layer.dense_bytes for layer in weights if layer.on_kernels)
        data = {
            "model": self.model,
            "options": vars(self.options),
            "instruction_set": self.instruction_set,
            "layers": list(map(vars, self.layers)),
            "graphs": self.graphs,
            "graph_breaks": [note._asdict() for note in self.graph_breaks],
            "not_fused": [note._asdict() for note in self.not_fused],
            "native_plans": self.native_plans,
            "torch_ops": self.torch_ops,
            "flops": self.flops,
            "flop_share": self.flops_on_kernels / max(self.flops, 1),
            "weight_byte_share": ours / max(total, 1),
            "dense_bytes": sum(layer.dense_bytes for layer in self.layers),
            "stored_bytes": sum(layer.stored_bytes for layer in self.layers),
        }
        return dict(json.loads(json.dumps(data, default=repr)))  # A mesh becomes its text.

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a self-contained page to `.html`, JSON to `.json`, or the table to `.txt`."""
        writers = {".html": self._html, ".json": self._json, ".txt": self.__str__}
        writer = writers.get(Path(path).suffix.lower())
        if writer is None:
            raise ValueError(f"cannot tell a format from {path}: end it in .html, .json or .txt.")
        if Path(path).is_dir():
            raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
        with replacing(path) as new:
            new.write_text(writer() + "\n", encoding="utf-8")

    def __repr__(self) -> str:
        lines = [table.printable(f"{self.model}: {self._setting()}"), ""]
        lines += [*table.as_text(table.rows_of(self.layers)), ""]
        lines += [f"{label}: {value}" for label, value in self._totals()]
        for heading, notes in self._notes().items():
            lines += ["", f"{heading}:", *(table.printable(f"  {a}: {b}") for a, b in notes)]
        return "\n".join(lines)

    def _json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def _html(self) -> str:
        rows, totals, notes = table.rows_of(self.layers), self._totals(), self._notes()
        return page.render(self.model, self._setting(), totals, rows, notes, self.block)

    def _notes(self) -> dict[str, list[tuple[str, str]]]:
        not_fused = [(where, reason) for where, _, reason in table.grouped(self.not_fused)]
        sections = {"Graph breaks": list(self.graph_breaks), "Not fused": not_fused}
        return {heading: notes for heading, notes in sections.items() if notes}

    def _setting(self) -> str:
        defaults = vars(Options())
        given = [f"{k}={v!r}" for k, v in vars(self.options).items() if v != defaults[k]]
        return f"{', '.join(given) or 'no options'}, on {self.instruction_set}"

    def _totals(self) -> list[tuple[str, str]]:
        data = self.to_dict()
        return [
            ("FLOPs on fxlathe's kernels", f"{data['flop_share']:.1%}"),
            ("Weight bytes on fxlathe's kernels", f"{data['weight_byte_share']:.1%}"),
            ("Dense weights", _size(data["dense_bytes"])),
            ("Weights as they are read", _size(data["stored_bytes"])),
            ("Native plans", str(self.native_plans)),
            ("Ops left to torch", str(sum(self.torch_ops.values()))),
            ("Graphs", str(self.graphs)),
            ("Graph breaks", str(len(self.graph_breaks))),
        ]
