"""The match-and-rewrite driver that every pass shares.

A rule looks at one node. It returns None (not my pattern), a `Declined` (my pattern, left alone for
a reason), or the node to use instead, built with `node.graph.call_function`. The driver owns the
rest: the walk, values and module names of new nodes, safety across writes, dead code and lint.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from torch import fx

from fxlathe.kernels.torch_private import is_erased
from fxlathe.passes.effects import Effects, must_run
from fxlathe.passes.graphs import Decline, history, inherited_meta, module_of
from fxlathe.passes.hazards import hazard
from fxlathe.passes.strides import keep_strides, pass_on_strides
from fxlathe.passes.values import Values, shape_of, tensor_of
from fxlathe.passes.weights import parameters_of

_MAX_GENERATIONS = 32
_MAX_DESCENDANTS = 4096


@dataclasses.dataclass(unsafe_hash=True)
class Declined(Exception):
    """What a rule returns, or raises, for a node that it recognises and leaves alone."""

    reason: str


RuleFunction = Callable[[fx.Node], fx.Node | Declined | None]


@dataclasses.dataclass(frozen=True)
class Rule:
    """A function, and the ops whose nodes it is shown."""

    targets: tuple[Any, ...]
    function: RuleFunction
    name: str

    def __call__(self, node: fx.Node) -> fx.Node | Declined | None:
        try:
            return self.function(node)
        except Declined as declined:
            return Declined(declined.reason)  # Without the frames that it went through.


class RewriteError(RuntimeError):
    """A rule is at fault: it gave a wrong kind of result, or never stops matching."""


def rule(*targets: Any, name: str | None = None) -> Callable[[RuleFunction], Rule]:
    """Makes a rule of a function that is shown each node that calls one of `targets`.

    A target such as `torch.ops.aten.mul` stands for all of its overloads.
    """
    if not targets:
        raise TypeError("rule() needs the ops to match, as in @rule(torch.ops.aten.mm.default).")
    packets = [target for target in targets if hasattr(target, "overloads")]
    overloads = [getattr(packet, each) for packet in packets for each in packet.overloads()]
    unique = tuple(dict.fromkeys((*targets, *overloads)))
    return lambda function: Rule(unique, function, name or getattr(function, "__name__", "rule"))


def rewrite(gm: fx.GraphModule, rules: Iterable[Rule], *, recompile: bool = True) -> int:
    """Applies `rules` to an aten graph in place, and returns the number of rewrites.

    Generating code takes longer than most passes, so all but the last of a series may skip it.
    """
    rewriter = _Rewriter(gm, rules)
    while rewriter.sweep():
        pass
    record = rewriter.history
    record.declines = list(dict.fromkeys((*record.declines, *rewriter.declines)))
    if rewriter.hits:
        remove_dead_code(gm.graph)
        gm.graph.lint()
    if recompile:
        gm.recompile()
    return rewriter.hits


def remove_dead_code(graph: fx.Graph) -> None:
    """Erases unused nodes, except writes, checks, and draws of random numbers."""
    _erase_dead(list(graph.nodes))


def _erase_dead(stack: list[fx.Node]) -> None:
    """Erases those of the nodes that are dead, and all that only they read."""
    while stack:
        if not is_erased(node := stack.pop()) and _is_dead(node):
            stack += node.all_input_nodes
            node.graph.erase_node(node)


def decline_record(rule_name: str, node: fx.Node, reason: str) -> Decline:
    weights = (name for source in node.all_input_nodes for name in parameters_of(source))
    return Decline(rule_name, node.name, module_of(node), tuple(weights), reason)


class _Rewriter:
    def __init__(self, gm: fx.GraphModule, rules: Iterable[Rule]) -> None:
        self.graph, self.history = gm.graph, history(gm)
        self.rules: dict[Any, list[Rule]] = {}
        for each in [rules] if isinstance(rules, Rule) else rules:
            if not isinstance(each, Rule):
                raise TypeError(f"{each!r} is not a rule. Decorate it with @rule(op, ...).")
            for target in each.targets:
                self.rules.setdefault(target, []).append(each)
        self.hits = 0
        self.declines: list[Decline] = []
        # For each new node, the first node in its line of rewrites; for that one, their number.
        self._origin: dict[fx.Node, tuple[fx.Node, int]] = {}
        self._descendants: dict[fx.Node, int] = {}

    def sweep(self) -> bool:
        """Shows every node to its rules once, and says whether any was replaced."""
        candidates = [n for n in self.graph.nodes if n.target in self.rules and "call" in n.op]
        self.declines = []
        if not candidates:
            return False
        self.values, self.effects = Values.of(self.graph), Effects(self.graph)
        before = self.hits
        for node in candidates:
            for each in self.rules[node.target]:
                if not is_erased(node) and self._try(each, node):
                    self.hits += 1
                    self.history.hits[each.name] += 1
                    break
        return self.hits > before

    def _try(self, each: Rule, node: fx.Node) -> bool:
        anchor = node.prev
        with self.graph.inserting_before(node):
            result = each(node)
            if isinstance(result, fx.Node) and result is not node:
                if (reason := self._adopt(each, node, result, anchor)) is None:
                    return True
                result = Declined(reason)
        for created in reversed(_between(anchor, node)):
            self.graph.erase_node(created)
        if isinstance(result, Declined):
            self.declines.append(decline_record(each.name, node, result.reason))
        elif result is not None and result is not node:
            raise RewriteError(
                f"rule {each.name} returned {result!r}. Return a node, Declined(reason) or None."
            )
        return False

    def _adopt(self, each: Rule, node: fx.Node, result: fx.Node, anchor: fx.Node) -> str | None:
        """Puts `result`, built after `anchor`, in the place of `node`, or else says why not."""
        # A view that was built only to be looked behind would count as a read.
        for created in reversed(_between(anchor, node)):
            if created is not result and _is_dead(created):
                self.graph.erase_node(created)
        self._describe(each, node, anchor)
        _check_result(each, node, result)
        result = keep_strides(self.values, node, result)
        new = self._describe(each, node, anchor)
        for created in new:
            self.effects.add(created, self.effects.position[node])
        if (reason := hazard(self.effects, node, result, new)) is None:
            self._replace(each, node, result, new)
        return reason

    def _describe(self, each: Rule, root: fx.Node, anchor: fx.Node) -> list[fx.Node]:
        """The new nodes, now with their values and module names."""
        new, origin = _between(anchor, root), inherited_meta(root)
        for created in new:
            if root in created.all_input_nodes:
                raise RewriteError(
                    f"the replacement of {root.name} reads that node itself. Build it from the "
                    "node's arguments, or from a copy: node.graph.node_copy(node)."
                )
            created.meta.update(origin | created.meta)
            try:
                if "val" not in created.meta:
                    self.values.describe(created)
            except Exception as error:
                raise RewriteError(
                    f"rule {each.name} replaced {root.name} by a call that cannot run: "
                    f"{created.format_node()}: {error}"
                ) from error
        return new

    def _replace(self, each: Rule, node: fx.Node, result: fx.Node, new: list[fx.Node]) -> None:
        origin, generation = self._origin.get(node, (node, 0))
        self._origin.update(dict.fromkeys(new, (origin, generation + 1)))
        self._descendants[origin] = self._descendants.get(origin, 0) + 1
        if generation >= _MAX_GENERATIONS or self._descendants[origin] > _MAX_DESCENDANTS:
            raise RewriteError(
                f"the rules do not settle: {each.name} still matches what became of {origin.name} "
                f"after {self._descendants[origin]} rewrites. A rule must return None for its own "
                "result, and two rules must not undo each other."
            )
        if "val" in node.meta:
            result.meta.setdefault("val", node.meta["val"])
        if node.meta.get("written"):
            self.effects.join(result, [node])
            result.meta["written"] = True
        pass_on_strides(self.values, node, result)
        node.replace_all_uses_with(result)
        # Later matches count the users of a node, so what just died goes at once.
        orphans = node.all_input_nodes + new
        self.graph.erase_node(node)
        _erase_dead(orphans)


def _is_dead(node: fx.Node) -> bool:
    return not node.users and not must_run(node)


def _between(first: fx.Node, last: fx.Node) -> list[fx.Node]:
    nodes = []
    while (first := first.next) is not last:
        nodes.append(first)
    return nodes


def _check_result(each: Rule, node: fx.Node, result: fx.Node) -> None:
    old, new = tensor_of(node), tensor_of(result)
    if old is None or new is None:
        return
    sizes = zip(shape_of(old), shape_of(new), strict=False)
    # Two symbolic sizes may be equal without looking it.
    differ = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
    if differ or old.dim() != new.dim() or old.dtype != new.dtype:
        raise RewriteError(
            f"rule {each.name} replaced {node.name}, {old.dtype} of shape {shape_of(old)}, by "
            f"{new.dtype} of shape {shape_of(new)}. They must be the same."
        )
