"""Lets calls from several threads share their steps.

There is no thread of its own. A caller runs a step for all who have asked by then, so sequences
join and leave between any two steps. No caller relies on another: when its short wait ends with no
answer, it runs the step itself. An interrupt can thus stop any of them at any point.
"""

import contextlib
import dataclasses
import queue
import threading
import time
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from fxlathe.generation.runner import Feed, Runner
from fxlathe.kernels import native

# How long a step waits for those who were in the last one, and are choosing their tokens. One that
# has finished, or has a slow reader, costs the others that much once.
_SECONDS_FOR_EACH, _SHARE_OF_A_STEP = 0.002, 0.5
# The others leave the step to its leader for this much longer, so that they sleep through it.
_GRACE = 0.05

Onward = Callable[[Tensor], Feed | None]
"""Takes a step's logits, and gives the sequence's next feed if it has one."""


@dataclasses.dataclass
class _Ticket:
    feed: Feed
    onward: Onward | None
    served: bool = False
    outcome: Tensor | Exception | None = None
    bell: queue.SimpleQueue[None] = dataclasses.field(default_factory=queue.SimpleQueue)
    """Wakes its caller. Unlike a `Condition`, it is never left half way by an interrupt."""

    def take(self, outcome: Tensor | Exception | None, goes_on: bool) -> None:
        if goes_on and self.onward and isinstance(outcome, Tensor):
            try:
                if feed := self.onward(outcome):
                    self.feed = feed
                    return
                outcome = None
            except Exception as error:
                outcome = error
        self.outcome, self.served = outcome, True
        self.bell.put(None)


class Engine:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._forget_callers()
        _engines.add(self)

    def _forget_callers(self) -> None:
        self._lock = threading.Lock()
        self._tickets: dict[int, _Ticket] = {}
        self._leader, self._awaited, self._deadline = 0, set[int](), 0.0

    def step(self, feed: Feed, onward: Onward | None = None) -> Tensor | None:
        """The logits after the feed's last token, as float32 [rows, vocabulary].

        Any caller's thread may hand them to `onward` instead, and go on with its feed, which saves
        waking this one for each token. The result is None if `onward` has taken the last of them.
        """
        thread = threading.get_ident()
        if not (self._tickets or self._lock.locked()) and self._awaited <= {thread}:
            with self._lock:  # With nobody to share with, the rest would slow a small model.
                return self.runner.step([feed])[0]
        ticket = _Ticket(feed, onward)
        try:
            self._tickets[thread] = ticket  # Without the lock, which a running step holds.
            while not ticket.served:
                # A busy leader would keep a caller that queued for the lock from leaving.
                led = self._leader != thread and self._leader in self._tickets
                if seconds := _GRACE if led and self._lock.locked() else self._try_to_serve(ticket):
                    with contextlib.suppress(queue.Empty):
                        ticket.bell.get(timeout=seconds)
        finally:
            self._tickets.pop(thread, None)
            if self._leader == thread and (heir := next(iter(self._waiting().values()), None)):
                heir.bell.put(None)  # It may have left its next step to this caller.
        if isinstance(outcome := ticket.outcome, Exception):
            raise outcome
        # The thread that ran the step may have been in inference mode, where this one is not.
        if outcome is not None and outcome.is_inference() and not torch.is_inference_mode_enabled():
            return outcome.clone()
        return outcome

    def _waiting(self) -> dict[int, _Ticket]:
        return {thread: each for thread, each in self._tickets.copy().items() if not each.served}

    def _try_to_serve(self, ticket: _Ticket) -> float | None:
        """Runs a step if it is this caller's turn, or else says how long to wait."""
        with self._lock:
            if ticket.served:
                return None
            waiting = self._waiting()
            # The last leader's OpenMP team is still awake.
            leader = waiting.get(self._leader) or next(iter(waiting.values()))
            complete, patience = self._awaited <= waiting.keys(), self._deadline - time.monotonic()
            if patience <= 0 or (complete and leader is ticket):
                self._serve(waiting)
                return None
            if complete:
                leader.bell.put(None)
            return patience + (0 if leader is ticket else _GRACE)

    def _serve(self, tickets: dict[int, _Ticket]) -> None:
        start, outcomes = time.monotonic(), self._outcomes([each.feed for each in tickets.values()])
        # Only the main thread gets interrupts, and one must not break off another caller's work.
        goes_on = threading.current_thread() is not threading.main_thread()
        for ticket, outcome in zip(tickets.values(), outcomes, strict=True):
            ticket.take(outcome, goes_on)
        end, self._leader = time.monotonic(), threading.get_ident()
        self._awaited = {key for key, each in tickets.items() if isinstance(each.outcome, Tensor)}
        patience = min(_SECONDS_FOR_EACH * len(tickets), _SHARE_OF_A_STEP * (end - start))
        self._deadline = end + patience

    def _outcomes(self, feeds: list[Feed]) -> list[Tensor | Exception]:
        try:
            return [*self.runner.step(feeds)]
        except Exception as error:
            if len(feeds) == 1:
                return [error]
        return [self._outcomes([feed])[0] for feed in feeds]  # Each meets only its own error.


def _after_fork() -> None:
    for engine in _engines:
        engine._forget_callers()


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
native.register_at_fork(after_in_child=_after_fork)
