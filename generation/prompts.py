"""Tells whether a prompt with pictures or sound only adds text to one that a model has read."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxlathe.generation.learnt_call import Text
from fxlathe.generation.sequence import Array
from fxlathe.generation.takeover import same
from fxlathe.kernels.torch_private import tree_flatten

_PLACEHOLDER = re.compile(r".*(image|video|audio).*_token_(id|index)")


@dataclasses.dataclass(frozen=True)
class Prompt:
    """A copy of the inputs of a text's first call, which the model or its user may write to."""

    ids: Array
    mask: Array
    each_token: dict[str, Tensor]
    """Those with a last axis over the tokens. Positions are held as their offsets."""
    spec: Any
    leaves: list[Any]
    floor: int
    """The position after the last placeholder for a picture or a sound, or 0."""

    @classmethod
    def of(cls, text: Text, attributes: Any, config: Any) -> "Prompt":
        mask, rest = np.ones_like(text.ids) if text.mask is None else text.mask, dict(text.rest)
        each_token = {
            name: rest.pop(name).clone()
            for name, x in text.rest.items()
            if isinstance(x, Tensor) and x.shape == text.ids.shape and not x.is_floating_point()
        }
        if (offsets := text.offsets(mask)) is not None:
            each_token["position_ids"] = offsets
        leaves, spec = tree_flatten((rest, attributes))
        leaves = [x.clone() if isinstance(x, Tensor) else x for x in leaves]
        marks = [x for name, x in vars(config).items() if _PLACEHOLDER.fullmatch(name)]
        found = np.isin(text.ids, [x for x in marks if isinstance(x, int)]).nonzero()[1]
        return cls(text.ids, mask, each_token, spec, leaves, int(found.max(initial=-1)) + 1)

    def goes_on_from(self, earlier: "Prompt", shared: int, steps: Mapping[str, Tensor]) -> bool:
        """Whether a plan that has `shared` positions of `earlier`'s text can read the others.

        `steps` has what the plan passes for each token. Where it passes nothing, 0 marks text.
        """
        cut = min(shared, earlier.ids.shape[1])
        return (
            self.floor == earlier.floor
            and (self.spec, self.each_token.keys()) == (earlier.spec, earlier.each_token.keys())
            and all(
                torch.equal(x[..., :cut], earlier.each_token[name][..., :cut])
                and bool((x[..., cut:] == steps.get(name, 0)).all())
                for name, x in self.each_token.items()
            )
            and all(map(same, self.leaves, earlier.leaves))
        )
