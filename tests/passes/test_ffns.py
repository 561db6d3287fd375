import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlathe
from fxlathe.passes import decompose, find_ffns, find_linears, insert_hadamard, split_linear
from fxlathe.passes.graphs import history
from support.rewriting import CAPTURES, Holder, randomised

transformers = pytest.importorskip("transformers")

ENCODER = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
DECODER = {**ENCODER, "num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0}
T5 = {"d_model": 16, "d_ff": 24, "d_kv": 8, "num_heads": 2, "num_layers": 1}
GATED = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
BERT = (None, "intermediate.dense", "output.dense")
MODELS = {
    "LlamaForCausalLM": ({**DECODER, "mlp_bias": True, "attention_bias": True}, GATED),
    "Qwen2ForCausalLM": (DECODER, GATED),
    "Gemma2ForCausalLM": (DECODER, GATED),
    "BitNetForCausalLM": (DECODER, GATED),
    "Phi3ForCausalLM": (DECODER, ("mlp.gate_up_proj", "mlp.gate_up_proj", "mlp.down_proj")),
    "GPT2LMHeadModel": ({"n_embd": 16, "n_head": 2}, (None, "mlp.c_fc", "mlp.c_proj")),
    "BertForPreTraining": (ENCODER, BERT),
    "T5ForConditionalGeneration": (T5, (None, "wi", "wo")),
    "T5Model": ({**T5, "feed_forward_proj": "gated-gelu"}, ("wi_0", "wi_1", "wo")),
    "ViTForImageClassification": (
        {**ENCODER, "image_size": 8, "patch_size": 4},
        (None, "(intermediate.dense|fc1)", "(output.dense|fc2)"),
    ),
}


def build(name):
    kind = getattr(transformers, name)
    settings = {"vocab_size": 32, "initializer_range": 0.2, **MODELS[name][0]}
    layers = {} if "T5" in name else {"num_hidden_layers": 1}
    model = randomised(kind(kind.config_class(**settings, **layers)))
    ids = torch.randint(1, 32, (2, 5))
    inputs = {"pixel_values": torch.randn(2, 3, 8, 8)} if "ViT" in name else {"input_ids": ids}
    return model, inputs | ({"decoder_input_ids": ids + 0} if "T5" in name else {})


def names(ffn):
    return [layer and layer.module for layer in (ffn.gate, ffn.up, ffn.down)]


@pytest.mark.parametrize("name", MODELS)
def test_every_ffn_of_a_real_architecture_and_nothing_else(name):
    model, inputs = build(name)
    config = model.config.to_dict()
    gm = fxlathe.trace(model, **inputs)
    assert model.config.to_dict() == config
    dense = (nn.Linear, transformers.pytorch_utils.Conv1D)
    layers = [name for name, module in model.named_modules() if isinstance(module, dense)]
    assert sorted(linear.module for linear in find_linears(gm)) == sorted(layers)

    count = 2 if "T5" in name else 1

    def matching(pattern):
        found = (layer for layer in layers if pattern and re.search(rf"\.{pattern}$", layer))
        return [layer for layer in found if "attention" not in layer] or [None] * count

    expected = [list(ffn) for ffn in zip(*map(matching, MODELS[name][1]), strict=True)]
    assert len(expected) == count
    assert [names(ffn) for ffn in find_ffns(gm)] == expected

    rewritten = insert_hadamard(split_linear(gm, 1, 2, 1, 2))
    assert [names(ffn) for ffn in find_ffns(rewritten)] == expected
    assert history(rewritten).hits["insert_hadamard"] == count * 4
    torch.testing.assert_close(decompose(rewritten)(**inputs)[0], model(**inputs)[0])


def test_a_dynamo_graph_with_a_cache_has_the_same_ffns():
    model, inputs = build("LlamaForCausalLM")
    found = []

    def backend(gm, example_inputs):
        gm = insert_hadamard(split_linear(gm, 1, 2), "all")
        found.extend(ffn.down.name for ffn in find_ffns(gm))
        assert not history(gm).declines
        return gm

    torch.compiler.reset()
    cache = transformers.StaticCache(model.config, max_cache_len=8)
    with torch.no_grad():
        logits = torch.compile(model, backend=backend)(**inputs, past_key_values=cache).logits
        torch.testing.assert_close(logits, model(**inputs).logits)
    assert found == ["model.layers.0.mlp.down_proj.weight"]


def halves(m, x):
    gate, up = (x @ m.both).chunk(2, -1)
    return (F.gelu(gate) * up) @ m.down


def written_out(m, x):
    h = x @ m.up
    return (0.5 * h * (1 + torch.erf(h / 2**0.5))) @ m.down


def interleaved(m, x):
    both = x @ m.both
    gate, up = both[..., ::2].clamp(max=7), both[..., 1::2]
    return ((up + 1) * (gate * torch.sigmoid(gate * 1.7))) @ m.down


def rms_norm(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


FFNS = {
    "relu in place": (lambda m, x: m.relu(x @ m.up) @ m.down, None, "up"),
    "squared relu": (lambda m, x: F.relu(x @ m.up).square() @ m.down, None, "up"),
    "dropout": (lambda m, x: F.dropout(F.gelu(x @ m.up), 0.5, False) @ m.down, None, "up"),
    "gelu written out": (written_out, None, "up"),
    "swiglu": (lambda m, x: (x @ m.up * F.silu(x @ m.gate)) @ m.down, "gate", "up"),
    "glu": (lambda m, x: ((x @ m.gate).sigmoid() * (x @ m.up)) @ m.down, "gate", "up"),
    "F.glu": (lambda m, x: F.glu(x @ m.both) @ m.down, "both", "both"),
    "halves": (halves, "both", "both"),
    "interleaved": (interleaved, "both", "both"),
    "adapter": (lambda m, x: F.relu(x @ m.up + x @ m.square @ m.gate) @ m.down, None, "up"),
    "inner norm": (lambda m, x: F.layer_norm(F.gelu(x @ m.up), (6,)) @ m.down, None, "up"),
    "norm first": (lambda m, x: F.relu(F.rms_norm(x @ m.up, (6,))) @ m.down, None, "up"),
    "norm written out": (
        lambda m, x: rms_norm(F.silu(x @ m.gate) * (x @ m.up)) @ m.down,
        "gate",
        "up",
    ),
}
OTHERS = {
    "no activation": lambda m, x: (x @ m.up * 2) @ m.down,
    "pooler": lambda m, x: torch.tanh(x @ m.up) @ m.down,
    "prediction head": lambda m, x: F.layer_norm(F.gelu(x @ m.square), (4,)) @ m.up,
    "head with its norm written out": lambda m, x: rms_norm(F.gelu(x @ m.square)) @ m.up,
    "low rank with a norm": lambda m, x: rms_norm(x @ m.up) @ m.down,
    "pooled": lambda m, x: F.gelu(x @ m.up).mean(1) @ m.down,
    "softmax": lambda m, x: (x @ m.up).softmax(-1) @ m.down,
    "no first layer": lambda m, x: F.relu(x) @ m.up,
    "residual": lambda m, x: (F.relu(x @ m.square) + x) @ m.up,
    "two inputs": lambda m, x: (F.silu(x @ m.gate) * (x.flip(0) @ m.up)) @ m.down,
}


def holder(function):
    model = Holder(function, gate=(4, 6), up=(4, 6), both=(4, 12), down=(6, 4), square=(4, 4))
    model.relu = nn.ReLU(inplace=True)
    return model


@pytest.mark.parametrize("capture", CAPTURES)
@pytest.mark.parametrize("name", FFNS)
def test_ffns_are_found_by_structure(name, capture):
    function, gate, up = FFNS[name]
    (ffn,) = find_ffns(CAPTURES[capture](holder(function), torch.randn(2, 3, 4)))
    assert ffn.gated == (gate is not None) and ffn.input.op == "placeholder"
    if capture != "make_fx":
        assert (ffn.gate and ffn.gate.name, ffn.up.name, ffn.down.name) == (gate, up, "down")


@pytest.mark.parametrize("capture", CAPTURES)
@pytest.mark.parametrize("name", OTHERS)
def test_other_structures_are_not_ffns(name, capture):
    program = CAPTURES[capture](holder(OTHERS[name]), torch.randn(2, 3, 4))
    assert find_linears(program) and find_ffns(program) == []
