"""Finds attention in all its spellings, and makes one `fxlathe::attention` node of each."""

from torch import fx

from fxlathe.passes.attention.rules import ATTENTION_RULES
from fxlathe.passes.graphs import AnyGraph
from fxlathe.passes.normalise import apply_rules

__all__ = ["ATTENTION_RULES", "fuse_attention"]


def fuse_attention(gm: AnyGraph) -> fx.GraphModule:
    """A copy of `gm` with one node per attention. What cannot be fused stays, with a reason."""
    return apply_rules(gm, ATTENTION_RULES)
