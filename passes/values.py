"""The fake values in `meta["val"]`: reading them, and working them out for new nodes.

Nodes with equal shapes share one value, so a value says nothing about storage or `requires_grad`.
`effects` answers questions about aliases.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from fxlathe.kernels import torch_private
from fxlathe.kernels.torch_private import FakeTensor, FakeTensorMode, schema_of
from fxlathe.passes.graphs import attribute

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def tensor_of(node: object) -> Tensor | None:
    """The fake tensor of a node. None for anything else, and in a graph that has no shapes."""
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return value if isinstance(value, Tensor) else None


def argument(node: fx.Node, name: str) -> Any:
    """An aten node's argument by its name in the schema, or that argument's default."""
    for position, formal in enumerate(schema_of(node.target).arguments):
        if formal.name == name:
            if position < len(node.args):
                return node.args[position]
            return node.kwargs.get(name, formal.default_value)
    raise KeyError(f"{node.target} has no argument {name!r}")


def expression(size: Any) -> Any:
    """An int, or a sympy expression. Unlike a SymInt it can be compared without adding a guard."""
    if not isinstance(size, SYMBOLIC):
        return size
    expr = size.node.expr
    return int(expr) if expr.is_Integer else expr


def shape_of(value: Tensor) -> tuple[Any, ...]:
    """The shape as `expression`s."""
    return tuple(expression(size) for size in value.shape)


def strides_of(value: Tensor) -> tuple[Any, ...]:
    """The strides as `expression`s, with 0 for an axis of one element, where any would do."""
    pairs = zip(shape_of(value), value.stride(), strict=True)
    return tuple(0 if size == 1 else expression(stride) for size, stride in pairs)


class UnknownValueError(Exception):
    """A node's value cannot be worked out from the shapes of its arguments."""


class Values:
    """Runs ops on fake tensors, once for each distinct signature, and adds no guards."""

    def __init__(self, graph: fx.Graph) -> None:
        values = (n.meta.get("val", n.meta.get("example_value")) for n in graph.nodes)
        modes = (value.fake_mode for value in values if isinstance(value, FakeTensor))
        self.mode: FakeTensorMode = next(modes, None) or FakeTensorMode()
        self._forms: dict[int, tuple[Any, str]] = {}
        self._kinds: dict[Hashable, int] = {}
        self._results: dict[Hashable, Any] = {}

    @classmethod
    def of(cls, graph: fx.Graph) -> "Values":
        """The one that all rewrites of a graph share, so that its layers share the work."""
        held: dict[str, Values] = vars(graph)
        return held.get("fake_values") or held.setdefault("fake_values", cls(graph))

    def fake(self, tensor: Tensor) -> Tensor:
        """A fake tensor with the static shape of a real one."""
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            return self.mode.from_tensor(tensor, static_shapes=True)
        return self._empty_like(tensor)

    def _empty_like(self, like: Tensor) -> Tensor:
        with self.running():
            return torch.empty_strided(
                like.shape, like.stride(), dtype=like.dtype, device=like.device
            )

    def signature(self, arguments: Any, seen: dict[fx.Node, int]) -> str:
        """Everything about `arguments` that a result depends on. Lists their nodes in `seen`."""

        def of_node(node: fx.Node) -> str:
            if "val" not in node.meta:
                raise UnknownValueError
            forms = fx.node.map_aggregate(node.meta["val"], self._form)
            return f"%{seen.setdefault(node, len(seen))}: {forms}"

        return repr(fx.map_arg(arguments, of_node))

    def _form(self, value: Any) -> Any:
        """Sympy prints slowly, so each kind of tensor and each symbolic number gets a number."""
        if not isinstance(value, (Tensor, *SYMBOLIC)):
            return value
        if id(value) not in self._forms:
            kind: Any = type(value), expression(value)
            if isinstance(value, FakeTensor) and value.layout == torch.strided:
                numbers = (*value.shape, *value.stride(), value.storage_offset())
                kind = (value.dtype, value.fake_device, *map(expression, numbers))
            elif isinstance(value, Tensor):
                raise UnknownValueError
            self._forms[id(value)] = value, f"#{self._kinds.setdefault(kind, len(self._kinds))}"
        return self._forms[id(value)][1]

    def stand_in(self, value: Any) -> Any:
        """A new object like `value`, which an op may change without touching the graph's own."""
        if isinstance(value, (tuple, list)) and not isinstance(value, torch.Size):
            return [self.stand_in(item) for item in value]
        if not isinstance(value, FakeTensor):
            return value
        if value.fake_mode is not self.mode:
            return self._empty_like(value)
        # `detach` would build the tensor again from its sizes, which is slow if they are symbolic.
        return torch_private.fast_detach(self.mode, value)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The context for ops on fake tensors."""
        shapes = self.mode.shape_env
        # Whoever made the graph has already guarded what its ops need of their shapes.
        no_guards = shapes.suppress_guards() if shapes else contextlib.nullcontext()
        with torch.inference_mode(False), torch.no_grad(), self.mode, no_guards:
            yield

    def call(self, op: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs one op inside `running`, unless its result depends on data."""
        shapes = self.mode.shape_env
        pending = shapes.pending_fresh_unbacked_symbols if shapes else []
        known = len(pending)
        with torch_private.enable_python_dispatcher():
            result = op(*args, **kwargs)
        if len(pending) > known:
            del pending[known:]
            raise UnknownValueError
        return result

    def infer(self, node: fx.Node) -> Any:
        """The value of a call, as it is without autocast."""
        seen: dict[fx.Node, int] = {}
        key = node.target, self.signature((node.args, node.kwargs), seen)
        if key not in self._results:
            with self.running(), torch_private.without_autocast():
                stand_ins = {source: self.stand_in(source.meta["val"]) for source in seen}
                args, kwargs = fx.map_arg((node.args, node.kwargs), stand_ins.__getitem__)
                self._results[key] = self.call(callable_of(node), args, kwargs)
        return self._results[key]

    def describe(self, node: fx.Node) -> fx.Node:
        """Gives a node its value if that can be known, and an attribute its name."""
        if node.op != "get_attr":
            with contextlib.suppress(UnknownValueError):
                node.meta["val"] = self.infer(node)
        elif isinstance(tensor := attribute(node.graph.owning_module, node.target), Tensor):
            node.meta.setdefault("source", node.target)
            node.meta["is_parameter"] = isinstance(tensor, torch.nn.Parameter)
            known = tensor_of(node)
            if known is None or (known.dtype, known.device) != (tensor.dtype, tensor.device):
                node.meta["val"] = self.fake(tensor)
        return node


def callable_of(node: fx.Node) -> Callable[..., Any]:
    """What a `call_function` or `call_method` node calls."""
    target = node.target
    if not isinstance(target, str):
        return target
    if node.op != "call_method":
        raise UnknownValueError
    return lambda receiver, *args, **kwargs: getattr(receiver, target)(*args, **kwargs)
