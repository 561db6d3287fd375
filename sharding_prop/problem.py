"""A graph as sharding sees it: tensors, and ops with the factors that link their dimensions."""

import dataclasses
import math
import operator
from typing import Any

import torch
from torch import Tensor, fx

from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_embedding, packed_linear, unpack
from fxlathe.kernels.torch_private import OpOverload
from fxlathe.passes import effects
from fxlathe.passes.graphs import attribute
from fxlathe.passes.values import argument, shape_of, tensor_of
from fxlathe.sharding_prop.placements import Mesh, ShardingError, Spec, checked_mesh
from fxlathe.sharding_prop.rule import Factors, Shape, fit
from fxlathe.sharding_prop.rules import rules_for
from fxlathe.sharding_prop.rules.terms import operands_of

_READS_PACKED = (packed_linear, packed_embedding, unpack)
_READS_SHAPE = frozenset({"sym_size", "sym_numel", "_assert_tensor_metadata", effects.SHAPE_CHECK})
_READS_STRIDES = frozenset({"as_strided", "sym_stride", "sym_storage_offset"})
_UNKNOWN_SIZE = 64


@dataclasses.dataclass(eq=False)
class Value:
    """One tensor. A packed weight has the shape of the matrix that it stands for."""

    producer: "Op" = dataclasses.field(repr=False)  # Printing it would walk the whole graph.
    fake: Tensor
    shape: Shape
    """With the size in the traced example for a dimension that is `symbolic`."""
    symbolic: tuple[bool, ...]
    nbytes: int
    units: Shape
    """The multiples on which each dimension is cut."""
    layout: Layout | None = None
    uses: list[tuple["Op", int]] = dataclasses.field(default_factory=list, repr=False)
    mutable: bool = False
    """Whether its memory is written to or read by stride, so that no copy can stand for it."""
    leaves_as: Spec | None = None
    """For an output that is not to be made whole: its placements, cut as torch cuts."""


@dataclasses.dataclass(eq=False)
class Op:
    """A call, an input, a weight or the output."""

    node: fx.Node
    operands: list[Value | None] = dataclasses.field(default_factory=list)
    results: list[Value] = dataclasses.field(default_factory=list)
    factors: list[Factors] = dataclasses.field(default_factory=list)
    """One for each of its rules. Without any, the op runs whole on every rank."""
    aliased: tuple[int, ...] = ()
    """The operands whose memory it returns or writes."""
    names: tuple[str, ...] = ()
    """What an input or a weight is called."""
    named: Spec | None = None
    is_weight: bool = False
    """Whether it is a parameter or a buffer, or is computed from those alone."""
    holds_share: bool = False
    """Whether each rank is given only its share of this input."""

    @property
    def is_source(self) -> bool:
        return self.node.op in ("placeholder", "get_attr") or "is_part" in self.node.meta

    @property
    def reads_shape_only(self) -> bool:
        return effects.name_of(self.node) in _READS_SHAPE

    @property
    def lacks_rule(self) -> bool:
        reads = any(self.operands) and not self.reads_shape_only
        return reads and self.node.op != "output" and not self.factors and not self.is_weight


class Problem:
    """The ops of a graph in order."""

    def __init__(self, gm: fx.GraphModule, mesh_shape: Any) -> None:
        if not isinstance(gm, fx.GraphModule):
            raise TypeError(
                f"sharding takes a GraphModule, not {type(gm).__name__}. "
                "Make one with fxlathe.trace(model, *example_inputs)."
            )
        self.gm = gm
        self.mesh: Mesh = checked_mesh(mesh_shape)
        self.ops: list[Op] = []
        self.op_of: dict[fx.Node, Op] = {}
        self.value_of: dict[fx.Node, Value] = {}
        self._tied: dict[int, list[str]] = {}
        for name, tensor in (
            *gm.named_parameters(remove_duplicate=False),
            *gm.named_buffers(remove_duplicate=False),
        ):
            self._tied.setdefault(id(tensor), []).append(name)
        self._attributes: dict[int, Value] = {}
        for node in gm.graph.nodes:
            self._add(node)
        if not self.value_of:
            raise ShardingError(
                "this graph has no shapes. Make it with fxlathe.trace(model, *example_inputs)."
            )
        self._mark_mutable()
        for op in self.ops:
            if not op.is_source:
                inputs = (self.op_of.get(each) for each in op.node.all_input_nodes)
                fixed = [each is not None and each.is_weight for each in inputs]
                op.is_weight = bool(fixed and op.results) and all(fixed)
                op.is_weight &= not effects.must_run(op.node)
            op.is_weight &= not any(result.mutable for result in op.results)

    @property
    def sources(self) -> list[Op]:
        return [op for op in self.ops if op.is_source and op.results]

    def _add(self, node: fx.Node) -> None:
        if (same := self._known_value(node)) is not None:
            self.value_of[node], self.op_of[node] = same, same.producer
            return
        op = self.op_of[node] = Op(node)
        self.ops.append(op)
        found = node.meta.get("val") if node.op != "output" else None
        fakes: Any = found if isinstance(found, (tuple, list)) else [found]
        if all(isinstance(fake, Tensor) for fake in fakes):
            op.results = [_value(op, fake) for fake in fakes]
        if isinstance(found, Tensor):
            self.value_of[node] = op.results[0]
            _see_through_packing(node, op.results[0])
        if op.is_source:
            self._name(op)
            return
        self._read_operands(op)
        for slot, operand in enumerate(op.operands):
            if operand is not None:
                operand.uses.append((op, slot))

    def _known_value(self, node: fx.Node) -> Value | None:
        if node.op == "get_attr":
            return self._attributes.get(id(attribute(self.gm, node.target)))
        if node.target is operator.getitem and tensor_of(node) is not None:
            whole, index = node.args
            if whole not in self.value_of and isinstance(whole, fx.Node) and type(index) is int:
                results = self.op_of[whole].results
                return results[index] if results else None
        return None

    def _name(self, op: Op) -> None:
        node = op.node
        names = [node.meta.get("source", str(node.target))]
        op.is_weight = node.op != "placeholder" or bool(node.meta.get("is_parameter"))
        if node.op == "get_attr" and op.results:
            key = id(attribute(self.gm, node.target))
            self._attributes[key] = op.results[0]
            names += self._tied.get(key, ())
        if op.results and op.results[0].layout:
            names = [name.removesuffix("_packed") for name in names] + names
        op.names = tuple(dict.fromkeys(node.meta.get("names", names)))

    def _read_operands(self, op: Op) -> None:
        node = op.node
        given = [each for each in node.all_input_nodes if each in self.value_of]
        slots = operands_of(node) if isinstance(node.target, OpOverload) else given
        described = all(
            not isinstance(each, fx.Node) or each in self.value_of or effects.is_number(each)
            for each in slots
        )
        # A list of results that is passed on as one has no place for a resharding.
        unpacked = node in self.value_of or all(u.target is operator.getitem for u in node.users)
        packs = any(result.layout for result in op.results)
        if given and op.results and described and unpacked and not packs:
            op.factors = self._fitted(op, slots)
        slots = slots if op.factors else given
        op.operands = [self.value_of.get(each) for each in slots]
        touched = {*effects.aliased_by(node), *effects.written_by(node)}
        if not op.reads_shape_only:
            op.aliased = tuple(
                slot for slot, each in enumerate(slots) if op.operands[slot] and each in touched
            )

    def _fitted(self, op: Op, slots: list[Any]) -> list[Factors]:
        values = [self.value_of.get(each) for each in slots]
        if op.node.target not in _READS_PACKED and any(v and v.layout for v in values):
            return []
        operands = tuple(None if value is None else value.shape for value in values)
        results = tuple(result.shape for result in op.results)
        fitted = []
        for rule in rules_for(op.node):
            # A number in a tensor's place has no partial form: `x + 1` is not linear.
            numbers = {at for at, each in enumerate(slots) if each is not None and not values[at]}
            absent = {at for at, each in enumerate(values) if not each}
            linear = tuple(group for group in rule.linear if not absent.intersection(group))
            if numbers.intersection(rule.added):
                continue
            if linear != rule.linear:
                rule = dataclasses.replace(rule, linear=linear)
            try:
                fitted.append(fit(rule, operands, results))
            except ShardingError as error:
                raise ShardingError(
                    f"the rule {rule.equation!r} does not fit {op.node.target}: {error}."
                ) from None
        return fitted

    def _mark_mutable(self) -> None:
        stack: list[Value | None] = []
        for op in self.ops:
            strided = effects.name_of(op.node) in _READS_STRIDES
            nodes = op.node.all_input_nodes if strided else effects.written_by(op.node)
            stack += map(self.value_of.get, nodes)
        while stack:
            if (value := stack.pop()) is not None and not value.mutable:
                value.mutable = True
                stack += [value.producer.operands[slot] for slot in value.producer.aliased]
                stack += [r for op, slot in value.uses if slot in op.aliased for r in op.results]


def _value(op: Op, fake: Tensor) -> Value:
    exact = shape_of(fake)
    # A symbolic size is never taken for 0 or 1, which rules treat apart.
    shape = tuple(
        size if isinstance(size, int) else max(_example(given), 2)
        for size, given in zip(exact, fake.shape, strict=True)
    )
    symbolic = tuple(not isinstance(size, int) for size in exact)
    return Value(op, fake, shape, symbolic, math.prod(shape) * fake.itemsize, (1,) * len(shape))


def _example(size: Any) -> int:
    return int(size.node.hint or _UNKNOWN_SIZE)


def _see_through_packing(node: fx.Node, value: Value) -> None:
    if value.fake.dtype != torch.uint8:
        return
    readers = (user for user in node.users if user.target in _READS_PACKED)
    if (reader := next(readers, None)) is not None:
        layout = value.layout = Layout.parse(argument(reader, "layout"))
        value.shape, value.symbolic, value.units = (layout.rows, layout.cols), (False,) * 2, (1, 1)
