"""A job that the shared plan cannot run, such as one with a picture, on a thread of its own."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Generator
from typing import Any

from fxlathe.generation.entry import stream
from fxlathe.generation.loop import decode
from fxlathe.generation.opened import Opened
from fxlathe.generation.planning import engine_of
from fxlathe.generation.scheduling.job import Job, tokens_of
from fxlathe.generation.sequence import KVCache


@dataclasses.dataclass(eq=False)
class Conversation:
    cache: KVCache
    prompt: list[int]
    nbytes: int


class Apart:
    """Such jobs share their steps with one another, as any calls from several threads do."""

    def __init__(
        self, job: Job, opened: Opened, conversation: Conversation, wake: Callable[[], None]
    ) -> None:
        self.job, self.conversation, self._opened, self._wake = job, conversation, opened, wake
        self.error: Exception | None = None
        self.tokens = 0
        self.is_done = self.is_dropped = False
        self.thread = threading.Thread(target=self._run, name="fxlathe-apart", daemon=True)
        self.thread.start()

    def _steps(self) -> Generator[Any, None, None]:
        job, opened, cache = self.job, self._opened, self.conversation.cache
        model, request = opened.model(), job.request
        if request is None:
            yield from stream(
                model, job.inputs, cache=cache, kv_dtype=opened.kv_dtype, **job.settings
            )
            return
        engine = engine_of(model, opened.kv_dtype)
        for tokens in decode(engine, opened.model, request, kv_dtype=opened.kv_dtype):
            yield request.choices.pop(0) if request.choices else tokens

    def _run(self) -> None:
        try:
            with contextlib.closing(steps := self._steps()):
                for step in steps:
                    self.tokens += 1
                    if self.is_dropped:
                        break
                    self.job.hear(tokens_of(step)[0])
                    self._wake()
        except Exception as error:
            self.error = error
        finally:
            self.is_done = True
            self._wake()
