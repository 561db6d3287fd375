"""A straight-line program: calls in order, on numbered values.

It is a graph as plain data. A folded weight's computation, the ops behind a Python call and a
model's planned step are each one.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import fx
from torch.fx.node import map_aggregate

from fxlathe.passes.values import callable_of

Reader = Callable[[Sequence[Any]], Any]


@dataclasses.dataclass(frozen=True)
class Ref:
    """A value by its number: the inputs come first, then the result of each call."""

    index: int


class OpCall(NamedTuple):
    """The arguments are constants and `Ref`s, in any nest of lists, tuples, dicts and slices."""

    function: Callable[..., Any]
    args: Any
    kwargs: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    inputs: tuple[str, ...]
    """The name of each input."""
    calls: tuple[OpCall, ...]
    result: Any
    """Like an argument."""

    @classmethod
    def of(cls, nodes: Iterable[fx.Node], result: Any) -> "Program":
        """Of a graph's nodes, or some of them. Its placeholders and attributes are the inputs."""
        nodes = list(nodes)
        inputs = [node for node in nodes if node.op in ("placeholder", "get_attr")]
        calls = [node for node in nodes if node.op.startswith("call")]
        ref: Any = {node: Ref(index) for index, node in enumerate(inputs + calls)}.__getitem__
        return cls(
            tuple(node.meta.get("source", node.target) for node in inputs),
            tuple(OpCall(callable_of(n), *fx.map_arg((n.args, n.kwargs), ref)) for n in calls),
            fx.map_arg(result, ref),
        )

    @functools.cached_property
    def key(self) -> str:
        """Equal for the same computation in one process, whatever its inputs are called."""
        return repr((self.calls, self.result))

    @functools.cached_property
    def dead(self) -> list[list[int]]:
        """For each call, the results of calls that nothing needs after it."""
        last_use: dict[int, int] = {}
        for at, call in enumerate(self.calls):
            last_use |= dict.fromkeys([len(self.inputs) + at, *refs((call.args, call.kwargs))], at)
        kept = {*range(len(self.inputs)), *refs(self.result)}
        dead: list[list[int]] = [[] for _ in self.calls]
        for index in last_use.keys() - kept:
            dead[last_use[index]].append(index)
        return dead

    @functools.cached_property
    def readers(self) -> list[tuple[Reader, Reader]]:
        """For each call, what gives its `args` and its `kwargs` from the values so far."""
        return [(reader(tuple(call.args)), reader(call.kwargs)) for call in self.calls]

    def run(self, inputs: Iterable[Any], apply: Callable[..., Any] | None = None) -> Any:
        """The result. `apply(position, args, kwargs)` stands in for each call, if it is given.

        With nodes as inputs and an `apply` that adds a node, this replays the calls into a graph.
        """
        values = list(inputs)
        for at, (read_args, read_kwargs) in enumerate(self.readers):
            if apply is None:
                values.append(self.calls[at].function(*read_args(values), **read_kwargs(values)))
            else:
                values.append(apply(at, read_args(values), read_kwargs(values)))
            for index in self.dead[at]:
                values[index] = None
        return reader(self.result)(values)


def refs(arguments: Any) -> list[int]:
    """The numbers of the values that `arguments` read."""
    leaves: list[Any] = []
    map_aggregate(arguments, leaves.append)
    return [leaf.index for leaf in leaves if isinstance(leaf, Ref)]


def reader(arguments: Any) -> Reader:
    """A function that fills in the `Ref`s of `arguments`. One runs for every op of every token."""
    numbers = refs(arguments)
    if not numbers:
        return lambda values: arguments
    if type(arguments) is tuple and len(numbers) > 1 and {*map(type, arguments)} == {Ref}:
        return operator.itemgetter(*numbers)
    if type(arguments) is tuple and sum(type(x) is Ref for x in arguments) == len(numbers):
        return lambda values: tuple([values[x.index] if type(x) is Ref else x for x in arguments])

    def fill_in(values: Sequence[Any]) -> Any:
        return map_aggregate(arguments, lambda x: values[x.index] if isinstance(x, Ref) else x)

    return fill_in
