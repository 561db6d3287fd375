"""The first pass of calibration: which matrices share inputs, in what order, and what matters.

For an error E in a matrix, the outputs move by about the sum over tokens of (g . E x)^2, where x
is the token's input and g the gradient at the matrix's output. `Sensitivity` keeps that sum's
marginals: per row and per column.
"""

import collections
import graphlib
import itertools
from collections.abc import Iterable
from pathlib import Path

import networkx
import torch
from torch import Tensor

from fxlathe.compression.calibration.gradients import OnGradient
from fxlathe.compression.calibration.probes import mask_for
from fxlathe.compression.calibration.smoothing import Marginals, smooth
from fxlathe.compression.calibration.stages import Call, Matrix, Stage
from fxlathe.compression.sources import View, Weight
from fxlathe.compression.spill import Kept, Spill
from fxlathe.kernels.torch_private import version_of

_RECENT_INPUTS = 4


class _Measured:
    """What is known of one matrix."""

    def __init__(self, matrix: Matrix, spill: Spill) -> None:
        self._matrix, self._spill = matrix, spill
        self._sums: Kept | None = None
        self.effect = 0.0
        """Sum of |g|^2."""
        self.counted: dict[Call, Kept | None] = {}
        """Which tokens have any effect. None stands for all."""
        self.lookups: list[Kept] = []
        """The gradients of looked-up rows: to an error in the table they are what x is."""

    def marginals(self) -> Marginals:
        """On the CPU."""
        rows, cols = self._matrix.shape
        sums = self._sums() if self._sums else torch.zeros(rows + 2 * cols, device="cpu")
        return Marginals(*sums.split([rows, cols, cols]))

    def keep(self, marginals: Marginals) -> None:
        self._sums = self._spill.keep(torch.cat(marginals))

    def count(self, call: Call, tokens: Tensor) -> None:
        self.counted[call] = None if tokens.all() else self._spill.keep(tokens)


class Sensitivity:
    """A `Listener` over some of the batches. It keeps its tensors in `folder`, if there is one."""

    def __init__(self, weights: Iterable[Weight], folder: Path | None) -> None:
        self._spill, self.activations = Spill(folder), Spill(folder)
        matrices = (Matrix(weight, index) for weight in weights for index in weight.indices)
        self._measured = {matrix: _Measured(matrix, self._spill) for matrix in matrices}
        self.batch = 0
        self.tokens: dict[Matrix, int] = {}
        """The most inputs that each matrix got in one call of the latest pass."""
        self._calls: dict[int, collections.Counter[Matrix]] = {}
        self._shared: dict[int, list[tuple[Matrix, Matrix]]] = {}
        self._recent: collections.deque[tuple[Matrix, Tensor, int]] = collections.deque(
            maxlen=_RECENT_INPUTS
        )
        self._masks: list[Tensor] = []

    def start(self, masks: list[Tensor]) -> None:
        self._masks, self.tokens = masks, {}
        self._calls[self.batch], self._shared[self.batch] = collections.Counter(), []
        self._recent.clear()
        self.activations.clear()

    def product(self, weight: Weight, view: View, x: Tensor) -> OnGradient:
        matrix, calls = Matrix(weight, view.index), self._calls[self.batch]
        measured, call = self._measured[matrix], (self.batch, calls[matrix])
        calls[matrix] += 1
        for other, seen, version in self._recent:
            if _same_rows(x, seen) and version == version_of(x):
                self._shared[self.batch].append((matrix, other))
        self._recent.append((matrix, x, version_of(x)))
        mask = mask_for(x, self._masks)
        rows = x.reshape(-1, x.shape[-1])
        real = rows.new_ones(len(rows), dtype=torch.bool) if mask is None else mask.flatten()
        measured.count(call, real)
        sums = measured.marginals()
        sums.plain_columns.add_((real.float() @ _squares(rows)).cpu())
        measured.keep(sums)
        self.tokens[matrix] = max(self.tokens.get(matrix, 0), int(real.sum()))
        span, kept = view.rows or range(len(sums.rows)), self.activations.keep(rows)

        def on_gradient(grad: Tensor) -> None:
            gradients, inputs = _squares(grad.reshape(-1, grad.shape[-1])), _squares(kept())
            effects = gradients.sum(1)
            measured.effect += float(effects.sum())
            if effects.any():
                measured.count(call, effects > 0)
            sums = measured.marginals()
            sums.rows[span.start : span.stop].add_((inputs.sum(1) @ gradients).cpu())
            sums.columns.add_((effects @ inputs).cpu())
            measured.keep(sums)

        return on_gradient

    def lookup(self, weight: Weight, view: View, ids: Tensor) -> OnGradient:
        measured = self._measured[Matrix(weight, view.index)]

        def on_gradient(grad: Tensor) -> None:
            rows = grad.reshape(-1, grad.shape[-1]).nan_to_num(0, 0, 0)
            squares, sums = _squares(rows), measured.marginals()
            sums.rows.index_add_(0, ids.flatten().cpu(), squares.sum(1).cpu())
            sums.columns.add_(squares.sum(0).cpu())
            measured.keep(sums)
            measured.lookups.append(self._spill.keep(rows.bfloat16()))

        return on_gradient

    def stages(self) -> list[Stage]:
        """Every matrix in one stage, in the order of use."""
        self._recent.clear()
        once = set(itertools.chain.from_iterable(self._calls.values()))
        for calls in self._calls.values():
            once -= {matrix for matrix, count in calls.items() if count > 1}
        position = {matrix: at for at, matrix in enumerate(self._measured)}
        sharing = networkx.Graph()
        sharing.add_nodes_from(position)
        sharing.add_edges_from(
            pair
            for pairs in self._shared.values()
            for pair in pairs
            if once.issuperset(pair) and not any(matrix.weight.looked_up for matrix in pair)
        )
        stages = [
            self._stage(sorted(group, key=position.__getitem__), deferred=not group <= once)
            for group in networkx.connected_components(sharing)
        ]
        return _in_order(stages, self._calls.values())

    def _stage(self, matrices: list[Matrix], *, deferred: bool) -> Stage:
        measured = [self._measured[matrix] for matrix in matrices]
        factors, losses = smooth(matrices, [each.marginals() for each in measured])
        counted = {}
        for call in dict.fromkeys(call for each in measured for call in each.counted):
            known = [each.counted[call] for each in measured if call in each.counted]
            masks = [kept() for kept in known if kept]
            if len(masks) == len(known) and len({len(mask) for mask in masks}) == 1:
                counted[call] = self._spill.keep(torch.stack(masks).any(0))
        lookups = [(kept, each.effect) for each in measured for kept in each.lookups]
        reached = bool(lookups) or any(each.counted for each in measured)
        return Stage(
            matrices, deferred, reached, self._spill.keep(factors), losses, counted, lookups
        )


def _in_order(stages: list[Stage], passes: Iterable[Iterable[Matrix]]) -> list[Stage]:
    homes = {matrix: stage for stage in stages for matrix in stage.matrices}
    orders = [
        list(dict.fromkeys(homes[matrix] for matrix in calls if not homes[matrix].deferred))
        for calls in passes
    ]
    # With routing to experts, no single batch shows the whole order.
    sorter = graphlib.TopologicalSorter[Stage]({stage: () for order in orders for stage in order})
    for order in orders:
        for earlier, later in itertools.pairwise(order):
            sorter.add(later, earlier)
    try:
        ordered = list(sorter.static_order())
    except graphlib.CycleError:
        ordered = list(dict.fromkeys(itertools.chain.from_iterable(orders)))
    return ordered + [stage for stage in stages if stage.deferred]


def _squares(rows: Tensor) -> Tensor:
    return rows.to(torch.float32, copy=True).square_().nan_to_num_(0, 0, 0)


def _same_rows(x: Tensor, other: Tensor) -> bool:
    if x.data_ptr() != other.data_ptr() or x.numel() != other.numel():
        return False
    same_layout = x.stride() == other.stride() or (x.is_contiguous() and other.is_contiguous())
    return x.shape[-1] == other.shape[-1] and same_layout
