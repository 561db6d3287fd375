"""A planned graph as plain data. It holds no code and no weight."""

import dataclasses
from collections.abc import Mapping

from torch import Tensor, nn

from fxlathe.backends import store
from fxlathe.generation.sources import Sources
from fxlathe.passes.program import Program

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
