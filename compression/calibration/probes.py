"""Random gradients for a model's outputs, whose squares estimate how much an error matters."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.compression.inputs import Batch, float_outputs

_SIGN_PATTERNS = 61


def real_positions(model: nn.Module, batch: Batch) -> list[Tensor]:
    """A boolean `[batch, length]` for each padding mask in the call; the decoder's first."""
    try:
        named = dict(inspect.signature(model.forward).bind_partial(*batch.args).arguments)
    except TypeError:  # The call itself will say what is wrong.
        named = {}
    named |= batch.kwargs
    # A SentenceTransformer takes its tokenizer's output as one argument.
    inner = {
        str(k): v for one in named.values() if isinstance(one, Mapping) for k, v in one.items()
    }
    masks = []
    for name, value in sorted((inner | named).items(), key=_decoder_first):
        if isinstance(value, Tensor) and value.dim() == 2:
            if name.endswith("attention_mask") and bool((value >= 0).all()):
                masks.append(value != 0)
            elif name.endswith("padding_mask"):
                masks.append(value == 0)
    return masks


def _decoder_first(item: tuple[str, Any]) -> bool:
    return not item[0].startswith(("decoder", "tgt"))


def mask_for(values: Tensor, masks: list[Tensor]) -> Tensor | None:
    """Which of the rows of `values` are not padding, if a mask has their shape."""
    lead = values.shape[:-1]
    for mask in masks:
        if lead in (mask.shape, (mask.numel(),)):
            return mask.reshape(lead)
    return next((mask.T for mask in masks if mask.T.shape == lead), None)


def _signs(shape: tuple[int, ...], random: torch.Generator, device: torch.device) -> Tensor:
    """Drawn on the CPU, so that every device gets the same."""
    bits = torch.randint(2, shape, generator=random, dtype=torch.float32, device="cpu")
    return bits.mul_(2).sub_(1).to(device)


def _fisher_probe(logits: Tensor, random: torch.Generator) -> Tensor:
    """Has the covariance diag(p) - p p^T, the curvature of KL, with lighter tails than a label."""
    rows = logits.detach().flatten(0, -2)
    probe = torch.empty_like(rows)
    patterns = _signs((_SIGN_PATTERNS, rows.shape[1]), random, rows.device)
    for part, out in zip(rows.split(_SIGN_PATTERNS), probe.split(_SIGN_PATTERNS), strict=True):
        chances = part.float().softmax(-1)
        flips = _signs((len(part), 1), random, rows.device)
        noise = chances.sqrt().mul_(patterns[: len(part)]).mul_(flips)
        out.copy_(noise.addcmul_(chances, noise.sum(-1, keepdim=True), value=-1))
    return probe.view(logits.shape)


def probes(output: Any, masks: list[Tensor], seed: int) -> list[tuple[Tensor, Tensor]]:
    """Each differentiable output with its gradient: for KL on `logits`, else for squared error."""
    logits = output.get("logits") if isinstance(output, Mapping) else None
    is_distribution = isinstance(logits, Tensor) and logits.dim() > 1 and logits.shape[-1] > 1
    pairs, random = [], torch.Generator().manual_seed(seed)
    for values in float_outputs(output):
        if not values.requires_grad or not values.numel():
            continue
        if is_distribution:
            probe = _fisher_probe(values, random)
        else:
            probe = _signs(values.shape, random, values.device)
        if (mask := mask_for(values, masks)) is not None:
            probe[~mask] = 0
        pairs.append((values, probe.to(values.dtype)))
    return pairs
