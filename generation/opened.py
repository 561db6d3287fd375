"""A language model that is ready to decode, perhaps without having been built."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxlathe.generation.engine import Engine
from fxlathe.generation.loop import decode
from fxlathe.generation.request import Request
from fxlathe.generation.sequence import KVCache
from fxlathe.generation.settings import Settings
from fxlathe.generation.speculation.assistant import draft_model, warn_unused


class Opened(NamedTuple):
    engine: Engine | str | None
    """The engine, or why there is none. None if an encoder runs first, in `fxlathe.generate`."""
    model: Callable[[], Any]
    """Builds the model, for a text that the plan cannot finish."""
    config: dict[str, Any]
    """The generation config."""
    nbytes: int
    """Of all the model's tensors."""
    mesh: Any
    kv_dtype: Any
    device: torch.device = torch.device("cpu")
    draft: Engine | str | None = None
    """The engine of a smaller model, or why it has none."""

    def stream(self, ids: Tensor, cache: KVCache | None = None, **given: Any) -> Iterator[Tensor]:
        return self.start(ids, cache, **given)[1]

    def start(
        self, ids: Tensor, cache: KVCache | None, **given: Any
    ) -> tuple[Request, Iterator[Tensor]]:
        if self.engine is None:
            raise ValueError("this takes a causal language model, not an encoder-decoder.")
        inputs = {"input_ids": ids, "attention_mask": ids.new_ones(ids.shape)}
        request = Request(inputs, Settings.of(self.config, given), self.mesh, device=self.device)
        if self.draft is not None and isinstance(self.engine, str):
            warn_unused(self.engine)
        elif self.draft is not None:
            request.draft_model = draft_model(self.draft, cache)
        return request, decode(self.engine, self.model, request, cache, kv_dtype=self.kv_dtype)
