"""Finds the weights of a model that linear layers and lookups read."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxlathe.compression.inputs import Batch, evaluating
from fxlathe.compression.plain_linear import plain_linear_form
from fxlathe.compression.proxy import WeightProxy
from fxlathe.compression.sources import Source, View
from fxlathe.kernels.torch_private import parameters_of

_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


@dataclasses.dataclass(eq=False)
class Weight(Source):
    """A parameter and what is known of its use. As a `Source` it notes uses and stays dense."""

    names: list[str]
    parameter: Tensor
    form: View = dataclasses.field(default_factory=View)
    multiplied: bool = False
    looked_up: bool = False

    def __post_init__(self) -> None:
        self.name = self.names[0]

    def values(self, view: View | None = None) -> Tensor:
        """A part of it; by default all, as it is packed. Nothing else reads the parameter."""
        return (view or self.form).of(self.parameter.detach())

    @property
    def indices(self) -> list[int | None]:
        """`View.index` for each of its matrices: one, or several for stacked experts."""
        is_stack = self.parameter.dim() == 3 and not self.form.width
        return [*range(len(self.parameter))] if is_stack else [None]

    def matrices(self) -> list[Tensor]:
        """Each as `[outputs, inputs]`."""
        return [self.values(dataclasses.replace(self.form, index=at)) for at in self.indices]

    def note_product(self, view: View) -> None:
        # Used in several ways, it is packed as it is stored, which is how lookups read it too.
        form = View(transposed=view.transposed, width=view.width)
        self.form = View() if self.looked_up or (self.multiplied and form != self.form) else form
        self.multiplied = True

    def linear(self, x: Tensor, view: View, bias: Tensor | None) -> Tensor:
        self.note_product(view)
        return super().linear(x, view, bias)

    def lookup(self, ids: Tensor, view: View, dtype: torch.dtype) -> Tensor:
        self.looked_up, self.form = True, View()
        return F.embedding(ids, self.values(view)).to(dtype)

    def dense(self, view: View, dtype: torch.dtype) -> Tensor:
        return self.values(view).to(dtype).contiguous()


@dataclasses.dataclass
class Tap(Source):
    """Hands each product with a dense weight to a listener, which also computes it."""

    weight: Weight
    listener: Callable[[Weight, Tensor, View, Tensor | None], Tensor]

    def __post_init__(self) -> None:
        self.name = self.weight.name

    def linear(self, x: Tensor, view: View, bias: Tensor | None) -> Tensor:
        return self.listener(self.weight, x, view, bias)

    def lookup(self, ids: Tensor, view: View, dtype: torch.dtype) -> Tensor:
        return F.embedding(ids, self.weight.values(view)).to(dtype)

    def dense(self, view: View, dtype: torch.dtype) -> Tensor:
        return self.weight.dense(view, dtype)


def owned_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """Each parameter under each of its names, with its module and its name there."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for local, parameter in list(parameters_of(module).items()):
            if parameter is not None:
                yield f"{prefix}.{local}" if prefix else local, module, local, parameter


@contextlib.contextmanager
def substituted(model: nn.Module, sources: Mapping[int, Source]) -> Iterator[None]:
    """Routes every use of some parameters, keyed by `id`, to their sources."""
    places = [place for place in owned_parameters(model) if id(place[3]) in sources]
    try:
        for _, module, local, dense in places:
            proxy = WeightProxy(sources[id(dense)], dense.shape, dense.dtype, dense.device)
            parameters_of(module)[local] = proxy
        # A compiled model would trace through the stand-ins. None exists before Dynamo is imported.
        compiled = places and "torch._dynamo" in sys.modules
        with torch.compiler.set_stance("force_eager") if compiled else contextlib.nullcontext():
            yield
    finally:
        for _, module, local, parameter in places:
            parameters_of(module)[local] = parameter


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
            weight.looked_up, weight.form = True, View()
        elif _is_torch_linear(module, local):
            weight.note_product(View())
        elif (form := plain_linear_form(module)) is not None:
            weight.note_product(View(transposed=form.transposed))
    free = [weight for key, weight in weights.items() if key not in pinned]
    unknown = {id(w.parameter): w for w in free if not (w.multiplied or w.looked_up)}
    with substituted(model, unknown), evaluating(model), torch.no_grad():
        for batch in examples if unknown else ():
            batch.run(model)
    for weight in unknown.values():
        # Tables of position biases are looked up too, and padding would make them larger.
        weight.looked_up &= weight.multiplied or weight.parameter.shape[-1] >= 32
    return [weight for weight in free if weight.multiplied or weight.looked_up]


def _is_torch_linear(module: nn.Module, local: str) -> bool:
    if isinstance(module, nn.MultiheadAttention):
        return local in _ATTENTION_WEIGHTS
    return isinstance(module, nn.Linear) and local == "weight"
