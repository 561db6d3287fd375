"""Finds the weights of a model that linear layers and lookups read."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from fxlathe.compression.inputs import Batch, evaluating
from fxlathe.compression.plain_linear import plain_linear_form
from fxlathe.compression.proxy import WeightProxy
from fxlathe.compression.sources import Source, View, Weight
from fxlathe.kernels.torch_private import dynamo_is_loaded, parameters_of
from fxlathe.passes.convolutions import why_dense

_LAYERS = {
    nn.Linear: ["weight"],
    nn.MultiheadAttention: ["in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"],
}


def owned_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """Each parameter under each of its names, with its module and its name there."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for local, parameter in list(parameters_of(module).items()):
            if parameter is not None:
                yield f"{prefix}.{local}" if prefix else local, module, local, parameter


@contextlib.contextmanager
def substituted(model: nn.Module, sources: Mapping[int, Source]) -> Iterator[None]:
    """Routes every use of some parameters, keyed by `id`, to their sources."""
    held = [each for each in owned_parameters(model) if id(each[-1]) in sources]
    try:
        for name, module, local, dense in held:
            proxy = WeightProxy(name, sources[id(dense)], dense.shape, dense.dtype, dense.device)
            parameters_of(module)[local] = proxy
        # A compiled model would trace through the stand-ins. None exists before Dynamo is imported.
        compiled = held and dynamo_is_loaded()
        with torch.compiler.set_stance("force_eager") if compiled else contextlib.nullcontext():
            yield
    finally:
        for _, module, local, dense in held:
            parameters_of(module)[local] = dense


def find_weights(model: nn.Module, examples: Iterable[Batch] = ()) -> list[Weight]:
    """The weights of known modules, and those that running `examples` shows to be linear."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise TypeError("TorchScript modules cannot be compressed. Use the original Python module.")
    weights: dict[int, Weight] = {}
    pinned: set[int] = set()
    for name, module, local, parameter in owned_parameters(model):
        if isinstance(parameter, nn.UninitializedParameter):
            raise ValueError(f"{name} belongs to a lazy module. Run the model once first.")
        if not parameter.is_floating_point() or parameter.dim() < 2:
            continue
        weight = weights.setdefault(id(parameter), Weight([], parameter))
        weight.names.append(name)
        if parameter.numel() == 0 or getattr(module, "max_norm", None) is not None:
            pinned.add(id(parameter))  # With `max_norm`, each lookup rewrites rows.
        elif isinstance(module, nn.Embedding) and local == "weight":
            weight.looked_up, weight.form = True, View()
        elif any(isinstance(module, kind) and local in names for kind, names in _LAYERS.items()):
            weight.note_product(View())
        elif isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) and local == "weight":
            if not why_dense(parameter.shape, module.stride, module.groups):
                weight.note_product(View(width=parameter[0].numel()))
        elif (form := plain_linear_form(module)) is not None:
            weight.note_product(View(transposed=form.transposed))
    free = [weight for key, weight in weights.items() if key not in pinned]
    unknown = {id(w.parameter): w for w in free if not (w.multiplied or w.looked_up)}
    with substituted(model, unknown), evaluating(model), torch.no_grad():
        for batch in examples if unknown else ():
            batch.run(model)
    stacks = {_home(w) for w in unknown.values() if w.multiplied and w.indices != [None]}
    for weight in unknown.values():
        # Tables of position biases are looked up too, and padding would make them larger.
        # So are the biases of stacked experts, which their kernel adds as they are.
        is_bias = weight.parameter.shape[-1] < 32 or _home(weight) in stacks
        weight.looked_up &= weight.multiplied or not is_bias
    return [weight for weight in free if weight.multiplied or weight.looked_up]


def _home(weight: Weight) -> tuple[str, int]:
    return weight.name.rpartition(".")[0], len(weight.parameter)
