"""What each layer's inputs are like, as far as that follows from the weights and not from a text.

A trained model has input channels that are large whatever it reads, and a few directions in which
all inputs point. Made-up tokens show both, and `pack` steers its error away from them.
"""

import collections
import dataclasses
import functools
import math

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor, nn

from fxlathe.compression.dry_run import dry_run, token_readers
from fxlathe.compression.lazy import LazyWeight
from fxlathe.compression.sources import Tap, View, Weight
from fxlathe.formats.pack import DIRECTIONS
from fxlathe.kernels.machine import quick_dtype
from fxlathe.kernels.torch_private import has_plain_storage

# A quarter would be best for the made-up inputs themselves, and is too sure of them.
_SMOOTHING = 0.2
# Every channel and row is taken to matter at least this share of the typical one: other inputs
# wake channels that these left dead.
_FLOOR = 0.1
_CLIP = 3.0  # Times the median norm, so that the few huge tokens do not claim every direction.
_FEWEST_INPUTS = 16
_POWER_STEPS = 3
_WEIGHTS_AT_ONCE = 1 << 20  # Their float32 copy stays in the cache.


@dataclasses.dataclass(frozen=True, eq=False)
class Profile:
    """`values` is what `pack` takes for the whole parameter."""

    values: Tensor
    form: View
    """The view of the parameter whose columns are the inputs."""

    @functools.cached_property
    def digest(self) -> int:
        return xxhash.xxh3_64_intdigest(self.values.cpu().contiguous().numpy().data)

    def input_numbers(self, shape: torch.Size) -> Tensor:
        """For each weight of a parameter, the row of `values.flatten(0, -2)` for its input."""
        *stack, inputs, _ = self.values.shape
        numbers = torch.arange(math.prod(stack) * inputs, dtype=torch.int32)
        numbers = numbers.to(self.values.device).view(*stack, 1, inputs)
        numbers = numbers.expand(*stack, shape.numel() // numbers.numel(), inputs)
        return (numbers.mT if self.form.transposed else numbers).reshape(shape)


def matrices_of(model: nn.Module) -> list[Tensor]:
    """The parameters that may get a profile: none if the model takes no tokens."""
    tensors = [t for t in (*model.parameters(), *model.buffers()) if type(t) is not LazyWeight]
    odd = any(t.is_meta or nn.parameter.is_lazy(t) or not has_plain_storage(t) for t in tensors)
    if odd or not token_readers(model):
        return []
    return [p for p in model.parameters() if p.is_floating_point() and p.dim() > 1]


def measure_profiles(model: nn.Module) -> dict[int, Profile]:
    """By the `id` of each parameter that the model multiplies by. They follow from its weights."""
    weights = [Weight([""], parameter) for parameter in matrices_of(model)]
    inputs: dict[tuple[Weight, View], list[Tensor]] = collections.defaultdict(list)
    last = [torch.empty(0, dtype=torch.bfloat16, device="cpu")]

    def listen(weight: Weight, x: Tensor, view: View, bias: Tensor | None) -> Tensor:
        if not x.is_floating_point():
            raise TypeError("this model takes no token ids.")
        weight.note_product(view)
        if not (view.rows and view.transposed):
            rows = x.reshape(-1, x.shape[-1]).to("cpu", torch.bfloat16, copy=True)
            # Layers that follow one another with the same input share the work of its profile.
            rows = last[0] = last[0] if torch.equal(rows, last[0]) else rows
            inputs[weight, dataclasses.replace(view, rows=None)].append(rows)
        return _linear(x, weight.values(view), bias)

    if weights:
        dry_run(model, {id(weight.parameter): Tap(weight, listen) for weight in weights})
    profiles = {}
    profile_of = functools.lru_cache(1)(lambda *rows: _profile_of(list(rows)))
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        for weight in weights:
            views = (dataclasses.replace(weight.form, index=index) for index in weight.indices)
            found = [profile_of(*inputs.pop((weight, view), [])) for view in views]
            if (known := next((each for each in found if each is not None), None)) is not None:
                plain = F.pad(torch.ones_like(known[:, :1]), (0, DIRECTIONS))
                values = weight.stacked([plain if each is None else each for each in found])
                profile = Profile(values.to(weight.parameter.device), weight.form)
                profiles[id(weight.parameter)] = profile
            del weight.parameter  # The model's copy has cycles, and would keep it alive.
    return profiles


def _linear(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """For few rows. With the weights on the left, they need no transposing."""
    parts = matrix.split(max(_WEIGHTS_AT_ONCE // max(matrix.shape[1], 1), 1))
    columns = x.reshape(-1, x.shape[-1]).T.to(quick_dtype())
    products = [part.to(quick_dtype()) @ columns for part in parts]
    y = products[0] if len(products) == 1 else torch.cat(products)
    y = y.T.contiguous().to(x.dtype).view(*x.shape[:-1], len(matrix))
    return y if bias is None else y.add_(bias)


def floored(values: Tensor) -> Tensor:
    positive = values[values > 0]
    return values + _FLOOR * positive.median() if len(positive) else torch.ones_like(values)


def smoothing_factors(imbalance: Tensor, power: float) -> Tensor:
    """Factors around 1, as the packed formats hold them."""
    factors = imbalance**power
    return (factors / factors.median()).nan_to_num(1).clamp(2**-10, 2**10).bfloat16().to(factors)


def _profile_of(inputs: list[Tensor]) -> Tensor | None:
    """It depends on the inputs alone, so layers with one input can share its rotation."""
    if sum(map(len, inputs)) < _FEWEST_INPUTS:
        return None
    x = torch.cat(inputs).float()
    squares = x.square()
    factors = smoothing_factors(floored(squares.mean(0)), -_SMOOTHING)
    energies = squares @ factors.square()
    shares = (_CLIP**2 * energies[energies > 0].median() / energies).clamp(max=1)
    x.mul_(factors).mul_((shares * len(factors) / (shares @ energies)).sqrt()[:, None])
    directions = x[:: len(x) // DIRECTIONS][-DIRECTIONS:]
    for _ in range(_POWER_STEPS):
        directions = torch.linalg.qr(x @ directions.T).Q.T @ x
    profile = torch.cat((factors[None], directions)).T.contiguous()
    return profile if profile.isfinite().all() else None
