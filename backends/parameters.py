"""Names the parameters that reach a graph as inputs, and says which must stay live."""

import collections
from collections.abc import Sequence

import torch
from torch import Tensor, fx, nn

from fxlathe.compression.discover import find_weights, owned_parameters
from fxlathe.compression.modules import packed_weights
from fxlathe.passes.effects import name_of

NEEDS_GRADIENT = "the weight is trainable and gradients are on; use torch.no_grad()"


class Roots:
    """The modules that the user compiled, from which parameters' names start."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.modules = modules
        self.names: dict[int, list[str]] = collections.defaultdict(list)
        for module in modules:
            for name, _, _, parameter in owned_parameters(module):
                self.names[id(parameter)].append(name)

    def all_names(self) -> list[str]:
        packed = (name for module in self.modules for name in packed_weights(module))
        return [*(name for names in self.names.values() for name in names), *packed]

    def vocabularies(self) -> set[int]:
        """The ids of the embeddings and heads, as `compress` finds them."""
        weights = (weight for module in self.modules for weight in find_weights(module))
        return {id(weight.parameter) for weight in weights if weight.vocabulary}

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


def read_with_gradients(graph: fx.Graph) -> set[fx.Node]:
    """The inputs that a Dynamo graph reads while gradients are on, starting from today's mode."""
    enabled, outer = torch.is_grad_enabled(), []
    found: set[fx.Node] = set()
    for node in graph.nodes:
        name = name_of(node) if node.op == "call_function" else ""
        if name == "_set_grad_enabled":
            enabled = bool(node.args[0])
        elif name == "_enter_inference_mode":
            outer.append(enabled)
            enabled = not node.args[0]
        elif name == "_exit_inference_mode" and outer:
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
