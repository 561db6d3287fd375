"""Takes what depends on parameters alone out of a graph, to be computed once."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxlathe.compression.profiles import Profile
from fxlathe.formats.cut import cut_packed
from fxlathe.formats.layout import Layout
from fxlathe.formats.pack import pack
from fxlathe.kernels.hadamard import hadamard
from fxlathe.passes.driver import remove_dead_code
from fxlathe.passes.linears import as_linear
from fxlathe.passes.weights import VIEWS, parameters_of

_PACKING = (pack, cut_packed)
_MOVES = VIEWS | {"clone", "contiguous", "reshape", "unflatten", "squeeze", "unsqueeze"}
_CASTS = {"to", "_to_copy"}


@dataclasses.dataclass(frozen=True)
class Place:
    """A tensor of a recipe by its place: the parameters come first, then each step's result."""

    index: int


class Step(NamedTuple):
    function: Callable[..., Any]
    args: Any
    kwargs: Any

    def arguments(self, values: Sequence[Any]) -> Any:
        """`args` and `kwargs`, with each place filled in."""
        return fx.node.map_aggregate(
            (self.args, self.kwargs),
            lambda leaf: values[leaf.index] if isinstance(leaf, Place) else leaf,
        )


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to compute one extra input of a graph from parameters."""

    parameters: tuple[str, ...]
    """The `meta["source"]` of each parameter that it reads."""
    steps: tuple[Step, ...]
    key: str
    """Equal for the same computation in any graph."""

    @functools.cached_property
    def rounds(self) -> bool:
        """Whether it packs in an integer format, which gains by a profile."""
        return any(s.function is pack and Layout.parse(s.args[1]).is_integer for s in self.steps)

    def evaluate(
        self, parameters: Sequence[Tensor], name: str | None = None, profile: Profile | None = None
    ) -> Tensor:
        """Runs the steps on the tensors of `parameters`, with the first one's `profile`.

        Errors call the weight `name`.
        """
        values: list[Any] = list(parameters)
        # The result outlives the modes of the call that happens to need it first.
        no_autocast = torch.autocast(parameters[0].device.type, enabled=False)
        with torch.inference_mode(False), torch.no_grad(), no_autocast:
            for at, step in enumerate(self.steps):
                args, kwargs = step.arguments(values)
                if step.function is pack:
                    _check_finite(args[0], name or self.parameters[0])
                    if profile is not None and len(parameters) == 1:
                        args = (*args, _part_of(profile, parameters[0], self.steps[:at]))
                values.append(step.function(*args, **kwargs))
            result: Tensor = values[-1]
            # A slice would keep the whole of its base alive.
            return result.clone() if result.untyped_storage().nbytes() > result.nbytes else result


def _part_of(profile: Profile, parameter: Tensor, steps: Sequence[Step]) -> Tensor | None:
    """The profile of what `steps` cut out of a parameter, found by cutting its inputs' numbers."""
    flat = profile.values.flatten(0, -2)
    numbers = torch.arange(len(flat), dtype=torch.int32, device=flat.device)
    numbers = numbers.view(profile.values.shape[:-1]).unsqueeze(-1 if profile.transposed else -2)
    values: list[Any] = [numbers.expand(parameter.shape)]
    for step in steps:
        args, kwargs = step.arguments(values)
        kind = getattr(step.function, "overloadpacket", step.function).__name__
        if kind not in _MOVES | _CASTS:
            return None
        values.append(args[0] if kind in _CASTS else step.function(*args, **kwargs))
    first, last = values[-1][..., 0, :], values[-1][..., -1, :]
    return flat[first] if torch.equal(first, last) else None


def _check_finite(weight: Tensor, name: str) -> None:
    if not all(extreme.isfinite() for extreme in weight.aminmax()):
        raise ValueError(
            f"{name} holds NaN or infinite values, which no format can store. "
            f"Repair it, or keep it dense with overrides={{{name!r}: None}}."
        )


def _ancestry(node: fx.Node, found: dict[fx.Node, None]) -> dict[fx.Node, None]:
    """`node` after all that it reads, in an order that depends on the computation alone."""
    if node not in found:
        for source in node.all_input_nodes:
            _ancestry(source, found)
        found[node] = None
    return found


def recipe_of(node: fx.Node) -> Recipe:
    """The computation behind a node that depends on parameters alone."""
    nodes = _ancestry(node, {})
    parameters = [each for each in nodes if not each.op.startswith("call")]
    calls = [each for each in nodes if each.op.startswith("call")]
    places = {each: Place(index) for index, each in enumerate(parameters + calls)}
    steps = tuple(
        Step(call.target, *fx.map_arg((call.args, call.kwargs), places.__getitem__))  # type: ignore[arg-type]
        for call in calls
    )
    return Recipe(tuple(each.meta["source"] for each in parameters), steps, repr(steps))


def _rotated_weights(graph: fx.Graph) -> list[tuple[fx.Node, fx.Node]]:
    """Each dense linear layer whose weight is a Hadamard transform, with that weight."""
    nodes = graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    return [
        (linear.node, linear.weight)
        for linear in map(as_linear, nodes)
        if linear is not None
        and any(source.target is hadamard for source in _ancestry(linear.weight, {}))
    ]


def fold(gm: fx.GraphModule, fixed: Collection[str], *, rotations: bool = False) -> list[Recipe]:
    """Turns each packed weight into an input after the last, and returns their recipes.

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
    if rotations:
        uses += _rotated_weights(graph)
    body = next(node for node in graph.nodes if node.op != "placeholder")
    recipes: list[Recipe] = []
    inputs: dict[tuple[str, tuple[str, ...]], fx.Node] = {}
    # All recipes come before the first edit, since one weight may be computed from another.
    found = [
        (user, weight, recipe_of(weight))
        for user, weight in uses
        if (names := parameters_of(weight)) and all(name in fixed for name in names)
    ]
    for user, weight, recipe in found:
        identity = recipe.key, recipe.parameters
        if identity not in inputs:
            with graph.inserting_before(body):
                new = inputs[identity] = graph.placeholder(f"folded_{len(recipes)}")
            new.target = new.name  # The graph may have had to pick another name.
            new.meta.update(val=weight.meta["val"], source=recipe.parameters[0], is_parameter=True)
            recipes.append(recipe)
        user.replace_input_with(weight, inputs[identity])
    if recipes:
        remove_dead_code(graph)
    return recipes
