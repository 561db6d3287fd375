"""Records the aten ops that a module runs on fake tensors, working out each distinct call once.

A trace spends its time on the symbolic sizes of each op's result, and these depend only on the op
and its arguments' forms. So of many equal layers only the first costs anything. The Python code of
every layer still runs: whatever sets one apart reaches the graph, and nothing has to be alike.

The graph has the ops that `torch.export` would give, less those that return their input.
"""

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import map_aggregate

from fxlathe.generation.errors import UntraceableError
from fxlathe.generation.fingerprint import tensors_of
from fxlathe.generation.plans import ROOT
from fxlathe.generation.symbols import Symbols
from fxlathe.generation.unrolling import EveryExpert
from fxlathe.kernels import torch_private
from fxlathe.kernels.torch_private import (
    COMPILED_CALL,
    FakeTensor,
    TorchDispatchMode,
    buffers_of,
    parameters_of,
    schema_of,
    tree_flatten,
    tree_leaves,
    tree_unflatten,
)
from fxlathe.passes.reroll import drop_size_checks
from fxlathe.passes.sizes import Sizes
from fxlathe.passes.values import SYMBOLIC, UnknownValueError, Values

aten = torch.ops.aten


def _place(x: Tensor) -> Any:
    if not torch_private.has_plain_storage(x):
        return id(x)
    return x.untyped_storage(), x.storage_offset(), x.stride(), x.shape, x.dtype


@functools.cache
def _may_reshape(op: Any) -> bool:
    return torch.Tag.inplace_view in op.tags or any(x.is_out for x in schema_of(op).arguments)


class _Tracer(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor], names: Mapping[Any, tuple[str, Tensor]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph, self.attributes = fx.Graph(), dict[str, Tensor]()
        self.stack: dict[str, tuple[str, type]] = {}
        self._sizes, self._names = Sizes(self.graph), names
        for index, value in enumerate(inputs):
            self._last_input = self.graph.placeholder(f"input_{index}")
            self._last_input.meta["val"] = value
            self._sizes.note(self._last_input)
        self._values, self._callers_keys = Values(self.graph), torch_private.saved_dispatch_keys()
        self._known: Any = self._values.mode.shape_env
        # By its id, each tensor and its node. A weight has its real tensor until it is first read.
        self._sources: dict[int, tuple[Tensor, Any]] = {}
        self._reads: dict[Any, fx.Node] = {}
        self._fakes: dict[Any, Tensor] = {}
        # For each distinct call its result's value, and which of its nodes it returns, if any.
        self._results: dict[Any, tuple[Any, int | None]] = {}
        self._asserted: set[Any] = set()
        self._made: fx.Node | None = None
        self.inputs = [
            self._bind(self._values.stand_in(x.meta["val"]), x) for x in self.graph.nodes
        ]

    def _bind(self, tensor: Any, source: Any) -> Any:
        self._sources[id(tensor)] = tensor, source
        return tensor

    def _value_of(self, real: Tensor) -> Tensor:
        plain = torch_private.has_plain_storage(real)
        form = (real.dtype, real.shape, real.stride(), real.device) if plain else id(real)
        if form not in self._fakes:
            self._fakes[form] = self._values.fake(real)
        return self._fakes[form]

    def weight(self, real: Tensor) -> Any:
        """Stands for a parameter or a buffer, whose values the traced code must not see."""
        fake = self._values.stand_in(self._value_of(real))
        if isinstance(real, nn.Parameter):
            torch_private.mark_as_parameter(fake.requires_grad_(real.requires_grad))
        return self._bind(fake, real)

    def _read(self, real: Tensor) -> fx.Node:
        if (place := _place(real)) not in self._reads:
            name, real = self._names.get(place) or (f"_tensor{len(self._reads)}", real)
            with self.graph.inserting_after(self._last_input):
                self._reads[place] = self._last_input = self.graph.create_node("get_attr", name)
            self.attributes[name], self._last_input.meta["val"] = real, self._value_of(real)
        return self._reads[place]

    def node_of(self, value: Any) -> Any:
        """The node of a tensor or a symbolic number. Anything else stays as it is."""
        if isinstance(value, Tensor):
            source = self._sources.get(id(value), (value, value))[1]
            if isinstance(source, FakeTensor):
                raise UntraceableError("it reads a tensor that an earlier step has left")
            return source if isinstance(source, fx.Node) else self._read(source)
        if isinstance(value, SYMBOLIC):
            try:
                return self._sizes.node_for(value, ())
            except UnknownValueError:
                raise NotImplementedError(f"no node computes the size {value}") from None
        return value

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace in ("prim", "profiler"):
            return args[0].device if op is torch.ops.prim.device.default else op(*args, **kwargs)
        self.assert_assumptions()
        operands: dict[fx.Node, Any] = {}

        def operand(value: Any) -> Any:
            node = self.node_of(value)
            if isinstance(node, fx.Node):
                operands.setdefault(node, value)
            return node

        given = map_aggregate(args, operand), map_aggregate(kwargs, operand) if kwargs else {}
        if op is aten.detach.default and given[0][0] is self._made:
            # Python's factory functions detach their result because this tracer holds it.
            self._made = None
            return self._bind(self._values.stand_in(args[0]), given[0][0])
        live, key = list(operands.values()), self._key(op, given, operands)
        if key in self._results:
            value, returned = self._results[key]
            result = self._values.stand_in(value) if returned is None else live[returned]
        else:
            result, value, returned = self._run(op, args, kwargs, live, key)
        if schema_of(op).is_mutable:
            self._values.mode.epoch += 1  # Torch remembers what it has said of a tensor's values.
        elif returned is not None or isinstance(result, bool | int | float):
            return result
        node = self._add(aten.lift_fresh_copy.default if op is aten.lift_fresh.default else op)
        node.args, node.kwargs = given
        self._made = node if "pin_memory" in kwargs else None
        self._note(node, result, value, key in self._results)
        return result

    def _key(self, op: Any, given: Any, operands: Mapping[fx.Node, Any]) -> Any:
        """All that a result's form depends on. None for a call that has to run each time."""
        # Torch keeps the value of a tensor that was made from one number, for code that reads it.
        known = (getattr(x, "constant", None) is not None for x in operands.values())
        if _may_reshape(op) or op is aten.lift_fresh.default or any(known):
            return None
        try:
            return op, self._values.signature(given, {})
        except UnknownValueError:
            return None

    def _run(self, op: Any, args: Any, kwargs: Any, live: list[Any], key: Any) -> tuple[Any, ...]:
        # With the caller's dispatch keys back, a composite op decomposes as it does in eager mode.
        with (
            self._callers_keys(),
            torch_private.without_autocast(),  # Its casts have come by as ops of their own.
            torch_private.enable_python_dispatcher(),
        ):
            result = op(*args, **kwargs)
        value = self._values.stand_in(result)  # A later op may reshape the result in place.
        returned = next((at for at, x in enumerate(live) if x is result), None)
        leaves = [x for x in tree_leaves(result) if x is not None]
        plain = all(type(x) is FakeTensor and x.constant is None for x in leaves)
        if key and plain and not has_free_unbacked_symbols(leaves):
            self._results[key] = value, returned
        return result, value, returned

    def _add(self, target: Any) -> fx.Node:
        node = self.graph.call_function(target)
        node.meta["nn_module_stack"] = self.stack
        return node

    def _note(self, node: fx.Node, result: Any, value: Any, repeats: bool) -> None:
        node.meta["val"] = value
        if isinstance(result, list | tuple):
            for index, parts in enumerate(zip(result, value, strict=True)):
                item = self._add(operator.getitem)
                item.args = node, index
                self._note(item, *parts, repeats)
        elif isinstance(result, Tensor):
            self._bind(result, node)
        if not repeats and not isinstance(result, list | tuple):
            self._sizes.note(node, from_data=True)

    def assert_assumptions(self) -> None:
        """What the code has assumed of sizes that depend on data is checked when the graph runs."""
        if len(self._asserted) == self._known.num_deferred_runtime_asserts:
            return
        for each in tree_leaves(list(self._known.deferred_runtime_asserts.values())):
            if id(each) not in self._asserted:
                self._asserted.add(id(each))
                # A size that no node has arose inside of one op, which checks it itself.
                with contextlib.suppress(UnknownValueError):
                    holds = self._sizes.node_for_expression(each.expr)
                    check = self._add(aten._assert_scalar.default)
                    check.args, check.meta["val"] = (holds, f"a trace assumed {each.expr}"), None

    def call(self, path: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        outer, self.stack = self.stack, self.stack | {path: (path, type(module))}
        try:
            return torch_private.call_uncompiled(module, *args, **kwargs)
        finally:
            self.stack = outer


@contextlib.contextmanager
def _borrowed(root: nn.Module, tracer: _Tracer) -> Iterator[None]:
    """Gives a module fake weights, and afterwards all the attributes that it had."""
    modules, fakes = dict(root.named_modules()), dict[int, Tensor]()
    held = (x for module in modules.values() for x in (vars(module), *vars(module).values()))
    tables: list[Any] = [(x, x.copy()) for x in held if isinstance(x, dict | list)]
    try:
        for path, module in modules.items():
            vars(module)[COMPILED_CALL] = functools.partial(tracer.call, path, module)
            for table in (parameters_of(module), buffers_of(module)):
                for name, real in table.items():
                    if real is not None and id(real) not in fakes:
                        fakes[id(real)] = tracer.weight(real)
                    table[name] = fakes.get(id(real))
        yield
    finally:
        for table, before in tables:
            if isinstance(table, list):
                table[:] = before
            else:
                table.clear()
                table.update(before)


def trace(
    step: nn.Module,
    inputs: tuple[Any, ...],
    sizes: Sequence[Mapping[int, str]],
    symbols: Symbols,
    original: nn.Module | None = None,
) -> fx.GraphModule:
    """A graph from the tensors in `inputs` to the list of those in `step`'s result.

    `sizes` names the symbolic axes of each of those tensors. `step.model` is a twin of `original`,
    whose tensors a closure may reach: the graph reads the twin's, and so serves other weights too.
    """
    own = tensors_of(step)
    others = {ROOT + name: x for name, x in tensors_of(original).items()} if original else {}
    names = {_place(x): (n, own[n]) for n, x in (*others.items(), *own.items()) if n in own}
    examples, nest = tree_flatten(inputs)
    tracer = _Tracer([symbols.fake(*each) for each in zip(examples, sizes, strict=True)], names)
    with (
        _borrowed(step, tracer),
        EveryExpert(tracer.node_of),
        torch_private.as_if_exporting(),
        symbols.mode,
        torch_private.below_autograd(),  # There a composite op such as `linear` arrives whole.
        tracer,
    ):
        result = step(*tree_unflatten(tracer.inputs, nest))
    tracer.assert_assumptions()
    tracer.graph.output([*map(tracer.node_of, tree_leaves(result))])
    drop_size_checks(tracer.graph)  # They include that no expert is without rows.
    return fx.GraphModule(tracer.attributes, tracer.graph)
