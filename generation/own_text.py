"""Calibration text that a causal language model writes itself.

It runs in the model's own `generate`. A plan would hold all weights and all keys and values in
memory at once, and with this many rows a step the products take the time, not Python.
"""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxlathe.compression.calibration.arithmetic import QuickAttention
from fxlathe.compression.language_models import context_of
from fxlathe.compression.modules import install_all
from fxlathe.compression.packed import pack_weight
from fxlathe.compression.sources import Weight
from fxlathe.compression.spill import Spill
from fxlathe.compression.twin import twin_of

# Many short passages cover more topics than a few long ones, and decode faster. They are joined
# for calibration, so that it sees late positions too.
_PASSAGE, _JOINED = 64, 8
_CACHE_BYTES = 1 << 30
# Its text is as good as the dense model's, and without VNNI its products are faster than int8's.
_FORMAT = "int6"
_PACKING_TOKENS = 1200  # Packing a weight takes as long as its products with so many tokens.


def sample_text(
    model: Any,
    weights: list[Weight],
    tokens: int,
    folder: Path | None = None,
    advance: Callable[[float], None] = lambda share: None,
) -> Tensor:
    """The same ids on every call, a batch in each row. Each passage starts from a random token.

    The listed weights are rounded for speed. They and the cache go to `folder`, if there is one.
    """
    config, longest = model.config.get_text_config(), _PASSAGE * _JOINED
    context = min(context_of(model) or longest, longest)
    length = min(max(context // 4, 2), _PASSAGE)
    passages = max(tokens // longest, 1) * (joined := max(context // length, 1))
    random = torch.Generator().manual_seed(0)
    text = torch.randint(config.vocab_size, (passages, length), generator=random, device="cpu")
    draws = torch.rand(passages, length, generator=random, device="cpu")
    heads = getattr(config, "num_attention_heads", 1)
    share = (getattr(config, "num_key_value_heads", None) or heads) / heads
    cached = 2 * config.num_hidden_layers * config.hidden_size * share * model.dtype.itemsize
    rounds = 1 if folder else min(int(passages * length * cached // _CACHE_BYTES) + 1, passages)

    spill, twin, packed = Spill(folder), twin_of(model).eval(), {}
    work = _PACKING_TOKENS + text.numel() - passages
    size = sum(weight.parameter.numel() for weight in weights)
    for weight in weights:
        packed[weight.name] = pack_weight(weight, weight.layout(_FORMAT)).kept_in(spill)
        advance(_PACKING_TOKENS / work * weight.parameter.numel() / size)
    install_all(twin, packed)
    _prepare(twin, spill, length)
    for rows, chances in zip(text.tensor_split(rounds), draws.tensor_split(rounds), strict=True):
        try:
            _write(twin, rows, chances, lambda count: advance(count / work))
        except ValueError as error:
            raise ValueError(f"the model cannot write its own calibration text: {error}") from error
    del twin, spill, packed
    gc.collect()  # A twin is held in a cycle, and with it the rounded weights or their file.
    return text.view(-1, joined * length)


def _prepare(twin: Any, spill: Spill, length: int) -> None:
    from transformers import GenerationConfig

    from fxlathe.compression.spilled_cache import spill_cache  # It imports transformers.

    def take_cache(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        for value in kwargs.values():
            spill_cache(value, spill, length)

    for module in twin.modules():
        if "generation_config" in vars(module):
            module.generation_config = GenerationConfig()  # No penalties, and no end.
            if spill.folder:
                module.register_forward_pre_hook(take_cache, with_kwargs=True)


def _write(twin: Any, text: Tensor, draws: Tensor, advance: Callable[[int], None]) -> None:
    """Fills each row of `text` from its first token on, by a uniform draw for each place."""
    from transformers import LogitsProcessorList

    written = 1

    def choose(ids: Tensor, logits: Tensor) -> Tensor:
        nonlocal written
        sums = logits.softmax(1).cpu().cumsum(1)
        if not sums[:, -1].isfinite().all():
            raise ValueError("its logits are not finite. Load it in bfloat16 or float32.")
        chosen = torch.searchsorted(sums, draws[:, written, None] * sums[:, -1:])
        text[:, written], written = chosen[:, 0], written + 1
        advance(len(text))
        return torch.zeros_like(logits).scatter_(1, chosen.to(logits.device), 1)

    starts, length = text[:, :1].to(twin.device, copy=True), text.shape[1]
    with torch.no_grad(), QuickAttention():
        twin.generate(
            input_ids=starts,
            attention_mask=torch.ones_like(starts),
            max_new_tokens=length - 1,
            do_sample=False,
            use_cache=True,
            logits_processor=LogitsProcessorList([choose]),
        )
    if written < length:
        raise ValueError(f"its generate stopped after {written} tokens.")
