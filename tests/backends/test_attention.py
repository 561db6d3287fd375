import gc
import weakref

import pytest
import torch
from torch import nn

import fxlathe
from support.backend import compressed, stored, tiny_llama


class Attends(nn.Module):
    def __init__(self, results):
        super().__init__()
        self.layer, self.results = fxlathe.nn.MultiHeadAttention(16, 2), results

    def forward(self, x):
        return self.layer(x)[: self.results]


@pytest.mark.parametrize(
    ("results", "training", "reason"),
    [(1, False, None), (2, False, "weights are used elsewhere"), (1, True, "dropout is active")],
)
def test_explain_says_why_an_attention_is_not_fused(results, training, reason):
    report = fxlathe.explain(Attends(results).train(training), torch.randn(2, 5, 16))
    (layer,) = (layer for layer in report.to_dict()["layers"] if layer["kind"] == "attention")
    assert layer["kernel"] == ("torch" if reason else "attention")
    assert reason is None or reason in str(report)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_a_step_on_a_static_cache_copies_none_of_it(spy, implementation):
    transformers = pytest.importorskip("transformers")
    model, ids = tiny_llama(attn_implementation=implementation), torch.randint(96, (1, 5))
    expected = model(ids).logits[:, -1:]
    cache = transformers.StaticCache(model.config, max_cache_len=8192)
    model(ids[:, :3], past_key_values=cache)
    fxlathe.compile(model)
    model(ids[:, 3:4], past_key_values=cache)
    with torch.profiler.profile(profile_memory=True) as profile:
        actual = spy.call(model, ids[:, 4:], past_key_values=cache).logits
    torch.testing.assert_close(actual, expected)
    assert spy.kernels["attention"] == 2
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest < cache.layers[0].keys.nbytes / 4


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scaling, self.dropout = 0.25, 0.0

    def forward(self, x):
        weights = (x @ x.mT * self.scaling).softmax(-1)
        return nn.functional.dropout(weights, self.dropout, self.training) @ x


def test_a_model_whose_floats_are_dynamic_too(spy):
    model = Scaled().eval()
    compiled = torch.compile(model, backend="fxlathe", dynamic=True)
    for length in (5, 9):
        x = torch.randn(2, 3, length, 16)
        torch.testing.assert_close(spy.call(compiled, x), model(x))
    assert (len(spy.graphs), spy.kernels["attention"]) == (1, 2)


def test_prompts_of_many_lengths_share_a_few_graphs(spy):
    model = tiny_llama()
    reference = compressed(model, weights="bf16")
    reference.generation_config.disable_compile = True
    fxlathe.compile(model, weights="bf16")
    for length in (2, 3, 4, 8, 13, 21):
        ids, settings = (
            torch.randint(3, 96, (1, length)),
            {"max_new_tokens": 3, "eos_token_id": None},
        )
        settings |= {"output_logits": True, "return_dict_in_generate": True}
        actual = spy.call(model.generate, ids, linears=3 * 8, **settings)
        torch.testing.assert_close(actual.logits, reference.generate(ids, **settings).logits)
    assert len(spy.graphs) <= 4  # Prefill and decode, each for its first size and for any size.
    assert len(spy.graphs) >= 3 and len(stored(model)) == 8
    held = [weakref.ref(tensor) for tensor in (*stored(model), *model.parameters())]
    del model
    gc.collect()
    assert [reference() for reference in held] == [None] * len(held)
