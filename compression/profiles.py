"""What each layer's inputs are like, as far as that follows from the weights and not from a text.

A trained model has input channels that are large whatever it reads, and a few directions in which
all inputs point. Made-up tokens show both, and `pack` steers its error away from them.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor, nn

from fxlathe.compression.calibration.arithmetic import quick_dtype
from fxlathe.compression.discover import Weight
from fxlathe.compression.dry_run import dry_run, token_readers
from fxlathe.compression.proxy import View, take
from fxlathe.formats.pack import DIRECTIONS
from fxlathe.kernels.torch_private import has_plain_storage

# A quarter would be best for the made-up inputs themselves, and is too sure of them.
_SMOOTHING = 0.2
_FLOOR = 0.1  # Times the median: real inputs wake channels that these leave dead.
_CLIP = 3.0  # Times the median norm, so that the few huge tokens do not claim every direction.
_FEWEST_INPUTS = 16
_POWER_STEPS = 3
_WEIGHTS_AT_ONCE = 1 << 20  # Their float32 copy stays in the cache.


@dataclasses.dataclass(frozen=True, eq=False)
class Profile:
    """`values` is what `pack` takes for the whole parameter."""

    values: Tensor
    transposed: bool
    """Whether the parameter's rows are its inputs."""

    @functools.cached_property
    def digest(self) -> int:
        return xxhash.xxh3_64_intdigest(self.values.cpu().contiguous().numpy().data)

    def input_numbers(self, shape: torch.Size) -> Tensor:
        """For each weight of a parameter, the row of `values.flatten(0, -2)` for its input."""
        *stack, inputs, _ = self.values.shape
        numbers = torch.arange(math.prod(stack) * inputs, dtype=torch.int32)
        numbers = numbers.to(self.values.device).view(*stack, 1, inputs)
        numbers = numbers.expand(*stack, shape.numel() // numbers.numel(), inputs)
        return (numbers.mT if self.transposed else numbers).reshape(shape)


def matrices_of(model: nn.Module) -> list[Tensor]:
    """The parameters that may get a profile: none if the model takes no tokens."""
    tensors = [*model.parameters(), *model.buffers()]
    odd = any(t.is_meta or nn.parameter.is_lazy(t) or not has_plain_storage(t) for t in tensors)
    if odd or not token_readers(model):
        return []
    return [p for p in model.parameters() if p.is_floating_point() and p.dim() in (2, 3)]


def measure_profiles(model: nn.Module) -> dict[int, Profile]:
    """By the `id` of each parameter that the model multiplies by. They follow from its weights."""
    taps = {id(parameter): _Tap([""], parameter) for parameter in matrices_of(model)}
    if taps:
        dry_run(model, taps)
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        found = {key: tap.profile() for key, tap in taps.items()}
    for tap in taps.values():
        vars(tap).clear()  # The model's copy has cycles, and would keep the dense weights alive.
    return {key: profile for key, profile in found.items() if profile is not None}


@dataclasses.dataclass(eq=False)
class _Tap(Weight):
    inputs: dict[tuple[bool, int | None], list[Tensor]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(list)
    )
    """By whether the parameter was transposed, and by its matrix if it is a stack."""

    def linear(self, x: Tensor, view: View, bias: Tensor | None) -> Tensor:
        if not x.is_floating_point():
            raise TypeError("this model takes no token ids.")
        self.note_product(view.transposed)
        if not (view.rows and view.transposed):
            rows = x.reshape(-1, x.shape[-1]).to("cpu", torch.bfloat16, copy=True)
            self.inputs[view.transposed, view.index].append(rows)
        matrix = take(self.parameter.detach(), view)
        parts = matrix.split(max(_WEIGHTS_AT_ONCE // max(matrix.shape[1], 1), 1))
        # With the weights on the left, they need no transposing.
        columns = x.reshape(-1, x.shape[-1]).T.to(quick_dtype())
        y = torch.cat([part.to(quick_dtype()) @ columns for part in parts])
        y = y.T.to(x.dtype).contiguous().view(*x.shape[:-1], len(matrix))
        return y if bias is None else y.add_(bias)

    def profile(self) -> Profile | None:
        transposed = self.transposed and not self.looked_up
        stacked = self.parameter.dim() == 3
        indices = range(len(self.parameter)) if stacked else [None]
        found = [_profile_of(self.inputs.pop((transposed, index), ())) for index in indices]
        known = next((each for each in found if each is not None), None)
        if known is None:
            return None
        plain = F.pad(torch.ones_like(known[:, :1]), (0, DIRECTIONS))
        values = torch.stack([plain if each is None else each for each in found])
        return Profile((values if stacked else values[0]).to(self.parameter.device), transposed)


def _profile_of(inputs: Iterable[Tensor]) -> Tensor | None:
    """It depends on the inputs alone, so layers with one input can share its rotation."""
    if not inputs:
        return None
    x = torch.cat(list(inputs)).float()
    if len(x) < _FEWEST_INPUTS:
        return None
    squares = x.square()
    channels = squares.mean(0)
    factors = (channels + _FLOOR * channels[channels > 0].median()) ** -_SMOOTHING
    factors = (factors / factors.median()).clamp(2**-10, 2**10).bfloat16().float()
    energies = squares @ factors.square()
    shares = (_CLIP**2 * energies[energies > 0].median() / energies).clamp(max=1)
    x.mul_(factors).mul_((shares * len(factors) / (shares @ energies)).sqrt()[:, None])
    directions = x[:: len(x) // DIRECTIONS][-DIRECTIONS:]
    for _ in range(_POWER_STEPS):
        directions = torch.linalg.qr(x @ directions.T).Q.T @ x
    profile = torch.cat((factors[None], directions)).T.contiguous()
    return profile if profile.isfinite().all() else None
