"""Calls of a model that stop at a layer and go on later, so that all batches advance together.

Each layer then sees its inputs from every batch at once, after the layers before it were
compressed, at the cost of one pass. Threads serve as coroutines: only one ever runs.
"""

import ctypes
import sys
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from fxlathe.kernels import native

Request = TypeVar("Request")


def release_free_memory() -> None:
    """glibc keeps what each thread frees for that thread, which adds up to gigabytes here."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


class _Abandoned(BaseException):
    """Unwinds a call that will not be resumed. The model's `except Exception` lets it through."""


class Coroutine(Generic[Request]):
    """`body` starts at the first `resume`, and may call `pause`."""

    def __init__(self, body: Callable[[], object]) -> None:
        self.request: Request | None = None
        """What it last paused with; None before it starts and after it ends."""
        self._body = body
        self._go, self._stopped = threading.Semaphore(0), threading.Semaphore(0)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._error: BaseException | None = None
        self._abandoned = False

    def _run(self) -> None:
        try:
            self._body()
        except _Abandoned:
            pass
        except BaseException as error:
            self._error = error
        finally:
            self._stopped.release()

    def pause(self, request: Request) -> None:
        # OpenMP keeps a team for each calling thread, and aborts once it can start no more.
        native.release_threads()
        self.request = request
        self._stopped.release()
        self._go.acquire()
        self.request = None
        if self._abandoned:
            raise _Abandoned

    def resume(self) -> None:
        """Runs it to its next pause or its end, and raises what it raised."""
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._go.release()
        self._stopped.acquire()
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        """Ends it, if need be after waiting for its next pause."""
        self._abandoned = True
        self._go.release()
        if self._thread.ident is not None:
            self._thread.join()
