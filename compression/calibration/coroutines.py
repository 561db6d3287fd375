"""Calls of a model that stop at a layer and go on later, so that all batches advance together.

Each layer then sees its inputs from every batch at once, after the layers before it were
compressed, at the cost of one pass. Threads serve as coroutines: only one ever runs.
"""

import contextlib
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from fxlathe.kernels import native

Request = TypeVar("Request")


class _Abandoned(BaseException):
    """Unwinds a call that will not be resumed. The model's `except Exception` lets it through."""


class Coroutine(Generic[Request]):
    """Runs `body`, which may call `pause`, from one pause to the next."""

    def __init__(self, body: Callable[[], object]) -> None:
        self.request: Request | None = None
        """What it last paused with; None before it starts and after it ends."""
        self._go, self._requests = queue.SimpleQueue[bool](), queue.SimpleQueue[Request | None]()
        self._thread = ThreadPoolExecutor(1)
        self._call = self._thread.submit(self._run, body)

    def _run(self, body: Callable[[], object]) -> None:
        try:
            with contextlib.suppress(_Abandoned):
                if self._go.get():
                    body()
        finally:
            self._requests.put(None)

    def pause(self, request: Request) -> None:
        # OpenMP keeps a team for each calling thread, and aborts once it can start no more.
        native.release_threads()
        self._requests.put(request)
        if not self._go.get():
            raise _Abandoned

    def resume(self) -> None:
        """Runs it to its next pause or its end, and raises what it raised."""
        self._go.put(True)
        self.request = self._requests.get()
        if self.request is None:
            self.close()
            self._call.result()

    def close(self) -> None:
        """Ends it, if need be after waiting for its next pause."""
        self._go.put(False)
        self._thread.shutdown()
