"""A model's step, planned, as plain data. It holds no code and no weight."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.backends import store
from fxlathe.generation.sources import Sources
from fxlathe.generation.state import Form, Slots
from fxlathe.passes.program import Program

TEXT_INPUTS = 4
"""A step's first inputs: the new tokens, their positions, the mask of all tokens so far, and the
part of it that the windows hold, of which only the size is read."""

CHUNK = 1024
"""The most tokens of a prompt, over its rows, to read in one step."""

ROOT = "model."
"""What the names of the model's tensors start with in a step's graph."""


@dataclasses.dataclass(frozen=True)
class StepPlan:
    program: Program
    """Takes the text, a `State`'s tensors and `weights`, and gives the last position's logits."""
    recipes: list[Program]
    """The weights that are computed once, from the model's tensors."""
    tensors: list[str]
    """The names of those that are read as they are: the model's, and `constants`."""
    constants: dict[str, Tensor]
    """What a checkpoint may lack: tensors made while tracing, and buffers that are not saved."""
    slots: Slots
    kv_dtype: torch.dtype
    windows: list[int]
    carried: list[Any]
    one_token: str | None
    """Why a step takes only one token, which is not padding. The model then reads its prompts."""
    limit: int | None
    """The longest text that the trace holds for."""
    context: int | None
    """The positions that the model was made for. One without a table of them may take more."""
    reach: int | None
    """The longest text for which the plan does what `model.generate` does."""
    whole: bool
    """Whether a token's keys depend on the later ones that are read with it."""
    steady: int | None
    """The length of text past which they do, if they do not always."""
    reread: int | None
    """The length at which `model.generate` drops its cache and reads the text again."""
    sources: Sources
    ranks: dict[str, Any] | None = None
    """On a mesh, this rank's process `groups` and the `digest` of the sharding."""

    @property
    def form(self) -> Form:
        return Form(self.slots, self.kv_dtype, self.windows, self.carried)

    def is_whole(self, length: int) -> bool:
        return self.whole or (self.steady is not None and length > self.steady)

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
