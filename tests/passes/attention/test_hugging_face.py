import copy
import functools
import itertools

import pytest
import torch

import fxlathe
from fxlathe.passes import fuse_attention
from fxlathe.passes.effects import name_of
from support.attention import Fusing, assert_all_fused, fused_nodes

transformers = pytest.importorskip("transformers")

LAYER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
}
DECODER = LAYER | {"vocab_size": 50, "num_key_value_heads": 2, "initializer_range": 0.3}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
WHISPER = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 32))
} | {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 10, "decoder_start_token_id": 1}
CONFIGS = {
    "llama": DECODER,
    "qwen2": DECODER,
    "gemma2": DECODER
    | {"head_dim": 8, "attn_logit_softcapping": 0.5, "sliding_window": 4, "num_hidden_layers": 2},
    "mistral": DECODER | {"sliding_window": 4},
    "gpt2": {"vocab_size": 50, "n_embd": 32, "n_layer": 1, "n_head": 4, "initializer_range": 0.3},
    "bert": LAYER | {"vocab_size": 50, "initializer_range": 0.3},
    "vit": LAYER | {"image_size": 12, "patch_size": 4, "initializer_range": 0.3},
    "t5": {"vocab_size": 50, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4},
    "whisper": WHISPER | {"vocab_size": 50, "init_std": 0.3},
}
ATTENTIONS = {
    "qwen2": 1,
    "gemma2": 2,
    "gpt2": 1,
    "bert": 1,
    "vit": 1,
    "t5": 3,
    "whisper": 3,
}


def build(name, implementation, auto=transformers.AutoModel):
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name], **TOKENS)
    return auto.from_config(config, attn_implementation=implementation).eval().requires_grad_(False)


def padded(side):
    real = torch.arange(7) >= torch.tensor([[0], [3]])
    mask = real if side == "left" else real.flip(1)
    return {"input_ids": torch.randint(2, 50, (2, 7)), "attention_mask": mask.long()}


def in_float64(model, given):
    floats = {name: x.double() for name, x in given.items() if x.is_floating_point()}
    return copy.deepcopy(model).double(), given | floats


def assert_close(actual, expected):
    """A whole model in f32 also rounds outside attention."""
    torch.testing.assert_close(actual.double(), expected.double(), atol=1e-4, rtol=1e-4)


# The zoo's tests cover the others with SDPA, which is their default.
@pytest.mark.parametrize(
    ("name", "implementation"),
    [*((name, "eager") for name in ATTENTIONS), ("qwen2", "sdpa"), ("gpt2", "sdpa")],
)
def test_every_attention_is_fused(name, implementation):
    given = {
        "vit": {"pixel_values": torch.randn(2, 3, 12, 12)},
        "whisper": {"input_features": torch.randn(2, 8, 20)},
    }.get(name, padded("right"))
    if name in ("t5", "whisper"):
        given["decoder_input_ids"] = torch.randint(2, 50, (2, 5))
    model = build(name, implementation)
    gm = fuse_attention(fxlathe.trace(model, **given))
    actual = gm(**given)
    assert_all_fused(gm, ATTENTIONS[name])
    kv_heads = {node.args[1].meta["val"].shape[1] for node in fused_nodes(gm)}
    assert kv_heads == {CONFIGS[name].get("num_key_value_heads", 4)}
    exact, given = in_float64(model, given)
    assert_close(actual.last_hidden_state, exact(**given).last_hidden_state)


def check_generation(model, given, prefill=False, **options):
    """Generates with fused attention and in float64. Returns the graphs that were compiled."""
    options |= {"max_new_tokens": 8, "do_sample": False, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    exact, exact_given = in_float64(model, given)
    # The eager softmax is in f32, where float64's lowest number is -inf and padded rows are NaN.
    exact.set_attn_implementation("sdpa")
    expected = exact.generate(**exact_given, **options)
    backend, eager = Fusing(), model.forward
    compiled = torch.compile(eager, backend=backend, fullgraph=True)
    forwards = itertools.chain([compiled if prefill else eager], itertools.repeat(compiled))
    model.forward = functools.wraps(eager)(lambda **inputs: next(forwards)(**inputs))
    actual = model.generate(**given, **options)
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))
    assert backend.graphs
    for gm in backend.graphs:
        assert_all_fused(gm, 2 if model.config.is_encoder_decoder else 1)
    return backend.graphs


def causal(name, implementation):
    return build(name, implementation, transformers.AutoModelForCausalLM)


def test_a_cache_that_grows_and_is_reordered_needs_no_graph_per_length():
    graphs = check_generation(causal("llama", "eager"), padded("left"), prefill=True, num_beams=3)
    # Prefill, the first step, and one for every later length.
    assert len(graphs) == 3


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating_past_a_sliding_window(cache):
    check_generation(causal("mistral", "sdpa"), padded("left"), cache_implementation=cache)


def test_encoder_decoder_generation():
    model = build("t5", "eager", transformers.AutoModelForSeq2SeqLM)
    check_generation(model, padded("right"), decoder_start_token_id=1)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_a_static_cache_is_read_in_place_and_unused_slots_may_hold_nan(implementation):
    model, ids = causal("llama", implementation), torch.randint(2, 50, (2, 16))
    cache = transformers.StaticCache(model.config, max_cache_len=100)
    cache.early_initialization(2, 2, 8, torch.float32, "cpu")
    for layer in cache.layers:
        layer.keys.fill_(torch.nan)
        layer.values.fill_(torch.nan)
    compiled = torch.compile(model, backend=(backend := Fusing()), fullgraph=True)
    logits = [compiled(chunk, past_key_values=cache).logits for chunk in ids.chunk(2, 1)]
    (step,) = fused_nodes(backend.graphs[-1])
    assert [name_of(x) for x in step.args[1:3]] == ["index_copy_", "index_copy_"]
    assert_close(torch.cat(logits, 1), model.double()(ids).logits)
