"""A model's inputs, in the forms that users hand over."""

import contextlib
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import itemgetter
from typing import Any

from torch import Tensor, nn
from tqdm import tqdm

from fxlathe.kernels.torch_private import tree_leaves, tree_map_only

_TOKENS_AT_ONCE = 512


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

    @property
    def kind(self) -> tuple[int, frozenset[str]]:
        """Batches that differ in this, as with and without pictures, may reach other layers."""
        return len(self.args), frozenset(self.kwargs)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(*tree_map_only(Tensor, change, (self.args, self.kwargs)))

    def beside(self, model: nn.Module) -> "Batch":
        """On the model's device."""
        held = itertools.chain(model.parameters(), model.buffers())
        device = next((tensor.device for tensor in held if not tensor.is_meta), None)
        return self.map(lambda tensor: tensor.to(device))

    def copy(self) -> "Batch":
        """Its own tensors: a model may write to its inputs, and they may be inference tensors."""
        return self.map(lambda tensor: tensor.detach().clone())

    def split(self, model: nn.Module) -> "list[Batch]":
        """Smaller batches, to bound a backward pass's memory, where the batch axis is known."""
        tensors = [v for v in tree_leaves((self.args, self.kwargs)) if isinstance(v, Tensor)]
        if getattr(model, "main_input_name", None) != "input_ids" or not tensors:
            return [self]
        if any(tensor.dim() != 2 or len(tensor) != len(tensors[0]) for tensor in tensors):
            return [self]
        step = max(_TOKENS_AT_ONCE // max(tensors[0].shape[1], 1), 1)
        return [self.map(itemgetter(slice(i, i + step))) for i in range(0, len(tensors[0]), step)]

    def run(self, model: nn.Module) -> Any:
        # A cache of every layer's keys and values would outweigh all else that a pass holds.
        caches = "use_cache" in inspect.signature(model.forward).parameters
        try:
            return model(*self.args, **({"use_cache": False} if caches else {}) | self.kwargs)
        except Exception as error:
            given = [*map(_form, self.args), *(f"{k}={_form(v)}" for k, v in self.kwargs.items())]
            error.add_note(
                f"fxlathe called model({', '.join(given)}). Each batch must be the inputs of one "
                "call: tensors with a batch axis, as a tokenizer's return_tensors='pt' gives."
            )
            raise


def _form(value: object) -> str:
    return f"Tensor{list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def items_of(inputs: object, what: str) -> list[Any]:
    """Reads an iterable of batches once. A lone tensor or dict is one batch."""
    if isinstance(inputs, Tensor | Mapping):
        return [inputs]
    if isinstance(inputs, str | bytes) or not isinstance(inputs, Iterable):
        raise TypeError(
            f"{what} must be an iterable of the model's inputs, such as a list of tensors or a "
            f"DataLoader, not {inputs!r:.60}. Tokenise text first."
        )
    if not (items := list(inputs)):
        raise ValueError(f"{what} holds no batch. A generator can be read only once.")
    return items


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


def float_outputs(output: Any) -> list[Tensor]:
    """The float tensors that a call returned; of a transformers output with logits, those."""
    if isinstance(output, Mapping) and isinstance(output.get("logits"), Tensor):
        return [output["logits"]]
    if isinstance(output, Tensor):
        return [output] if output.is_floating_point() else []
    if isinstance(output, Mapping):
        output = list(output.values())
    elif dataclasses.is_dataclass(output):
        output = [getattr(output, field.name) for field in dataclasses.fields(output)]
    parts = output if isinstance(output, tuple | list) else ()
    return [tensor for part in parts for tensor in float_outputs(part)]


def progress(items: Iterable[Any], what: str, unit: str) -> Iterable[Any]:
    """A bar on stderr, which appears once the work has taken a while."""
    return tqdm(items, what, unit=unit, delay=2, mininterval=1)
