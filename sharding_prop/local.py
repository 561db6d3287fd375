"""What a rule needs in order to build one rank's call of an op."""

import dataclasses
from collections.abc import Callable
from typing import Any, cast

from torch import fx


@dataclasses.dataclass(frozen=True)
class Local:
    """One rank's view of a node. Its arguments are already this rank's shards."""

    node: fx.Node
    """The node of the whole graph, whose values have the whole shapes."""
    graph: fx.Graph
    arguments: dict[str, Any]
    """By their names in the schema, without those left to their defaults."""
    spans: dict[str, range]
    """This rank's part of each factor that is cut, in the first dimension that has it."""
    zeros: frozenset[str]
    """The arguments that are all zeros, because another rank holds their whole value."""
    shape: Callable[[], list[Any]]
    """The shape of this rank's first result."""

    def call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self.graph.call_function(op, args, kwargs)

    def same(self, **changes: Any) -> fx.Node:
        """The node's own op, with some arguments changed."""
        given = self.arguments | changes
        formals = cast(Any, self.node.target)._schema.arguments
        args = []
        for formal in formals:
            if formal.kwarg_only or formal.name not in given:
                break
            args.append(given.pop(formal.name))
        return self.call(self.node.target, *args, **given)
