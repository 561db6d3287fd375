"""The second moment of a stage's inputs, and the rounding of its matrices against it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fxlathe.compression.calibration.arithmetic import quick_dtype, quick_product
from fxlathe.compression.calibration.feedback import Feedback, round_with_feedback
from fxlathe.compression.calibration.recipe import Recipe
from fxlathe.compression.pack import round_groups
from fxlathe.kernels.hadamard import hadamard
from fxlathe.kernels.layout import Layout
from fxlathe.kernels.panels import assemble

_TOKENS_AT_ONCE = 2048
_WEIGHTS_AT_ONCE = 1 << 23
_BAND = 512
_CLIP = 2.0  # Times the median norm.


class Moments:
    """Sums over tokens, of inputs smoothed and rotated as the kernel will see them."""

    def __init__(self, layout: Layout, channels: Tensor, recipe: Recipe) -> None:
        self.layout, self.channels, self.recipe = layout, channels, recipe
        self.tokens = 0
        self._second = torch.zeros(len(channels), len(channels))
        """X^T X; only the lower triangle is complete."""
        self._drift: Tensor | None = None
        """(X_dense - X)^T X"""
        self._waiting: list[tuple[Tensor, Tensor | None]] = []
        self._alive = torch.zeros(layout.cols, dtype=torch.bool)
        self.flaw: str | None = None
        """What was wrong with the inputs, once finished."""

    def _smoothed(self, x: Tensor) -> Tensor:
        rows = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        padding = len(self.channels) - x.shape[1]
        return (F.pad(rows, (0, padding)) if padding else rows).mul_(self.channels)

    def _rotated(self, rows: Tensor) -> Tensor:
        rotated: Tensor = hadamard(rows, self.layout.block)
        return rotated.to(quick_dtype())

    def add(self, x: Tensor, dense: Tensor | None = None, emphasis: float = 1.0) -> None:
        """Takes `[tokens, cols]` inputs, the dense model's if known, and a token's weight."""
        for start in range(0, len(x), _TOKENS_AT_ONCE):
            part = slice(start, start + _TOKENS_AT_ONCE)
            self._add(x[part], None if dense is None else dense[part], emphasis)

    def _add(self, x: Tensor, dense: Tensor | None, emphasis: float) -> None:
        rows = self._smoothed(x)
        norms = torch.linalg.vector_norm(rows, dim=1)
        if not (kept := (norms > 0) & norms.isfinite()).all():
            rows, norms, dense = rows[kept], norms[kept], None if dense is None else dense[kept]
        if not len(rows):
            return
        # A few tokens, such as attention sinks, are so large that they would be all that counts.
        factors = (_CLIP * norms.median() / norms).clamp_(max=1)[:, None] * math.sqrt(emphasis)
        drift = None
        if dense is not None:
            drift = self._smoothed(dense).sub_(rows)
            # A token that is nothing like its twin was routed elsewhere.
            if not (alike := torch.linalg.vector_norm(drift, dim=1) < norms).all():
                drift[~alike] = 0
            drift = self._rotated(drift.mul_(factors))
        self.tokens += len(rows)
        if not self._alive.all():
            self._alive |= rows[:, : self.layout.cols].any(0)
        self._waiting.append((self._rotated(rows.mul_(factors)), drift))
        if sum(len(rows) for rows, _ in self._waiting) >= _TOKENS_AT_ONCE:
            self._flush()

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        x = torch.cat([rows for rows, _ in waiting])
        drift = None
        if any(part is not None for _, part in waiting):
            drift = torch.cat([torch.zeros_like(r) if d is None else d for r, d in waiting])
            self._drift = torch.zeros_like(self._second) if self._drift is None else self._drift
        # Narrow bands skip most of the upper triangle.
        for start in range(0, x.shape[1], _BAND):
            band = slice(start, start + _BAND)
            self._second[band, : band.stop] += x[:, band].T @ x[:, : band.stop]
            if drift is not None and self._drift is not None:
                self._drift[band] += drift[:, band].T @ x

    def finish(self) -> "Rounder":
        """Frees the sums."""
        self._flush()
        second, drift, recipe = self._second, self._drift, self.recipe
        del self._second, self._drift
        mean = float(second.diagonal().mean())
        cols = self.layout.cols
        if self.tokens < cols or not mean < math.inf:
            self.flaw = f"{self.tokens} usable inputs for {cols} channels"
        elif dead := int((~self._alive).sum()):
            self.flaw = f"only zeros in {dead} of its {cols} channels"
        if not recipe.feedback or not 0 < mean < math.inf:
            return Rounder(self.layout, self.channels, recipe, None, None)
        second /= mean
        # The fewer the tokens per channel, the less their correlations can be trusted.
        damping = recipe.damping + cols / self.tokens
        second.diagonal().add_(damping)
        while (factor := _cholesky(second)) is None:
            second.diagonal().add_(damping)
            damping *= 2
        del second
        # Inputs along one direction add log(1 + width / damping) to the log-determinant.
        added = float((factor.diagonal().square() / damping).log().sum())
        if cols > 8 and added < 1.5 * math.log1p(len(factor) / damping):
            self.flaw = self.flaw or "inputs that are nearly all alike"
        if drift is not None:
            drift *= recipe.correction / mean
        return Rounder(self.layout, self.channels, recipe, factor, drift)


def _cholesky(matrix: Tensor) -> Tensor | None:
    factor, failed = torch.linalg.cholesky_ex(matrix)
    return None if failed else factor


class Rounder:
    """Packs the matrices of one stage."""

    def __init__(
        self,
        layout: Layout,
        channels: Tensor,
        recipe: Recipe,
        factor: Tensor | None,
        drift: Tensor | None,
    ) -> None:
        self.block, self.channels, self.recipe = layout.block, channels, recipe
        self.feedback = None if factor is None else Feedback(factor)
        self.drift = None if drift is None else drift.to(quick_dtype())

    def pack(self, values: Tensor, layout: Layout) -> Tensor:
        codes, scales = [], []
        for rows in values.split(max(_WEIGHTS_AT_ONCE // len(self.channels), 16)):
            padded = F.pad(rows.float(), (0, len(self.channels) - layout.cols))
            rotated = hadamard(padded.div_(self.channels), self.block)
            if self.feedback is None:
                rounded = round_groups(rotated.unflatten(1, (layout.groups, -1)), layout.format)
            else:
                pull = None if self.drift is None else quick_product(self.drift.T, rotated.T)
                tries = self.recipe.scale_tries
                rounded = round_with_feedback(rotated, pull, self.feedback, layout, tries)
            codes.append(rounded[0].flatten(1))
            scales.append(rounded[1])
        return assemble(layout, torch.cat(codes), torch.cat(scales), self.channels.bfloat16())
