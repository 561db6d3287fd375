"""`fxlathe.compile` captures what `Module.compile` silently skips."""

import io
import itertools
import subprocess
import sys

import pytest
import torch
from torch import nn

import fxlathe
from support.backend import Broken, Mlp, compressed, error, stored, tiny_llama
from support.checkpoints import tiny_hf

pytestmark = [
    pytest.mark.filterwarnings("error:fxlathe"),
    pytest.mark.filterwarnings("ignore:.*calibration"),
]

MODELS = {
    "linear": (lambda: nn.Linear(32, 8), 1),
    "sequential": (lambda: nn.Sequential(nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, 4)), 2),
    "break_in_a_loop": (lambda: nn.Sequential(nn.Linear(32, 32), Broken(), nn.Linear(32, 4)), 4),
}


@pytest.mark.parametrize("name", MODELS)
def test_torchs_own_modules(spy, name):
    make, linears = MODELS[name]
    model, x = make(), torch.randn(3, 32)
    keys = list(model.state_dict())
    assert fxlathe.compile(model, weights="int8") is model
    assert torch.equal(spy.call(model, x, linears=linears), compressed(model)(x))
    assert list(model.state_dict()) == keys


def test_the_tenth_hugging_face_model(spy):
    ids = torch.randint(96, (1, 3))
    for index in range(10):
        model = tiny_llama(num_hidden_layers=0, vocab_size=96 + index)
        spy.call(fxlathe.compile(model, weights="int8"), ids, use_cache=False, linears=1)


def test_the_tenth_set_of_options(spy):
    model, x = Broken(), torch.randn(3, 32)
    for weights, hadamard in itertools.product(
        ["bf16", "sfp", "int8", "int5", "int4"], ["auto", None]
    ):
        fxlathe.compile(model, weights=weights, hadamard=hadamard)
        expected = compressed(model, weights=weights, hadamard=hadamard)(x)
        assert torch.equal(spy.call(model, x, linears=2), expected)
        assert len(stored(model)) == 2


def test_generate_runs_the_encoder_compiled(spy):
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2, "vocab_size": 40}
    config = transformers.T5Config(**sizes, num_layers=1, decoder_start_token_id=0)
    model = fxlathe.compile(transformers.T5ForConditionalGeneration(config).eval(), weights="int8")
    spy.call(model.generate, torch.randint(40, (1, 5)), max_new_tokens=1, linears=6 + 11)


@pytest.mark.parametrize(("kind", "linears"), [("llama", 7 + 4 + 1), ("t5", 6 + 11 + 12)])
def test_generate_through_a_wrapper_runs_compiled(spy, kind, linears):
    peft = pytest.importorskip("peft")
    auto, task = ("Seq2SeqLM", "SEQ_2_SEQ_LM") if kind == "t5" else ("CausalLM", "CAUSAL_LM")
    layers = {"num_decoder_layers": 1} if kind == "t5" else {}
    base = tiny_hf(kind, f"AutoModelFor{auto}", num_hidden_layers=1, **layers)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type=task, init_lora_weights=False))
    settings = {"input_ids": torch.randint(2, 64, (1, 5)), "max_new_tokens": 1}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.eval().generate(**settings).logits[0]
    fxlathe.compile(model, weights="bf16")
    assert error(spy.call(model.generate, **settings, linears=linears).logits[0], expected) < 0.01


def test_a_compiled_model_can_be_saved_and_nested(spy):
    inner, x = fxlathe.compile(Mlp(), weights="int8"), torch.randn(3, 32)
    torch.save(inner, file := io.BytesIO())
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=False)(x), inner.forward(x))
    outer = fxlathe.compile(nn.Sequential(inner, nn.Linear(32, 4)), weights="int8")
    assert torch.equal(spy.call(outer, x, linears=3), compressed(outer)(x))


def test_weights_that_dynamo_never_sees_get_a_warning(spy):
    class Hidden(Mlp):
        @torch.compiler.disable
        def forward(self, x):
            return super().forward(x)

    model = fxlathe.compile(Hidden(), weights="int8")
    with pytest.warns(UserWarning, match="left most of this model's weights uncompressed"):
        model(torch.randn(3, 32))
    model(torch.randn(3, 32))


def test_a_function_is_refused():
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module.*torch\.compile\(function"):
        fxlathe.compile(torch.sin)


def test_the_backend_is_found_without_an_import(tmp_path):
    program = """
import sys, torch
model = torch.nn.Linear(32, 8).requires_grad_(False)
x = torch.randn(3, 32)
assert "fxlathe" not in sys.modules
y = torch.compile(model, backend="fxlathe", options={"weights": "int8"})(x)
assert 0 < (y - model(x)).abs().max() < 0.05
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
