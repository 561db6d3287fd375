"""Runs one native plan, from its plain data."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxlathe.kernels import native
from fxlathe.kernels.torch_private import address_of

# torch takes `data_ptr` for a write. It moves a lazily cloned tensor, with its views, to memory of
# its own, so a call asks for it on what it writes, and only then takes the addresses.
_address, _own = address_of, Tensor.data_ptr
_CPU, _WORTH_JOINING = torch.device("cpu"), 256
_Getter = Callable[[list[int]], tuple[int, ...]]

Run = tuple[Sequence[Any], list[int], list[int]]
"""One call's inputs, its tensors' addresses, and which inputs torch has to learn were written."""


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

    def with_flag(self, kernel: str, field: str) -> "Segment":
        """A copy that sets this field in every call of a kernel."""
        at, on = native.signature(kernel).names.index(field), (native.Plan.PLAIN, 1)
        steps = [
            [name, [*words[:at], on, *words[at + 1 :]] if name == kernel else words]
            for name, words in self.data["steps"]
        ]
        return Segment(self.data | {"steps": steps})

    def native_plan(self) -> Any:
        isa = native.isa()
        if isa not in self._plans:
            parts = (self.data[key] for key in ("terms", "steps", "temporaries"))
            self._plans[isa] = native.Plan(isa, *parts, self._count + len(self._outputs))
        return self._plans[isa]

    def partial(self, fixed: Mapping[int, Tensor]) -> Callable[..., Run]:
        """Makes a `Run` from the inputs that are not in `fixed`, whose tensors must never move.

        It does not touch those again, which saves a cache miss or two on each of hundreds. Each
        `Run` holds until the next is made.
        """
        count = max(self._count, *(index + 1 for index, _ in self._symbols), 0)
        inputs: list[Any] = [fixed.get(index) for index in range(count)]
        free = [index for index in range(count) if index not in fixed]
        for index in fixed.keys() & self._written:
            _own(fixed[index])
        addresses = [0 if x is None else _address(x) for x in inputs[: self._count]]
        moving = [index for index in free if index < self._count]
        written = [index for index in self._written if index not in fixed]

        def complete(*rest: Any) -> Run:
            for index, value in zip(free, rest, strict=True):
                inputs[index] = value
            for index in written:
                _own(inputs[index])
            for index in moving:
                addresses[index] = _address(inputs[index])
            return inputs, addresses.copy(), written

        return complete

    def __call__(self, *inputs: Any) -> tuple[Tensor, ...]:
        for index in self._written:
            _own(inputs[index])
        return self.run([(inputs, list(map(_address, inputs[: self._count])), self._written)])[0]

    def run(self, runs: Sequence[Run]) -> list[tuple[Tensor, ...]]:
        """The results of each run, as it gives them alone. One read of the weights serves all."""
        plan = self.native_plan()
        calls, forms, copies = [], [], []
        for inputs, addresses, written in runs:
            symbols = [
                inputs[i] if d is None else inputs[i].shape[d] if d >= 0 else inputs[i].stride(~d)
                for i, d in self._symbols
            ]
            numbers = plan.evaluate(symbols)
            for index, dtype, sizes, steps in self._checked:
                tensor, shape, strides = inputs[index], sizes(numbers), steps(numbers)
                if tensor.shape != shape or tensor.stride() != strides or tensor.dtype != dtype:
                    copy = _conformed(tensor, dtype, shape, strides)
                    addresses[index] = _address(copy)
                    copies.append((copy, tensor if index in written else None))
            calls.append((symbols, addresses))
            forms.append([(dtype, x(numbers), y(numbers)) for dtype, x, y in self._outputs])
        outputs = [_end_to_end(each) for each in zip(*forms, strict=True)]
        results = list(zip(*outputs, strict=True)) or [()] * len(runs)
        for (_, addresses), tensors in zip(calls, results, strict=True):
            addresses += map(_address, tensors)
        torch.get_num_threads()  # See `native.run`.
        fault = plan.run(calls)
        for copy, original in copies:
            if original is not None:
                original.copy_(copy)
        if changed := [inputs[index] for inputs, _, written in runs for index in written]:
            torch.autograd.graph.increment_version(changed)
        if fault:
            raise IndexError(self.data["faults"][fault - 1])
        return results if len(runs) == 1 else [tuple(map(_aligned, each)) for each in results]


def _aligned(x: Tensor) -> Tensor:
    """As a new tensor is. The order of torch's sums may depend on it."""
    if _address(x) % 64 == 0:
        return x
    span = _span(x.shape, x.stride())
    return x.as_strided((span,), (1,)).clone().as_strided(x.shape, x.stride())


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 0 if 0 in shape else 1 + sum(map(operator.mul, shape, strides)) - sum(strides)


def _end_to_end(forms: Sequence[tuple[Any, ...]]) -> list[Tensor]:
    """One output for each run, in one block: a kernel joins only rows that follow each other."""
    if len(forms) == 1 or math.prod(forms[0][1]) < _WORTH_JOINING:
        return [torch.empty_strided(*form, dtype=dtype, device=_CPU) for dtype, *form in forms]
    spans = [_span(shape, strides) for _, shape, strides in forms]
    parts = torch.empty(sum(spans), dtype=forms[0][0], device=_CPU).split(spans)
    return [part.as_strided(*form[1:]) for part, form in zip(parts, forms, strict=True)]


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
