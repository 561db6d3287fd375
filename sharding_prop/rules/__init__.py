"""The rules that come with fxlathe, and the look-up of a node's."""

from torch import fx

from fxlathe.kernels.torch_private import OpOverload
from fxlathe.sharding_prop.rule import RULES, Rule
from fxlathe.sharding_prop.rules import elementwise, layers, matrix, shapes

for _module in (matrix, elementwise, shapes, layers):
    RULES.update(_module.RULES)


def rules_for(node: fx.Node) -> list[Rule]:
    """The ways to shard a call. There are none for an op that nothing is known about."""
    if not isinstance(node.target, OpOverload):
        return []
    source = RULES.get(node.target, elementwise.tagged_pointwise)
    found = source if isinstance(source, Rule) else source(node)
    return [found] if isinstance(found, Rule) else list(found or ())
