"""Products with a stack of weights, for any `Source`: each row goes to its own expert alone."""

import dataclasses
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from fxlathe.compression.proxy import WeightProxy


def _routed(x: Tensor, stack: "WeightProxy", experts: Tensor) -> Tensor:
    """`x[i] @ stack[experts[i]]`, for an expert to each index of the first axis of `x`."""
    source, picks = stack.source, stack.part.picks
    view = dataclasses.replace(stack.part, transposed=not stack.part.transposed, picks=None)
    if picks is not None:
        experts = torch.tensor([*picks, -1], device=x.device)[experts]
    # A packed source does it in one call.
    if (y := getattr(source, "routed", lambda *_: None)(x, view, experts)) is not None:
        result: Tensor = y
        return result
    result = x.new_zeros(*x.shape[:-1], stack.shape[-1])
    for index in experts[experts >= 0].unique().tolist():
        rows = experts == index
        product = source.linear(x[rows], dataclasses.replace(view, index=index), None)
        result[rows] = product.to(result.dtype)
    return result


def batched_product(x: Tensor, stack: "WeightProxy") -> Tensor:
    """`torch.bmm(x, stack)`."""
    return _routed(x, stack, torch.arange(len(stack), device=x.device))


def grouped_product(x: Tensor, stack: "WeightProxy", ends: Tensor) -> Tensor:
    """`torch._grouped_mm(x, stack, ends)`, with zeros in the rows after the last group."""
    places = torch.arange(len(x), dtype=ends.dtype, device=x.device)
    experts = torch.searchsorted(ends, places, right=True)
    return _routed(x, stack, experts.masked_fill_(experts == len(stack), -1))
