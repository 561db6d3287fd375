"""The second moment of a stage's inputs, and the rounding of its matrices against it."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from fxlathe.compression.calibration.arithmetic import quick
from fxlathe.compression.calibration.gptq import Factor, column_order, round_gptq
from fxlathe.compression.lazy import rows_of
from fxlathe.compression.profiles import floored
from fxlathe.formats.layout import Layout
from fxlathe.formats.pack import round_groups, sign_channels
from fxlathe.formats.panels import assemble
from fxlathe.kernels.hadamard import hadamard

DAMPING = 0.3  # The weight of an uncorrelated prior beside the second moment of endless inputs.
SCALE_TRIES = 16
_TOKENS_AT_ONCE = 2048
_WEIGHTS_AT_ONCE = 1 << 23
_BAND = 192
_CLIP = 2.0  # Times the median norm.


class Moments:
    """X^T X for inputs X that are smoothed and rotated as the kernel will see them."""

    def __init__(self, layout: Layout, factors: Tensor) -> None:
        self.layout, self.tokens = layout, 0
        self.channels = sign_channels(layout, factors.device).float()
        self.channels[: layout.cols] *= factors
        self._second = self.channels.new_zeros(layout.padded_cols, layout.padded_cols)
        """Only the lower triangle is complete."""
        self._waiting: list[Tensor] = []
        self._squares = torch.zeros_like(self.channels)
        """The diagonal before rotation."""
        self._factor: Factor | None = None

    def _padded(self, rows: Tensor) -> Tensor:
        rows = rows.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        padding = len(self.channels) - rows.shape[1]
        return F.pad(rows, (0, padding)) if padding else rows

    def add(self, x: Tensor, emphasis: float = 1.0) -> None:
        """Takes `[tokens, cols]` inputs, and the weight of one token."""
        for part in x.split(_TOKENS_AT_ONCE):
            rows = self._padded(part).mul_(self.channels)
            norms = torch.linalg.vector_norm(rows, dim=1)
            if not (kept := (norms > 0) & norms.isfinite()).all():
                rows, norms = rows[kept], norms[kept]
            if not len(rows):
                continue
            self.tokens += len(rows)
            # A few tokens, such as attention sinks, are so large that only they would count.
            rows *= (_CLIP * norms.median() / norms).clamp_(max=1)[:, None] * math.sqrt(emphasis)
            self._squares += rows.square().sum(0)
            self._waiting.append(quick(hadamard(rows, self.layout.block)))
            if sum(map(len, self._waiting)) >= _TOKENS_AT_ONCE:
                self._flush()

    def _flush(self) -> None:
        if self._waiting:
            x, self._waiting = torch.cat(self._waiting), []
            # Narrow bands skip most of the upper triangle.
            for start in range(0, x.shape[1], _BAND):
                band = slice(start, start + _BAND)
                self._second[band, : band.stop] += x[:, band].T @ x[:, : band.stop]

    def finish(self, layouts: Iterable[Layout]) -> str | None:
        """Factors the sum, for matrices in these layouts. Returns any flaw of the inputs."""
        self._flush()
        second, cols, flaw = self._second, self.layout.cols, None
        del self._second
        mean = float(second.diagonal().mean())
        if self.tokens < cols or not mean < math.inf:
            flaw = f"{self.tokens} usable inputs for {cols} channels"
        elif dead := int((self._squares[:cols] == 0).sum()):
            flaw = f"only zeros in {dead} of its {cols} channels"
        if not 0 < mean < math.inf:
            return flaw
        for start in range(0, len(second), _BAND):
            second[:start, start : start + _BAND] = second[start : start + _BAND, :start].T
        # The fewer the tokens per channel, the less their correlations can be trusted.
        damping = DAMPING + cols / self.tokens
        prior = self._add_prior(second.div_(mean), damping)
        order = column_order(second.diagonal().clone(), layouts)
        second = second[order[:, None], order]
        while (found := torch.linalg.cholesky_ex(second)).info:
            second.diagonal().add_(damping)
            damping *= 2
        del second
        # Inputs along one direction add log(1 + width / damping) to the log-determinant.
        added = float((found.L.diagonal().square() / (damping * prior)).log().sum())
        if cols > 8 and added < 1.5 * math.log1p(len(found.L) / damping):
            flaw = flaw or "inputs that are nearly all alike"
        self._factor = Factor(found.L, order)
        return flaw

    def _add_prior(self, second: Tensor, damping: float) -> Tensor:
        """Returns its variances, which are halfway between equal and those of these inputs."""
        prior, block = floored(self._squares).sqrt(), self.layout.block
        prior /= prior.mean()
        rotated = hadamard(hadamard(torch.diag_embed(prior.view(-1, block)), block).mT, block)
        blocks = second.view(-1, block, len(rotated), block).diagonal(dim1=0, dim2=2)
        blocks.add_(rotated.movedim(0, -1), alpha=damping)
        return prior

    def pack(self, values: Tensor, layout: Layout) -> Tensor:
        """The packed buffer of one of the stage's matrices."""
        codes, scales = [], []
        for rows in rows_of(values, _WEIGHTS_AT_ONCE):
            rotated = hadamard(self._padded(rows).div_(self.channels), layout.block)
            if self._factor is None:
                rounded = round_groups(rotated.unflatten(1, (layout.groups, -1)), layout.format)
            else:
                rounded = round_gptq(rotated, self._factor, layout, SCALE_TRIES)
            codes.append(rounded[0].flatten(1))
            scales.append(rounded[1])
        return assemble(layout, torch.cat(codes), torch.cat(scales), self.channels.bfloat16())
