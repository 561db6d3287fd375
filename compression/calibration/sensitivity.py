"""The first pass of calibration: which matrices share inputs, in what order, and what matters.

For an error E in a matrix, the outputs move by about the sum over tokens of (g . E x)^2, where x
is the token's input and g the gradient at the matrix's output. `Sensitivity` keeps that sum's
marginals: per row and per column.
"""

import collections
import dataclasses
import graphlib
import itertools
from collections.abc import Iterable

import networkx
import torch
from torch import Tensor

from fxlathe.compression.calibration.gradients import OnGradient
from fxlathe.compression.calibration.probes import mask_for
from fxlathe.compression.sources import View, Weight
from fxlathe.kernels.torch_private import version_of

_RECENT_INPUTS = 4


class Matrix:
    """A weight, or one matrix of a stacked weight, with what was measured of it."""

    def __init__(self, weight: Weight, index: int | None) -> None:
        self.weight, self.index = weight, index
        self.values = weight.values(dataclasses.replace(weight.form, index=index))
        self.rows = torch.zeros(len(self.values))
        """Sum of g^2 |x|^2, for each row."""
        self.columns = torch.zeros(self.values.shape[1])
        """Sum of |g|^2 x^2, for each column."""
        self.plain_columns = torch.zeros(self.values.shape[1])
        """Sum of x^2, for want of a gradient."""
        self.effect = 0.0
        """Sum of |g|^2."""
        self.counted: dict[tuple[int, int], Tensor] = {}
        """Which tokens have any effect, by batch and by call in that batch."""
        self.lookups: list[Tensor] = []
        """The gradients of looked-up rows: to an error in the table they are what x is."""


@dataclasses.dataclass(eq=False)
class Stage:
    """Matrices that read the same input."""

    matrices: list[Matrix]
    deferred: bool
    """Whether its inputs are complete only when a pass ends: it is used repeatedly, or never."""


class Sensitivity:
    """A `Listener` over some of the batches."""

    def __init__(self, weights: Iterable[Weight]) -> None:
        self.matrices = {
            (weight, index): Matrix(weight, index) for weight in weights for index in weight.indices
        }
        self.batch = 0
        self.tokens: dict[Matrix, int] = {}
        """The most inputs that each matrix got in one call of the latest pass."""
        self._calls: dict[int, list[Matrix]] = {}
        self._shared: dict[int, list[tuple[Matrix, Matrix]]] = {}
        self._recent: collections.deque[tuple[Matrix, Tensor, int]] = collections.deque(
            maxlen=_RECENT_INPUTS
        )
        self._masks: list[Tensor] = []

    def start(self, masks: list[Tensor]) -> None:
        self._masks, self.tokens = masks, {}
        self._calls[self.batch], self._shared[self.batch] = [], []
        self._recent.clear()

    def product(self, weight: Weight, view: View, x: Tensor) -> OnGradient:
        matrix, calls = self.matrices[weight, view.index], self._calls[self.batch]
        key = (self.batch, calls.count(matrix))
        calls.append(matrix)
        for other, seen, version in self._recent:
            if _same_rows(x, seen) and version == version_of(x):
                self._shared[self.batch].append((matrix, other))
        self._recent.append((matrix, x, version_of(x)))
        mask = mask_for(x, self._masks)
        rows = x.reshape(-1, x.shape[-1])
        real = torch.ones(len(rows), dtype=torch.bool) if mask is None else mask.flatten()
        matrix.counted[key] = real
        matrix.plain_columns += real.float() @ _squares(rows)
        self.tokens[matrix] = max(self.tokens.get(matrix, 0), int(real.sum()))
        span = view.rows or range(len(matrix.rows))

        def on_gradient(grad: Tensor) -> None:
            gradients, inputs = _squares(grad.reshape(-1, grad.shape[-1])), _squares(rows)
            effects = gradients.sum(1)
            matrix.effect += float(effects.sum())
            if effects.any():
                matrix.counted[key] = effects > 0
            matrix.rows[span.start : span.stop] += inputs.sum(1) @ gradients
            matrix.columns += effects @ inputs

        return on_gradient

    def lookup(self, weight: Weight, view: View, ids: Tensor) -> OnGradient:
        matrix = self.matrices[weight, view.index]

        def on_gradient(grad: Tensor) -> None:
            rows = grad.reshape(-1, grad.shape[-1]).nan_to_num(0, 0, 0)
            squares = _squares(rows)
            matrix.rows.index_add_(0, ids.flatten(), squares.sum(1))
            matrix.columns += squares.sum(0)
            matrix.lookups.append(rows.bfloat16())

        return on_gradient

    def stages(self) -> list[Stage]:
        """Every matrix in one stage, in the order of use."""
        self._recent.clear()
        once = set(itertools.chain.from_iterable(self._calls.values()))
        for calls in self._calls.values():
            once -= {matrix for matrix, count in collections.Counter(calls).items() if count > 1}
        position = {matrix: at for at, matrix in enumerate(self.matrices.values())}
        sharing = networkx.Graph()
        sharing.add_nodes_from(position)
        sharing.add_edges_from(
            pair
            for pairs in self._shared.values()
            for pair in pairs
            if once.issuperset(pair) and not any(matrix.weight.looked_up for matrix in pair)
        )
        stages = [
            Stage(sorted(group, key=position.__getitem__), deferred=not group <= once)
            for group in networkx.connected_components(sharing)
        ]
        return _in_order(stages, self._calls.values())


def _in_order(stages: list[Stage], passes: Iterable[list[Matrix]]) -> list[Stage]:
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
