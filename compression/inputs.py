"""A model's inputs, in the forms that users hand over."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn


@dataclasses.dataclass(frozen=True)
class Batch:
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, inputs: object, what: str) -> "Batch":
        if isinstance(inputs, Tensor):
            return cls((inputs,), {})
        if isinstance(inputs, Mapping):
            return cls((), dict(inputs))
        if isinstance(inputs, tuple | list):
            return cls(tuple(inputs), {})
        raise TypeError(
            f"{what} must be the model's inputs: a tensor, a tuple of arguments, a dict or a "
            f"tokenizer's output, not {type(inputs).__name__}."
        )

    def run(self, model: nn.Module) -> Any:
        # A cache of every layer's keys and values would outweigh all else that a pass holds.
        if "use_cache" in inspect.signature(model.forward).parameters:
            return model(*self.args, **{"use_cache": False, **self.kwargs})
        return model(*self.args, **self.kwargs)


def batches_of(inputs: object, what: str) -> list[Batch]:
    """Reads an iterable of batches once. A lone tensor or dict is one batch."""
    if isinstance(inputs, Tensor | Mapping):
        return [Batch.of(inputs, what)]
    if isinstance(inputs, str | bytes) or not isinstance(inputs, Iterable):
        raise TypeError(
            f"{what} must be an iterable of the model's inputs, such as a list of tensors or a "
            f"DataLoader, not {inputs!r:.60}. Tokenise text first."
        )
    batches = [Batch.of(batch, f"each item of {what}") for batch in inputs]
    if not batches:
        raise ValueError(f"{what} holds no batch. A generator can be read only once.")
    return batches


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turns off dropout and the update of running statistics, for a while."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
