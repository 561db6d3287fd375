"""A graph as sharding sees it: tensors, and ops with the factors that link their dimensions.

Whoever makes the graph may say more in a node's `meta`: the `"names"` of an input or a weight, the
`"placements"` in which it arrives, or that it `"is_state"`, of which each rank allocates its share.
The output's `"placements"` are, by position, those of the results that are not to be made whole.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, fx

from fxlathe.formats.cut import column_step
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_embedding, packed_linear, unpack
from fxlathe.kernels.torch_private import OpOverload
from fxlathe.passes import effects
from fxlathe.passes.graphs import attribute
from fxlathe.passes.values import argument, shape_of, tensor_of
from fxlathe.sharding_prop.mixtures import Mixture, find_mixtures
from fxlathe.sharding_prop.op_rules import rules_for
from fxlathe.sharding_prop.placements import (
    PARTIALS,
    WHOLE,
    Shape,
    ShardingError,
    Spec,
    checked_mesh,
    from_torch,
    tensor_names,
)
from fxlathe.sharding_prop.rule import READS_SHAPE, Factors, fit, operands_of

_READS_PACKED = (packed_linear, packed_embedding, unpack)
_READS_STRIDES = frozenset({"as_strided", "sym_stride", "sym_storage_offset"})
_UNKNOWN_SIZE = 64


class Value:
    """One tensor. A packed weight has the shape of the matrix that it stands for."""

    def __init__(self, producer: "Op", fake: Tensor) -> None:
        self.producer, self.fake = producer, fake
        self.symbolic = tuple(not isinstance(size, int) for size in shape_of(fake))
        self.shape: Shape = tuple(map(_example, shape_of(fake), fake.shape))
        self.nbytes = math.prod(self.shape) * fake.itemsize
        self.layout: Layout | None = None
        reader = next((user for user in producer.node.users if user.target in _READS_PACKED), None)
        if reader is not None and fake.dtype == torch.uint8:
            self.layout = Layout.parse(argument(reader, "layout"))
            self.shape, self.symbolic = (self.layout.rows, self.layout.cols), (False, False)
        self.units: Shape = (1,) * len(self.shape)
        """The multiples on which each dimension is cut."""
        self.uses: list[tuple[Op, int]] = []
        self.mutable = False
        """Whether its memory is written to or read by stride, so that no copy can stand for it."""
        self.leaves_as: Spec | None = None
        """For an output that is not to be made whole: its placements, cut as torch cuts."""


def _example(exact: Any, size: Any) -> int:
    """A symbolic size is as in the traced example, but never 0 or 1, which rules treat apart."""
    return exact if isinstance(exact, int) else max(int(size.node.hint or _UNKNOWN_SIZE), 2)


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
    mixture: Mixture | None = None
    """The nodes that it stands for, of which `node` is the last."""

    @property
    def is_source(self) -> bool:
        return self.node.op in ("placeholder", "get_attr") or "is_part" in self.node.meta

    @property
    def is_stored(self) -> bool:
        """Whether it is a weight or a cache, and so counts towards a rank's memory."""
        return self.is_source and bool(self.results) and (self.is_weight or self.results[0].mutable)

    @functools.cached_property
    def reads_shape_only(self) -> bool:
        return effects.name_of(self.node) in READS_SHAPE

    @property
    def lacks_rule(self) -> bool:
        reads = any(self.operands) and not self.reads_shape_only
        return reads and self.node.op != "output" and not self.factors and not self.is_weight

    def must_stay(self, slot: int) -> bool:
        """Whether it needs the very memory of an operand, and not a resharded copy."""
        return slot in self.aliased and (value := self.operands[slot]) is not None and value.mutable

    def dimensions(self, factors: Factors) -> dict[str, list[tuple[Value, int]]]:
        """The dimensions that are cut along each factor."""
        found: dict[str, list[tuple[Value, int]]] = {}
        terms = (*factors.operands, *factors.results)
        for value, letters in zip((*self.operands, *self.results), terms, strict=True):
            for dim, letter in enumerate(letters or ()):
                if value and letter:
                    found.setdefault(letter, []).append((value, dim))
        return found


class Problem:
    """The ops of a graph in order.

    In a graph that is `to_run`, outputs are made whole, no symbolic size is cut, and partial sums
    are added before they could turn to NaN. The routed layers of a mixture are one op there.
    """

    def __init__(self, gm: fx.GraphModule, mesh_shape: Any, *, to_run: bool = False) -> None:
        if not isinstance(gm, fx.GraphModule):
            raise TypeError(
                f"sharding takes a GraphModule, not {type(gm).__name__}. "
                "Make one with fxlathe.trace(model, *example_inputs)."
            )
        self.gm, self.mesh, self.to_run = gm, checked_mesh(mesh_shape), to_run
        self.whole: Spec = (WHOLE,) * len(self.mesh)
        self.ops: list[Op] = []
        self.op_of: dict[fx.Node, Op] = {}
        self.value_of: dict[fx.Node, Value] = {}
        self._tied, self._attributes = tensor_names([gm]), dict[int, Value]()
        mixtures = find_mixtures(gm.graph) if to_run else []
        self._mixtures = {node: mixture for mixture in mixtures for node in mixture.nodes}
        self._stacks = {each.stack: each for m in mixtures for each in m.products.values()}
        for node in gm.graph.nodes:
            if node in self._mixtures and node is not self._mixtures[node].result:
                continue
            if (same := self._known_value(node)) is not None:
                self.value_of[node], self.op_of[node] = same, same.producer
            else:
                self._add(node)
        if not self.value_of:
            raise ShardingError(
                "this graph has no shapes. Make it with fxlathe.trace(model, *example_inputs)."
            )
        self.sources = [op for op in self.ops if op.is_source and op.results]
        self._mark_mutable()
        self._mark_weights()
        self._place_ends()

    def _known_value(self, node: fx.Node) -> Value | None:
        """For a second name of a tensor: a tied weight, or one of an op's results."""
        if node.op == "get_attr":
            return self._attributes.get(id(attribute(self.gm, node.target)))
        if node.target is operator.getitem and tensor_of(node) is not None:
            whole, index = node.args
            if whole not in self.value_of and isinstance(whole, fx.Node) and type(index) is int:
                results = self.op_of[whole].results
                return results[index] if results else None
        return None

    def _add(self, node: fx.Node) -> None:
        op = self.op_of[node] = Op(node, mixture=self._mixtures.get(node))
        self.ops.append(op)
        found = node.meta.get("val") if node.op != "output" else None
        fakes: Any = found if isinstance(found, (tuple, list)) else [found]
        if all(isinstance(fake, Tensor) for fake in fakes):
            op.results = [Value(op, fake) for fake in fakes]
        if isinstance(found, Tensor):
            self.value_of[node] = op.results[0]
        if stack := self._stacks.get(node):
            value = op.results[0]
            value.layout, value.shape = stack.layout, stack.shape
            value.symbolic, value.units = (False,) * 3, (1,) * 3
        if op.mixture:
            return self._read_mixture(op, op.mixture)
        if not op.is_source:
            return self._read_operands(op)
        names = [node.meta.get("source", str(node.target))]
        if op.results and op.results[0].layout:
            names.insert(0, names[0].removesuffix("_packed"))
        if node.op == "get_attr" and op.results:
            key = id(attribute(self.gm, node.target))
            self._attributes[key] = op.results[0]
            names += self._tied.get(key, ())
        op.names = tuple(dict.fromkeys(node.meta.get("names", names)))

    def _read_operands(self, op: Op) -> None:
        node = op.node
        slots: list[Any] = [each for each in node.all_input_nodes if each in self.value_of]
        # A list of results that is passed on as one has no place for a resharding.
        unpacked = node in self.value_of or all(u.target is operator.getitem for u in node.users)
        packed = op.results if node.target in _READS_PACKED else (*op.results, *self._values(slots))
        if slots and op.results and unpacked and not any(each and each.layout for each in packed):
            op.factors = self._fitted(op)
        slots = operands_of(node) if op.factors else slots
        op.operands = self._values(slots)
        touched = {*effects.aliased_by(node), *effects.written_by(node)}
        for slot, value in enumerate(op.operands):
            if value is not None:
                value.uses.append((op, slot))
                if slots[slot] in touched and not op.reads_shape_only:
                    op.aliased += (slot,)

    def _read_mixture(self, op: Op, mixture: Mixture) -> None:
        values = [self.value_of[node] for node in mixture.operands]
        op.operands = [*values]
        op.factors = [fit(mixture.rule, tuple(x.shape for x in values), (op.results[0].shape,))]
        for slot, value in enumerate(values):
            value.uses.append((op, slot))

    def _values(self, slots: list[Any]) -> list[Value | None]:
        return [self.value_of.get(each) for each in slots]

    def _fitted(self, op: Op) -> list[Factors]:
        if not isinstance(op.node.target, OpOverload):
            return []
        values = self._values(slots := operands_of(op.node))
        others = {at: each for at, each in enumerate(slots) if each is not None and not values[at]}
        if any(isinstance(x, fx.Node) and not effects.is_number(x) for x in others.values()):
            return []
        operands = tuple(None if value is None else value.shape for value in values)
        results = tuple(result.shape for result in op.results)
        fitted = []
        # A number that is added has no partial form.
        for rule in (rule for rule in rules_for(op.node) if others.keys().isdisjoint(rule.added)):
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
            stack += self._values(
                op.node.all_input_nodes if strided else effects.written_by(op.node)
            )
        while stack:
            if (value := stack.pop()) is not None and not value.mutable:
                value.mutable = True
                stack += [value.producer.operands[slot] for slot in value.producer.aliased]
                stack += [r for op, slot in value.uses if slot in op.aliased for r in op.results]

    def _mark_weights(self) -> None:
        for op in self.ops:
            if op.is_source:
                op.is_weight = op.node.op != "placeholder" or bool(op.node.meta.get("is_parameter"))
            elif op.results and not op.mixture and (inputs := op.node.all_input_nodes):
                fixed = all(self.op_of[each].is_weight for each in inputs)
                op.is_weight = fixed and not effects.must_run(op.node)
            op.is_weight &= not any(result.mutable for result in op.results)

    def _place_ends(self) -> None:
        """Reads how inputs arrive and outputs leave."""
        for op in self.sources:
            if (given := op.node.meta.get("placements")) is not None:
                op.named = from_torch(op.node.name, given, len(op.results[0].shape), self.mesh)
            op.holds_share = given is not None or bool(op.node.meta.get("is_state"))
        output: Any = self.ops[-1].node
        for index, given in output.meta.get("placements", {}).items():
            value = self.value_of[output.args[0][index]]
            value.leaves_as = from_torch("an output", given, len(value.shape), self.mesh)

    def name(self, placements: Mapping[str, Any]) -> None:
        """Sets `Op.named`. A tensor's own name decides, or else the last glob that matches."""
        globs = [key for key in reversed(list(placements)) if set(key) & set("*?[")]
        for op in self.sources:
            keys = [name for name in op.names if name in placements]
            keys += [key for key in globs if any(fnmatchcase(name, key) for name in op.names)]
            if not keys or op.named is not None:
                continue
            value, name, layout = op.results[0], op.names[0], op.results[0].layout
            op.named = from_torch(name, placements[keys[0]], len(value.shape), self.mesh)
            if (layout or value.mutable) and set(op.named).intersection(PARTIALS):
                what = "a packed weight" if layout else "written to"
                raise ShardingError(f"{name} is {what}, so it cannot be Partial.")
            uncut = layout and (layout.spec.stream_group or layout.ordered)
            one_piece = layout and uncut and column_step(layout) >= layout.cols
            if one_piece and len(value.shape) - 1 in op.named:
                raise ShardingError(
                    f"{name} is packed as {layout}, whose groups leave no place for a cut between "
                    "columns. Cut its rows, compress it to another format, or leave it replicated."
                )
