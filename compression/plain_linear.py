"""Recognises a module that is one linear layer, such as GPT-2's Conv1D, by what it computes."""

import copy
import dataclasses
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.kernels import torch_private
from fxlathe.kernels.torch_private import TorchDispatchMode, base_of

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class LinearForm:
    """The names of such a module's parameters."""

    weight: str
    bias: str | None
    transposed: bool


def plain_linear_form(module: nn.Module) -> LinearForm | None:
    if torch_private.children_of(module) or torch_private.buffers_of(module):
        return None
    parameters = sorted(module.named_parameters(), key=lambda item: -item[1].dim())
    if [value.dim() for _, value in parameters] not in ([2], [2, 1]) or "forward" in vars(module):
        return None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    weight, bias, *_ = *(name for name, _ in parameters), None
    for form in (LinearForm(str(weight), bias, transposed) for transposed in (True, False)):
        if all(_acts_as(module, form, training) for training in (False, True)):
            return form
    return None


class _Arithmetic(TorchDispatchMode):
    """Lists the ops that run, leaving out those that only reshape or transpose a matrix."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[tuple[Any, tuple[Any, ...]]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        transposes = op in (aten.t.default, aten.permute.default) and args[0].dim() <= 2
        if not transposes and op not in (aten.view.default, aten._unsafe_view.default):
            self.calls.append((None if kwargs else op, args))
        return op(*args, **(kwargs or {}))


def _acts_as(module: nn.Module, form: LinearForm, training: bool) -> bool:
    """Runs a copy on meta tensors."""
    twin = copy.copy(module)
    twin.training = training
    with torch.inference_mode(False), torch.no_grad():
        metas: dict[Any, Any] = {
            name: None if value is None else torch.empty(value.shape, device="meta")
            for name, value in torch_private.parameters_of(module).items()
        }
        vars(twin)[torch_private.PARAMETERS] = metas
        matrix = metas[form.weight] if form.transposed else metas[form.weight].t()
        x = torch.empty(5, 7, len(matrix), device="meta")
        try:
            with _Arithmetic() as seen:
                y = twin.forward(x)
        except Exception:  # The guess at its input was wrong, so it is not this linear layer.
            return False
    if not isinstance(y, Tensor) or y.shape != (5, 7, matrix.shape[1]) or not y.is_contiguous():
        return False
    with_bias = ([aten.addmm.default], [aten.mm.default, aten.add.Tensor])
    if [op for op, _ in seen.calls] not in (with_bias if form.bias else ([aten.mm.default],)):
        return False
    if form.bias and not any(argument is metas[form.bias] for argument in seen.calls[-1][1]):
        return False
    left, right = seen.calls[0][1][-2:]
    same_way = (right.shape, right.stride()) == (matrix.shape, matrix.stride())
    return base_of(left) is x and base_of(right) is metas[form.weight] and same_way
