"""The order of the passes: from any graph to one that calls our kernels on folded weights."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from torch import fx

from fxlathe.backends.fold import fold
from fxlathe.backends.parameters import Treatment, format_chooser
from fxlathe.compression.options import Options
from fxlathe.formats.layout import PANEL_ROWS, STEP_COLS, Layout
from fxlathe.formats.table import INTEGER_FORMATS
from fxlathe.passes.attention import ATTENTION_RULES
from fxlathe.passes.driver import rewrite
from fxlathe.passes.experts import find_stack_products
from fxlathe.passes.graphs import AnyGraph, history
from fxlathe.passes.hadamard import rotate
from fxlathe.passes.linears import Linear, find_linears
from fxlathe.passes.normalise import normalised
from fxlathe.passes.pack import ChooseFormat, pack_weights, read_packed
from fxlathe.passes.program import Program
from fxlathe.passes.recurrence import close_loops
from fxlathe.passes.reroll import reroll
from fxlathe.passes.split import split_rule
from fxlathe.passes.unsort import unsort
from fxlathe.passes.weights import parameters_of

if TYPE_CHECKING:
    from fxlathe.sharding_prop.solution import Solution


@dataclasses.dataclass(frozen=True)
class Lowered:
    """`graph` takes the original's inputs, flat, and then the value of each of `recipes`."""

    graph: fx.GraphModule
    recipes: tuple[Program, ...]
    sharded: "Solution | None" = None


def lower(
    program: AnyGraph,
    options: Options,
    treatments: Mapping[str, Treatment] | None = None,
    observe: Callable[[str, fx.GraphModule], None] = lambda stage, gm: None,
    *,
    recompile: bool = True,
) -> Lowered:
    """Runs every pass on a copy of `program`.

    `treatments` go by each parameter's `meta["source"]`; one without stays dense and live.
    `observe` sees the graph once "normalised" and once "packed", and must not change it.
    Without `recompile` the graph gets no code: it can be planned, but not called.
    """
    treatments = treatments or {}
    gm = normalised(program, recompile=False)
    read_packed(gm)
    observe("normalised", gm)
    choose = format_chooser(gm.graph, treatments)
    close_loops(gm)
    rewrite(gm, ATTENTION_RULES, recompile=False)
    _rotate(gm, options)
    sharded = None
    if options.mesh is not None:
        from fxlathe.backends.mesh.shard import shard  # Slow to import.

        # Before the split and the packing, which then fit each rank's own share.
        gm, sharded = shard(gm, options)
    if options.split is not None:
        units = functools.partial(_cut_units, choose, options)
        rewrite(gm, [split_rule(**options.split, units=units, only=None)], recompile=False)
    if options.compresses:
        pack_weights(gm, choose, rotate=options.rotate)
    observe("packed", gm)
    reroll(gm)
    unsort(gm)
    fixed = {name for name, treatment in treatments.items() if treatment.live is None}
    recipes = fold(gm, fixed, rotations=options.hadamard in ("ffn", "all"))
    gm.graph.set_codegen(fx.graph.CodeGen())
    if recompile:
        gm.recompile()
    return Lowered(gm, tuple(recipes), sharded)


def _rotate(gm: fx.GraphModule, options: Options) -> None:
    """Adds the transforms that no format holds itself."""
    asked = options.hadamard
    if asked is None or asked == "auto" or (asked == "all" and options.weights in INTEGER_FORMATS):
        return
    try:
        found = rotate(gm, "all" if asked == "all" else "ffn", fold=asked != "prerotated")
    except ValueError as error:
        raise ValueError(
            f"{error} The option takes none, so compile fxlathe.passes.insert_hadamard("
            "fxlathe.trace(model, *inputs), group_size=..., fold=False) instead."
        ) from error
    if asked == "prerotated":
        _check_every_ffn_seen(gm, found)
    elif not found and find_linears(gm):
        warnings.warn(
            f"fxlathe found no FFN for hadamard={asked!r} in a graph with linear layers, and "
            "rotated nothing there. A graph break inside an FFN hides it: see fxlathe.explain.",
            stacklevel=2,
        )


def _check_every_ffn_seen(gm: fx.GraphModule, found: int) -> None:
    """A prerotated weight without its transform gives a wrong result."""
    hidden = next((each for each in history(gm).declines if each.rule == "normalise"), None)
    if stacks := find_stack_products(gm.graph):
        raise ValueError(
            "hadamard='prerotated' puts no transform before stacked experts, such as "
            f"{parameters_of(stacks[0].stack)[0]}. Store them unrotated, and leave the option out."
        )
    if hidden or not found:
        cause = f"cannot see every FFN ({hidden})" if hidden else "found no FFN in a graph"
        raise ValueError(
            f"hadamard='prerotated' {cause}, and one that gets no transform gives a wrong result. "
            "Compile with fullgraph=True to rule out graph breaks, and leave the option out for "
            "modules that hold no FFN."
        )


def _cut_units(choose: ChooseFormat, options: Options, linear: Linear) -> tuple[int, int]:
    """Cuts fall where the whole layer's panels and groups would end."""
    format, shape = choose(linear.parameters), (linear.out_features, linear.in_features)
    if not isinstance(format, str) or 0 in shape:
        return 1, 1
    layout = Layout.choose(format, *shape, options.rotate)
    # Each piece gets a rotation of its own, so a block as wide as the layer forbids no cut.
    return PANEL_ROWS, max(STEP_COLS, layout.group)
