"""FX graph passes. Each takes a GraphModule or ExportedProgram, and returns a new GraphModule."""

from fxlathe.passes.attention import fuse_attention
from fxlathe.passes.decompose import decompose
from fxlathe.passes.driver import Declined, rule
from fxlathe.passes.ffns import find_ffns
from fxlathe.passes.hadamard import insert_hadamard
from fxlathe.passes.linears import find_linears
from fxlathe.passes.normalise import apply_rules
from fxlathe.passes.render import render
from fxlathe.passes.split import split_linear

__all__ = [
    "Declined",
    "apply_rules",
    "decompose",
    "find_ffns",
    "find_linears",
    "fuse_attention",
    "insert_hadamard",
    "render",
    "rule",
    "split_linear",
]
