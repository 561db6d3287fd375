"""Calibration text that a causal language model writes itself."""

from typing import Any

import torch

from fxlathe.compression.inputs import Batch, progress
from fxlathe.compression.language_models import context_of
from fxlathe.compression.modules import install_all
from fxlathe.compression.packed import pack_weight
from fxlathe.compression.sources import Weight
from fxlathe.compression.twin import twin_of
from fxlathe.generation.loop import decode
from fxlathe.generation.planning import engine_of
from fxlathe.generation.request import Request
from fxlathe.generation.settings import Settings

# Many short passages cover more topics than a few long ones, and decode faster. They are joined
# for calibration, so that it sees late positions too.
_PASSAGE, _JOINED = 128, 4
_CACHE_BYTES = 1 << 30


def sample_text(model: Any, weights: list[Weight], tokens: int) -> list[Batch]:
    """The same text on every call. Each passage starts from a random token, for variety."""
    config, context = model.config.get_text_config(), context_of(model) or 0
    length = _PASSAGE if context < _JOINED else min(_PASSAGE, context // _JOINED)
    passages = max(tokens // (_PASSAGE * _JOINED), 1) * _JOINED
    random = torch.Generator().manual_seed(0)
    starts = torch.randint(config.vocab_size, (passages, 1), generator=random)
    heads = getattr(config, "num_attention_heads", 1)
    share = (getattr(config, "num_key_value_heads", None) or heads) / heads
    cached = 2 * config.num_hidden_layers * config.hidden_size * share * model.dtype.itemsize
    rounds = min(int(passages * length * cached // _CACHE_BYTES) + 1, passages)

    # Decoding is bound by memory, and int8 text is as good as the dense model's.
    twin, layers = twin_of(model).eval(), [weight for weight in weights if weight.multiplied]
    install_all(twin, {w.name: pack_weight(w, w.layout("int8")) for w in layers})
    engine = engine_of(twin)
    requests = [
        Request({"input_ids": ids}, Settings(length - 1, do_sample=True, top_k=0, seed=seed))
        for seed, ids in enumerate(starts.tensor_split(rounds))
    ]
    with progress(None, "sampling text", "token", passages * (length - 1)) as bar:
        try:
            for request in requests:
                for column in decode(engine, lambda: twin, request):
                    bar.update(len(column))
        except (FloatingPointError, ValueError) as error:
            raise ValueError(f"the model cannot write its own calibration text: {error}") from error
    text = torch.cat([torch.from_numpy(request.ids) for request in requests])
    return [Batch((ids,), {}) for ids in text.view(-1, _JOINED * length).split(1)]
