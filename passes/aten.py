"""Brings any graph to one form: aten ops from before dispatch, each with a fake value.

Autograd still runs through the result. A call that cannot be converted stays as it is. Inputs and
attributes get `meta["source"]`, their dotted name, and `meta["is_parameter"]`. After a write in
place, later nodes read the node that wrote, as they do in an exported graph.
"""

import contextlib
import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxlathe.kernels.torch_private import OpOverload
from fxlathe.passes import effects, shapeless
from fxlathe.passes.driver import describe_attribute, remove_dead_code
from fxlathe.passes.graphs import AnyGraph, attribute, dotted, empty_like, inherited_meta
from fxlathe.passes.recorder import Constant, Definitions, Recording, Slot, map_leaves, record
from fxlathe.passes.sizes import Sizes
from fxlathe.passes.values import SYMBOLIC, UnknownValueError, Values, callable_of, tensor_of

aten = torch.ops.aten

_DROPPED_META = frozenset({"example_value", "grapharg", "tensor_dict", "tensor_meta"})
# Calls that may run no op at all. Any other such call has an effect that the recorder cannot see.
_MAY_RUN_NOTHING = frozenset(
    {"size", "shape", "dim", "ndim", "numel", "getitem", "to", "type", "type_as"}
    | {"float", "half", "bfloat16", "double", "long", "int", "bool", "cpu"}
)


def to_aten(
    program: AnyGraph,
    example_inputs: Sequence[Any] | None = None,
    *,
    definitions: Definitions | None = None,
    recompile: bool = True,
) -> fx.GraphModule:
    """A copy of a graph from Dynamo, `torch.export`, `make_fx` or `symbolic_trace`, in aten ops.

    The copy shares the parameters and takes the same inputs. `example_inputs`, one per
    placeholder, tell which inputs are parameters. The ops in `definitions` are replaced by those.
    """
    gm = program.module() if isinstance(program, torch.export.ExportedProgram) else program
    if not isinstance(gm, fx.GraphModule):
        raise TypeError(
            f"a pass takes a GraphModule or an ExportedProgram, not {type(gm).__name__}. "
            "Make one with fxlathe.trace(model, *example_inputs)."
        )
    converter = _Converter(gm, definitions or {})
    with converter.modes:
        cached = torch.is_autocast_cache_enabled()
        converter.modes.callback(torch.set_autocast_cache_enabled, cached)
        torch.set_autocast_cache_enabled(False)
        converter.convert(example_inputs)
    remove_dead_code(converter.graph)
    if recompile:
        converter.copy.recompile()
    return converter.copy


class _Converter:
    def __init__(self, gm: fx.GraphModule, definitions: Definitions) -> None:
        self.gm, self.copy, self.definitions = gm, empty_like(gm), definitions
        self._constants: dict[Constant, fx.Node] = {}
        self.graph = self.copy.graph
        self.values, self.sizes = Values(gm.graph), Sizes(self.graph)
        self.modes = contextlib.ExitStack()
        self._autocasts: list[contextlib.ExitStack] = []
        self._new: dict[fx.Node, Any] = {}
        self._overwritten: dict[fx.Node, fx.Node] = {}
        self._recordings: dict[Hashable, Recording | None] = {}

    def convert(self, example_inputs: Sequence[Any] | None) -> None:
        examples = iter(example_inputs or ())
        for node in self.gm.graph.find_nodes(op="placeholder"):
            self._new[node] = self._input(node, next(examples, None))
        output = self.gm.graph.output_node()
        result = self._body(self.gm, "")
        self._keep(output, (result,), {})

    def _body(self, gm: fx.GraphModule, prefix: str) -> Any:
        for node in gm.graph.nodes:
            if node.op == "get_attr":
                self._new[node] = new = self._keep(node, (), {}, prefix + node.target)
                describe_attribute(self.copy, new, self.values)
            elif node.op.startswith("call"):
                self._new[node] = self._call(node, *self._mapped((node.args, node.kwargs)))
        return self._mapped(gm.graph.output_node().args[0])

    def _mapped(self, arguments: Any) -> Any:
        def latest(new: Any) -> Any:
            if isinstance(new, fx.Node):
                while new in self._overwritten:
                    new = self._overwritten[new]
                return new
            return map_leaves(new, latest) if isinstance(new, (tuple, list)) else new

        return fx.map_arg(arguments, lambda node: latest(self._new[node]))

    def _keep(self, old: fx.Node, args: Any, kwargs: Any, target: Any = None) -> fx.Node:
        new = self.graph.create_node(old.op, target or old.target, None, None, old.name, old.type)
        _fill(new, args, kwargs, {k: v for k, v in old.meta.items() if k not in _DROPPED_META})
        if "val" not in old.meta and "example_value" in old.meta:
            new.meta["val"] = old.meta["example_value"]
        self._note(new)
        return new

    def _note(self, new: fx.Node) -> None:
        self.sizes.note(new)
        if isinstance(op := new.target, OpOverload) and op._schema.is_mutable:
            returns, formals = op._schema.returns, op._schema.arguments
            if len(returns) == 1 and returns[0].alias_info and formals[0].alias_info:
                self._overwritten[new.args[0]] = new  # type: ignore[index]

    def _input(self, old: fx.Node, example: Any) -> fx.Node:
        new = self._keep(old, old.args, {})
        if "val" not in new.meta and isinstance(example, Tensor):
            new.meta["val"] = self.values.fake(example)
        source = getattr(old.meta.get("grapharg"), "source", None)
        new.meta.setdefault("source", dotted(source.name) if source else old.target)
        candidates = (example, old.meta.get("example_value"))
        if any(isinstance(candidate, nn.Parameter) for candidate in candidates):
            new.meta["is_parameter"] = True
        return new

    def _call(self, old: fx.Node, args: Any, kwargs: Any) -> Any:
        name, target = effects.name_of(old), old.target
        if target is operator.getitem and isinstance(args[0], (tuple, list)):
            with contextlib.suppress(TypeError):
                return args[0][args[1]]
        if target is torch.Size and isinstance(args[0], (tuple, list)):
            return tuple(args[0])
        if target in (aten._assert_tensor_metadata.default, torch._C._log_api_usage_once):
            return None
        if name in ("wrap_with_set_grad_enabled", "wrap_with_autocast") and not kwargs:
            return self._inline(name, args)
        if old.op == "call_module" and shapeless.is_plain_linear(attribute(self.gm, target)):
            return self._open_linear(old, *args, *kwargs.values())
        if effects.switches_mode(old):
            self._follow_autocast(name, args)
        elif target is aten.sym_size.int and isinstance(old.meta.get("val"), torch.SymInt):
            with contextlib.suppress(UnknownValueError):
                return self.sizes.node_for(old.meta["val"], args[:1])
        elif self._is_convertible(old):
            if old.op == "call_method" and name == "contiguous":
                # Python skips the op when it has nothing to do, but a pass may change that.
                return self._convert(old, aten.contiguous.default, args, kwargs)
            return self._convert(old, target, args, kwargs)
        return self._keep(old, args, kwargs)

    def _is_convertible(self, old: fx.Node) -> bool:
        if isinstance(old.target, OpOverload):
            # Under autocast the casts become nodes, so that rules see the types that ops run in.
            autocast = torch._C._is_any_autocast_enabled()
            return autocast or "val" not in old.meta or old.target in self.definitions
        if "val" in old.meta or old.meta.get("unbacked_bindings"):
            return False
        return effects.is_plain_call(old)

    def _convert(self, old: fx.Node, target: Any, args: Any, kwargs: Any) -> Any:
        inputs: dict[fx.Node, int] = {}
        try:
            casts = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
            modes = torch._C._is_any_autocast_enabled(), casts, torch.get_autocast_dtype("cuda")
            key = target, modes, self.values.signature((args, kwargs), inputs)
            if key not in self._recordings:
                function = callable_of(old) if target is old.target else target
                defined = self.definitions if target in self.definitions else None
                recording = record(self.values, function, (args, kwargs), list(inputs), defined)
                self._recordings[key] = recording
            recording = self._recordings[key]
            name = args[1] if target is getattr else effects.name_of(old)
            asks_tensor = any(tensor_of(node) is not None for node in inputs)
            if recording and (recording.steps or (asks_tensor and name in _MAY_RUN_NOTHING)):
                return self._replay(old, recording, list(inputs))
        except UnknownValueError:
            pass
        if "example_value" not in old.meta and (call := shapeless.aten_call(old, args, kwargs)):
            return self._add(old, *call)
        new = self._keep(old, args, kwargs)
        if "val" not in new.meta and target is operator.getitem:
            with contextlib.suppress(UnknownValueError):
                new.meta["val"] = self.values.infer(new)
        return new

    def _add(self, old: fx.Node, op: Any, args: Any, kwargs: Any = None) -> fx.Node:
        node = self.graph.call_function(op, tuple(args), kwargs)
        node.meta = inherited_meta(old)
        return node

    def _attribute(self, name: str) -> fx.Node:
        node = self.graph.create_node("get_attr", name)
        describe_attribute(self.copy, node, self.values)
        return node

    def _open_linear(self, old: fx.Node, x: fx.Node) -> fx.Node:
        weight = self._attribute(f"{old.target}.weight")
        has_bias = attribute(self.gm, old.target).bias is not None
        bias = self._attribute(f"{old.target}.bias") if has_bias else None
        return self._add(old, aten.linear.default, (x, weight, bias))

    def _constant(self, constant: Constant) -> fx.Node:
        if constant not in self._constants:
            names = (f"_constant{index}" for index in itertools.count(len(self._constants)))
            name = next(name for name in names if not hasattr(self.copy, name))
            self.copy.register_buffer(name, constant.tensor, persistent=False)
            self._constants[constant] = self._attribute(name)
        return self._constants[constant]

    def _replay(self, old: fx.Node, recording: Recording, inputs: list[fx.Node]) -> Any:
        meta = inherited_meta(old)
        nodes, items = list(inputs), dict[Slot, fx.Node]()

        def sized(leaf: Any) -> Any:
            if isinstance(leaf, SYMBOLIC):
                return self.sizes.node_for(leaf, inputs)
            if isinstance(leaf, Constant):
                return self._constant(leaf)
            if not isinstance(leaf, (Slot, *_LITERALS)):
                raise UnknownValueError
            return leaf

        def filled(leaf: Any) -> Any:
            if not isinstance(leaf, Slot):
                return leaf
            node = nodes[leaf.index]
            if leaf.item is not None and leaf not in items:
                items[leaf] = self.graph.call_function(operator.getitem, (node, leaf.item))
                items[leaf].meta = {**meta, "val": node.meta["val"][leaf.item]}
            return items.get(leaf, node)

        # Sizes come first: if one cannot be had, no op has been added yet.
        calls = map_leaves([(step.args, step.kwargs) for step in recording.steps], sized)
        result = map_leaves(recording.result, sized)
        # In a definition that writes nothing, a constant needs no copy and an idle cast no node.
        lean = old.target in self.definitions and not recording.writes
        for step, call in zip(recording.steps, calls, strict=True):
            args, kwargs = map_leaves(call, filled)
            if lean and _changes_nothing(step.op, args, kwargs):
                nodes.append(args[0])
                continue
            node = self.graph.call_function(step.op)
            _fill(node, args, kwargs, {**meta, "val": step.value})
            self._note(node)
            nodes.append(node)
        return map_leaves(result, filled)

    def _follow_autocast(self, name: str, args: Any) -> None:
        if name == "_enter_autocast":
            self._autocasts.append(self.modes.enter_context(contextlib.ExitStack()))
            self._autocasts[-1].enter_context(torch.autocast(*args[:3]))
        elif name == "_exit_autocast" and self._autocasts:
            self._autocasts.pop().close()

    def _inline(self, name: str, args: Any) -> Any:
        """Opens the wrappers that `torch.export` puts around `no_grad` and `autocast` blocks."""
        call = self.graph.call_function
        split = 4 if name == "wrap_with_autocast" else 1
        settings, body_node, operands = args[:split], args[split], args[split + 1 :]
        body = attribute(self.copy, body_node.target)
        self._new.update(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
        if name == "wrap_with_autocast":
            entered = call(torch.amp.autocast_mode._enter_autocast, settings)
            self._follow_autocast("_enter_autocast", settings)
            result = self._body(body, f"{body_node.target}.")
            self._follow_autocast("_exit_autocast", ())
            call(torch.amp.autocast_mode._exit_autocast, (entered,))
        else:
            before = call(torch.is_grad_enabled)
            call(torch._C._set_grad_enabled, settings)
            result = self._body(body, f"{body_node.target}.")
            call(torch._C._set_grad_enabled, (before,))
        return result


def _fill(node: fx.Node, args: Any, kwargs: Any, meta: dict[str, Any]) -> None:
    """Quicker than `create_node`, which checks every leaf of the arguments."""
    node.args = args
    if kwargs:
        node.kwargs = kwargs
    node.meta.update(meta)


def _changes_nothing(op: OpOverload, args: Any, kwargs: Any) -> bool:
    if op is aten.to.dtype and len(args) == 2 and not kwargs:
        return getattr(tensor_of(args[0]), "dtype", None) is args[1]
    return op is aten.lift_fresh_copy.default


_LITERALS = (
    *(type(None), bool, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
