import operator

import pytest
import torch

import fxlathe
from fxlathe.backends.plan.segment import Segment
from fxlathe.compression.modules import packed_weights
from fxlathe.generation import calls
from fxlathe.generation.planning import engine_of
from support.causal import causal
from support.zoo.architectures import ZOO

IDS = torch.tensor([[5, 9, 3, 7, 11], [4, 8, 15, 16, 23]])
ROUTING = {"num_local_experts": 4, "num_experts_per_tok": 2, "experts_implementation": "eager"}


def calls_of_a_step(model):
    expected = model.generate(IDS, max_new_tokens=6)
    assert torch.equal(fxlathe.generate(model, IDS, 6, kv_dtype="f32"), expected)
    step = engine_of(model, "f32").runner.plan.program.calls
    return [function for function, *_ in step if function is not operator.getitem]


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_a_mixture_decodes_as_one_native_call_even_if_it_loops(kind):
    model = fxlathe.compress(causal(kind, **ROUTING), weights="bf16")
    [plan] = calls_of_a_step(model)
    assert isinstance(plan, Segment)
    assert [kernel for kernel, *_ in plan.data["steps"]].count("experts") == 2
    assert model.model.layers[0].mlp.experts.config is model.config


def test_a_loop_that_the_grouped_code_would_not_follow_is_traced_as_it_is():
    model = causal("mixtral", **ROUTING)
    model.model.layers[0].mlp.experts._apply_gate = lambda both: both.chunk(2, -1)[0]
    assert torch.ops.aten.where.default in calls_of_a_step(model)


def test_explain_and_compress_find_the_same_layers_in_a_loop():
    model, inputs = ZOO["granitemoe"].build()
    report = fxlathe.explain(model, options={"weights": "int8"}, **inputs)
    assert not report.graph_breaks and report.flop_share == 1
    assert all(
        module.config is model.config for module in model.modules() if "config" in vars(module)
    )
    packed = packed_weights(fxlathe.compress(model)).keys() - {"model.embed_tokens.weight"}
    assert packed <= {layer.name for layer in report.layers if layer.on_kernels}


def test_the_plan_of_a_dense_mixture_can_be_stored():
    model = causal("mixtral", **ROUTING)
    grouped = torch.ops.transformers.grouped_mm_fallback.default
    assert grouped in calls_of_a_step(model)
    stored = calls.decode(calls.encode(engine_of(model, "f32").runner.plan.program))
    assert grouped in (function for function, *_ in stored.calls)
