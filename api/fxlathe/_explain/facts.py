"""What a report is made of."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Layer:
    """A weight, an attention, or anything else that a pass declined."""

    name: str
    kind: str
    """`linear`, `ffn gate`, `ffn up`, `ffn gate+up`, `ffn down`, `tied head`, `embedding`,
    `experts`, `attention` or `unmatched`."""
    shape: tuple[int, ...] | None = None
    format: str | None = None
    bits: float | None = None
    rotation: str | None = None
    pieces: int = 1
    sharding: str | None = None
    kernel: str = "torch"
    reason: str | None = None
    """Why a pass declined, or why the weight is not packed although others may be."""
    dense_bytes: int = 0
    stored_bytes: int = 0
    fused: tuple[str, ...] = ()
    """What else the layer's kernel call does in a native plan."""

    @property
    def on_kernels(self) -> bool:
        return self.kernel != "torch"


@dataclasses.dataclass(frozen=True)
class GraphBreak:
    where: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Step:
    """One node of a drawing."""

    op: str
    detail: str
    ours: bool
    inputs: tuple[int, ...]
    """The places of the earlier steps that it reads."""


@dataclasses.dataclass(frozen=True)
class Block:
    """One repeated part of the model, before and after the passes."""

    name: str
    before: list[Step]
    after: list[Step]
    omitted: int
    """The number of steps cut from the end of the longer drawing."""
