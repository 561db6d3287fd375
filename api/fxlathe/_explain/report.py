"""The result of `fxlathe.explain`, as text, as data and as a file."""

import collections
import dataclasses
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from fxlathe._explain import table
from fxlathe._explain.drawing import Step, lanes_of
from fxlathe._explain.layers import Layer
from fxlathe.checkpoints.atomic import replacing
from fxlathe.compression.options import Options


def _size(count: float) -> str:
    unit = min((len(str(int(count))) - 1) // 3, 3)
    return f"{count / 1000**unit:.{min(unit, 1)}f} {('B', 'kB', 'MB', 'GB')[unit]}"


class Note(NamedTuple):
    where: str
    reason: str


@dataclasses.dataclass(repr=False)
class Report:
    """What the backend does with a model. Use `str()`, `to_dict()` or `save()`."""

    model: str
    options: Options
    instruction_set: str
    layers: list[Layer] = dataclasses.field(default_factory=list)
    graphs: int = 0
    graph_breaks: list[Note] = dataclasses.field(default_factory=list)
    not_fused: list[Note] = dataclasses.field(default_factory=list)
    native_plans: int = 0
    torch_ops: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    flops: int = 0
    flop_share: float = 0
    generation: str | None = None
    """How `fxlathe.generate` decodes with the model as it is, if it generates."""
    block: str = ""
    drawings: dict[str, list[Step]] = dataclasses.field(default_factory=dict)
    """The steps of that block, "Before" and "After" the passes."""

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data for JSON, with one entry for each layer."""
        # A table is not read whole, so it has no part in the share of bytes.
        weights = [layer for layer in self.layers if layer.kind != "embedding"]
        ours = sum(layer.dense_bytes for layer in weights if layer.on_kernels)
        data = vars(self) | {
            "options": vars(self.options),
            "layers": list(map(vars, self.layers)),
            "graph_breaks": [note._asdict() for note in self.graph_breaks],
            "not_fused": [note._asdict() for note in self.not_fused],
            "torch_ops": dict(self.torch_ops.most_common()),
            "weight_byte_share": ours / max(sum(layer.dense_bytes for layer in weights), 1),
            "dense_bytes": sum(layer.dense_bytes for layer in self.layers),
            "stored_bytes": sum(layer.stored_bytes for layer in self.layers),
        }
        del data["block"], data["drawings"]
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
        lines = [f"{self.model}: {self._setting()}", "", *table.as_text(self.layers), ""]
        lines += [f"{label}: {value}" for label, value in self._totals()]
        for heading, notes in self._notes().items():
            lines += ["", f"{heading}:", *(f"  {where}: {reason}" for where, reason in notes)]
        return "\n".join(map(table.printable, lines))

    def _json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def _html(self) -> str:
        text = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
        page = jinja2.Template(text, autoescape=True, finalize=lambda x: table.printable(str(x)))
        parts = {"setting": self._setting(), "totals": self._totals(), "notes": self._notes()}
        return str(page.render(parts, report=self, table=table, lanes_of=lanes_of))

    def _notes(self) -> dict[str, list[Note]]:
        not_fused = [Note(where, reason) for where, _, reason in table.grouped(self.not_fused)]
        sections = {"Graph breaks": self.graph_breaks, "Not fused": not_fused}
        if self.generation:
            sections["Generation"] = [Note("fxlathe.generate decodes", self.generation)]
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
            ("Ops left to torch", str(self.torch_ops.total())),
            ("Graphs", str(self.graphs)),
            ("Graph breaks", str(len(self.graph_breaks))),
        ]
