"""PEFT's adapters on a compressed base."""

import copy

import peft
import pytest
import torch

import fxlathe
from support.backend import error
from support.checkpoints import tiny_hf

ADAPTERS = {
    "lora": ("llama", {"target_modules": "all-linear"}),
    "dora": ("llama", {"use_dora": True}),
    "on the vocabulary": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "on transposed weights": ("gpt2", {"fan_in_fan_out": True}),
}


def adapted(base, **settings):
    torch.manual_seed(1)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
    return peft.get_peft_model(base, config).eval()


def gradients(model, ids):
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    found = torch.autograd.grad(model(ids, labels=ids).loss, trainable)
    return torch.cat([gradient.flatten() for gradient in found])


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_gets_the_gradients_that_it_would_on_the_dense_model(name):
    kind, settings = ADAPTERS[name]
    dense, ids = tiny_hf(kind).bfloat16().float(), torch.randint(64, (2, 8))
    base = fxlathe.compress(copy.deepcopy(dense), weights="bf16")  # Which now loses nothing.
    actual, expected = (gradients(adapted(each, **settings), ids) for each in (base, dense))
    assert error(actual, expected) < 1e-4


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_is_refused_and_changes_nothing(safe_merge):
    model, ids = adapted(fxlathe.compress(tiny_hf("llama"))), torch.randint(64, (2, 8))
    before = model(ids).logits
    with pytest.raises(RuntimeError, match="is compressed and cannot change"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(model(ids).logits, before)
