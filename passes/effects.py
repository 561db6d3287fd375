"""Which nodes may share memory, which write to it, and which must run although unused."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx, nn

from fxlathe.kernels import torch_private
from fxlathe.kernels.torch_private import OpOverload, schema_of
from fxlathe.passes.graphs import attribute
from fxlathe.passes.values import SYMBOLIC, argument

aten = torch.ops.aten

# These may return their input, and their schemas do not say so.
_UNDECLARED_VIEWS = frozenset(
    {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk", "type_as"}
    | {"einsum", "broadcast_tensors", "meshgrid", "cartesian_prod", "sum_to_size", "to_dense"}
    | {"atleast_1d", "atleast_2d", "atleast_3d", "conj_physical", "data", "lift", "dequantize"}
)
# These write to a state, and return memory of their own.
_NEW_RESULTS = frozenset({"delayed", "short_conv", "running", "scan"})
_BATCH_NORMS = (aten.batch_norm.default, aten.native_batch_norm.default)
_IN_PLACE_OPERATORS = frozenset(
    {operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ifloordiv}
    | {operator.imod, operator.ipow, operator.iand, operator.ior, operator.ixor}
    | {operator.ilshift, operator.irshift, operator.imatmul, operator.setitem}
)
# One member stands for each module of torch's functions, since most have private names.
_MEMBERS = torch.add, torch.einsum, torch.Tensor.split, nn.functional.relu, nn.functional.gelu
_TORCH_FUNCTIONS = frozenset(
    each.__module__ for each in (*_MEMBERS, torch.linalg.inv, torch.special.i0, torch.fft.fft)
)
_PYTHON_FUNCTIONS = frozenset({"_operator", "builtins", "math"})
_MODE_SWITCHES = (
    *(torch_private.set_grad_enabled, torch_private.enter_autocast, torch_private.exit_autocast),
    *(torch_private.enter_inference_mode, torch_private.exit_inference_mode),
)
SHAPE_CHECK = "_guards_fn"
"""The submodule with which an exported graph checks the shapes of its inputs."""


def name_of(node: fx.Node) -> str:
    """The op that a node calls, without namespace or overload: `mul` for all its spellings."""
    target = node.target
    if isinstance(target, OpOverload):
        return str(target.overloadpacket.__name__)
    return target if isinstance(target, str) else getattr(target, "__name__", "")


def op_of(node: Any) -> str:
    """The name of the aten op that a node calls. Empty for anything else."""
    is_aten = isinstance(node, fx.Node) and getattr(node.target, "namespace", None) == "aten"
    return name_of(node) if is_aten else ""


def is_plain_call(node: fx.Node) -> bool:
    """Whether a node calls a tensor method or a function of torch or Python, not a user's code."""
    target = node.target
    if node.op != "call_function":
        return node.op == "call_method"
    if isinstance(target, OpOverload) or hasattr(target, "overloads"):
        return True
    module = getattr(target, "__module__", None)
    return module in _TORCH_FUNCTIONS or module in _PYTHON_FUNCTIONS


def switches_mode(node: fx.Node) -> bool:
    """Whether gradient mode or autocast changes at this node."""
    return node.target in _MODE_SWITCHES


def _nodes_in(arguments: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(arguments, lambda node: found.append(node))
    return found


@functools.cache
def _roles(op: OpOverload) -> tuple[list[str], list[str]]:
    """The names of the arguments that an op's result may alias, and of those that it writes."""
    formals, name = schema_of(op).arguments, op.overloadpacket.__name__
    aliased = [a.name for a in formals if a.alias_info is not None and name not in _NEW_RESULTS]
    written = [a.name for a in formals if a.is_write]
    if name in _UNDECLARED_VIEWS or "dropout" in name:
        aliased = [next(a.name for a in formals if "Tensor" in str(a.type))]
    if op in (*_BATCH_NORMS, aten.instance_norm.default):
        written = ["running_mean", "running_var"]
    return aliased, written


def aliased_by(node: fx.Node) -> list[fx.Node]:
    """The inputs whose memory a node's result may share."""
    if isinstance(node.target, OpOverload):
        names = _roles(node.target)[0]
        if node.target is aten.einsum.default and len(argument(node, "tensors")) > 1:
            return []
        inputs = _nodes_in([argument(node, name) for name in names]) if names else []
    elif node.op == "output" or is_number(node) or node.target == SHAPE_CHECK:
        return []
    else:
        inputs = node.all_input_nodes
    return [source for source in inputs if not is_number(source)]


def is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))


def written_by(node: fx.Node) -> list[fx.Node]:
    """The inputs that a node may write to."""
    if isinstance(node.target, OpOverload):
        names = _roles(node.target)[1]
        if not names or (node.target in _BATCH_NORMS and not argument(node, "training")):
            return []
        return _nodes_in([argument(node, name) for name in names])
    if not node.op.startswith("call") or switches_mode(node) or node.target == SHAPE_CHECK:
        return []
    if is_plain_call(node):
        name = name_of(node)
        in_place = (
            node.target in _IN_PLACE_OPERATORS
            or node.kwargs.get("inplace")
            or name == "__setitem__"
            or (name.endswith("_") and not name.endswith("__") and name not in vars(operator))
        )
        written = _nodes_in((node.args[:1] if in_place else (), node.kwargs.get("out")))
    else:
        written = node.all_input_nodes if _may_write(node) else []
    return [target for target in written if not is_number(target)]


def _may_write(node: fx.Node) -> bool:
    """For a call of a module, a higher-order op or a user's function."""
    root = node.graph.owning_module
    if node.op == "call_module":
        module = attribute(root, str(node.target))
        own_code = not type(module).__module__.startswith("torch.nn.")
        return own_code or bool(getattr(module, "inplace", False))
    attributes = [attribute(root, n.target) for n in node.all_input_nodes if n.op == "get_attr"]
    bodies = [body for body in attributes if isinstance(body, nn.Module)]
    return not bodies or any(
        not isinstance(body, fx.GraphModule) or any(map(written_by, body.graph.nodes))
        for body in bodies
    )


def is_random(node: fx.Node) -> bool:
    """Whether an aten node draws random numbers."""
    op = node.target
    if not isinstance(op, OpOverload) or torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    switches = [a.name for a in schema_of(op).arguments if a.name in ("train", "dropout_p")]
    return all(argument(node, name) not in (False, 0) for name in switches)


def must_run(node: fx.Node) -> bool:
    """Whether a node has to stay although nothing reads its result."""
    if node.op == "get_attr":
        return False
    if isinstance(node.target, OpOverload):
        silent = not schema_of(node.target).returns
        return silent or node.is_impure(False) or is_random(node) or bool(written_by(node))
    if getattr(node.target, "__module__", None) in _PYTHON_FUNCTIONS:
        return bool(written_by(node))
    return not (node.target is torch.tensor or (is_plain_call(node) and is_number(node)))


class Effects:
    """The order, aliases and writes of a graph, kept up to date while it is rewritten.

    Marks every node whose memory is written to with `meta["written"]`.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        self._switches = [index for node, index in self.position.items() if switches_mode(node)]
        self._parent: dict[fx.Node, fx.Node] = {}
        self._writes: dict[fx.Node, list[int]] = {}
        for node, index in self.position.items():
            for target in written_by(node):
                self._writes.setdefault(target, []).append(index)
        # A caller may pass views of one tensor as several inputs. Parameters stand apart.
        first: dict[Any, fx.Node] = {}
        for node in self.position if self._writes else ():
            self.join(node, aliased_by(node))
            if node.op in ("placeholder", "get_attr") and not is_number(node):
                kind = node.meta.get("source", node) if node.meta.get("is_parameter") else None
                self.join(node, [first.setdefault(kind, node)])
        for node in self.position:
            self._mark(node)

    def _mark(self, node: fx.Node) -> None:
        if self._writes and self._find(node) in self._writes:
            node.meta["written"] = True
        else:
            node.meta.pop("written", None)

    def _find(self, node: fx.Node) -> fx.Node:
        while (parent := self._parent.get(node)) is not None:
            self._parent[node] = self._parent.get(parent, parent)
            node = parent
        return node

    def join(self, node: fx.Node, others: Iterable[fx.Node]) -> None:
        """Records that `node` may share memory with each of `others`."""
        for other in others:
            mine, theirs = self._find(node), self._find(other)
            if mine is not theirs:
                self._parent[mine] = theirs
                if mine in self._writes:
                    self._writes.setdefault(theirs, []).extend(self._writes.pop(mine))

    def add(self, node: fx.Node, position: int) -> None:
        """Takes in a new node."""
        self.position[node] = position
        if self._writes:
            self.join(node, aliased_by(node))
            self._mark(node)

    @property
    def matter(self) -> bool:
        """False if nothing in the graph depends on the order of its nodes."""
        return bool(self._writes or self._switches)

    def may_alias(self, one: fx.Node, other: fx.Node) -> bool:
        return self._find(one) is self._find(other)

    def written_in(self, node: fx.Node, start: int, end: float = math.inf) -> bool:
        """Whether the memory of `node` may be written at a position in `range(start, end)`."""
        return any(start <= at < end for at in self._writes.get(self._find(node), ()))

    def switched_in(self, start: int, end: int) -> bool:
        return any(start <= at < end for at in self._switches)
