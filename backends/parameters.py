"""Decides how the backend treats each parameter of a graph: its format, and whether it is live."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn

from fxlathe.compression.discover import find_weights, owned_parameters
from fxlathe.compression.modules import packed_weights
from fxlathe.compression.options import Options
from fxlathe.compression.selection import reads_pixels, vocabularies
from fxlathe.kernels import torch_private
from fxlathe.passes.driver import Declined
from fxlathe.passes.pack import ChooseFormat
from fxlathe.passes.program import Program

NEEDS_GRADIENT = "the weight is trainable and gradients are on; use torch.no_grad()"


class Treatment(NamedTuple):
    """What the options ask for one parameter."""

    format: str | None = None
    live: str | None = None
    """Why every call has to read the parameter itself, if it does."""


class Roots:
    """The modules that the user compiled, from which weights' names start."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.modules = modules
        self.names: dict[int, list[str]] = {}
        """By the `id` of a parameter or of a compressed module's buffer."""
        for module in modules:
            for name, _, _, parameter in owned_parameters(module):
                self.names.setdefault(id(parameter), []).append(name)
            for name, packed in packed_weights(module).items():
                self.names.setdefault(id(packed.data), []).append(name)

    def format_of(
        self, parameter: Tensor, options: Options, source: str = "", looked_up: bool = False
    ) -> str | None:
        """The format that `compress` would give. `source` names a parameter that no root has."""
        names = self.names.get(id(parameter), [source])
        layer, vocabulary = options.format_for(names), options.format_for(names, vocabulary=True)
        if layer and reads_pixels(parameter) and options.override_for(names) is None:
            return "bf16"
        is_wider = vocabulary != layer and (looked_up or id(parameter) in self._vocabularies)
        return vocabulary if is_wider else layer

    def treatments(self, part: nn.Module, options: Options, prefix: str) -> dict[str, Treatment]:
        """For an export of `part` with no gradients, where its tensors' names follow `prefix`."""
        # What a split or a mesh cuts out of a compressed module's buffers is computed once too.
        packed = {f"{prefix}{name}_packed": Treatment() for name in packed_weights(part)}
        return packed | {
            f"{prefix}{name}": Treatment(
                self.format_of(tensor, options), why_live(tensor, with_gradients=False)
            )
            for name, tensor in part.named_parameters(remove_duplicate=False)
        }

    def operands(self, program: Program, tensors: Mapping[str, Tensor]) -> tuple[list[Tensor], str]:
        """The tensors that a folded weight is computed from, and the user's name for the first."""
        found = [tensors[source] for source in program.inputs]
        return found, self.names.get(id(found[0]), program.inputs)[0]

    @functools.cached_property
    def _vocabularies(self) -> set[int]:
        return {id(w.parameter) for root in self.modules for w in vocabularies(find_weights(root))}


def format_chooser(graph: fx.Graph, treatments: Mapping[str, Treatment]) -> ChooseFormat:
    """Gives the format of a weight that `graph` computes from some parameters."""
    values = {node.meta.get("source"): node.meta.get("val") for node in graph.nodes}
    sizes = {name: x.numel() for name in treatments if isinstance(x := values.get(name), Tensor)}

    def choose(parameters: Sequence[str]) -> str | Declined | None:
        if not all(name in sizes for name in parameters):
            return None
        # A weight made from several parameters, as by weight norm, follows the largest.
        format = treatments[max(parameters, key=sizes.__getitem__)].format
        reason = next(filter(None, (treatments[name].live for name in parameters)), None)
        return Declined(reason) if format and reason else format

    return choose


def find_gradients(graph: fx.Graph) -> tuple[set[fx.Node], bool]:
    """The nodes that a Dynamo graph reads with gradients on, and whether autograd may record."""
    enabled, outer, read, records = torch.is_grad_enabled(), [], set[fx.Node](), False
    for node in graph.nodes:
        if node.target is torch_private.set_grad_enabled:
            enabled = bool(node.args[0])
        elif node.target is torch_private.enter_inference_mode:
            outer.append(enabled)
            enabled = not node.args[0]
        elif node.target is torch_private.exit_inference_mode and outer:
            enabled = outer.pop()
        elif node.op != "placeholder":
            read.update(node.all_input_nodes if enabled else ())
            records |= getattr(node.meta.get("example_value"), "grad_fn", None) is not None
    examples = (node.meta.get("example_value") for node in read)
    return read, records or any(getattr(each, "requires_grad", False) for each in examples)


def why_live(parameter: Tensor, with_gradients: bool) -> str | None:
    """Why no copy can stand for a parameter. Dynamo's guards cover all that this looks at."""
    if type(parameter) not in (nn.Parameter, Tensor):
        return f"the weight is a {type(parameter).__name__}, not a plain parameter"
    if parameter.is_meta:
        return "the weight is on the meta device, and has no values"
    return NEEDS_GRADIENT if with_gradients and parameter.requires_grad else None
