"""Lets calls from several threads share their steps.

There is no thread of its own. The first caller to ask for a step runs it, for all who have asked by
the time that it starts. Sequences thus join and leave between any two steps.
"""

import dataclasses
import threading
import time

from torch import Tensor

from fxlathe.generation.runner import Feed, Runner

# How long a step waits for those who were in the last one, and are choosing their tokens. One that
# has finished, or has a slow reader, costs the others that much once.
_SECONDS_FOR_EACH, _SHARE_OF_A_STEP = 0.002, 0.5


@dataclasses.dataclass
class _Batch:
    feeds: dict[int, Feed] = dataclasses.field(default_factory=dict)
    """By thread."""
    logits: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    done: threading.Event = dataclasses.field(default_factory=threading.Event)


class Engine:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._running = threading.Lock()
        self._joined = threading.Condition()
        self._next = _Batch()
        self._awaited, self._deadline = set[int](), 0.0

    def step(self, feed: Feed) -> Tensor:
        """The logits after the feed's last token, as float32 [rows, vocabulary]."""
        thread = threading.get_ident()
        with self._joined:
            batch = self._next
            batch.feeds[thread], leads = feed, not batch.feeds
            if self._all_joined():
                self._joined.notify()
        try:
            if leads:
                self._lead(batch)
            else:
                batch.done.wait()
        finally:
            batch.done.wait()  # Even if interrupted: the step may be writing to this feed's state.
        if thread in batch.logits:
            return batch.logits[thread]
        # The shared step failed. Alone, each meets its own error and no other's.
        with self._running:
            return self.runner.step([feed])[0]

    def _all_joined(self) -> bool:
        return self._awaited <= self._next.feeds.keys()

    def _close(self, batch: _Batch) -> None:
        with self._joined:
            if self._next is batch:
                self._next = _Batch()

    def _lead(self, batch: _Batch) -> None:
        try:
            with self._running:
                with self._joined:
                    self._joined.wait_for(self._all_joined, self._deadline - time.monotonic())
                    self._close(batch)
                start = time.monotonic()
                logits = self.runner.step(list(batch.feeds.values()))
                batch.logits = dict(zip(batch.feeds, logits, strict=True))
                self._awaited, end = set(batch.feeds), time.monotonic()
                patience = min(_SECONDS_FOR_EACH * len(logits), _SHARE_OF_A_STEP * (end - start))
                self._deadline = end + patience
        except Exception:
            if len(batch.feeds) == 1:
                raise
        finally:
            self._close(batch)
            batch.done.set()
