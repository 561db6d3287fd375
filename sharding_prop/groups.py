"""Calls on torch.distributed's process groups, with a time limit. Graphs hold a group by name."""

import collections
import contextlib
import datetime
import functools
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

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
    return _duration(os.environ.get("FXLATHE_TIMEOUT"))


@functools.cache
def _duration(text: str | None) -> datetime.timedelta:
    try:
        seconds = float(text or _DEFAULT_TIMEOUT)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < 1e9:
        raise ShardingError(f"FXLATHE_TIMEOUT must be a positive number of seconds, not {text!r}.")
    return datetime.timedelta(seconds=seconds)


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

    def __init__(self, peers: Sequence[int]) -> None:
        with torch.inference_mode(False):
            empty = functools.partial(torch.empty, SMALL_BYTES, dtype=torch.uint8, device="cpu")
            self.buffers = [(peer, [empty()]) for peer in peers]
        self.heads: list[Any] = [buffer[: len(NOTE)].numpy().data for _, (buffer,) in self.buffers]
        self.views = functools.lru_cache(_MOST_VIEWS)(self._views)

    def take_notes(self, *, expected: bool) -> None:
        """Wipes their marks, which a shorter message would leave in place."""
        found = self.heads.count(NOTE)
        for head in self.heads:
            head[:] = bytes(len(NOTE))
        if not expected or found < len(self.heads):
            raise out_of_step()

    def _views(self, dtype: torch.dtype, shapes: tuple[torch.Size, ...]) -> list[Tensor]:
        return [
            buffer.view(dtype)[: shapes[peer].numel()].view(shapes[peer])
            for peer, (buffer,) in self.buffers
        ]


class Group:
    """The ranks along one mesh axis."""

    def __init__(self, process_group: Any) -> None:
        self.process_group = process_group
        self.size: int = process_group.size()
        self.rank: int = process_group.rank()
        self._peers = [rank for rank in range(self.size) if rank != self.rank]
        self._inboxes = [_Inbox(self._peers), _Inbox(self._peers)]
        self._posted: list[Any] | None = None

    @functools.cached_property
    def _backend(self) -> Any:
        return self.process_group._get_backend(torch.device("cpu"))

    def run(self, method: str, options: Any, *tensors: Any) -> None:
        """One of the process group's collectives."""
        options.timeout = limit = timeout()
        try:
            work = getattr(self.process_group, method)(*tensors, options)
            _latest.append(work)
            deadline = time.perf_counter() + _SPIN_SECONDS
            while not work.is_completed() and time.perf_counter() < deadline:
                _yield()
            work.wait()
        except RuntimeError as error:
            raise _stopped(method, limit, error) from error

    def swap(
        self,
        x: Tensor,
        shapes: tuple[torch.Size, ...] | None = None,
        limit: Any = None,
        *,
        is_note: bool = False,
    ) -> list[Tensor]:
        """Every rank's small, contiguous CPU tensor, to be read before the next call.

        gloo's collectives go through a worker thread, and send only after a round trip in which
        the receiver says that it is ready. Here the calling thread sends, to a receive that was
        posted one call earlier. gloo accepts a message that is shorter than that receive.

        So nothing but `NOTE` tells a tensor from the start of the next call, which a rank sends
        after an error has ended this call on that rank alone.
        """
        limit, backend, inboxes = limit or timeout(), self._backend, self._inboxes
        posted, self._posted = self._posted, None
        # If the socket thread has work, it would else get the core while a send holds its lock.
        _yield()
        try:
            posted = posted or self._post()
            sends = [backend.send([x], peer, _TAG) for peer in self._peers]
            inboxes.reverse()
            try:  # noqa: SIM105
                self._posted = self._post()
            except RuntimeError:
                pass  # A rank may have finished already. If not, the next call reports it.
            for work in posted + sends:
                work.wait(limit)
        except RuntimeError as error:
            raise _stopped("an exchange", limit, error) from error
        if is_note or NOTE in inboxes[1].heads:
            inboxes[1].take_notes(expected=is_note)
        others = inboxes[1].views(x.dtype, shapes or (x.shape,) * self.size)
        return [*others[: self.rank], x, *others[self.rank :]]

    def _post(self) -> list[Any]:
        return [self._backend.recv(buffer, peer, _TAG) for peer, buffer in self._inboxes[0].buffers]


GROUPS: dict[str, Group] = {}

ORDERS: dict[str, list[int]] = {}
"""For each place along a mesh axis, its rank in the group. torch sorts those; a mesh may not."""


def _calm_socket_threads() -> None:
    """Stops gloo's socket threads from interrupting others as they wake.

    Such a thread spins on a lock until it gets it. With all cores busy it may have displaced the
    lock's holder, and a small all-reduce then takes a whole time slice: ten times as long.
    """
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if name.read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))


def position(group: str) -> int:
    """This process's place along the group's axis."""
    return ORDERS[group].index(GROUPS[group].rank)


def register(process_group: Any, members: Sequence[int] | None = None) -> str:
    """The name in `GROUPS` of a process group, whose global ranks lie in the order of `members`."""
    name = str(process_group.group_name)
    if name not in GROUPS or GROUPS[name].process_group is not process_group:
        GROUPS[name] = Group(process_group)
        ORDERS[name] = list(range(GROUPS[name].size))
        _calm_socket_threads()
    order = [dist.get_group_rank(process_group, rank) for rank in members or ()]
    if order == sorted(order):
        return name
    # Two meshes may share a process group, which can have only one set of posted receives.
    GROUPS[f"{name}{order}"], ORDERS[f"{name}{order}"] = GROUPS[name], order
    return f"{name}{order}"
