"""Brings a graph to the one form that rules match.

Every linear layer is `aten.linear(x, weight, bias)` with three arguments, and an op that overwrites
a temporary which nothing else reads is the same op out of place.
"""

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx, nn

from fxlathe.formats.cut import cut_packed
from fxlathe.formats.experts import packed_experts, unpack_stack
from fxlathe.formats.linear import packed_embedding, packed_linear, unpack
from fxlathe.kernels.torch_private import OpOverload, schema_of
from fxlathe.passes import spellings
from fxlathe.passes.aten import to_aten
from fxlathe.passes.composites import COMPOSITES
from fxlathe.passes.driver import Declined, Rule, rewrite, rule
from fxlathe.passes.effects import SHAPE_CHECK, is_plain_call, name_of
from fxlathe.passes.graphs import AnyGraph, attribute
from fxlathe.passes.hazards import is_private
from fxlathe.passes.unpacked import refuse_writes
from fxlathe.passes.values import Values, argument, tensor_of
from fxlathe.passes.weights import FLOATS, is_weight

aten = torch.ops.aten

_ALSO_POINTWISE = {"masked_fill", "dropout", "addmm", "scatter"}
_ALSO_POINTWISE |= {"hardswish", "hardtanh", "leaky_relu", "relu6"}
_FUSED = {op.overloadpacket.__name__ for op in COMPOSITES}

_normalised: weakref.WeakSet[fx.Graph] = weakref.WeakSet()


@functools.cache
def _out_of_place(op: Any) -> OpOverload | None:
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return None
    name, in_place, overload = op.__name__.partition("_.")
    twin = getattr(getattr(aten, name, None), overload, None) if in_place else None
    if twin is None or not (torch.Tag.pointwise in twin.tags or name in _ALSO_POINTWISE):
        return None
    formals = [[(a.name, a.type) for a in schema_of(each).arguments] for each in (op, twin)]
    return twin if formals[0] == formals[1] else None


def out_of_place(node: fx.Node) -> fx.Node | None:
    """`scores += mask` or `relu_(h)`, where nobody else can see the write."""
    target = argument(node, "self")
    if not is_private(target, node) or tensor_of(target) is None:
        return None
    twin = node.graph.call_function(_out_of_place(node.target), node.args, node.kwargs)  # type: ignore[arg-type]
    # In place, the result has the type of the first operand, whatever the others are.
    result, dtype = tensor_of(Values.of(node.graph).describe(twin)), target.meta["val"].dtype
    return twin if result is not None and result.dtype == dtype and dtype in FLOATS else None


def _mark_packed_weights(graph: fx.Graph) -> None:
    """A compressed module keeps its weight in a buffer, which is a parameter in all but type."""
    for op in (packed_linear, packed_embedding, unpack, cut_packed, packed_experts, unpack_stack):
        for node in graph.find_nodes(op="call_function", target=op, sort=False):
            if (data := argument(node, "data")).op in ("placeholder", "get_attr"):
                data.meta["is_parameter"] = True


def _is_opaque(node: fx.Node) -> bool:
    is_open = is_plain_call(node) and name_of(node) not in _FUSED  # They stay on nested tensors.
    return node.op.startswith("call") and not is_open and node.target != SHAPE_CHECK


def _opaque_layers(node: fx.Node) -> Declined | None:
    """Records the calls that may hide linear layers, which no pass can reach."""
    if node.op == "call_module":
        module = attribute(node.graph.owning_module, node.target)
        if any(isinstance(inner, nn.Linear) for inner in module.modules()):
            return Declined(
                f"the graph calls this {type(module).__name__} whole: use fxlathe.trace"
            )
    elif any(is_weight(n) and getattr(tensor_of(n), "ndim", 0) == 2 for n in node.all_input_nodes):
        return Declined(f"passes do not look inside {name_of(node)}")
    return None


def normalised(
    program: AnyGraph, example_inputs: Sequence[Any] = (), *, recompile: bool = True
) -> fx.GraphModule:
    """A normalised aten copy of any graph."""
    gm = to_aten(program, example_inputs, COMPOSITES)
    _mark_packed_weights(gm.graph)
    refuse_writes(gm.graph)
    rules = list(spellings.RULES)
    if in_place := {node.target for node in gm.graph.nodes if _out_of_place(node.target)}:
        rules.append(rule(*in_place)(out_of_place))
    if opaque := {node.target for node in gm.graph.nodes if _is_opaque(node)}:
        rules.append(rule(*opaque, name="normalise")(_opaque_layers))
    rewrite(gm, rules, recompile=False)
    for node in gm.graph.find_nodes(op="call_function", target=aten.linear.default, sort=False):
        if len(node.args) < 3:
            node.args = tuple(argument(node, name) for name in ("input", "weight", "bias"))
            node.kwargs = {}
    _normalised.add(gm.graph)
    if recompile:
        gm.recompile()
    return gm


def apply_rules(gm: AnyGraph, rules: Iterable[Rule]) -> fx.GraphModule:
    """Applies `rules` to a normalised copy of `gm` until none of them matches."""
    copy = normalised(gm, recompile=False)
    rewrite(copy, rules)
    return copy


def as_normalised(program: AnyGraph) -> fx.GraphModule:
    """`program` itself if it is normalised, or else such a copy. For reading only."""
    if isinstance(program, fx.GraphModule) and program.graph in _normalised:
        return program
    return normalised(program, recompile=False)
