"""The match-and-rewrite driver that every pass shares.

A rule looks at one node. It returns None (not my pattern), a `Declined` (my pattern, left alone for
a reason), or the node to use instead, built with `node.graph.call_function`. The driver owns the
rest: the walk, values and module names of new nodes, safety across writes, dead code and lint.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from fxlathe.passes.effects import Effects, must_run
from fxlathe.passes.graphs import AnyGraph, Decline, attribute, history, inherited_meta, module_of
from fxlathe.passes.hazards import drops_write, hazard
from fxlathe.passes.strides import keep_strides, pass_on_strides
from fxlathe.passes.values import UnknownValueError, Values, shape_of, tensor_of
from fxlathe.passes.weights import parameters_of

Program = AnyGraph

_MAX_GENERATIONS = 32
_MAX_DESCENDANTS = 4096


@dataclasses.dataclass(frozen=True)
class Declined:
    """What a rule returns for a node that it recognises and leaves alone."""

    reason: str


RuleFunction = Callable[[fx.Node], fx.Node | Declined | None]


@dataclasses.dataclass(frozen=True)
class Rule:
    """A function, and the ops whose nodes it is shown."""

    targets: tuple[Any, ...]
    function: RuleFunction
    name: str

    def __call__(self, node: fx.Node) -> fx.Node | Declined | None:
        return self.function(node)


class RewriteError(RuntimeError):
    """A rule is at fault: it gave a wrong kind of result, or never stops matching."""


def rule(*targets: Any, name: str | None = None) -> Callable[[RuleFunction], Rule]:
    """Makes a rule of a function that is shown each node that calls one of `targets`.

    A target such as `torch.ops.aten.mul` stands for all of its overloads.
    """
    if not targets:
        raise TypeError("rule() needs the ops to match, as in @rule(torch.ops.aten.mm.default).")
    expanded = list(targets)
    for target in targets:
        if hasattr(target, "overloads"):
            expanded += [getattr(target, overload) for overload in target.overloads()]
    unique = tuple(dict.fromkeys(expanded))
    return lambda function: Rule(unique, function, name or getattr(function, "__name__", "rule"))


def rewrite(gm: fx.GraphModule, rules: Iterable[Rule], *, recompile: bool = True) -> int:
    """Applies `rules` to an aten graph in place, and returns the number of rewrites.

    Generating code takes longer than most passes, so all but the last of a series may skip it.
    """
    rewriter = _Rewriter(gm, rules)
    while rewriter.sweep():
        pass
    record = history(gm)
    record.declines = list(dict.fromkeys((*record.declines, *rewriter.declines)))
    if rewriter.hits:
        remove_dead_code(gm.graph)
        gm.graph.lint()
    if recompile:
        gm.recompile()
    return rewriter.hits


def remove_dead_code(graph: fx.Graph) -> None:
    """Erases unused nodes, except writes, checks, and draws of random numbers."""
    for node in reversed(graph.nodes):
        if not node.users and not must_run(node):
            graph.erase_node(node)


def decline_record(rule_name: str, node: fx.Node, reason: str) -> Decline:
    weights = (name for source in node.all_input_nodes for name in parameters_of(source))
    return Decline(rule_name, node.name, module_of(node), tuple(weights), reason)


class _Rewriter:
    def __init__(self, gm: fx.GraphModule, rules: Iterable[Rule]) -> None:
        self.gm, self.graph = gm, gm.graph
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
        if not self.hits:
            self.values = Values(self.graph)
        self.effects = Effects(self.graph)
        before = self.hits
        for node in candidates:
            for each in self.rules[node.target]:
                if not node._erased and self._try(each, node):
                    self.hits += 1
                    history(self.gm).hits[each.name] += 1
                    break
        return self.hits > before

    def _try(self, each: Rule, node: fx.Node) -> bool:
        anchor = node.prev
        with self.graph.inserting_before(node):
            result = each(node)
            if isinstance(result, fx.Node) and result is not node:
                for created in _between(anchor, node):
                    self._describe(each, created, node)
                _check_result(each, node, result)
                fixed = keep_strides(self.values, node, result)
                new = _between(anchor, node)
                for created in new:
                    self._describe(each, created, node)
                    self.effects.add(created, self.effects.position[node])
                reason = self._objection(node, fixed, new)
                if reason is None:
                    self._replace(each, node, fixed, new)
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

    def _objection(self, node: fx.Node, result: fx.Node, new: list[fx.Node]) -> str | None:
        if any(node in n.all_input_nodes for n in new):
            raise RewriteError(
                f"the replacement of {node.name} reads that node itself. Build it from the "
                "node's arguments, or from a copy: node.graph.node_copy(node)."
            )
        if drops_write(node, new):
            return f"{node.name} writes in place, and its replacement does not"
        return hazard(self.effects, node, result, new)

    def _describe(self, each: Rule, created: fx.Node, root: fx.Node) -> None:
        created.meta.update(inherited_meta(root) | created.meta)
        if "val" in created.meta:
            return
        try:
            if created.op == "get_attr":
                describe_attribute(self.gm, created, self.values)
            else:
                created.meta["val"] = self.values.infer(created)
        except UnknownValueError:
            pass
        except Exception as error:
            raise RewriteError(
                f"rule {each.name} replaced {root.name} by a call that cannot run: "
                f"{created.format_node()}: {error}"
            ) from error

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
        stack = node.all_input_nodes + new
        self.graph.erase_node(node)
        while stack:
            dead = stack.pop()
            if not dead._erased and not dead.users and not must_run(dead):
                stack += dead.all_input_nodes
                self.graph.erase_node(dead)


def describe_attribute(gm: fx.GraphModule, node: fx.Node, values: Values) -> None:
    """Names a `get_attr` node, and gives it a value."""
    tensor = attribute(gm, node.target)
    if isinstance(tensor, torch.Tensor):
        node.meta.setdefault("source", node.target)
        node.meta["is_parameter"] = isinstance(tensor, torch.nn.Parameter)
        known = tensor_of(node)
        if known is None or (known.dtype, known.device) != (tensor.dtype, tensor.device):
            node.meta["val"] = values.fake(tensor)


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
