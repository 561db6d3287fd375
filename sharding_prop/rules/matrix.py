"""Rules for matrix products, dense and packed."""

import dataclasses
from typing import Any

from torch import fx

from fxlathe.formats.cut import column_step
from fxlathe.formats.layout import PANEL_ROWS, Layout
from fxlathe.formats.linear import packed_linear, unpack
from fxlathe.kernels.hadamard import hadamard
from fxlathe.passes.values import argument, shape_of
from fxlathe.sharding_prop.local import Local
from fxlathe.sharding_prop.rule import Rule
from fxlathe.sharding_prop.rules.terms import FIRST, first, operands_of, table, value

EITHER = ((0,), (1,))
_AFTER_BIAS = ((1,), (2,))


def local_layer(local: Local) -> fx.Node:
    """Leaves out a bias that another rank adds, and describes this rank's packed weight."""
    changes: dict[str, Any] = {"bias": None} if "bias" in local.zeros else {}
    if "layout" in local.arguments:
        whole = Layout.parse(local.arguments["layout"])
        rows = len(local.spans.get("n", range(whole.rows)))
        cols = len(local.spans.get("k", range(whole.cols)))
        changes["layout"] = str(dataclasses.replace(whole, rows=rows, cols=cols))
    return local.same(**changes)


def packed(rule: Rule, node: fx.Node) -> Rule:
    """`rule` for a packed weight "nk", which is cut between panels, groups and blocks."""
    layout = Layout.parse(argument(node, "layout"))
    return dataclasses.replace(rule, units={"n": PANEL_ROWS, "k": column_step(layout)})


_LINEAR = Rule("...k,nk,...n->...n", summed="k", linear=EITHER, added=(2,), local=local_layer)
# Activations are rounded before the product, so it is not linear in them.
_PACKED_LINEAR = dataclasses.replace(_LINEAR, linear=())
_UNPACK = Rule("nk->nk", local=local_layer)
_T = Rule("ij->ji", linear=FIRST)


def _linear(node: fx.Node) -> Rule:
    if value(argument(node, "weight")).dim() == 1:
        return Rule("...k,k,...->...", summed="k", linear=EITHER, added=(2,))
    return _LINEAR


def _matmul(node: fx.Node) -> Rule:
    m, n = (name * (value(x).dim() > 1) for name, x in zip("mn", operands_of(node), strict=True))
    return Rule(f"...{m}k,...k{n}->...{m}{n}", summed="k", linear=EITHER)


def _einsum(node: fx.Node) -> Rule | None:
    left, arrow, right = argument(node, "equation").replace(" ", "").partition("->")
    letters = [letter for letter in left if letter.isalpha()]
    if not arrow:
        right = "..." + "".join(sorted(each for each in letters if letters.count(each) == 1))
    terms = left.split(",")
    if any("..." in term[1:] for term in (*terms, right)):
        return None
    summed = "".join(sorted(set(letters) - set(right)))
    each = tuple((index,) for index in range(len(terms)))
    return Rule(f"{left}->{right}", summed=summed, linear=each)


def _hadamard(node: fx.Node) -> Rule:
    width, block = shape_of(first(node))[-1], argument(node, "block")
    # Where the block does not divide the width, the last two blocks overlap.
    whole = "k" if not isinstance(width, int) or width % block else ""
    return Rule("...k->...k", whole=whole, linear=FIRST, units={"k": block})


RULES = table(
    ("mm.default", Rule("mk,kn->mn", summed="k", linear=EITHER)),
    ("bmm.default", Rule("bmk,bkn->bmn", summed="k", linear=EITHER)),
    ("mv.default", Rule("mk,k->m", summed="k", linear=EITHER)),
    ("dot.default", Rule("k,k->", summed="k", linear=EITHER)),
    ("t.default", lambda node: _T if first(node).dim() == 2 else Rule("i->i", linear=FIRST)),
    ("addmm.default", Rule("mn,mk,kn->mn", summed="k", linear=_AFTER_BIAS, added=(0,))),
    ("baddbmm.default", Rule("bmn,bmk,bkn->bmn", summed="k", linear=_AFTER_BIAS, added=(0,))),
    ("linear.default", _linear),
    ("matmul.default", _matmul),
    ("einsum.default", _einsum),
) | {
    packed_linear: lambda node: packed(_PACKED_LINEAR, node),
    unpack: lambda node: packed(_UNPACK, node),
    hadamard: _hadamard,
}
