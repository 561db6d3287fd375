"""Lets calls from several threads share their steps.

There is no thread of its own. A caller runs a step for all who have asked by then, so sequences
join and leave between any two steps. No caller relies on another: when its short wait ends with no
answer, it runs the step itself. An interrupt can thus stop any of them at any point.
"""

import contextlib
import dataclasses
import os
import queue
import threading
import time
import weakref

import torch
from torch import Tensor

from fxlathe.generation.runner import Feed, Runner

# How long a step waits for those who were in the last one, and are choosing their tokens. One that
# has finished, or has a slow reader, costs the others that much once.
_SECONDS_FOR_EACH, _SHARE_OF_A_STEP = 0.002, 0.5


@dataclasses.dataclass
class _Ticket:
    feed: Feed
    served: bool = False
    logits: Tensor | None = None
    """None if the shared step failed."""
    bell: queue.SimpleQueue[None] = dataclasses.field(default_factory=queue.SimpleQueue)
    """Wakes its caller. Unlike a `Condition`, it is never left half way by an interrupt."""


class Engine:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._forget_callers()
        _engines.add(self)

    def _forget_callers(self) -> None:
        self._lock = threading.Lock()
        self._tickets: dict[int, _Ticket] = {}
        self._awaited, self._deadline = set[int](), 0.0

    def step(self, feed: Feed) -> Tensor:
        """The logits after the feed's last token, as float32 [rows, vocabulary]."""
        thread, ticket = threading.get_ident(), _Ticket(feed)
        try:
            self._tickets[thread] = ticket  # Without the lock, which a running step holds.
            while not ticket.served:
                self._serve_or_wait(ticket)
        finally:
            self._tickets.pop(thread, None)
        if ticket.logits is None:
            with self._lock:  # Alone, each meets its own error and no other's.
                return self.runner.step([feed])[0]
        # The thread that ran the step may have been in inference mode, where this one is not.
        foreign = ticket.logits.is_inference() and not torch.is_inference_mode_enabled()
        return ticket.logits.clone() if foreign else ticket.logits

    def _serve_or_wait(self, ticket: _Ticket) -> None:
        with self._lock:
            if ticket.served:
                return
            waiting = {key: each for key, each in self._tickets.copy().items() if not each.served}
            complete, first = self._awaited <= waiting.keys(), next(iter(waiting.values()))
            patience = self._deadline - time.monotonic()
            # The first to ask is mostly the same thread, whose OpenMP team is still awake.
            if patience <= 0 or (complete and first is ticket):
                return self._serve(waiting)
            if complete:
                first.bell.put(None)
        with contextlib.suppress(queue.Empty):
            ticket.bell.get(timeout=patience)

    def _serve(self, tickets: dict[int, _Ticket]) -> None:
        start, results = time.monotonic(), list[Tensor | None]([None] * len(tickets))
        try:
            results[:] = self.runner.step([each.feed for each in tickets.values()])
        except Exception:
            if len(tickets) == 1:
                raise
        for ticket, logits in zip(tickets.values(), results, strict=True):
            ticket.logits, ticket.served = logits, True
        end, self._awaited = time.monotonic(), set(tickets)
        patience = min(_SECONDS_FOR_EACH * len(tickets), _SHARE_OF_A_STEP * (end - start))
        self._deadline = end + patience
        for ticket in tickets.values():
            ticket.bell.put(None)


def _after_fork() -> None:
    for engine in _engines:
        engine._forget_callers()


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
