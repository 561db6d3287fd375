"""Calls on torch.distributed's process groups, with a time limit. Graphs hold a group by name."""

import collections
import contextlib
import copy
import datetime
import functools
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fxlathe.kernels.torch_private import cpu_backend_of
from fxlathe.sharding_prop.placements import ShardingError

SMALL_BYTES = 1 << 18
"""The most that `Group.swap` carries."""

NOTE = bytes.fromhex("f9c1a7fe8b93d6c0")
"""Begins a message that is about a call, and is none of the model's tensors. It is no UTF-8."""

_DEFAULT_TIMEOUT = 120.0
# A core that has gone to sleep takes longer to wake than a small collective takes to run.
_SPIN_SECONDS = 2e-3
_yield = getattr(os, "sched_yield", lambda: None)
# Keeps our messages apart from a user's own sends on the same group.
_TAG = 0x66786C
_MOST_VIEWS = 64

# If gloo's thread were the last to let go of a collective's tensors, it would need the interpreter,
# and abort a process that is exiting.
_latest: collections.deque[Any] = collections.deque(maxlen=2)


def timeout() -> datetime.timedelta:
    """How long a rank waits for the others."""
    text = os.environ.get("FXLATHE_TIMEOUT")
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(text or _DEFAULT_TIMEOUT)) < 1e9:
            return datetime.timedelta(seconds=seconds)
    raise ShardingError(f"FXLATHE_TIMEOUT must be a positive number of seconds, not {text!r}.")


def _stopped(what: str, limit: datetime.timedelta, error: Exception) -> ShardingError:
    return ShardingError(
        f"rank {dist.get_rank()} stopped in {what}: another rank has died, or did not join "
        f"within {limit.total_seconds():g} s. See its log, or raise FXLATHE_TIMEOUT. ({error})"
    )


def out_of_step() -> ShardingError:
    return ShardingError(
        "the ranks disagree on the order of their calls. Every rank has to make the same ones. "
        "If an error ended a call on some ranks only, see their logs, and restart all ranks."
    )


class _Inbox:
    """A buffer for each other rank. Views are kept, since making one takes as long as a send."""

    def __init__(self, others: Sequence[int]) -> None:
        with torch.inference_mode(False):
            empty = functools.partial(torch.empty, SMALL_BYTES, dtype=torch.uint8, device="cpu")
            self.buffers = {rank: empty() for rank in others}
        self.heads: list[Any] = [each[: len(NOTE)].numpy().data for each in self.buffers.values()]
        self.views = functools.lru_cache(_MOST_VIEWS)(self._views)
        self.receives: list[Any] = []

    def post(self, backend: Any) -> list[Any]:
        return [backend.recv([buffer], rank, _TAG) for rank, buffer in self.buffers.items()]

    def take_notes(self, *, expected: bool) -> None:
        """Wipes their marks, which a shorter message would leave in place."""
        found = self.heads.count(NOTE)
        for head in self.heads:
            head[:] = bytes(len(NOTE))
        if not expected or found < len(self.heads):
            raise out_of_step()

    def _views(self, dtype: torch.dtype, shapes: tuple[torch.Size, ...]) -> list[Tensor]:
        return [
            buffer.view(dtype)[: shapes[rank].numel()].view(shapes[rank])
            for rank, buffer in self.buffers.items()
        ]


def _host_backend(process_group: Any) -> Any:
    """Ranks compare notes on the CPU, where NCCL cannot, so its groups get a gloo of their own."""
    if (found := cpu_backend_of(process_group)) is not None:
        return found
    c10d: Any = dist
    store = c10d.PrefixStore("fxlathe", process_group.get_group_store())
    return c10d.ProcessGroupGloo(store, process_group.rank(), process_group.size(), timeout())


class Group:
    """The ranks along one mesh axis. Its lists go by the rank in the process group."""

    def __init__(self, process_group: Any) -> None:
        self.process_group = process_group
        self.size: int = process_group.size()
        self.rank: int = process_group.rank()
        self.order = list(range(self.size))
        """For each position along the axis, its rank. torch sorts those; a mesh may not."""
        self._others = [rank for rank in self.order if rank != self.rank]
        self._inboxes = [_Inbox(self._others), _Inbox(self._others)]
        self._on_the_host = functools.cache(functools.partial(_host_backend, process_group))

    def by_rank(self, by_position: Sequence[Any]) -> list[Any]:
        return [by_position[self.order.index(rank)] for rank in range(self.size)]

    def by_position(self, by_rank: Sequence[Any]) -> list[Any]:
        return [by_rank[rank] for rank in self.order]

    def _run(self, method: str, options: Any, on_cpu: bool, *tensors: Any) -> None:
        """One of the process group's collectives. A GPU's is only put on its stream."""
        options.timeout = limit = timeout()
        try:
            work = getattr(self._on_the_host() if on_cpu else self.process_group, method)(
                *tensors, options
            )
            _latest.append(work)
            deadline = time.perf_counter() + _SPIN_SECONDS
            while on_cpu and not work.is_completed() and time.perf_counter() < deadline:
                _yield()
            work.wait()
        except RuntimeError as error:
            raise _stopped(method, limit, error) from error

    def reduce(self, x: Tensor, op: str) -> Tensor:
        """In place, in a ring."""
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, "SUM" if op == "avg" else op.upper())
        if x.numel():
            self._run("allreduce", options, x.is_cpu, [x])
        return x.div_(self.size) if op == "avg" else x

    def exchange(self, pieces: Sequence[Tensor], shapes: Sequence[torch.Size]) -> list[Tensor]:
        """Sends each rank a piece, and gets one of each shape back. Any dtype goes as bytes."""
        own = pieces[self.rank]
        flat = [x.contiguous().as_strided([x.numel()], [1]) for x in pieces]
        counts = [shape.numel() for shape in shapes]
        flat[self.rank], counts[self.rank] = own.new_empty(0), 0
        sent = flat[self._others[0]] if self.size == 2 else torch.cat(flat)
        received = own.new_empty(sum(counts))
        splits = [count * own.itemsize for count in counts], [x.nbytes for x in flat]
        buffers = (each.view(torch.uint8) for each in (received, sent))
        self._run("alltoall_base", dist.AllToAllOptions(), own.is_cpu, *buffers, *splits)
        parts = enumerate(received.split(counts))
        return [own if rank == self.rank else part.view(shapes[rank]) for rank, part in parts]

    def gather(self, x: Tensor, shapes: tuple[torch.Size, ...]) -> list[Tensor]:
        """Every rank's tensor."""
        return self.exchange([x] * self.size, shapes)

    def swap(
        self, x: Tensor, shapes: tuple[torch.Size, ...], limit: Any = None, *, is_note: bool = False
    ) -> list[Tensor]:
        """`gather` for a small, contiguous CPU tensor. The result lasts until the next call.

        gloo's collectives go through a worker thread, and send only after a round trip in which
        the receiver says that it is ready. Here the calling thread sends, to a receive that was
        posted one call earlier. gloo accepts a message that is shorter than that receive.

        So nothing but `NOTE` tells a tensor from the start of the next call, which a rank sends
        after an error has ended this call on that rank alone.
        """
        limit, backend, (inbox, following) = limit or timeout(), self._on_the_host(), self._inboxes
        receives, inbox.receives = inbox.receives, []
        # If the socket thread has work, it would else get the core while a send holds its lock.
        _yield()
        try:
            receives = receives or inbox.post(backend)
            sends = [backend.send([x], rank, _TAG) for rank in self._others]
            self._inboxes.reverse()
            try:  # noqa: SIM105
                following.receives = following.post(backend)
            except RuntimeError:
                pass  # A rank may have finished already. If not, the next call reports it.
            for work in receives + sends:
                work.wait(limit)
        except RuntimeError as error:
            raise _stopped("an exchange", limit, error) from error
        if is_note or NOTE in inbox.heads:
            inbox.take_notes(expected=is_note)
        others = inbox.views(x.dtype, shapes)
        return [*others[: self.rank], x, *others[self.rank :]]


GROUPS: dict[str, Group] = {}


def _calm_socket_threads() -> None:
    """Stops gloo's socket threads from interrupting others as they wake.

    Such a thread spins on a lock until it gets it. With all cores busy it may have displaced the
    lock's holder, and a small all-reduce then takes a whole time slice: ten times as long.
    """
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if name.read_bytes().startswith(b"gloo_tcp_loop"):
                os.sched_setscheduler(int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))


def register(process_group: Any, members: Sequence[int] | None = None) -> str:
    """The name in `GROUPS` of a process group, whose global ranks lie in the order of `members`."""
    name = str(process_group.group_name)
    if name not in GROUPS or GROUPS[name].process_group is not process_group:
        GROUPS[name] = Group(process_group)
        _calm_socket_threads()
    order = [dist.get_group_rank(process_group, rank) for rank in members or ()]
    if order == sorted(order):
        return name
    # Two meshes may share a process group, which can have only one set of posted receives.
    reordered = GROUPS[f"{name}{order}"] = copy.copy(GROUPS[name])
    reordered.order = order
    return f"{name}{order}"
