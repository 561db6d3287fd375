"""torch.distributed's collectives as graph nodes, for uneven shards and with a time limit.

Each runs an in-place collective on a buffer of its own, which takes half the time of torch's
functional ones. `group` is a name from `register`.
"""

import collections
import contextlib
import datetime
import hashlib
import math
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx

from fxlathe.sharding_prop.placements import ShardingError

_DEFAULT_TIMEOUT = 120.0
_REDUCTIONS = {"sum": "SUM", "avg": "SUM", "max": "MAX", "min": "MIN"}
_MOST_EXTRA_BYTES = 1 << 17
# A core that has gone to sleep takes longer to wake than a small collective takes to run.
_SPIN_SECONDS = 2e-3
_yield = getattr(os, "sched_yield", lambda: None)

_groups: dict[str, Any] = {}
# If gloo's thread were the last to let go of a collective's tensors, it would need the interpreter,
# and abort a process that is exiting.
_latest: collections.deque[Any] = collections.deque(maxlen=2)
_library = torch.library.Library("fxlathe", "FRAGMENT")


def timeout() -> datetime.timedelta:
    """How long a rank waits for the others."""
    text = os.environ.get("FXLATHE_TIMEOUT")
    try:
        seconds = float(text or _DEFAULT_TIMEOUT)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < 1e9:
        raise ShardingError(f"FXLATHE_TIMEOUT must be a positive number of seconds, not {text!r}.")
    return datetime.timedelta(seconds=seconds)


def _calm_socket_threads() -> None:
    """Stops gloo's socket threads from interrupting others as they wake.

    Such a thread spins on a lock until it gets it. With all cores busy it may have displaced the
    lock's holder, and a small all-reduce then takes a whole time slice: ten times as long.
    """
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if name.read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))


def register(group: Any) -> str:
    if _groups.get(group.group_name) is not group:
        _groups[group.group_name] = group
        _calm_socket_threads()
    return str(group.group_name)


def _run(group: str, method: str, options: Any, *tensors: Any, limit: Any = None) -> None:
    options.timeout = limit = limit or timeout()
    try:
        work = getattr(_groups[group], method)(*tensors, options)
        _latest.append(work)
        deadline = time.perf_counter() + _SPIN_SECONDS
        while not work.is_completed() and time.perf_counter() < deadline:
            _yield()
        work.wait()
    except RuntimeError as error:
        raise ShardingError(
            f"rank {dist.get_rank()} stopped in {method}: another rank has died, or did not join "
            f"within {limit.total_seconds():g} s. See its log, or raise FXLATHE_TIMEOUT. ({error})"
        ) from error


def _reduce_in_place(x: Tensor, op: str, group: str, limit: Any = None) -> Tensor:
    options = dist.AllreduceOptions()
    options.reduceOp = getattr(dist.ReduceOp, _REDUCTIONS[op])
    if x.numel():
        _run(group, "allreduce", options, [x], limit=limit)
    return x.div_(_groups[group].size()) if op == "avg" else x


def _combined(parts: Sequence[Tensor], op: str) -> Tensor:
    if op == "sum" and len(parts) == 2:
        return parts[0] + parts[1]
    stacked = torch.stack(list(parts))
    if op in ("max", "min"):
        return stacked.amax(0) if op == "max" else stacked.amin(0)
    return stacked.sum(0, dtype=stacked.dtype) if op == "sum" else stacked.mean(0)


def _all_reduce(x: Tensor, op: str, group: str) -> Tensor:
    """A ring takes 2 (ranks - 1) rounds. Sending all to everyone takes one, and more bytes."""
    ranks, me = _groups[group].size(), _groups[group].rank()
    if (ranks - 2) * x.nbytes > _MOST_EXTRA_BYTES or not x.dim() or not x.numel():
        return _reduce_in_place(x.clone(memory_format=torch.contiguous_format), op, group)
    sent = x.expand(ranks - 1, *x.shape).contiguous()
    received, splits = torch.empty_like(sent), [int(rank != me) for rank in range(ranks)]
    _run(group, "alltoall_base", dist.AllToAllOptions(), received, sent, splits, splits)
    others = received.unbind()
    # In the order of the ranks, so that all of them round alike.
    return _combined([*others[:me], x, *others[me:]], op).contiguous()


def _exchange(pieces: Sequence[Tensor], shapes: Sequence[list[int]], group: str) -> list[Tensor]:
    """Sends one piece to each rank, and gets one of each shape back. Any dtype goes as bytes."""
    like = pieces[0]
    sent = torch.cat([piece.reshape(-1) for piece in pieces])
    counts = [math.prod(shape) for shape in shapes]
    received = like.new_empty(sum(counts))
    splits = [n * like.itemsize for n in counts], [piece.nbytes for piece in pieces]
    buffers = (each.view(torch.uint8) for each in (received, sent))
    _run(group, "alltoall_base", dist.AllToAllOptions(), *buffers, *splits)
    return [part.view(shape) for part, shape in zip(received.split(counts), shapes, strict=True)]


def _resized(x: Tensor, dim: int, size: int) -> list[int]:
    return [size if at == dim else each for at, each in enumerate(x.shape)]


def _all_gather(x: Tensor, dim: int, sizes: list[int], group: str) -> Tensor:
    shapes = [_resized(x, dim, size) for size in sizes]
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
    # A rank that has no use for the result must still take part.
    return fx.node.has_side_effect(getattr(torch.ops.fxlathe, name).default)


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

_MOST_FACTS = 4
# Ranks with different instruction sets compute the same tensor with different last bits.
_ROUGHLY = 1e-2
_WITHOUT_LIMIT = datetime.timedelta(days=365)


def _highest(numbers: Tensor, groups: Sequence[str], limit: Any = None) -> Tensor:
    for group in groups:
        _reduce_in_place(numbers, "max", group, limit)
    return numbers


def agree(groups: Sequence[str], facts: dict[str, object]) -> None:
    """Raises on every rank unless all have the same `facts`, or for a float nearly the same."""
    numbers = [
        fact if type(fact) is float else int.from_bytes(_digest(fact)) for fact in facts.values()
    ]
    # Always as many: gloo aborts the process if two ranks reduce different sizes.
    numbers += [0] * (_MOST_FACTS - len(facts))
    both = [numbers, [-number for number in numbers]]
    highs, lows = _highest(torch.tensor(both, dtype=torch.float64, device="cpu"), groups).tolist()
    for (name, fact), high, low in zip(facts.items(), highs, lows, strict=False):
        if not math.isclose(high, -low, rel_tol=_ROUGHLY if type(fact) is float else 0):
            raise ShardingError(
                f"the ranks disagree on {name}. Every rank has to make the same calls, with the "
                "same model, options and inputs, and the same version of fxlathe."
            )


def _digest(fact: object) -> bytes:
    return hashlib.sha256(repr(fact).encode()).digest()[:6]  # A float64 holds this exactly.


def announce(groups: Sequence[str], message: bytes, *, patient: bool = False) -> bytes:
    """The first rank's message. If `patient`, the others wait for as long as that rank lives."""
    message = b"" if any(_groups[group].rank() for group in groups) else message
    limit = _WITHOUT_LIMIT if patient else None
    header = torch.zeros(2, _MOST_FACTS, dtype=torch.float64, device="cpu")
    length = int(_highest(header.fill_(len(message)), groups, limit)[0, 0])
    body = torch.tensor(list(message or bytes(length)), dtype=torch.uint8, device="cpu")
    return bytes(_highest(body, groups).tolist())
