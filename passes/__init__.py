"""FX graph passes. Each takes a GraphModule or ExportedProgram, and returns a new GraphModule."""

from fxlathe.passes.driver import Declined, apply_rules, rule
from fxlathe.passes.linears import find_linears

__all__ = ["Declined", "apply_rules", "find_linears", "rule"]
