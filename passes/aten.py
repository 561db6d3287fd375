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

from fxlathe.kernels import torch_private
from fxlathe.kernels.torch_private import OpOverload, enter_autocast, exit_autocast, schema_of
from fxlathe.passes import effects, shapeless
from fxlathe.passes.driver import remove_dead_code
from fxlathe.passes.graphs import AnyGraph, attribute, dotted, empty_like, inherited_meta
from fxlathe.passes.recorder import Definitions, Recording, record
from fxlathe.passes.sizes import Sizes
from fxlathe.passes.values import UnknownValueError, Values, callable_of, tensor_of

aten = torch.ops.aten

_DROPPED_META = frozenset({"example_value", "grapharg", "tensor_dict", "tensor_meta"})
# Calls that may run no op at all. Any other such call has an effect that the recorder cannot see.
_MAY_RUN_NOTHING = frozenset(
    {"size", "shape", "dim", "ndim", "numel", "getitem", "to", "type", "type_as"}
    | {"float", "half", "bfloat16", "double", "long", "int", "bool", "cpu"}
)


def to_aten(
    program: AnyGraph, example_inputs: Sequence[Any] = (), definitions: Definitions | None = None
) -> fx.GraphModule:
    """A copy of a graph from Dynamo, `torch.export`, `make_fx` or `symbolic_trace`, in aten ops.

    The copy shares the parameters and takes the same inputs, and the caller recompiles it.
    `example_inputs`, one per placeholder, tell which inputs are parameters. The ops in
    `definitions` are replaced by those.
    """
    gm = program.module() if isinstance(program, torch.export.ExportedProgram) else program
    if not isinstance(gm, fx.GraphModule):
        raise TypeError(
            f"a pass takes a GraphModule or an ExportedProgram, not {type(gm).__name__}. "
            "Make one with fxlathe.trace(model, *example_inputs)."
        )
    return _Converter(gm, definitions or {}).convert(example_inputs)


class _Converter:
    def __init__(self, gm: fx.GraphModule, definitions: Definitions) -> None:
        self.gm, self.copy, self.definitions = gm, empty_like(gm), definitions
        self.graph = self.copy.graph
        self.values, self.sizes = Values(gm.graph), Sizes(self.graph)
        self._autocasts: list[torch.autocast] = []
        self._constants: dict[Tensor, fx.Node] = {}
        self._new: dict[fx.Node, Any] = {}
        self._overwritten: dict[fx.Node, fx.Node] = {}
        self._recordings: dict[Hashable, Recording | None] = {}

    def convert(self, example_inputs: Sequence[Any]) -> fx.GraphModule:
        examples = iter(example_inputs)
        for node in self.gm.graph.find_nodes(op="placeholder"):
            self._new[node] = self._input(node, next(examples, None))
        try:
            self._keep(self.gm.graph.output_node(), (self._body(self.gm, ""),), {})
        finally:
            while self._autocasts:
                exit_autocast(self._autocasts.pop())
        remove_dead_code(self.graph)
        return self.copy

    def _body(self, gm: fx.GraphModule, prefix: str) -> Any:
        for node in gm.graph.nodes:
            if node.op == "get_attr":
                self._new[node] = self.values.describe(self._keep(node, (), {}, prefix))
            elif node.op.startswith("call"):
                self._new[node] = self._call(node, *self._mapped((node.args, node.kwargs)))
        return self._mapped(gm.graph.output_node().args[0])

    def _mapped(self, arguments: Any) -> Any:
        return fx.map_arg(arguments, lambda old: fx.map_arg(self._new[old], self._latest))

    def _latest(self, node: fx.Node) -> fx.Node:
        while node in self._overwritten:
            node = self._overwritten[node]
        return node

    def _keep(self, old: fx.Node, args: Any, kwargs: Any, prefix: str = "") -> fx.Node:
        target = f"{prefix}{old.target}" if prefix else old.target
        new = self.graph.create_node(old.op, target, name=old.name, type_expr=old.type)
        meta = {key: value for key, value in old.meta.items() if key not in _DROPPED_META}
        if "example_value" in old.meta:
            meta.setdefault("val", old.meta["example_value"])
        return self._fill(new, args, kwargs, meta)

    def _add(self, old: fx.Node, op: Any, args: Any, kwargs: Any, **meta: Any) -> fx.Node:
        return self._fill(self.graph.call_function(op), args, kwargs, inherited_meta(old) | meta)

    def _fill(self, new: fx.Node, args: Any, kwargs: Any, meta: dict[str, Any]) -> fx.Node:
        # Quicker than giving them to `create_node`, which checks every leaf.
        new.args = args
        if kwargs:
            new.kwargs = kwargs
        new.meta.update(meta)
        self.sizes.note(new)
        if isinstance(new.target, OpOverload) and (schema := schema_of(new.target)).is_mutable:
            returns = schema.returns
            if len(returns) == 1 and returns[0].alias_info and schema.arguments[0].alias_info:
                self._overwritten[args[0]] = new
        return new

    def _input(self, old: fx.Node, example: Any) -> fx.Node:
        new = self._keep(old, old.args, {})
        if "val" not in new.meta and isinstance(example, Tensor):
            new.meta["val"] = self.values.fake(example)
        source = getattr(old.meta.get("grapharg"), "source", None)
        new.meta.setdefault("source", dotted(source.name) if source else old.target)
        if any(isinstance(x, nn.Parameter) for x in (example, old.meta.get("example_value"))):
            new.meta["is_parameter"] = True
        return new

    def _call(self, old: fx.Node, args: Any, kwargs: Any) -> Any:
        name, target = effects.name_of(old), old.target
        if target is operator.getitem and isinstance(args[0], (tuple, list)):
            with contextlib.suppress(TypeError):
                return args[0][args[1]]
        if target is torch.Size and isinstance(args[0], (tuple, list)):
            return tuple(args[0])
        if target in (aten._assert_tensor_metadata.default, torch_private.log_api_usage):
            return None
        if name in ("wrap_with_set_grad_enabled", "wrap_with_autocast") and not kwargs:
            return self._inline(name, args)
        if old.op == "call_module" and shapeless.is_plain_linear(attribute(self.gm, target)):
            return self._open_linear(old, *args, *kwargs.values())
        if effects.switches_mode(old):
            self._follow_autocast(target, args)
        elif target is aten.sym_size.int and isinstance(old.meta.get("val"), torch.SymInt):
            with contextlib.suppress(UnknownValueError):
                return self.sizes.node_for(old.meta["val"], args[:1])
        elif self._is_convertible(old):
            return self._convert(old, args, kwargs)
        return self._keep(old, args, kwargs)

    def _is_convertible(self, old: fx.Node) -> bool:
        if isinstance(old.target, OpOverload):
            # Under autocast the casts become nodes, so that rules see the types that ops run in.
            autocasts = torch_private.autocasts()
            return autocasts or "val" not in old.meta or old.target in self.definitions
        if "val" in old.meta or old.meta.get("unbacked_bindings"):
            return False
        return effects.is_plain_call(old)

    def _convert(self, old: fx.Node, args: Any, kwargs: Any) -> Any:
        inputs: dict[fx.Node, int] = {}
        with contextlib.suppress(UnknownValueError):
            recording = self._recording(old, (args, kwargs), inputs)
            name = args[1] if old.target is getattr else effects.name_of(old)
            asks_tensor = any(tensor_of(node) is not None for node in inputs)
            if recording and (recording.values or (asks_tensor and name in _MAY_RUN_NOTHING)):
                return self._replay(old, recording, list(inputs))
        if "example_value" not in old.meta and (call := shapeless.aten_call(old, args, kwargs)):
            return self._add(old, *call)
        new = self._keep(old, args, kwargs)
        if "val" not in new.meta and old.target is operator.getitem:
            self.values.describe(new)
        return new

    def _recording(self, old: fx.Node, arguments: Any, inputs: Any) -> Recording | None:
        """Each distinct call is run once. Lists the nodes among `arguments` in `inputs`."""
        casts = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        modes = torch_private.autocasts(), casts, torch.get_autocast_dtype("cuda")
        key = old.target, modes, self.values.signature(arguments, inputs)
        if key not in self._recordings:
            # Python skips this op when it has nothing to do, but a pass may change that.
            function = aten.contiguous.default if old.target == "contiguous" else callable_of(old)
            recording = record(self.values, function, arguments, inputs, self.definitions)
            self._recordings[key] = recording
        return self._recordings[key]

    def _replay(self, old: fx.Node, recording: Recording, inputs: list[fx.Node]) -> Any:
        program, captured, values = recording

        def add(at: int, args: Any, kwargs: Any) -> fx.Node:
            return self._add(old, program.calls[at].function, args, kwargs, val=values[at])

        # Sizes come first: if one cannot be had, no op has been added yet.
        others = [
            self._constant(x) if isinstance(x, Tensor) else self.sizes.node_for(x, inputs)
            for x in captured
        ]
        return program.run([*inputs, *others], add)

    def _attribute(self, name: str) -> fx.Node:
        return self.values.describe(self.graph.create_node("get_attr", name))

    def _constant(self, tensor: Tensor) -> fx.Node:
        if tensor not in self._constants:
            names = (f"_constant{index}" for index in itertools.count(len(self._constants)))
            name = next(name for name in names if not hasattr(self.copy, name))
            self.copy.register_buffer(name, tensor, persistent=False)
            self._constants[tensor] = self._attribute(name)
        return self._constants[tensor]

    def _open_linear(self, old: fx.Node, x: fx.Node) -> fx.Node:
        weight = self._attribute(f"{old.target}.weight")
        has_bias = attribute(self.gm, old.target).bias is not None
        bias = self._attribute(f"{old.target}.bias") if has_bias else None
        return self._add(old, aten.linear.default, (x, weight, bias), {})

    def _follow_autocast(self, switch: Any, args: Any) -> None:
        if switch is enter_autocast:
            self._autocasts.append(enter_autocast(*args[:3]))
        elif switch is exit_autocast and self._autocasts:
            exit_autocast(self._autocasts.pop())

    def _switch(self, switch: Any, *args: Any) -> fx.Node:
        self._follow_autocast(switch, args)
        return self.graph.call_function(switch, args)

    def _inline(self, name: str, args: Any) -> Any:
        """Opens the wrappers that `torch.export` puts around `no_grad` and `autocast` blocks."""
        if name == "wrap_with_autocast":
            body, *operands = args[4:]
            undo = exit_autocast, self._switch(enter_autocast, *args[:4])
        else:
            enabled, body, *operands = args
            undo = torch_private.set_grad_enabled, self.graph.call_function(torch.is_grad_enabled)
            self._switch(torch_private.set_grad_enabled, enabled)
        gm = attribute(self.copy, body.target)
        self._new.update(zip(gm.graph.find_nodes(op="placeholder"), operands, strict=True))
        result = self._body(gm, f"{body.target}.")
        self._switch(*undo)
        return result
