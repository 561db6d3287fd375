"""Tiny language models whose tokens depend on every weight and position."""

import torch

import fxlathe
from support.checkpoints import tiny_hf
from support.rewriting import randomised

# With all keys, with a window and experts, and with a recurrence.
FAMILIES = {
    "llama": {},
    "mixtral": {"num_local_experts": 4, "sliding_window": 8, "max_position_embeddings": 1024},
    "qwen3_5_text": {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16),
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}


def causal(kind="llama", **settings):
    torch.manual_seed(0)
    usual = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "num_hidden_layers": 1}
    model = randomised(tiny_hf(kind, initializer_range=0.3, **usual | settings))
    # Its own `generate` is the tests' reference, so it stays eager when it is compressed.
    model.generation_config.disable_compile = True
    return model


def logits_of(model, ids, count=1, **settings):
    """The ids, and the logits of each step."""
    seen = []
    record = lambda ids, logits: seen.append(logits.clone()) or logits  # noqa: E731
    ids = fxlathe.generate(model, ids, count, logits_processor=record, **settings)
    return ids, torch.stack(seen, 1)
