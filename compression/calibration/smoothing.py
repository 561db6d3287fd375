"""Per-channel factors that even out a stage's inputs and weights, and the error they leave."""

from typing import NamedTuple

import torch
from torch import Tensor

from fxlathe.compression.calibration.stages import Matrix
from fxlathe.compression.lazy import rows_of
from fxlathe.compression.profiles import floored, smoothing_factors

# A channel is multiplied by (its weights' mean square / its inputs') to this power. A quarter is
# best for the calibration inputs themselves, and less for other inputs.
POWER = 0.16


class Marginals(NamedTuple):
    """Sums over tokens, where x is a matrix's input and g the gradient at its output."""

    rows: Tensor
    """Of g^2 |x|^2."""
    columns: Tensor
    """Of |g|^2 x^2."""
    plain_columns: Tensor
    """Of x^2, for want of a gradient."""

    @property
    def has_gradient(self) -> bool:
        return 0 < float(self.columns.sum()) < torch.inf


def _weight_squares(matrix: Matrix, sums: Marginals) -> Tensor:
    """Each column's mean square weight, over rows weighted by their effect on the outputs."""
    shares = floored(sums.rows) if sums.has_gradient else torch.ones_like(sums.rows)
    shares, total, start = shares / shares.sum(), torch.zeros_like(sums.columns), 0
    for rows in rows_of(matrix.values):
        own = shares[start : (start := start + len(rows))].to(rows.device)
        total += (own @ rows.float().square()).cpu()
    return total


def smooth(matrices: list[Matrix], sums: list[Marginals]) -> tuple[Tensor, list[float] | None]:
    """The factors that multiply the inputs, and each matrix's loss per unit of rounding noise.

    After rotation, noise is spread evenly over a row, so the loss is the product of the smoothed
    weights' mean square and the smoothed inputs' sum of squares. It needs gradients.
    """
    graded = all(each.has_gradient for each in sums)
    inputs = [(each.columns if graded else each.plain_columns).double() for each in sums]
    weights = [_weight_squares(*pair).double() for pair in zip(matrices, sums, strict=True)]
    pairs = list(zip(inputs, weights, strict=True))
    all_inputs = floored(torch.stack([x * w.sum() for x, w in pairs]).sum(0))
    all_weights = floored(torch.stack([w * x.sum() for x, w in pairs]).sum(0))
    factors = smoothing_factors(all_weights / all_inputs, POWER)
    losses = [float((x * factors**2).sum() * (w / factors**2).mean()) for x, w in pairs]
    return factors.float(), losses if graded else None
