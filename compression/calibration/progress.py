"""One bar for all of calibration, which counts estimated work so that it can tell the time left."""

import collections

from torch import Tensor
from tqdm import tqdm

from fxlathe.compression.inputs import Batch
from fxlathe.compression.sources import Weight
from fxlathe.kernels.torch_private import tree_leaves

# In multiply-adds of float32, fitted to profiles on one core.
_SAMPLING, _MEASURING, _FORWARD = 1.0, 3.0, 0.8  # For a weight and a token.
_SEARCH = 1500  # For a weight.
_FORM = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left"


def tokens_in(batch: Batch) -> int:
    """A guess from the first tensor: its ids, or its rows."""
    for x in tree_leaves((batch.args, batch.kwargs)):
        if isinstance(x, Tensor) and x.dim():
            return x.shape[:-1].numel() if x.is_floating_point() else x.numel()
    return 1


def forward_work(rows: int, cols: int, tokens: int) -> float:
    return _FORWARD * rows * cols * tokens


def rounding_work(rows: int, cols: int, tokens: int) -> float:
    """For one input's second moment, its factor, and the rounding of the rows that read it."""
    return cols**2 * (0.7 * tokens + cols / 3) + rows * cols * (cols + _SEARCH)


class Progress:
    """It appears on stderr once the work has taken a while."""

    def __init__(self, weights: list[Weight], sampled: int, measured: int, tokens: int) -> None:
        products = sum(weight.parameter.numel() for weight in weights if weight.multiplied)
        # The stages are not known yet. Sibling layers of one width mostly share their input.
        rows = collections.Counter[tuple[str, int | None, int]]()
        for weight in weights:
            *_, height, width = weight.values().shape
            rows.update({(weight.name.rsplit(".", 2)[0], i, width): height for i in weight.indices})
        rounding = sum(rounding_work(count, key[-1], tokens) for key, count in rows.items())
        self._phases = {
            "sampling text": _SAMPLING * sampled * products,
            "measuring": _MEASURING * min(measured, tokens) * products,
            "rounding": rounding + forward_work(products, 1, tokens),
        }
        self._work = self._end = 0.0
        self._total = sum(self._phases.values())
        self._bar = tqdm(
            total=self._total, bar_format=_FORM, delay=2, mininterval=1, miniters=0, smoothing=0
        )

    def start(self, phase: str) -> None:
        """What is left of the last phase was not needed, or was done by an earlier run."""
        self.skip(1)
        self._work = self._phases[phase]
        self._end += self._work
        self._bar.set_description_str(f"calibration, {phase}", refresh=False)

    def advance(self, share: float) -> None:
        """Takes a share of the phase."""
        self._bar.update(self._within(share))

    def skip(self, share: float) -> None:
        """Work that took no time is kept out of the estimate of the rate."""
        if not self._bar.disable:  # As TQDM_DISABLE asks. Such a bar lacks most attributes.
            self._bar.initial += (skipped := self._within(share))
            self._bar.n += skipped

    def close(self) -> None:
        self._bar.close()

    def _within(self, share: float) -> float:
        return float(max(min(share * self._work, min(self._end, self._total) - self._bar.n), 0))
