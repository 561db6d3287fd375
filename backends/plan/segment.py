"""Runs one native plan, from its plain data."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxlathe.kernels import native

_address = Tensor.data_ptr
_Getter = Callable[[list[int]], tuple[int, ...]]


def _getter(places: Sequence[int]) -> _Getter:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return lambda numbers: tuple(numbers[place] for place in places)


def _form(dtype: str, shape: Sequence[int], strides: Sequence[int]) -> tuple[Any, ...]:
    return getattr(torch, dtype), _getter(shape), _getter(strides)


class Segment:
    """Takes the plan's input tensors and returns a tuple of new ones.

    Besides what `Builder.finish` writes, the data has `inputs` (a count), and these lists:
    `symbols`, each `[input, axis]` for a size, `[input, ~axis]` for a stride or `[input, None]` for
    an int after the tensors; `checked`, each an input and its form; and `outputs`, each a form.
    A form is a dtype, then the places of the sizes and of the strides among the plan's numbers.
    """

    __name__ = "native_plan"

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data
        self._symbols, self._count = data["symbols"], data["inputs"]
        self._checked = [(index, *_form(*form)) for index, *form in data["checked"]]
        self._written = data["written"]
        self._outputs = [_form(*form) for form in data["outputs"]]
        self._plans: dict[str, Any] = {}

    def __deepcopy__(self, memo: Any) -> "Segment":
        return self

    def native_plan(self) -> Any:
        isa = native.isa()
        if isa not in self._plans:
            parts = (self.data[key] for key in ("terms", "steps", "temporaries"))
            self._plans[isa] = native.Plan(isa, *parts, self._count + len(self._outputs))
        return self._plans[isa]

    def __call__(self, *inputs: Any) -> tuple[Tensor, ...]:
        plan = self.native_plan()
        symbols = [
            inputs[i] if d is None else inputs[i].shape[d] if d >= 0 else inputs[i].stride(~d)
            for i, d in self._symbols
        ]
        numbers = plan.evaluate(symbols)
        tensors = list(inputs[: self._count])
        for index, dtype, shape, strides in self._checked:
            tensor = tensors[index]
            if (tensor.shape, tensor.stride(), tensor.dtype) != (
                shape(numbers),
                strides(numbers),
                dtype,
            ):
                tensors[index] = _conformed(tensor, dtype, shape(numbers), strides(numbers))
        outputs = tuple(
            torch.empty_strided(shape(numbers), strides(numbers), dtype=dtype, device="cpu")
            for dtype, shape, strides in self._outputs
        )
        fault = self.execute(plan, symbols, [*tensors, *outputs])
        for index in self._written:
            if tensors[index] is not inputs[index]:
                inputs[index].copy_(tensors[index])
        if self._written:
            torch.autograd.graph.increment_version([inputs[index] for index in self._written])
        if fault:
            raise IndexError(self.data["faults"][fault - 1])
        return outputs

    def execute(self, plan: Any, symbols: list[int], tensors: list[Tensor]) -> int:
        torch.get_num_threads()  # See `native.run`.
        fault: int = plan.run(symbols, list(map(_address, tensors)))
        return fault


def _conformed(
    tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Tensor:
    """An op's real strides may differ from those that tracing predicted."""
    if tensor.shape != shape or tensor.dtype != dtype:
        raise RuntimeError(
            f"a graph that was traced for {dtype} of shape {shape} was given {tensor.dtype} of "
            f"shape {tuple(tensor.shape)}. Trace it again for these inputs."
        )
    axes = list(zip(shape, strides, tensor.stride(), strict=True))
    if all(size == 1 or wanted == actual for size, wanted, actual in axes):
        return tensor
    once = tuple(slice(None) if wanted else slice(1) for _, wanted, _ in axes)
    copy = tensor.new_empty_strided(shape, strides)
    copy[once] = tensor[once]
    return copy
