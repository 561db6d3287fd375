"""torch.distributed's collectives as graph nodes, for uneven shards and with a time limit.

Each runs in place on a buffer of its own, which takes half the time of torch's functional ones.
`group` is a name from `groups.register`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx

from fxlathe.sharding_prop.groups import GROUPS, ORDERS, SMALL_BYTES

DIRECT: dict[Any, Callable[..., Tensor]] = {}
"""Each op's function, for callers that can do without the dispatcher."""

_REDUCTIONS = {"sum": "SUM", "avg": "SUM", "max": "MAX", "min": "MIN"}
_MOST_EXTRA_BYTES = 1 << 17
_library = torch.library.Library("fxlathe", "FRAGMENT")


def _combined(parts: Sequence[Tensor], op: str) -> Tensor:
    if op == "sum" and len(parts) == 2:
        return parts[0] + parts[1]
    stacked = torch.stack(list(parts))
    if op in ("max", "min"):
        return stacked.amax(0) if op == "max" else stacked.amin(0)
    return stacked.sum(0, dtype=stacked.dtype) if op == "sum" else stacked.mean(0)


def _all_reduce(x: Tensor, op: str, group: str) -> Tensor:
    """A ring takes 2 (ranks - 1) rounds. Sending all to everyone takes one, and more bytes."""
    ranks, nbytes = GROUPS[group], x.nbytes
    if (ranks.size - 2) * nbytes > _MOST_EXTRA_BYTES or not (x.is_cpu and nbytes):
        return _by_ring(x.clone(memory_format=torch.contiguous_format), op, group)
    x = x.contiguous()
    # In the order of the ranks, so that all of them round alike.
    if nbytes <= SMALL_BYTES:
        return _combined(ranks.swap(x), op)
    sent = x.expand(ranks.size - 1, *x.shape).contiguous()
    received, splits = torch.empty_like(sent), [int(at != ranks.rank) for at in range(ranks.size)]
    ranks.run("alltoall_base", dist.AllToAllOptions(), received, sent, splits, splits)
    others = received.unbind()
    return _combined([*others[: ranks.rank], x, *others[ranks.rank :]], op)


def _by_ring(x: Tensor, op: str, group: str) -> Tensor:
    options = dist.AllreduceOptions()
    options.reduceOp = getattr(dist.ReduceOp, _REDUCTIONS[op])
    if x.numel():
        GROUPS[group].run("allreduce", options, [x])
    return x.div_(GROUPS[group].size) if op == "avg" else x


def _by_rank(by_place: Sequence[Any], group: str) -> list[Any]:
    return [each for _, each in sorted(zip(ORDERS[group], by_place, strict=True))]


def _exchange(pieces: Sequence[Tensor], shapes: Sequence[list[int]], group: str) -> list[Tensor]:
    """Sends one piece to each rank, and gets one of each shape back. Any dtype goes as bytes."""
    like, pieces, shapes = pieces[0], _by_rank(pieces, group), _by_rank(shapes, group)
    sent = torch.cat([piece.reshape(-1) for piece in pieces])
    counts = [math.prod(shape) for shape in shapes]
    received = like.new_empty(sum(counts))
    splits = [n * like.itemsize for n in counts], [piece.nbytes for piece in pieces]
    buffers = (each.view(torch.uint8) for each in (received, sent))
    GROUPS[group].run("alltoall_base", dist.AllToAllOptions(), *buffers, *splits)
    parts = received.split(counts)
    return [parts[rank].view(shapes[rank]) for rank in ORDERS[group]]


def _resized(x: Tensor, dim: int, size: int) -> list[int]:
    return [size if at == dim else each for at, each in enumerate(x.shape)]


def _all_gather(x: Tensor, dim: int, sizes: list[int], group: str) -> Tensor:
    shapes = [_resized(x, dim, size) for size in sizes]
    if x.is_cpu and max(map(math.prod, shapes)) * x.itemsize <= SMALL_BYTES:
        parts = GROUPS[group].swap(x.contiguous(), tuple(map(torch.Size, _by_rank(shapes, group))))
        return torch.cat([parts[rank] for rank in ORDERS[group]], dim).contiguous()
    return torch.cat(_exchange([x] * len(sizes), shapes, group), dim).contiguous()


def _all_to_all(
    x: Tensor, dim: int, sizes: list[int], to: int, to_sizes: list[int], index: int, group: str
) -> Tensor:
    pieces = x.split(to_sizes, to)
    shapes = [_resized(pieces[index], dim, size) for size in sizes]
    return torch.cat(_exchange(pieces, shapes, group), dim).contiguous()


def _reduce_scatter(
    x: Tensor, op: str, dim: int, sizes: list[int], index: int, group: str
) -> Tensor:
    pieces = x.split(sizes, dim)
    return _combined(_exchange(pieces, [list(pieces[index].shape)] * len(sizes), group), op)


def _define(schema: str, run: Callable[..., Tensor], shape: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"fxlathe::{name}", lambda x, *args: x.new_empty(shape(x, *args)), lib=_library
    )
    op = getattr(torch.ops.fxlathe, name).default
    DIRECT[op] = run
    # A rank that has no use for the result must still take part.
    return fx.node.has_side_effect(op)


all_reduce = _define(
    "all_reduce(Tensor x, str op, str group) -> Tensor", _all_reduce, lambda x, *_: x.shape
)
all_gather = _define(
    "all_gather(Tensor x, int dim, int[] sizes, str group) -> Tensor",
    _all_gather,
    lambda x, dim, sizes, _: _resized(x, dim, sum(sizes)),
)
reduce_scatter = _define(
    "reduce_scatter(Tensor x, str op, int dim, int[] sizes, int index, str group) -> Tensor",
    _reduce_scatter,
    lambda x, op, dim, sizes, index, _: _resized(x, dim, sizes[index]),
)
all_to_all = _define(
    "all_to_all(Tensor x, int dim, int[] sizes, int to, int[] to_sizes, int index, str group) "
    "-> Tensor",
    _all_to_all,
    lambda x, dim, sizes, to, to_sizes, index, _: _resized(
        x.narrow(to, 0, to_sizes[index]), dim, sum(sizes)
    ),
)
OPS = (all_reduce, all_gather, reduce_scatter, all_to_all)
