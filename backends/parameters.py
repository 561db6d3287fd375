"""Decides how the backend treats each parameter of a graph: its format, and whether it is live."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, fx, nn

from fxlathe.compression.discover import find_weights, owned_parameters
from fxlathe.compression.modules import weight_names
from fxlathe.compression.options import Options
from fxlathe.compression.selection import vocabularies
from fxlathe.kernels import torch_private
from fxlathe.passes.driver import Declined
from fxlathe.passes.pack import ChooseFormat
from fxlathe.passes.values import tensor_of

NEEDS_GRADIENT = "the weight is trainable and gradients are on; use torch.no_grad()"


@dataclasses.dataclass(frozen=True)
class Treatment:
    """What the options ask for one parameter."""

    format: str | None = None
    live: str | None = None
    """Why every call has to read the parameter itself, if it does."""


class Roots:
    """The modules that the user compiled, from which parameters' names start."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.modules = modules
        self.names: dict[int, list[str]] = collections.defaultdict(list)
        for module in modules:
            for name, _, _, parameter in owned_parameters(module):
                self.names[id(parameter)].append(name)

    def all_names(self) -> list[str]:
        return [name for module in self.modules for name in weight_names(module)]

    def format_of(
        self, parameter: Tensor, options: Options, source: str = "", *, looked_up: bool = False
    ) -> str | None:
        """The format that `compress` would give. `source` names a parameter that no root has."""
        names = self.names.get(id(parameter), [source])
        layer, vocabulary = options.format_for(names), options.format_for(names, vocabulary=True)
        is_wider = vocabulary != layer and (looked_up or id(parameter) in self._vocabularies)
        return vocabulary if is_wider else layer

    def vocabularies(self) -> set[int]:
        return self._vocabularies

    @functools.cached_property
    def _vocabularies(self) -> set[int]:
        return {id(w.parameter) for root in self.modules for w in vocabularies(find_weights(root))}

    def matrices(self) -> list[Tensor]:
        """All that a linear layer could read. An embedding table counts only if it is tied."""
        found = {
            id(parameter): parameter
            for root in self.modules
            for _, module, _, parameter in owned_parameters(root)
            if not nn.parameter.is_lazy(parameter) and parameter.dim() > 1
            if not isinstance(module, nn.Embedding)
        }
        return list(found.values())


def format_chooser(graph: fx.Graph, treatments: Mapping[str, Treatment]) -> ChooseFormat:
    """Gives the format of a weight that `graph` computes from some parameters."""
    sizes = {
        node.meta["source"]: value.numel()
        for node in graph.nodes
        if node.meta.get("source") in treatments and (value := tensor_of(node)) is not None
    }

    def choose(parameters: Sequence[str]) -> str | Declined | None:
        if not all(name in sizes for name in parameters):
            return None
        # A weight made from several parameters, as by weight norm, follows the largest.
        format = treatments[max(parameters, key=sizes.__getitem__)].format
        reason = next(filter(None, (treatments[name].live for name in parameters)), None)
        return Declined(reason) if format and reason else format

    return choose


def read_with_gradients(graph: fx.Graph) -> set[fx.Node]:
    """The inputs that a Dynamo graph reads while gradients are on, starting from today's mode."""
    enabled, outer = torch.is_grad_enabled(), []
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if node.target is torch_private.set_grad_enabled:
            enabled = bool(node.args[0])
        elif node.target is torch_private.enter_inference_mode:
            outer.append(enabled)
            enabled = not node.args[0]
        elif node.target is torch_private.exit_inference_mode and outer:
            enabled = outer.pop()
        elif enabled:
            found.update(source for source in node.all_input_nodes if source.op == "placeholder")
    return found


def may_need_gradients(graph: fx.Graph, with_gradients: set[fx.Node]) -> bool:
    """Whether autograd may record any op of a Dynamo graph, given `read_with_gradients`."""
    examples = (node.meta.get("example_value") for node in graph.nodes if node.op != "placeholder")
    inputs = (node.meta.get("example_value") for node in with_gradients)
    return any(getattr(value, "requires_grad", False) for value in inputs) or any(
        getattr(value, "grad_fn", None) is not None for value in examples
    )


def why_live(parameter: Tensor, with_gradients: bool) -> str | None:
    """Why no copy can stand for a parameter. Dynamo's guards cover all that this looks at."""
    if type(parameter) not in (nn.Parameter, Tensor):
        return f"the weight is a {type(parameter).__name__}, not a plain parameter"
    if parameter.is_meta:
        return "the weight is on the meta device, and has no values"
    return NEEDS_GRADIENT if with_gradients and parameter.requires_grad else None
