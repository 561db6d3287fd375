"""One block of an encoder, planned, as plain data. It serves every block that is built alike."""

import dataclasses
from typing import Any

from torch import Tensor

from fxlathe.generation.plans import Plan
from fxlathe.kernels.torch_private import tree_leaves, tree_map_only

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""A module's positional arguments and its keywords."""


@dataclasses.dataclass(frozen=True)
class BlockPlan(Plan):
    """Its program takes a call's tensors and `weights`, and gives what the block gives."""

    sizes: list[int | str]
    """Of all axes of those tensors: a number, or the name of a size that may be any from 2 up."""
    declined: str | None = None
    """Why the block has no program, if it has none."""

    def fits(self, tensors: list[Tensor]) -> bool:
        named: dict[str, int] = {}
        return self.declined is None and all(
            size == (named.setdefault(traced, size) if isinstance(traced, str) else traced)
            for size, traced in zip((n for x in tensors for n in x.shape), self.sizes, strict=True)
        )


def tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def with_tensors(nest: Any, tensors: Any) -> Any:
    """A copy of `nest` with these in place of its tensors."""
    rest = iter(tensors)
    return tree_map_only(Tensor, lambda _: next(rest), nest)


def is_plain(nest: Any) -> bool:
    """Whether it holds only values, and nothing with a state, such as a cache."""
    return all(
        x.is_cpu if type(x) is Tensor else x is None or isinstance(x, int | float | str)
        for x in tree_leaves(nest)
    )
