"""Per-channel factors that even out a stage's inputs and weights, and the error they leave."""

import torch
from torch import Tensor

from fxlathe.compression.calibration.sensitivity import Matrix, Stage
from fxlathe.compression.profiles import floored, smoothing_factors

# A channel is multiplied by (its weights' mean square / its inputs') to this power. A quarter is
# best for the calibration inputs themselves, and less for other inputs.
POWER = 0.16
_ROWS_AT_ONCE = 1024


def has_gradient(matrix: Matrix) -> bool:
    return 0 < float(matrix.columns.sum()) < torch.inf


def _weight_squares(matrix: Matrix) -> Tensor:
    """Each column's mean square weight, over rows weighted by their effect on the outputs."""
    shares = floored(matrix.rows) if has_gradient(matrix) else torch.ones_like(matrix.rows)
    parts = zip(shares.split(_ROWS_AT_ONCE), matrix.values.split(_ROWS_AT_ONCE), strict=True)
    total = sum(share / shares.sum() @ rows.float().square() for share, rows in parts)
    return torch.as_tensor(total)


def smooth(stage: Stage) -> tuple[Tensor, list[float]]:
    """The factors that multiply the inputs, and each matrix's loss per unit of rounding noise.

    After rotation, noise is spread evenly over a row, so the loss is the product of the smoothed
    weights' mean square and the smoothed inputs' sum of squares.
    """
    graded = all(map(has_gradient, stage.matrices))
    inputs = [(m.columns if graded else m.plain_columns).double() for m in stage.matrices]
    weights = [_weight_squares(matrix).double() for matrix in stage.matrices]
    pairs = list(zip(inputs, weights, strict=True))
    all_inputs = floored(torch.stack([x * w.sum() for x, w in pairs]).sum(0))
    all_weights = floored(torch.stack([w * x.sum() for x, w in pairs]).sum(0))
    factors = smoothing_factors(all_weights / all_inputs, POWER)
    losses = [float((x * factors**2).sum() * (w / factors**2).mean()) for x, w in pairs]
    return factors.float(), losses
