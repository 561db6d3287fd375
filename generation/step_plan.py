"""A model's step, planned, as plain data. It holds no code and no weight."""

import dataclasses
import sys
from typing import Any

import torch

from fxlathe.generation.plans import Plan
from fxlathe.generation.state import Form, Slots

TEXT_INPUTS = 5
"""A step's first inputs: the new tokens, their positions, the mask of all tokens so far, the part
of it that the windows hold, and the last tokens, which get logits. Of the last two only the size is
read."""

JOURNALS = 2
"""Its next inputs, which `speculation/journals.py` explains."""

CHUNK = 1024
"""The most tokens of a prompt, over its rows, to read in one step."""

_GPU_CHUNK = 2048  # Launching a step's kernels takes as long as a GPU needs for half of these.


@dataclasses.dataclass(frozen=True)
class StepPlan(Plan):
    """It takes the text, `JOURNALS`, a `State`'s tensors and `weights`, and gives logits."""

    slots: Slots
    kv_dtype: torch.dtype
    windows: list[int]
    carried: list[Any]
    device: torch.device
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
    undrafted: str | None
    """Why it may not check drafts."""
    journal: int
    """How many floats its recurrences read for a token, if it takes journals."""
    ranks: dict[str, Any] | None = None
    """On a mesh, this rank's process `groups` and the `digest` of the sharding."""

    @property
    def form(self) -> Form:
        return Form(self.slots, self.kv_dtype, self.windows, self.carried, self.device)

    def chunk(self, rows: int) -> int:
        """The most positions of so many rows to read in one step."""
        most = CHUNK if self.device.type == "cpu" else _GPU_CHUNK
        return 1 if self.one_token else max(most // rows, 1)

    @property
    def longest_drafted(self) -> int:
        """The longest text, with its draft, for which a step gives what plain ones do."""
        bounds = (self.limit, self.reach, self.steady)
        return min((each for each in bounds if each is not None), default=sys.maxsize)

    def is_whole(self, length: int) -> bool:
        return self.whole or (self.steady is not None and length > self.steady)
