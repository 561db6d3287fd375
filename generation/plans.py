"""A planned graph as plain data. It holds no code and no weight."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor, fx, nn

from fxlathe.backends import store
from fxlathe.generation.errors import UntraceableError
from fxlathe.generation.sources import Sources
from fxlathe.passes.graphs import attribute
from fxlathe.passes.program import Program

if TYPE_CHECKING:
    from fxlathe.backends.pipeline import Lowered

ROOT = "model."
"""What the names of the model's tensors start with in a graph."""


@dataclasses.dataclass(frozen=True)
class Plan:
    program: Program
    """Takes its own inputs and then `weights`."""
    recipes: list[Program]
    """The weights that are computed once, from the model's tensors."""
    tensors: list[str]
    """The names of those that are read as they are: the model's, and `constants`."""
    constants: dict[str, Tensor]
    """What a checkpoint may lack: tensors made while tracing, and buffers that are not saved."""
    sources: Sources

    @classmethod
    def of(
        cls,
        planned: fx.GraphModule,
        result: Any,
        lowered: "Lowered",
        traced: nn.Module,
        **rest: Any,
    ) -> Self:
        """`traced` is the module that was traced, and `result` a nest of `planned`'s nodes."""
        inputs, reads = (planned.graph.find_nodes(op=op) for op in ("placeholder", "get_attr"))
        held = [(node.target, attribute(planned, node.target)) for node in reads]
        if not all(isinstance(value, Tensor) for _, value in held):
            raise UntraceableError("its graph has control flow")
        nodes, saved = dict.fromkeys([*inputs, *reads, *planned.graph.nodes]), traced.state_dict()
        return cls(
            Program.of(nodes, result),
            list(lowered.recipes),
            [name for name, _ in held],
            {name: value.detach() for name, value in held if name not in saved},
            **rest,
        )

    def weights(self, named: Mapping[str, Tensor], *models: nn.Module) -> list[Tensor]:
        """The values of `recipes` and `tensors`, from a model's tensors by name."""

        def tensor(name: str) -> Tensor:
            found = named.get(name.removeprefix(ROOT))
            return self.constants[name] if found is None else found

        profiles = store.profiles_for(self.recipes, models)
        folded = [
            store.fetch(each, [*map(tensor, each.inputs)], each.inputs[0][len(ROOT) :], profiles)
            for each in self.recipes
        ]
        return [*folded, *(tensor(name).detach() for name in self.tensors)]
