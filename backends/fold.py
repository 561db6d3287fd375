"""Takes what depends on parameters alone out of a graph, to be computed once."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxlathe.compression.packed import check_finite
from fxlathe.compression.profiles import Profile
from fxlathe.formats.cut import cut_packed
from fxlathe.formats.layout import Layout
from fxlathe.formats.pack import pack
from fxlathe.kernels.hadamard import hadamard
from fxlathe.passes.driver import remove_dead_code
from fxlathe.passes.linears import as_linear
from fxlathe.passes.program import Program
from fxlathe.passes.weights import VIEWS, parameters_of

_PACKING = (pack, cut_packed)
_MOVES = VIEWS | {"clone", "contiguous", "reshape", "unflatten", "squeeze", "unsqueeze"}
_CASTS = {"to", "_to_copy"}


def rounds(program: Program) -> bool:
    """Whether a program packs in an integer format, which gains by a profile."""
    return any(c.function is pack and Layout.parse(c.args[1]).is_integer for c in program.calls)


def evaluate(
    program: Program,
    parameters: Sequence[Tensor],
    name: str | None = None,
    profile: Profile | None = None,
) -> Tensor:
    """A folded weight, rounded for its parameter's `profile`. Errors call the weight `name`."""

    def apply(at: int, args: Any, kwargs: Any) -> Any:
        function = program.calls[at].function
        if function is pack:
            check_finite(args[0], name or program.inputs[0])
            if profile is not None and len(parameters) == 1:
                cuts = Program(program.inputs, program.calls[:at], program.calls[at].args[0])
                args = (*args, _part_of(profile, parameters[0], cuts))
        return function(*args, **kwargs)

    # The result outlives the modes of the call that happens to need it first.
    no_autocast = torch.autocast(parameters[0].device.type, enabled=False)
    with torch.inference_mode(False), torch.no_grad(), no_autocast:
        result: Tensor = program.run(parameters, apply)
        # A slice would keep the whole of its base alive.
        return result.clone() if result.untyped_storage().nbytes() > result.nbytes else result


def _part_of(profile: Profile, parameter: Tensor, cuts: Program) -> Tensor | None:
    """The profile of what `cuts` takes out of a parameter, found by cutting its inputs' numbers."""
    kinds = [getattr(c.function, "overloadpacket", c.function).__name__ for c in cuts.calls]
    if not set(kinds) <= _MOVES | _CASTS:
        return None

    def without_casts(at: int, args: Any, kwargs: Any) -> Any:
        return args[0] if kinds[at] in _CASTS else cuts.calls[at].function(*args, **kwargs)

    part = cuts.run([profile.input_numbers(parameter.shape)], without_casts)
    first, last = part[..., 0, :], part[..., -1, :]
    return profile.values.flatten(0, -2)[first] if torch.equal(first, last) else None


def _ancestry(node: fx.Node, found: dict[fx.Node, None]) -> dict[fx.Node, None]:
    """`node` after all that it reads, in an order that depends on the computation alone."""
    if node not in found:
        for source in node.all_input_nodes:
            _ancestry(source, found)
        found[node] = None
    return found


def fold(gm: fx.GraphModule, fixed: Collection[str], *, rotations: bool = False) -> list[Program]:
    """Turns each packed weight into an input after the last, and returns the program of each.

    With `rotations`, so too for dense weights behind a Hadamard transform. Only the parameters in
    `fixed` are folded: all else stays in the graph and reads live weights. The graph changes in
    place, and the caller recompiles it.
    """
    graph = gm.graph
    uses = [
        (user, data)
        for op in _PACKING
        for data in graph.find_nodes(op="call_function", target=op)
        for user in data.users
        if user.target not in _PACKING
    ]
    for linear in filter(None, map(as_linear, graph.nodes if rotations else ())):
        if not linear.layout and any(n.target is hadamard for n in _ancestry(linear.weight, {})):
            uses.append((linear.node, linear.weight))
    # All programs come before the first edit, since one weight may be computed from another.
    found = [
        (user, weight, Program.of(_ancestry(weight, {}), weight))
        for user, weight in uses
        if (names := parameters_of(weight)) and all(name in fixed for name in names)
    ]
    body = next(node for node in graph.nodes if node.op != "placeholder")
    inputs: dict[tuple[str, tuple[str, ...]], fx.Node] = {}
    programs: list[Program] = []
    for user, weight, program in found:
        if (identity := (program.key, program.inputs)) not in inputs:
            with graph.inserting_before(body):
                new = inputs[identity] = graph.placeholder(f"folded_{len(programs)}")
            new.target = new.name  # The graph may have had to pick another name.
            new.meta.update(val=weight.meta["val"], source=program.inputs[0], is_parameter=True)
            programs.append(program)
        user.replace_input_with(weight, inputs[identity])
    if programs:
        remove_dead_code(graph)
    return programs
