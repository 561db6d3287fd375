"""Finds the weights of a model that linear layers and lookups read."""

import contextlib
import copy
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxlathe.compression.inputs import Batch, evaluating
from fxlathe.compression.proxy import Source, View, WeightProxy, take
from fxlathe.kernels.torch_private import TorchDispatchMode

aten = torch.ops.aten

_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


@dataclasses.dataclass(eq=False)
class Weight:
    """A parameter and what is known of its use. As a `Source` it notes uses and stays dense."""

    names: list[str]
    parameter: Tensor
    multiplied: bool = False
    looked_up: bool = False
    transposed: bool = False

    def __post_init__(self) -> None:
        self.name = self.names[0]

    def matrices(self) -> list[Tensor]:
        """Its matrices as `[outputs, inputs]`: one, or several for stacked experts."""
        values = self.parameter.detach()
        values = values.mT if self.transposed else values
        return list(values.unbind()) if values.dim() == 3 else [values]

    def is_packed_product(self, view: View) -> bool:
        """Whether a product with this view sums over the packed weight's columns, all of them."""
        return view.transposed == self.transposed and not (view.rows and view.transposed)

    def note_product(self, transposed: bool) -> None:
        # Used both ways, it is packed for the way that lookups read it too.
        self.transposed = transposed and (self.transposed or not self.multiplied)
        self.multiplied = True

    def linear(self, x: Tensor, view: View, bias: Tensor | None) -> Tensor:
        self.note_product(view.transposed)
        return F.linear(x, self.dense(view, x.dtype), bias)

    def lookup(self, ids: Tensor, view: View, dtype: torch.dtype) -> Tensor:
        self.looked_up = True
        return F.embedding(ids, take(self.parameter.detach(), view)).to(dtype)

    def dense(self, view: View, dtype: torch.dtype) -> Tensor:
        return take(self.parameter.detach(), view).to(dtype).contiguous()


def owned_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """Each parameter under each of its names, with its module and its name there."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for local, parameter in list(module._parameters.items()):
            if parameter is not None:
                yield f"{prefix}.{local}" if prefix else local, module, local, parameter


@contextlib.contextmanager
def substituted(model: nn.Module, sources: dict[int, Source]) -> Iterator[None]:
    """Routes every use of some parameters, keyed by `id`, to their sources."""
    places = [place for place in owned_parameters(model) if id(place[3]) in sources]
    try:
        for _, module, local, parameter in places:
            proxy: Any = WeightProxy(
                sources[id(parameter)], parameter.shape, parameter.dtype, parameter.device
            )
            module._parameters[local] = proxy
        # A compiled model would trace through the stand-ins. None exists before Dynamo is imported.
        compiled = places and "torch._dynamo" in sys.modules
        with torch.compiler.set_stance("force_eager") if compiled else contextlib.nullcontext():
            yield
    finally:
        for _, module, local, parameter in places:
            module._parameters[local] = parameter  # type: ignore[assignment]


def find_weights(model: nn.Module, examples: Iterable[Batch] = ()) -> list[Weight]:
    """The weights of known modules, and those that running `examples` shows to be linear."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise TypeError("TorchScript modules cannot be compressed. Use the original Python module.")
    weights: dict[int, Weight] = {}
    pinned: set[int] = set()
    for name, module, local, parameter in owned_parameters(model):
        if isinstance(parameter, nn.UninitializedParameter):
            raise ValueError(f"{name} belongs to a lazy module. Run the model once first.")
        if not parameter.is_floating_point() or parameter.dim() not in (2, 3):
            continue
        if id(parameter) in weights:
            weights[id(parameter)].names.append(name)
        weight = weights.setdefault(id(parameter), Weight([name], parameter))
        if parameter.numel() == 0 or getattr(module, "max_norm", None) is not None:
            pinned.add(id(parameter))  # With `max_norm`, each lookup rewrites rows.
        elif isinstance(module, nn.Embedding) and local == "weight":
            weight.looked_up = True
        elif _is_torch_linear(module, local):
            weight.note_product(transposed=False)
        elif (form := plain_linear_form(module)) is not None:
            weight.note_product(form.transposed)
    free = {key: weight for key, weight in weights.items() if key not in pinned}
    _observe(model, {key: w for key, w in free.items() if not _is_used(w)}, examples)
    for weight in free.values():
        weight.transposed &= not weight.looked_up
    return [weight for weight in free.values() if _is_used(weight)]


def _is_used(weight: Weight) -> bool:
    return weight.multiplied or weight.looked_up


def _is_torch_linear(module: nn.Module, local: str) -> bool:
    if isinstance(module, nn.MultiheadAttention):
        return local in _ATTENTION_WEIGHTS
    return isinstance(module, nn.Linear) and local == "weight"


def _observe(model: nn.Module, unknown: dict[int, Weight], examples: Iterable[Batch]) -> None:
    with substituted(model, dict(unknown)), evaluating(model), torch.no_grad():
        for batch in examples if unknown else ():
            batch.run(model)
    for weight in unknown.values():
        # Tables of position biases are looked up too, and padding would make them larger.
        weight.looked_up &= weight.multiplied or weight.parameter.shape[-1] >= 32


@dataclasses.dataclass(frozen=True)
class LinearForm:
    """A module that is a linear layer and nothing more, with its parameters' names."""

    weight: str
    bias: str | None
    transposed: bool


def plain_linear_form(module: nn.Module) -> LinearForm | None:
    """Recognises modules like GPT-2's Conv1D by what their forward does on meta tensors."""
    parameters = {name: value for name, value in module._parameters.items() if value is not None}
    matrices = [name for name, value in parameters.items() if value.dim() == 2]
    vectors = [name for name, value in parameters.items() if value.dim() == 1]
    if module._modules or module._buffers or "forward" in vars(module):
        return None
    if len(matrices) != 1 or len(vectors) > 1 or len(parameters) != 1 + len(vectors):
        return None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    for transposed in (True, False):
        form = LinearForm(matrices[0], vectors[0] if vectors else None, transposed)
        if all(_acts_as(module, form, training) for training in (False, True)):
            return form
    return None


class _Arithmetic(TorchDispatchMode):
    """Lists the ops that run, leaving out those that only reshape."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = []

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in (aten.view.default, aten._unsafe_view.default, aten.t.default):
            self.calls.append((func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))


def _acts_as(module: nn.Module, form: LinearForm, training: bool) -> bool:
    twin = copy.copy(module)
    twin.training = training
    with torch.inference_mode(False), torch.no_grad():
        metas: dict[str, Any] = {
            name: None if value is None else torch.empty(value.shape, device="meta")
            for name, value in module._parameters.items()
        }
        vars(twin)["_parameters"] = metas
        weight = metas[form.weight].t() if form.transposed else metas[form.weight]
        x = torch.empty(5, 7, weight.shape[1], device="meta")
        try:
            with _Arithmetic() as seen:
                y = twin.forward(x)
        except Exception:  # The guess at its input was wrong, so it is not this linear layer.
            return False
    if not isinstance(y, Tensor) or y.shape != (5, 7, len(weight)) or not y.is_contiguous():
        return False
    calls = [call for call in seen.calls if call[0] != aten.permute.default or call[1][0].dim() > 2]
    bias = metas.get(form.bias or "")
    ops = [func for func, _, kwargs in calls if not kwargs]
    if bias is None:
        fits = ops == [aten.mm.default]
    else:
        fits = ops in ([aten.addmm.default], [aten.mm.default, aten.add.Tensor])
        fits = fits and any(argument is bias for argument in calls[-1][1])
    if not fits or len(ops) != len(calls):
        return False
    left, right = calls[0][1][-2:]
    operands = (left._base, right._base if right._is_view() else right)
    read_as_expected = right.shape == weight.t().shape and right.stride() == weight.t().stride()
    return operands[0] is x and operands[1] is metas[form.weight] and read_as_expected
