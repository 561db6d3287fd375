"""A decoder that imports first, so that its loading and its first call can be timed alone."""

import time

from engines import pytorch_decoder
from fxlathe import compile, load, stream  # noqa: F401  Each is imported on first use.


class Engine(pytorch_decoder.Engine):
    def __init__(self, name: str, source: str, threads: int, **settings: str) -> None:
        start = time.perf_counter()
        super().__init__(name, source, threads, **settings)
        self._loading = time.perf_counter() - start

    def loading(self) -> float:
        return self._loading
