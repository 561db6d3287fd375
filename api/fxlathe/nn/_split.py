"""Split linear layers as modules."""

import warnings
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from fxlathe.passes.cuts import Cuts, NameFilter, chosen_by

Model = TypeVar("Model", bound=nn.Module)


class SplitLinear(nn.Linear):
    """A linear layer that is computed in pieces, as `fxlathe.passes.split_linear` would cut it.

    The pieces are views of one `weight`, so checkpoints and tied weights are those of `nn.Linear`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        out_target_split_size: int = 1,
        out_max_splits: int = 1,
        in_target_split_size: int = 1,
        in_max_splits: int = 1,
        *,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._cut(Cuts(out_target_split_size, out_max_splits, in_target_split_size, in_max_splits))

    def _cut(self, cuts: Cuts) -> None:
        self.out_split_sizes = [len(span) for span in cuts.rows(self.out_features)]
        self.in_split_sizes = [len(span) for span in cuts.columns(self.in_features)]

    def forward(self, input: Tensor) -> Tensor:
        widen = len(self.in_split_sizes) > 1 and input.dtype in (torch.float16, torch.bfloat16)
        operands = input, self.weight, self.bias
        x, weight, bias = (x.float() if widen and x is not None else x for x in operands)
        inputs, bands = x.split(self.in_split_sizes, -1), weight.split(self.out_split_sizes)
        biases = [None] * len(bands) if bias is None else bias.split(self.out_split_sizes)
        outputs = []
        for band, added in zip(bands, biases, strict=True):
            first, *rest = zip(inputs, band.split(self.in_split_sizes, 1), strict=True)
            outputs.append(sum((linear(*piece) for piece in rest), linear(*first, added)))
        y = torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]
        return y.to(input.dtype) if widen else y

    def extra_repr(self) -> str:
        sizes = f"out_split_sizes={self.out_split_sizes}, in_split_sizes={self.in_split_sizes}"
        return f"{super().extra_repr()}, {sizes}"


def replace_linear_with_split_linear(
    model: Model,
    out_target_split_size: int = 1,
    out_max_splits: int = 1,
    in_target_split_size: int = 1,
    in_max_splits: int = 1,
    fqn_filter: NameFilter = None,
) -> Model:
    """Turns each `nn.Linear` of `model` into a `SplitLinear` in place, and returns `model`.

    Parameters and hooks stay. `fqn_filter` picks layers: globs on the name of the module or its
    weight, or a function of the module's name.
    """
    cuts = Cuts(out_target_split_size, out_max_splits, in_target_split_size, in_max_splits)
    modules = model.named_modules(remove_duplicate=False)
    layers = [(name, layer) for name, layer in modules if isinstance(layer, nn.Linear)]
    names = [(name, f"{name}.weight".lstrip(".")) for name, _ in layers]
    skipped = []
    for (name, layer), chosen in zip(layers, chosen_by(fqn_filter, names), strict=True):
        if chosen and type(layer) in (nn.Linear, SplitLinear):
            layer.__class__ = SplitLinear
            layer._cut(cuts)  # type: ignore[operator]
        elif chosen:
            skipped.append(f"{name} ({type(layer).__name__})")
    if skipped:
        warnings.warn(
            f"{len(skipped)} subclasses of nn.Linear, first {skipped[0]}, were not split, since "
            "they may run other code. fxlathe.passes.split_linear splits them in a graph.",
            stacklevel=2,
        )
    return model
