"""A sharding rule: an equation that names the factors of an op's dimensions."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from torch import fx

from fxlathe.kernels.torch_private import schema_of
from fxlathe.passes.effects import SHAPE_CHECK
from fxlathe.passes.values import argument
from fxlathe.sharding_prop.placements import PARTIALS, Shape, ShardingError, common_grain

UNREAD = "_"
READS_SHAPE = frozenset({"sym_size", "sym_numel", "_assert_tensor_metadata", SHAPE_CHECK})
_DIMENSION = re.compile(r"[a-zA-Z1]|\([a-zA-Z]+\)")
_TERM = re.compile(rf"_|(\.\.\.)?(?:{_DIMENSION.pattern})*")
_FIRST_BROADCAST_LETTER = 0x100


@dataclasses.dataclass(frozen=True)
class Rule:
    """How an op can run shard by shard, such as `Rule("mk,kn->mn", summed="k")`.

    There is one term for each tensor in the op's schema, and one for each result. A letter is a
    factor, and dimensions that share it are cut at the same fractions. Parentheses join factors
    into one dimension, which is cut along the first. `1` is never cut, `...` stands for leading
    dimensions that broadcast, and the term `_` for a tensor whose values are not read.
    """

    equation: str
    summed: str = ""
    """Factors that leave a partial result when they are cut."""
    whole: str = ""
    """Factors that cannot be cut."""
    linear: tuple[tuple[int, ...], ...] = ()
    """Each set of operands in which the op is jointly linear, so that `Partial` passes through."""
    added: tuple[int, ...] = ()
    """Operands that are added to the result, and so count once if it is partial."""
    units: Mapping[str, int] = dataclasses.field(default_factory=dict, hash=False)
    """The multiples on which a factor has to be cut."""
    reduction: str = "sum"
    """How the partial results of a `summed` factor combine."""
    products: str = ""
    """For costs: the factors of each matrix product, if not all of them."""
    local: Callable[["LocalCall"], Any] | None = None
    """Builds one rank's call, where the op itself would not do."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "linear", tuple(map(tuple, self.linear)))
        object.__setattr__(self, "added", tuple(self.added))
        operands, results = _terms(self.equation)
        problem = None
        if unknown := set(self.summed + self.whole).union(self.units) - set(self.equation):
            problem = f"has no factor {min(unknown)!r}"
        elif set(self.summed) & set("".join(results)):
            problem = "has a summed factor in its result"
        elif not set(self.added).union(*self.linear) <= set(range(len(operands))):
            problem = f"has {len(operands)} operands, which linear and added count from 0"
        elif self.reduction not in PARTIALS:
            problem = f"needs a reduction among {PARTIALS}, not {self.reduction!r}"
        if problem:
            raise ShardingError(f"the rule {self.equation!r} {problem}.")


class LocalCall(NamedTuple):
    """One rank's view of a call."""

    node: fx.Node
    """The node of the whole graph, whose values have the whole shapes."""
    arguments: dict[str, Any]
    """With this rank's shards, by their names in the schema, and without defaults."""
    spans: dict[str, range]
    """This rank's part of each factor that is cut, in the first dimension that has it."""
    zeros: set[str]
    """The arguments that are all zeros, because another rank holds their whole value."""
    shape: Callable[[], list[Any]]
    """The shape of this rank's first result."""
    call: Callable[..., fx.Node]
    """Adds a node to the rank's graph, from an op and its arguments."""

    def same(self, **changes: Any) -> fx.Node:
        """The node's own op, with some arguments changed."""
        given = self.arguments | changes
        names = (each.name for each in schema_of(self.node.target).arguments if not each.kwarg_only)
        args = [given.pop(name) for name in itertools.takewhile(given.__contains__, names)]
        return self.call(self.node.target, *args, **given)


@functools.cache
def tensor_arguments(op: Any) -> list[str]:
    return [formal.name for formal in schema_of(op).arguments if "Tensor" in str(formal.type)]


def operands_of(node: fx.Node) -> list[Any]:
    """What a call has in each place where its schema takes a tensor: a node, a number or None."""
    found: list[Any] = []
    for name in tensor_arguments(node.target):
        fx.node.map_aggregate(argument(node, name), found.append)
    return found


@functools.lru_cache(maxsize=4096)
def _terms(equation: str) -> tuple[list[str], list[str]]:
    sides = [side.split(",") for side in equation.replace(" ", "").split("->")]
    if len(sides) != 2 or not all(_TERM.fullmatch(term) for side in sides for term in side):
        raise ShardingError(
            f"{equation!r} is not a sharding rule, such as 'mk,kn->mn' or '...(hd)->...hd'."
        )
    return sides[0], sides[1]


RuleSource = Rule | Callable[[fx.Node], Rule | Sequence[Rule] | None]

RULES: dict[Any, RuleSource] = {}


def register_rule(op: Any, rule: RuleSource) -> None:
    """Gives an op a `Rule`, or a function from its node to one, to several or to None.

    An op such as `torch.ops.aten.mul` stands for all of its overloads.
    """
    if not (isinstance(rule, Rule) or callable(rule)):
        raise TypeError(f"a sharding rule is a Rule or a function of the node, not {rule!r}.")
    overloads = [getattr(op, name) for name in op.overloads()] if hasattr(op, "overloads") else [op]
    RULES.update(dict.fromkeys(overloads, rule))


Letters = tuple[str | None, ...]
"""For each dimension, the factor along which it is cut."""


@dataclasses.dataclass(frozen=True, eq=False)
class Factors:
    """A rule, fitted to the shapes of one call."""

    rule: Rule
    operands: tuple[Letters | None, ...]
    """None for what is no tensor, or is not read."""
    results: tuple[Letters, ...]
    grains: dict[str, Fraction]
    """The factors that can be cut, and the fraction on whose multiples the cuts must fall."""


def _dimensions(term: str, ndim: int) -> list[str]:
    """The factors of each dimension. A short tensor lacks the first ones, as in broadcasting."""
    named = [found.strip("()") for found in _DIMENSION.findall(term)]
    if len(named) < ndim and not term.startswith("..."):
        raise ShardingError(f"its term {term!r} does not fit a tensor of {ndim} dimensions")
    leading = [chr(_FIRST_BROADCAST_LETTER + at) for at in reversed(range(ndim - len(named)))]
    return (leading + named)[-ndim:] if ndim else []


@functools.lru_cache(maxsize=16384)
def fit(rule: Rule, operands: tuple[Shape | None, ...], results: tuple[Shape, ...]) -> Factors:
    left, right = _terms(rule.equation)
    if (len(left), len(right)) != (len(operands), len(results)):
        raise ShardingError(f"the op has {len(operands)} operands and {len(results)} results")
    tensors = [
        None
        if shape is None or term == UNREAD
        else list(zip(_dimensions(term, len(shape)), shape, strict=True))
        for term, shape in zip(left + right, operands + results, strict=True)
    ]
    dimensions = [dimension for tensor in tensors for dimension in tensor or ()]
    alone: dict[str, int] = {}
    for factors, size in dimensions:
        if len(factors) == 1 and alone.get(factors, 1) == 1:
            alone[factors] = size

    def major(factors: str) -> str:
        """Without leading factors of one element, which leave the cut to the next."""
        return major(factors[1:]) if factors[1:] and alone.get(factors[0]) == 1 else factors

    wide = {major(factors)[0] for factors, size in dimensions if size != 1}
    whole = {*rule.whole, "1"}.union(*(major(factors)[1:] for factors, _ in dimensions))
    grains: dict[str, Fraction] = {}

    def letter(factors: str, size: int) -> str | None:
        first, minor = major(factors)[0], major(factors)[1:]
        if first == "1" or (size == 1 and first in wide):
            return None
        if minor and first in alone:
            size = alone[first]
        elif all(alone.get(each) for each in minor):
            size //= math.prod(alone[each] for each in minor)
        else:
            whole.add(first)
        grain = Fraction(rule.units.get(first, 1), size or 1)
        grains[first] = common_grain(grains.get(first, grain), grain)
        return first

    letters = [None if t is None else tuple(letter(*each) for each in t) for t in tensors]
    inputs, outputs = letters[: len(left)], [each or () for each in letters[len(left) :]]
    for first in grains:
        kept = all(first in each for each in outputs)
        read = rule.local is not None or any(first in each for each in inputs if each)
        repeated = any(each.count(first) > 1 for each in letters if each)
        if repeated or not read or not (kept or first in rule.summed):
            whole.add(first)
    free = {first: grain for first, grain in grains.items() if first not in whole}
    return Factors(rule, tuple(inputs), tuple(outputs), free)
