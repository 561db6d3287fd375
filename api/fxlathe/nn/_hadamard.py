"""The Hadamard transform as a function and as a module."""

from torch import Tensor, nn

from fxlathe.kernels.hadamard import group_block, hadamard


def hadamard_transform(x: Tensor, group_size: int | None = None) -> Tensor:
    """Multiplies the last axis by the normalised Hadamard matrix in Sylvester order.

    With `group_size`, a power of two that divides the width, each group is transformed alone.
    Without, a width that is no power of two is transformed in blocks, and stays orthogonal.
    """
    result: Tensor = hadamard(x, group_block(x.shape[-1] if x.dim() else 1, group_size))
    return result


class Hadamard(nn.Module):
    """`fxlathe.hadamard_transform` as a module."""

    def __init__(self, group_size: int | None = None) -> None:
        super().__init__()
        group_block(0, group_size)
        self.group_size = group_size

    def forward(self, x: Tensor) -> Tensor:
        return hadamard_transform(x, self.group_size)

    def extra_repr(self) -> str:
        return "" if self.group_size is None else f"group_size={self.group_size}"
