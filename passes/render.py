"""Prints a graph as one short line per op, for snapshots and reports."""

import re
from typing import Any

import torch
from torch import fx

from fxlathe.kernels.torch_private import OpOverload
from fxlathe.passes.effects import SHAPE_CHECK, name_of
from fxlathe.passes.graphs import history
from fxlathe.passes.values import shape_of, tensor_of

_TYPES = {"float": "f", "bfloat": "bf", "uint": "u", "int": "i"}


def _type(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return re.sub("^[a-z]+(?=[0-9]+$)", lambda kind: _TYPES.get(kind[0], kind[0]), name)


def render(gm: fx.GraphModule) -> str:
    """The calls of a graph, then its declines. Parameters and inputs appear by name."""
    names: dict[fx.Node, str] = {}
    counts: dict[str, int] = {}

    def text(value: Any) -> str:
        if isinstance(value, fx.Node):
            return names.get(value) or value.meta.get("source", value.name)
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(text, value))}]"
        return _type(value) if isinstance(value, torch.dtype) else repr(value)

    lines = []
    for node in gm.graph.nodes:
        if not node.op.startswith("call") or node.target == SHAPE_CHECK:
            continue
        op = name_of(node)
        counts[op] = count = counts.get(op, -1) + 1
        names[node] = left = f"{op}_{count}" if count else op
        if (value := tensor_of(node)) is not None:
            left += f": {_type(value.dtype)}[{', '.join(map(str, shape_of(value)))}]"
        if isinstance(node.target, OpOverload):
            op = f"{node.target.namespace}.{op}"
        arguments = [*map(text, node.args), *(f"{k}={text(v)}" for k, v in node.kwargs.items())]
        lines.append(f"{left} = {op}({', '.join(arguments)})")
    lines += [f"# {decline}" for decline in history(gm).declines]
    return "".join(f"{line}\n" for line in lines)
