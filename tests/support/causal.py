"""Tiny language models whose tokens depend on every weight and position."""

import torch

import fxlathe
from support.checkpoints import tiny_hf
from support.rewriting import randomised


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
