"""Checks indices on the host. After one that is out of range, a GPU refuses all calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import check_ids, packed_embedding
from fxlathe.passes.program import OpCall, Program, Ref

aten = torch.ops.aten

_LOOKUPS = (aten.index.Tensor, aten.gather.default, aten.index_select.default)


def _check(op: Any, table: Tensor, *rest: Any) -> None:
    if op is aten.embedding.default:
        return check_ids(rest[0], len(table))
    for axis, ids in enumerate(rest[0]) if op is aten.index.Tensor else [rest[:2]]:
        if ids is not None and ids.dtype != torch.bool:
            check_ids(ids.where(ids >= 0, ids + table.shape[axis]), table.shape[axis])


def checked(call: OpCall, is_long: Callable[[], bool]) -> OpCall:
    """Each check waits for the GPU, so other lookups get one only where positions may end."""
    op = call.function

    def run(*args: Any, **kwargs: Any) -> Any:
        if op is aten.embedding.default or is_long():
            _check(op, *args)
        return op(*args, **kwargs)

    return call._replace(function=run) if op is aten.embedding.default or op in _LOOKUPS else call


def vocabulary_of(program: Program, weights: list[Tensor]) -> int | None:
    """The rows of the smallest table that a step's first input, or a view of it, picks from."""
    first, ids, sizes = len(program.inputs) - len(weights), {Ref(0)}, list[int]()
    for at, (op, args, _) in enumerate(program.calls, len(program.inputs)):
        if op is packed_embedding and args[0] in ids:
            sizes.append(Layout.parse(args[2]).rows)
        elif (
            op is aten.embedding.default and args[1] in ids and args[0].index < len(program.inputs)
        ):
            sizes.append(len(weights[args[0].index - first]))
        elif getattr(op, "is_view", False) and args[0] in ids:
            ids.add(Ref(at))
    return min(sizes, default=None)
