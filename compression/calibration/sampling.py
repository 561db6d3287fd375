"""Calibration text that a causal language model writes itself."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.compression.calibration.arithmetic import QuickAttention
from fxlathe.compression.discover import substituted
from fxlathe.compression.inputs import Batch, evaluating, progress
from fxlathe.compression.language_models import STATE_NAMES, context_of, is_causal
from fxlathe.compression.packed import pack_weight
from fxlathe.compression.sources import Weight

TOKENS = 16384
# Many short passages cover more topics than a few long ones, and decode faster. They are joined
# for calibration, so that it sees late positions too.
_PASSAGE = 128
_JOINED = 4
_CACHE_BYTES = 1 << 30


def check_can_sample(model: Any) -> None:
    if not is_causal(model):
        raise ValueError(
            'calibration="self" samples text from a causal language model of transformers, which '
            f"{type(model).__name__} is not. Pass an iterable of its inputs."
        )


@contextlib.contextmanager
def _in_int8(model: nn.Module, weights: list[Weight]) -> Iterator[None]:
    """Decoding is bound by memory, and int8 text is as good as the dense model's."""
    sources = {id(w.parameter): pack_weight(w, w.layout("int8")) for w in weights if w.multiplied}
    with substituted(model, sources):
        yield


def _draw(logits: Tensor, random: torch.Generator) -> Tensor:
    cumulative = logits.float().softmax(-1).cumsum(-1)
    if not cumulative[:, -1].isfinite().all():
        raise ValueError("the model predicts NaN, so it cannot write its own calibration text.")
    points = torch.rand(len(logits), 1, generator=random) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points, right=True).clamp_(max=logits.shape[1] - 1)


def _write(model: Any, ids: Tensor, length: int, random: torch.Generator, bar: Any) -> Tensor:
    columns = [ids]
    state: dict[str, Any] = {}
    bar.update(ids.numel())
    for _ in range(length - ids.shape[1]):
        output = model(
            input_ids=columns[-1] if state else torch.cat(columns, 1), use_cache=True, **state
        )
        name = next((name for name in STATE_NAMES if output.get(name) is not None), None)
        state = {} if name is None else {name: output[name]}
        columns.append(_draw(output.logits[:, -1], random))
        bar.update(len(ids))
    return torch.cat(columns, 1)


@torch.no_grad()
def sample_text(model: Any, weights: list[Weight], tokens: int = TOKENS) -> list[Batch]:
    """The same text on every call. Each passage starts from a random token, for variety."""
    config = model.config.get_text_config()
    context = context_of(model) or 0
    length = _PASSAGE if context < _JOINED else min(_PASSAGE, context // _JOINED)
    sequences = max(tokens // (_PASSAGE * _JOINED), 1) * _JOINED
    random = torch.Generator().manual_seed(0)
    starts = torch.randint(config.vocab_size, (sequences, 1), generator=random)
    heads = getattr(config, "num_attention_heads", 1)
    share = (getattr(config, "num_key_value_heads", None) or heads) / heads
    cached = 2 * config.num_hidden_layers * config.hidden_size * share * model.dtype.itemsize
    rounds = min(int(sequences * length * cached // _CACHE_BYTES) + 1, sequences)
    with (
        evaluating(model),
        QuickAttention(),
        _in_int8(model, weights),
        progress(None, "sampling text", "token", sequences * length) as bar,
    ):
        text = [_write(model, ids, length, random, bar) for ids in starts.tensor_split(rounds)]
    return [Batch((ids,), {}) for ids in torch.cat(text).view(-1, _JOINED * length).split(1)]
