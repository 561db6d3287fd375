"""`fxlathe.compile` captures what `Module.compile` silently skips."""

import io
import types

import pytest
import torch
from torch import nn

import fxlathe
from fxlathe.backends.dynamo import capture
from support.backend import Broken, Mlp, compressed, stored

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


def test_no_limit_on_recompiles_is_shared_with_other_models_or_options(spy, monkeypatch):
    """Instances of a class share its `forward`, as all Hugging Face models share a decorator."""
    monkeypatch.setattr(capture, "_RECOMPILE_LIMIT", 1)
    x = torch.randn(3, 32)
    with torch._dynamo.config.patch(recompile_limit=1):
        for model in (Broken(hidden=64), Broken(hidden=96)):
            for options in ({"weights": "bf16"}, {"weights": "int4", "hadamard": None}):
                expected = compressed(model, **options)(x)
                fxlathe.compile(model, **options)
                assert torch.equal(spy.call(model, x, linears=2), expected)
                assert len(stored(model)) == 2


def test_a_model_has_more_recompiles_than_dynamo_allows(spy):
    model = fxlathe.compile(nn.Linear(32, 8), weights="int8")
    with torch._dynamo.config.patch(recompile_limit=1):
        for x in (torch.randn(32), torch.randn(3, 32)):
            spy.call(model, x, linears=1)


class Translator(nn.Module):
    """As in transformers, `generate` runs the encoder itself, and then calls the model."""

    config = types.SimpleNamespace(is_encoder_decoder=True)

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Mlp(), Mlp()

    def get_encoder(self):
        return self.encoder

    def forward(self, encoded):
        return self.decoder(encoded)

    def generate(self, x):
        return self(self.get_encoder()(x))


class Wrapper(nn.Module):
    """As PEFT's, it hands `generate` on."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def generate(self, x):
        return self.inner.generate(x)


def test_generate_runs_the_model_inside_a_wrapper_and_its_encoder_compiled(spy):
    model, x = Wrapper(Translator()), torch.randn(3, 32)
    expected = compressed(model).generate(x)
    fxlathe.compile(model, weights="int8")
    assert torch.equal(spy.call(model.generate, x, linears=4), expected)
    assert spy.runs == 2  # Not a graph for each layer.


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
