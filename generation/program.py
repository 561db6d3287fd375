"""A planned graph as plain data, and the loop that runs it. No code is stored or generated."""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx, nn

from fxlathe.backends import store
from fxlathe.backends.fold import Place, Recipe
from fxlathe.backends.plan.segment import Segment
from fxlathe.generation.calls import decode, encode
from fxlathe.passes.graphs import attribute
from fxlathe.passes.values import callable_of

_ROOT = "model."


@dataclasses.dataclass
class Program:
    """Values are numbered: inputs, then the results of `recipes`, `tensors`, and `calls`."""

    inputs: int
    recipes: list[Recipe]
    tensors: list[str]
    """The names of the model's tensors, and of `constants`."""
    calls: list[tuple[Callable[..., Any], Any, dict[str, Any]]]
    result: Place
    constants: dict[str, Tensor]
    """What a checkpoint may lack: tensors made while tracing, and buffers that are not saved."""
    facts: dict[str, Any]

    @classmethod
    def of(
        cls, gm: fx.GraphModule, recipes: Sequence[Recipe], step: nn.Module, facts: dict[str, Any]
    ) -> "Program":
        """`step` is the module that was traced, which holds the model as `model`."""
        inputs, held = (gm.graph.find_nodes(op=op) for op in ("placeholder", "get_attr"))
        calls = [node for node in gm.graph.nodes if node.op.startswith("call")]
        place: Any = {node: Place(i) for i, node in enumerate([*inputs, *held, *calls])}.get
        saved = step.state_dict().keys()
        return cls(
            len(inputs) - len(recipes),
            list(recipes),
            [node.target for node in held],
            [(callable_of(node), *fx.map_arg((node.args, node.kwargs), place)) for node in calls],
            place(gm.graph.output_node().all_input_nodes[0]),
            {n.target: attribute(gm, n.target).detach() for n in held if n.target not in saved},
            facts,
        )

    def to_data(self) -> Any:
        """For JSON, without the constants. Raises `UnstorableError` for an op off the list."""
        return encode(
            [self.inputs, self.recipes, self.tensors, self.calls, self.result, self.facts]
        )

    @classmethod
    def from_data(cls, data: Any, constants: dict[str, Tensor]) -> "Program":
        inputs, recipes, tensors, calls, result, facts = decode(data)
        return cls(inputs, recipes, tensors, calls, result, constants, facts)

    def weights(self, named: Mapping[str, Tensor], *models: nn.Module) -> list[Tensor]:
        """The values of `recipes` and `tensors`, from a model's tensors by name."""

        def tensor(name: str) -> Tensor:
            found = named.get(name.removeprefix(_ROOT))
            return self.constants[name] if found is None else found

        profiles = store.profiles_for(self.recipes, models)
        folded = [
            store.fetch(
                each, [*map(tensor, each.parameters)], each.parameters[0][len(_ROOT) :], profiles
            )
            for each in self.recipes
        ]
        return [*folded, *(tensor(name).detach() for name in self.tensors)]

    def bind(self, fixed: Sequence[Tensor]) -> Callable[..., Tensor]:
        """A function of the first inputs, for one thread. `fixed` is the rest, then `weights`."""
        first = self.inputs + len(self.recipes) + len(self.tensors)
        values: list[Any] = [None] * (first - len(fixed)) + [*fixed] + [None] * len(self.calls)
        calls = [_with_fixed(*call, values) for call in self.calls]
        last_use = {index: index for index in range(first, len(values))}
        for index, (_, args, kwargs) in enumerate(calls, first):
            last_use |= {place.index: index for place in _places((args, kwargs))}
        dead: dict[int, list[int]] = {}
        for index, user in last_use.items():
            if index >= first and index != self.result.index:
                dead.setdefault(user, []).append(index)
        steps = [
            (index, function, _reader(tuple(args)), _reader(kwargs), dead.get(index, ()))
            for index, (function, args, kwargs) in enumerate(calls, first)
        ]

        def run(*inputs: Tensor) -> Tensor:
            values[: first - len(fixed)] = inputs
            for index, function, args, kwargs, done in steps:
                values[index] = function(*args(values), **kwargs(values))
                for spent in done:
                    values[spent] = None
            result: Tensor = values[self.result.index]
            return result

        return run


def _with_fixed(function: Any, args: Any, kwargs: Any, values: list[Any]) -> tuple[Any, Any, Any]:
    if not isinstance(function, Segment):
        return function, args, kwargs
    fixed = {i: values[place.index] for i, place in enumerate(args)}
    fixed = {i: tensor for i, tensor in fixed.items() if tensor is not None}
    complete = function.partial(fixed)
    return (
        lambda *rest: function.run([complete(*rest)])[0],
        [arg for i, arg in enumerate(args) if i not in fixed],
        kwargs,
    )


def _places(arguments: Any) -> list[Place]:
    leaves: list[Any] = []
    fx.node.map_aggregate(arguments, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, Place)]


def _reader(arguments: Any) -> Callable[[list[Any]], Any]:
    """Fills in the places among `arguments`. This runs for every op of every token."""
    if isinstance(arguments, Place):
        return operator.itemgetter(arguments.index)
    if not _places(arguments):
        return lambda values: arguments
    if isinstance(arguments, dict):
        items = [(key, _reader(item)) for key, item in arguments.items()]
        return lambda values: {key: read(values) for key, read in items}
    if isinstance(arguments, slice):
        bounds = _reader((arguments.start, arguments.stop, arguments.step))
        return lambda values: slice(*bounds(values))
    if len(arguments) > 1 and all(isinstance(item, Place) for item in arguments):
        return operator.itemgetter(*(place.index for place in arguments))
    readers = [_reader(item) for item in arguments]
    return lambda values: [read(values) for read in readers]
