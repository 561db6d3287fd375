"""The result of `fxlathe.explain`, as text, as data and as a file."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from fxlathe._explain import page, table
from fxlathe._explain.facts import Block, GraphBreak, Layer
from fxlathe.checkpoints.atomic import replacing
from fxlathe.compression.options import Options


def _size(count: float) -> str:
    unit = min((len(str(int(count))) - 1) // 3, 3)
    return f"{count / 1000**unit:.{min(unit, 1)}f} {('B', 'kB', 'MB', 'GB')[unit]}"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What the backend does with a model. Use `str()`, `to_dict()` or `save()`."""

    model: str
    options: Options
    instruction_set: str
    layers: list[Layer]
    graphs: int
    graph_breaks: list[GraphBreak]
    flops: int
    flops_on_kernels: int
    block: Block | None
    native_plans: int = 0
    torch_ops: dict[str, int] = dataclasses.field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data for JSON, with one entry for each layer."""
        # A table is not read whole, so it has no part in the share of bytes.
        weights = [layer for layer in self.layers if layer.kind != "embedding"]
        total = sum(layer.dense_bytes for layer in weights)
        ours = sum(layer.dense_bytes for layer in weights if layer.on_kernels)
        return {
            "model": self.model,
            "options": json.loads(json.dumps(vars(self.options), default=repr)),  # Of a mesh.
            "instruction_set": self.instruction_set,
            "layers": [
                dataclasses.asdict(layer)
                | {"shape": layer.shape and list(layer.shape), "fused": list(layer.fused)}
                for layer in self.layers
            ],
            "graphs": self.graphs,
            "graph_breaks": [dataclasses.asdict(each) for each in self.graph_breaks],
            "native_plans": self.native_plans,
            "torch_ops": dict(self.torch_ops),
            "flops": self.flops,
            "flop_share": self.flops_on_kernels / max(self.flops, 1),
            "weight_byte_share": ours / max(total, 1),
            "dense_bytes": sum(layer.dense_bytes for layer in self.layers),
            "stored_bytes": sum(layer.stored_bytes for layer in self.layers),
        }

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

    def __str__(self) -> str:
        lines = [table.printable(f"{self.model}: {self._setting()}"), ""]
        lines += [*table.as_text(table.grouped_rows(self.layers)), ""]
        lines += [f"{label}: {value}" for label, value in self._totals()]
        lines += [table.printable(f"  {b.where}: {b.reason}") for b in self.graph_breaks]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return str(self)

    def _json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def _html(self) -> str:
        rows = table.grouped_rows(self.layers)
        return page.render(
            self.model, self._setting(), self._totals(), rows, self.graph_breaks, self.block
        )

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
