import copy

import pytest
import torch
import torch.nn.functional as F
from transformers import BatchEncoding

import fxlathe
from fxlathe.compression.calibration import calibrate
from fxlathe.compression.calibration.arithmetic import QuickAttention
from fxlathe.compression.discover import find_weights
from fxlathe.compression.modules import packed_weights
from fxlathe.generation import own_text
from support.checkpoints import tiny_hf
from support.zoo.architectures import ZOO

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(without calibration|says little)", "error:cannot differentiate"
)

MODELS = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": {"n_positions": 32},
    "gemma2": {"num_hidden_layers": 1},
    "mixtral": {"num_local_experts": 3, "num_hidden_layers": 1},
    "t5": {"auto": "AutoModelForSeq2SeqLM", "num_hidden_layers": 1, "num_decoder_layers": 1},
    "bert": {"auto": "AutoModel"},
}


def batch(kind, rows=12):
    ids = torch.randint(1, 64, (rows, 24))
    mask = torch.arange(24) < torch.randint(12, 25, (rows, 1))
    extra = {"decoder_input_ids": ids[:, :9]} if kind == "t5" else {}
    return BatchEncoding({"input_ids": ids, "attention_mask": mask.long(), **extra})


@pytest.mark.parametrize("kind", MODELS)
def test_every_matrix_is_packed_with_and_without_calibration(kind):
    dense, held_out = tiny_hf(kind, **MODELS[kind]), batch(kind)
    plain = fxlathe.compress(copy.deepcopy(dense), example_inputs=held_out, weights="int6")
    tuned = fxlathe.compress(copy.deepcopy(dense), [batch(kind, 40)], weights="int6")
    errors = []
    for model in (plain, tuned):
        assert not [name for name, parameter in model.named_parameters() if parameter.dim() > 1]
        errors.append(fxlathe.compare(dense, model, [held_out]).error)
    # Random weights on random tokens leave calibration little to gain.
    assert 0 < errors[1] < 1.1 * errors[0] and errors[0] < 0.06


def test_a_compressed_model_generates():
    dense, prompt = tiny_hf("llama", tie_word_embeddings=True), torch.tensor([[5, 9, 21]])
    model = fxlathe.compress(copy.deepcopy(dense))
    model.tie_weights()
    options = {"max_new_tokens": 4, "do_sample": False, "disable_compile": True}
    assert torch.equal(model.generate(prompt, **options), dense.generate(prompt, **options))


def test_save_pretrained_of_a_part_says_what_to_use(tmp_path):
    model = copy.deepcopy(fxlathe.compress(tiny_hf("llama")))
    with pytest.raises(TypeError, match=r"fxlathe\.save"):
        model.model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_sampled_text_follows_the_models_distribution(kind):
    model = tiny_hf(kind, max_position_embeddings=64, initializer_range=0.4)
    passages = own_text.sample_text(model, find_weights(model), tokens=8192).view(-1, 16)
    with torch.no_grad():
        predicted = model(passages).logits[:, :-1].log_softmax(-1)
    entropy = -(predicted.exp() * predicted).sum(-1).mean()
    surprise = F.nll_loss(predicted.flatten(0, 1), passages[:, 1:].flatten())
    assert entropy < 3 and abs(surprise - entropy) < 0.12


def test_self_calibrates_alone_or_beside_other_batches(monkeypatch):
    monkeypatch.setattr(calibrate, "SAMPLED_TOKENS", 1024)
    dense = tiny_hf("mixtral", max_position_embeddings=64, **MODELS["mixtral"])
    held_out = batch("mixtral")
    plain = fxlathe.compress(copy.deepcopy(dense), example_inputs=held_out, weights="int4")
    for calibration in ("self", [batch("mixtral"), "self"]):
        model = fxlathe.compress(copy.deepcopy(dense), calibration, weights="int4")
        assert packed_weights(model).keys() == packed_weights(plain).keys()
        tuned, nearest = (fxlathe.compare(dense, m, [held_out]).error for m in (model, plain))
        assert tuned < nearest


@pytest.mark.parametrize("name", ["mpt", "granitemoe", "rwkv", "mamba2"])
def test_sampling_finds_the_cache_and_the_context_under_any_name(name, monkeypatch):
    monkeypatch.setattr(own_text, "_PASSAGE", 8)
    model, widths = ZOO[name].build()[0], set()
    model.register_forward_pre_hook(
        lambda _, args, kwargs: widths.add(kwargs["input_ids"].shape[1]), with_kwargs=True
    )
    text = own_text.sample_text(model, [], tokens=1)
    assert widths == {1} and text.shape == (1, 64 if name == "mamba2" else 48)


@pytest.mark.parametrize("item", [{"input_ids": [3, 4]}, torch.arange(9)], ids=["list", "1-D"])
def test_an_input_that_the_model_refuses_is_described(item):
    with pytest.raises(Exception, match=r"model\((input_ids=list|Tensor\[9\])\).*batch axis"):
        fxlathe.compress(tiny_hf("llama"), [item])


@pytest.mark.parametrize("kind", ["t5", "bert"])
def test_self_needs_a_causal_model(kind):
    with pytest.raises(ValueError, match="causal language model"):
        fxlathe.compress(tiny_hf(kind, **MODELS[kind]), "self")


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True}, {"scale": 0.3}, {"attn_mask": torch.ones(5, 7).tril(2).bool()}],
)
def test_quick_attention_is_torchs(options):
    q, k, v = torch.randn(2, 4, 5, 16), torch.randn(2, 2, 7, 16), torch.randn(2, 2, 7, 16)
    expected = F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)
    with QuickAttention():
        actual = F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)
    torch.testing.assert_close(actual, expected, check_stride=True)
