"""Edits that span more than one node: a loop has two ends, and a write has readers elsewhere."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from fxlathe.kernels import recurrent
from fxlathe.kernels.carry import carry_out
from fxlathe.passes.effects import aliased_by, must_run, written_by
from fxlathe.passes.fusion.nodes import require, shape
from fxlathe.passes.graphs import inherited_meta
from fxlathe.passes.recurrence.indices import keeps_order, sizes_of, spelled
from fxlathe.passes.strides import keep_strides, pass_on_strides
from fxlathe.passes.values import Values

aten = torch.ops.aten

# Nothing else touches their state, so they may run at any place.
_OWNERS = (carry_out, recurrent.delayed, recurrent.short_conv, recurrent.running, recurrent.scan)


def reached(start: fx.Node, step: Callable[[fx.Node], Iterable[fx.Node]]) -> set[fx.Node]:
    found, stack = {start}, [start]
    while stack:
        stack += (new := set(step(stack.pop())) - found)
        found |= new
    return found


def _bases(node: fx.Node) -> set[fx.Node]:
    return {each for each in reached(node, aliased_by) if not aliased_by(each)}


def can_reshape_to(node: fx.Node) -> bool:
    return sum(not isinstance(size, int) for size in shape(node)) <= 1


class Editor:
    """Builds nodes at the end of a graph, and moves them to where they are needed."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self._values = graph, Values.of(graph)
        self._writers: dict[fx.Node, list[fx.Node]] = {}
        for node in graph.nodes:
            for target in written_by(node) if node.target not in _OWNERS else ():
                for base in _bases(target):
                    self._writers.setdefault(base, []).append(node)
        self.begin(graph.output_node())

    def begin(self, origin: fx.Node) -> None:
        """Starts an edit, whose nodes take the module's name from `origin`."""
        self._origin, self._built = origin, dict[str, fx.Node]()

    def writers(self, node: fx.Node) -> list[fx.Node]:
        if not self._writers:
            return []
        return [each for base in _bases(node) for each in self._writers.get(base, ())]

    def call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        if (key := repr((op, args, kwargs))) not in self._built:
            with self.graph.inserting_before(self.graph.output_node()):
                node = self.graph.call_function(op, args, kwargs)
            node.meta.update(inherited_meta(self._origin))
            self._built[key] = self._values.describe(node)
        return self._built[key]

    def reshaped(self, x: fx.Node, sizes: Sequence[int]) -> fx.Node:
        same = sizes_of(x) == tuple(sizes)
        return x if same else self.call(aten.reshape.default, x, spelled(sizes))

    def cast(self, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        return x if x.meta["val"].dtype == dtype else self.call(aten.to.dtype, x, dtype)

    def like(self, x: fx.Node, model: fx.Node) -> fx.Node:
        return self.cast(self.reshaped(x, sizes_of(model)), model.meta["val"].dtype)

    def _later(self, node: fx.Node, place: fx.Node) -> list[fx.Node]:
        return sorted(reached(node, lambda each: (x for x in each.all_input_nodes if x > place)))

    def require_movable(self, operands: Iterable[fx.Node], place: fx.Node, since: fx.Node) -> None:
        """Declines unless the operands can be had at `place`, and are not written after `since`."""
        for operand in operands:
            for node in self._later(operand, place):
                moves = node > place
                require(
                    not (moves and must_run(node)) or node.target in _OWNERS, f"{node} has effects"
                )
                for read in node.all_input_nodes if moves else [node]:
                    changes = any(each > since for each in self.writers(read))
                    require(not changes, f"{read} is written to in place")

    def replace(self, old: fx.Node, new: fx.Node, place: fx.Node) -> None:
        """Gives `new` to those that read `old` from `place` on."""
        with self.graph.inserting_before(self.graph.output_node()):
            new = keep_strides(self._values, old, new)
        for node in self._later(new, place):
            if "val" not in node.meta:
                self._values.describe(node)
            if node > place:
                place.prepend(node)
        if min(old.users, default=place) >= place:
            pass_on_strides(self._values, old, new)
        users = old.replace_all_uses_with(new, lambda user: user >= place)
        # A plan reads a view by its traced strides.
        views = (reached(user, _views_of) for user in users if new in aliased_by(user))
        for node in sorted(set[fx.Node]().union(*views)):
            self._values.describe(node)

    def remove_overwrites(self) -> None:
        """Where `copy_` alone writes to a temporary, and fills it, readers get its source."""
        for node in self.graph.find_nodes(op="call_function", target=aten.copy_.default):
            target, source = node.all_input_nodes[0], node.all_input_nodes[-1]
            chain = [node, target]
            while aliased_by(chain[-1]) and keeps_order(chain[-1]):
                chain.append(aliased_by(chain[-1])[0])
            base = chain[-1]
            aliases = {each for each in reached(base, _views_of) if each <= node}
            read = sorted(each for each in aliases if any(user > node for user in each.users))
            if (
                base.op == "call_function"
                and self._writers.get(base) == [node]
                and all(each < node for each in self.writers(source))
                and all(
                    each.op == "call_function" or each.meta.get("is_parameter")
                    for each in _bases(source)
                )
                and all(each in chain and can_reshape_to(each) for each in read)
                and len({each.meta["val"].dtype for each in chain}) == 1
                and shape(source) == shape(target)
            ):
                self.begin(node)
                for each in read:
                    self.replace(each, self.like(source, each), node)
                del self._writers[base]
                self.graph.erase_node(node)


def _views_of(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if node in aliased_by(user)]
