"""What passes keep beside a graph: its parameters, the names in it, and a record of rewrites."""

import collections
import dataclasses
import functools
import re
from typing import Any

import torch
from torch import fx, nn

from fxlathe.kernels import torch_private
from fxlathe.kernels.torch_private import BUFFERS, CHILDREN, ORIGINAL_MODULE, PARAMETERS

AnyGraph = fx.GraphModule | torch.export.ExportedProgram

WHOLE = "whole_layer"
"""In the `meta` of a split layer's nodes: its output and input features before the split."""

_RECORD = "fxlathe"
_STEP = re.compile(r"""\[['"]?([^\]'"]+)['"]?\]|\.(\w+)|^(\w+)""")
_ORIGIN = ("nn_module_stack", "stack_trace", "source_fn_stack", "custom", WHOLE)
_CONTAINERS = frozenset({CHILDREN, PARAMETERS, BUFFERS, ORIGINAL_MODULE, "__dict__"})


@dataclasses.dataclass(frozen=True)
class Decline:
    """A rule recognised a node and left it alone."""

    rule: str
    node: str
    module: str
    """The dotted name of the module that ran the node; empty for the root."""
    weights: tuple[str, ...]
    """The names of the parameters that the node reads."""
    reason: str

    def __str__(self) -> str:
        return f"{self.rule} declined {self.module or self.node}: {self.reason}"


@dataclasses.dataclass
class History:
    """What all passes so far have done to a graph."""

    hits: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    declines: list[Decline] = dataclasses.field(default_factory=list)


def history(gm: fx.GraphModule) -> History:
    """The number of rewrites by each rule, and every decline with its reason."""
    record: History = gm.meta.setdefault(_RECORD, History())
    return record


def attribute(root: Any, name: Any) -> Any:
    """The target of a `get_attr` or `call_module` node."""
    return functools.reduce(getattr, name.split("."), root)


def dotted(path: str) -> str:
    """Dynamo's `L['self']._modules['layers'][0]` as `layers.0`. A dotted name stays as it is."""
    if not path.startswith(("L[", "G[")):
        return path
    steps = ["".join(groups) for groups in _STEP.findall(path)][1:]
    steps = [step for step in steps if step not in _CONTAINERS]
    # Behind a decorator, `self` is the first of `*args`.
    root = 1 if steps[:1] == ["self"] else 2 if steps[:2] == ["args", "0"] and steps[2:] else 0
    return ".".join(steps[root:])


def module_of(node: fx.Node) -> str:
    """The dotted name of the innermost module that ran a node; empty for the root."""
    stack = node.meta.get("nn_module_stack")
    return dotted(next(reversed(stack.values()))[0]) if stack else ""


def inherited_meta(node: fx.Node) -> dict[str, Any]:
    """Where a node came from, for the nodes that take its place."""
    return {key: node.meta[key] for key in _ORIGIN if key in node.meta}


def _sharing(source: nn.Module, target: nn.Module) -> nn.Module:
    """`target`, with the tensors and children of `source`."""
    target.training = source.training
    for table in (PARAMETERS, BUFFERS):
        vars(target)[table].update(vars(source)[table])
    torch_private.non_persistent_of(target).update(torch_private.non_persistent_of(source))
    for name, child in torch_private.children_of(source).items():
        # A bare container is copied, so that a pass may add to it.
        is_bare = type(child) is nn.Module
        torch_private.children_of(target)[name] = _sharing(child, nn.Module()) if is_bare else child
    return target


def empty_like(gm: fx.GraphModule) -> fx.GraphModule:
    """A module with no nodes yet, and the parameters, calling convention and history of `gm`."""
    _sharing(gm, copy := fx.GraphModule(nn.Module(), fx.Graph()))
    for node in gm.graph.find_nodes(op="get_attr"):
        parent, _, name = node.target.rpartition(".")
        holder = attribute(copy, parent) if parent else copy
        if not hasattr(holder, name):
            setattr(holder, name, attribute(gm, node.target))
    copy.graph.set_codegen(torch_private.codegen_of(gm.graph))
    before = gm.meta.get(_RECORD, History())
    copy.meta[_RECORD] = History(before.hits.copy(), list(before.declines))
    return copy
