"""With no data, compression finds a model's outlier channels, and leaves no trace of the search."""

import copy
import gc
import threading
import weakref

import pytest
import torch
import transformers
from torch import nn

import fxlathe
from fxlathe.compression.modules import packed_weights
from fxlathe.compression.profiles import measure_profiles
from support.backend import compressed, error, stored, tiny_llama

pytestmark = pytest.mark.filterwarnings("ignore:int4 without calibration")


class Spiky(nn.Module):
    """Every token has a few huge channels, which the weights mostly ignore."""

    def __init__(self, transposed=False):
        super().__init__()
        self.embed = nn.Embedding(500, 128)
        self.left = transformers.Conv1D(64, 128) if transposed else nn.Linear(128, 64, bias=False)
        self.right = nn.Linear(128, 64, bias=False)
        with torch.no_grad():
            self.embed.weight[:, [5, 70]] *= 200
            self.right.weight[:, [5, 70]] /= 200
            self.left.weight.copy_(self.right.weight.T if transposed else self.right.weight)
        self.calls = []

    def forward(self, ids):
        x = self.embed(ids)
        return self.left(x) + self.right(x)


class Blind(nn.Module):
    """The same model behind a call that no one can guess."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, ids, other):
        return self.inner(ids)


HALVES = {
    "in_target_split_size": 64,
    "in_max_splits": 2,
    "out_target_split_size": 32,
    "out_max_splits": 2,
}
IDS = torch.arange(40)[None]
SETTINGS = {"weights": "int4", "overrides": {"*embed.weight": None}}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("extra", [None, {}, {"split": HALVES}])
def test_outliers_cost_far_less_on_every_route(spy, transposed, extra):
    dense = Spiky(transposed)
    blind = error(compressed(Blind(dense), **SETTINGS)(IDS, None), dense(IDS))
    if extra is None:
        actual = compressed(dense, **SETTINGS)(IDS)
    else:
        model = fxlathe.compile(copy.deepcopy(dense), **SETTINGS, **extra)
        actual = spy.call(model, IDS, linears=8 if extra else 2)
    assert error(actual, dense(IDS)) < blind / 3


def bytes_from_compress(dense, **options):
    return {bytes(w.data.numpy()) for w in packed_weights(compressed(dense, **options)).values()}


def test_the_backend_packs_the_same_bytes_whatever_it_is_called_with(spy):
    dense = Spiky()
    first, second = copy.deepcopy(dense), copy.deepcopy(dense)
    fxlathe.compile(first, **SETTINGS)(IDS)
    second.compile(backend="fxlathe", options=SETTINGS)
    with torch.inference_mode(), torch.autocast("cpu"):
        second(torch.zeros(2, 3, dtype=torch.long))
    expected = bytes_from_compress(dense, **SETTINGS)
    for model in (first, second):
        assert {bytes(data.numpy()) for data in stored(model)} == expected


def test_generate_packs_the_same_bytes(spy):
    model = tiny_llama()
    expected = bytes_from_compress(model, weights="int4")
    fxlathe.generate(fxlathe.compile(model, weights="int4"), IDS[:, :3], 1)
    assert {bytes(data.numpy()) for data in stored(model)} == expected


def test_after_a_write_the_model_is_as_if_compiled_afresh(spy):
    model = fxlathe.compile(Spiky(), **SETTINGS)
    model(IDS)
    model.embed.weight.data = model.embed.weight.data.roll(1, 1)
    model.right.weight.data.neg_()
    assert torch.equal(spy.call(model, IDS, linears=2), compressed(model, **SETTINGS)(IDS))
    assert len(stored(model)) == 2


def test_training_an_adapter_packs_only_the_adapter_again(spy):
    model = Spiky().requires_grad_(False)
    model.right.requires_grad_()
    fxlathe.compile(model, **SETTINGS)(IDS)
    packings = spy.kernels["round_groups"]
    model.right.weight.mul_(2)
    spy.call(model, IDS, linears=2)
    assert spy.kernels["round_groups"] == packings + 1


def test_layers_with_one_input_share_their_factors():
    model = tiny_llama()
    profiles, attention = measure_profiles(model), model.model.layers[0].self_attn
    q, k, o = (profiles[id(getattr(attention, f"{x}_proj").weight)].values for x in "qko")
    assert torch.equal(q, k)
    assert not torch.equal(q, o)


def test_the_search_leaves_no_trace():
    class Stateful(Spiky):
        def forward(self, ids):
            self.calls.append(torch.rand(()))
            self.steps += 1
            self.gain.data *= 2
            return super().forward(ids)

    model, seen = Stateful().train(), []
    model.register_buffer("steps", torch.zeros((), dtype=torch.long))
    model.gain = nn.Parameter(torch.ones(()))
    model.left.register_forward_hook(lambda *_: seen.append("hook"))
    model.right.forward = lambda x: seen.append("forward")
    state = torch.get_rng_state()
    with nn.modules.module.register_module_forward_pre_hook(lambda *_: seen.append("global")):
        assert len(measure_profiles(model)) == 2
    assert (seen, model.calls, model.steps, model.gain, model.training) == ([], [], 0, 1, True)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_model_may_hold_the_handle_of_a_hook():
    model = Spiky()
    model.handle = model.embed.register_forward_hook(lambda *_: None)
    assert len(measure_profiles(model)) == 2


def test_compress_frees_the_dense_weights_at_once():
    model = Spiky()
    dense = weakref.ref(model.right.weight.untyped_storage())
    gc.disable()
    try:
        fxlathe.compress(model, **SETTINGS)
        assert dense() is None
    finally:
        gc.enable()


def test_a_language_model_is_found_inside_a_module_that_takes_other_inputs():
    model = Blind(tiny_llama())
    assert len(measure_profiles(model)) == 8


def test_a_model_that_takes_floats_is_not_given_tokens():
    class Conditioned(Spiky):
        def forward(self, x):
            return self.right(x.repeat(1, 2)) + self.embed.weight[0, :64]

    assert not measure_profiles(Conditioned())


def test_a_language_model_that_cannot_be_run_is_not_passed_over_in_silence():
    model = tiny_llama()
    model.lock = threading.Lock()
    with pytest.warns(UserWarning, match="did not run on made-up tokens .*lock"):
        assert not measure_profiles(model)


def test_a_model_is_copied_as_it_asks_to_be():
    class Locked(Spiky):
        def __getstate__(self):
            return super().__getstate__() | {"lock": None}

    model = Locked()
    model.lock, model.last = threading.Lock(), transformers.utils.ModelOutput(x=torch.ones(1))
    assert len(measure_profiles(model)) == 2


def test_a_model_with_few_positions_gets_shorter_texts():
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, n_positions=20, vocab_size=99)
    assert len(measure_profiles(transformers.GPT2Model(config))) == 4


def test_a_decoder_of_speech_is_not_run_without_any():
    sizes = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1}
    assert not measure_profiles(transformers.WhisperModel(transformers.WhisperConfig(**sizes)))


def test_each_expert_gets_the_profile_of_its_own_inputs():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.stack = nn.Embedding(500, 32), nn.Parameter(torch.randn(3, 32, 8))

        def forward(self, ids):
            x = self.embed(ids)
            return [x.index_fill(-1, torch.tensor(at), 100) @ self.stack[at] for at in (0, 1)]

    model = Experts()
    factors = measure_profiles(model)[id(model.stack)].values[..., 0]
    assert factors[:2].argmin(1).tolist() == [0, 1]
    assert (factors[2] == 1).all()
