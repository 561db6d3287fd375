"""What was done to a model's modules comes back with it, or is refused by name."""

import copy
import json

import accelerate
import pytest
import torch
import transformers
from torch import nn

import fxlathe
from support.checkpoints import tiny_hf
from support.faults import one_line_error
from support.zoo.architectures import randomised

TOKENS = torch.tensor([[5, 9, 31, 2, 17]])


@pytest.fixture(scope="module")
def original():
    return fxlathe.compress(randomised(tiny_hf("llama")))


@pytest.fixture
def llama(original):
    return copy.deepcopy(original)


def version(folder):
    return json.loads((folder / "fxlathe.json").read_text())["version"]


def drop_a_layer(model):
    del model.model.layers[0]
    model.config.num_hidden_layers = 1


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m.model.norm, "variance_epsilon", 0.5),
        lambda m: setattr(m.model.norm, "variance_epsilon", torch.tensor(0.5)),
        lambda m: setattr(m.model.layers[1].self_attn, "scaling", 3.0),
        lambda m: m.model.rotary_emb.inv_freq.mul_(3),
        drop_a_layer,
    ],
)
def test_a_changed_setting_comes_back(tmp_path, llama, original, change):
    change(llama)
    fxlathe.save(llama, tmp_path)
    ours, changed, stock = (
        model(TOKENS, use_cache=False).logits for model in (fxlathe.load(tmp_path), llama, original)
    )
    assert torch.equal(ours, changed)
    assert not torch.equal(ours, stock)


def test_only_a_changed_model_is_closed_to_older_readers(tmp_path, llama):
    llama(TOKENS, output_hidden_states=True)  # Adds transformers' own hooks.
    llama.config.rms_norm_eps = 0.5  # Too late for the norms, which keep theirs.
    fxlathe.save(llama, tmp_path)
    assert version(tmp_path) == 2
    assert torch.equal(fxlathe.load(tmp_path)(TOKENS).logits, llama(TOKENS).logits)
    llama.config.rms_norm_eps = 1e-6
    accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare_model(llama)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    llama.forward = torch.compile(llama.forward, backend="eager")
    fxlathe.save(llama, tmp_path)
    assert version(tmp_path) == 1


def test_a_module_that_was_left_out_stays_out(tmp_path):
    model = transformers.BertModel(tiny_hf("bert", "AutoModel").config, add_pooling_layer=False)
    fxlathe.save(fxlathe.compress(model), tmp_path)
    assert fxlathe.load(tmp_path).pooler is None


def own_attention(model):
    transformers.AttentionInterface.register("unsaved", lambda *_, **__: None)
    model.config._attn_implementation = "unsaved"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m.model.layers[1].mlp, "act_fn", nn.ReLU()), r"1.mlp.act_fn is .*ReLU"),
        (lambda m: setattr(m.model.layers[0], "mlp", nn.Identity()), "0.mlp is .*Identity"),
        (lambda m: m.model.layers.pop(1), "layers.1 is absent"),
        (lambda m: setattr(m, "lm_head", nn.Linear(32, 3, bias=False)), r"lm_head.weight is \(3,"),
        (lambda m: m.model.norm.register_forward_hook(lambda *a: 2 * a[2]), "norm has the.* hook"),
        (lambda m: m.register_forward_pre_hook(lambda *_: None), "the model has the.* hook"),
        (lambda m: setattr(m.model.norm, "forward", lambda x: x), "norm.forward is"),
        (own_attention, "its attention is 'unsaved'"),
    ],
)
def test_changed_code_is_refused(tmp_path, llama, change, message):
    change(llama)
    with one_line_error(message):
        fxlathe.save(llama, tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_a_wrapped_model_may_have_any_code_that_its_skeleton_has(tmp_path, llama):
    with torch.device("meta"):
        skeleton = tiny_hf("llama")
    llama.model.layers[1].mlp.act_fn = nn.ReLU()
    fxlathe.save(nn.Sequential(llama), tmp_path)
    with one_line_error("does not fit.*1.mlp.act_fn is .*ReLU"):
        fxlathe.load(tmp_path, nn.Sequential(skeleton))
    skeleton.model.layers[1].mlp.act_fn = nn.ReLU()
    loaded = fxlathe.load(tmp_path, nn.Sequential(skeleton))
    assert torch.equal(loaded(TOKENS).logits, llama(TOKENS).logits)


def test_a_model_of_ones_own(tmp_path):
    def make():
        return nn.Sequential(nn.TransformerEncoderLayer(32, 2, 32), nn.GELU()).eval()

    model, x = fxlathe.compress(make()), torch.randn(3, 32)
    model[0].norm1.eps, model[1].approximate = 0.5, "tanh"
    fxlathe.save(model, tmp_path)
    with pytest.warns(UserWarning, match="takes 2 of its settings .*0.norm1.eps = 0.5"):
        assert torch.equal(fxlathe.load(tmp_path, make())(x), model(x))
    longer, other = make().append(nn.Tanh()), make()
    other[0].activation = torch.sin
    for skeleton, message in ((longer, "2 is absent"), (other, "0.activation is .*relu")):
        with one_line_error(message):
            fxlathe.load(tmp_path, skeleton)
    model[1].register_forward_hook(lambda *a: 2 * a[2])
    fxlathe.save(model, tmp_path)
    with one_line_error("1 has the forward hook"):
        fxlathe.load(tmp_path, make())


class GrowingTable(nn.Module):
    def __init__(self, kept_as):
        super().__init__()
        self.length, self.kept_as, self.pair = 0, kept_as, None

    def forward(self, x):
        if len(x) > self.length:
            self.length, table = len(x), torch.arange(len(x))[:, None]
            setattr(self, self.kept_as, (table, table) if self.kept_as == "pair" else table[None])
        return x + getattr(self, self.kept_as)[0]


@pytest.mark.parametrize("kept_as", ["pair", "new_attribute"])
def test_a_cache_that_is_not_restored_leaves_its_length_behind(tmp_path, kept_as):
    def make():
        return nn.Sequential(nn.Linear(32, 32), GrowingTable(kept_as))

    model, x = fxlathe.compress(make()), torch.randn(3, 32)
    expected = model(x)
    fxlathe.save(model, tmp_path)
    with pytest.warns(UserWarning, match="does not take 1 of its settings .*1.length = 3"):
        assert torch.equal(fxlathe.load(tmp_path, make())(x), expected)


@pytest.mark.filterwarnings("ignore:the model takes")
def test_a_skeleton_may_have_a_lazy_module(tmp_path):
    def make():
        return nn.Sequential(nn.Linear(32, 32), nn.LazyBatchNorm1d())

    model, x = make(), torch.randn(3, 32)
    model(x)
    fxlathe.save(fxlathe.compress(model.eval()), tmp_path)
    assert torch.equal(fxlathe.load(tmp_path, make())(x), model(x))


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_a_skeleton_with_another_config_gets_its_own_tables(tmp_path, device):
    dense = randomised(tiny_hf("llama"))
    dense.generation_config.eos_token_id = [7, 9]
    fxlathe.save(fxlathe.compress(copy.deepcopy(dense), weights="bf16"), tmp_path / "plain")
    yarn = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 10.0}
    with torch.device(device):
        skeleton = tiny_hf("llama", rope_parameters=dict(yarn))
    fxlathe.save(fxlathe.load(tmp_path / "plain", skeleton), tmp_path / "yarn")
    expected = tiny_hf("llama", rope_parameters=yarn)
    expected.load_state_dict(dense.state_dict())
    loaded = fxlathe.load(tmp_path / "yarn")
    torch.testing.assert_close(loaded(TOKENS).logits, expected(TOKENS).logits, rtol=0, atol=1e-4)
    assert loaded.generation_config.eos_token_id == [7, 9]
