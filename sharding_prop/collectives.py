"""torch.distributed's collectives as graph nodes, for uneven shards and with a time limit.

Each runs in place on a buffer of its own, which takes half the time of torch's functional ones.
`group` is a name from `groups.register`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxlathe.sharding_prop.groups import GROUPS, SMALL_BYTES

DIRECT: dict[Any, Callable[..., Tensor]] = {}
"""Each op's function, for callers that can do without the dispatcher."""

_MOST_EXTRA_BYTES = 1 << 17
_library = torch.library.Library("fxlathe", "FRAGMENT")


def _op(shape: Callable[..., Sequence[int]]) -> Callable[[Callable[..., Tensor]], Any]:
    """Makes a function the op `fxlathe::<its name>`, whose result has that `shape`."""

    def define(run: Callable[..., Tensor]) -> Any:
        name = _library.define(run.__name__ + torch.library.infer_schema(run, mutates_args=()))
        _library.impl(name, run, "CompositeExplicitAutograd")
        op = getattr(torch.ops.fxlathe, name).default
        torch.library.register_fake(op, lambda x, *args: x.new_empty(shape(x, *args)), lib=_library)
        DIRECT[op] = run
        # A rank that has no use for the result must still take part.
        return fx.node.has_side_effect(op)

    return define


def _resized(x: Tensor, dim: int, size: int) -> torch.Size:
    return torch.Size(size if at == dim else each for at, each in enumerate(x.shape))


def _combined(parts: list[Tensor], op: str) -> Tensor:
    if op == "sum" and len(parts) == 2:
        return parts[0] + parts[1]
    stacked = torch.stack(parts)
    if op in ("max", "min"):
        return stacked.amax(0) if op == "max" else stacked.amin(0)
    return stacked.sum(0, dtype=stacked.dtype) if op == "sum" else stacked.mean(0)


@_op(lambda x, *_: x.shape)
def all_reduce(x: Tensor, op: str, group: str) -> Tensor:
    """A ring takes 2 (ranks - 1) rounds. Sending all to everyone takes one, and more bytes."""
    ranks, nbytes = GROUPS[group], x.nbytes
    if (ranks.size - 2) * nbytes > _MOST_EXTRA_BYTES or not (x.is_cpu and nbytes):
        return ranks.reduce(x.clone(memory_format=torch.contiguous_format), op)
    gather = ranks.swap if nbytes <= SMALL_BYTES else ranks.gather
    # In the order of the ranks, so that all of them round alike.
    return _combined(gather(x.contiguous(), (x.shape,) * ranks.size), op)


@_op(lambda x, dim, sizes, _: _resized(x, dim, sum(sizes)))
def all_gather(x: Tensor, dim: int, sizes: list[int], group: str) -> Tensor:
    ranks = GROUPS[group]
    shapes = tuple(_resized(x, dim, size) for size in ranks.by_rank(sizes))
    is_small = x.is_cpu and max(shape.numel() for shape in shapes) * x.itemsize <= SMALL_BYTES
    parts = (ranks.swap if is_small else ranks.gather)(x.contiguous(), shapes)
    return torch.cat(ranks.by_position(parts), dim).contiguous()


def _exchange(pieces: Sequence[Tensor], shapes: list[torch.Size], group: str) -> list[Tensor]:
    ranks = GROUPS[group]
    return ranks.by_position(ranks.exchange(ranks.by_rank(pieces), ranks.by_rank(shapes)))


@_op(lambda x, op, dim, sizes, index, _: _resized(x, dim, sizes[index]))
def reduce_scatter(
    x: Tensor, op: str, dim: int, sizes: list[int], index: int, group: str
) -> Tensor:
    pieces = x.split(sizes, dim)
    return _combined(_exchange(pieces, [pieces[index].shape] * len(sizes), group), op).contiguous()


@_op(lambda x, dim, sizes, to, cuts, at, _: _resized(x.narrow(to, 0, cuts[at]), dim, sum(sizes)))
def all_to_all(
    x: Tensor, dim: int, sizes: list[int], to: int, to_sizes: list[int], index: int, group: str
) -> Tensor:
    pieces = x.split(to_sizes, to)
    shapes = [_resized(pieces[index], dim, size) for size in sizes]
    return torch.cat(_exchange(pieces, shapes, group), dim).contiguous()
