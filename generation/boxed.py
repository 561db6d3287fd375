"""Gives the form of a cache to a state that a model takes and returns as a list, as RWKV does."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import Cache


class Boxed(Cache):
    def __init__(self) -> None:
        super().__init__(layers=[])
        self.state: list[Tensor] | None = None
        self.length = 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.state = self.state and [x[beam_idx] for x in self.state]


def name_of_state(model: Any) -> str:
    """Of a model's argument, and of the field of its output."""
    takes = inspect.signature(type(model).forward).parameters
    return "state" if "state" in takes and "cache" not in takes else "cache"


def unboxing(call: Callable[..., Any], /, *args: Any, **arguments: Any) -> Any:
    if not isinstance(box := arguments.get("cache"), Boxed):
        return call(*args, **arguments)
    del arguments["cache"]
    output = call(*args, **arguments, state=box.state)
    text = arguments.get("input_ids")
    box.length += (arguments["inputs_embeds"] if text is None else text).shape[1]
    box.state, output["state"] = output["state"], box
    return output
