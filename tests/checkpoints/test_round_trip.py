import copy
import os
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import fxlathe
from fxlathe.checkpoints.loading import build
from fxlathe.checkpoints.manifest import read_manifest
from fxlathe.checkpoints.reading import Checkpoint
from fxlathe.checkpoints.state import attributes_of
from fxlathe.compression.modules import packed_weights
from fxlathe.formats.table import FORMATS
from fxlathe.kernels.torch_private import TorchDispatchMode
from support.checkpoints import (
    IDS,
    Net,
    compressed_net,
    contents,
    edit_manifest,
    skeleton,
    tiny_hf,
    word_tokenizer,
)
from support.vectors import same_bits

TOKENS = torch.tensor([[5, 9, 31, 2, 17]])


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return compressed_net()


def assert_same_tensors(model, original):
    ours, theirs = attributes_of(model), attributes_of(original)
    assert ours.keys() == theirs.keys()
    for name, place in theirs.items():
        assert ours[name].role == place.role, name
        assert place.tensor is None or same_bits(ours[name].tensor, place.tensor), name


@pytest.mark.parametrize("make", [skeleton, Net, compressed_net])
def test_every_tensor_and_tie_comes_back(tmp_path, net, make):
    assert {weight.layout.format for weight in packed_weights(net).values()} == set(FORMATS)
    fxlathe.save(net, tmp_path / "net")
    given = make()
    loaded = fxlathe.load(tmp_path / "net", given, verify=True)
    assert loaded is given
    assert_same_tensors(loaded, net)
    assert loaded.head.weight_packed is loaded.table.weight_packed
    assert loaded.layers["sfp"].bias is loaded.layers["bf16"].bias
    assert torch.equal(loaded(IDS), net(IDS))


def test_a_tensor_attribute_may_have_a_dot_in_its_name(tmp_path):
    saved, given = fxlathe.compress(nn.Linear(4, 4)), nn.Linear(4, 4)
    setattr(saved, "mean.input", torch.ones(4))
    setattr(given, "mean.input", torch.zeros(4))
    fxlathe.save(saved, tmp_path)
    assert getattr(fxlathe.load(tmp_path, given), "mean.input").all()


def test_saving_what_was_loaded_gives_the_same_files_even_in_place(tmp_path, net):
    fxlathe.save(net, tmp_path)
    before, loaded = contents(tmp_path), fxlathe.load(tmp_path, skeleton())
    fxlathe.save(torch.compile(loaded, backend="eager"), tmp_path)
    assert contents(tmp_path) == before
    assert torch.equal(loaded(IDS), net(IDS))


def test_a_loaded_model_copies_converts_and_takes_state_without_touching_the_file(tmp_path, net):
    fxlathe.save(net, tmp_path)
    before, loaded, other = contents(tmp_path), fxlathe.load(tmp_path, skeleton()), compressed_net()
    twin = copy.deepcopy(loaded)
    assert twin.head.weight_packed.untyped_storage().nbytes() == twin.head.weight_packed.nbytes
    loaded.load_state_dict(other.state_dict())
    assert torch.equal(loaded.head.weight_packed, other.head.weight_packed)
    assert torch.equal(twin(IDS), net(IDS))
    assert twin.to(torch.bfloat16)(IDS).dtype == torch.bfloat16
    assert contents(tmp_path) == before


def test_the_saved_types_replace_the_skeletons(tmp_path, net):
    half = copy.deepcopy(net).to(torch.bfloat16)
    fxlathe.save(half, tmp_path)
    assert same_bits(fxlathe.load(tmp_path, skeleton())(IDS), half(IDS))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings from /proc")
@pytest.mark.parametrize("mmap", [False, True])
def test_tensors_are_aligned_and_no_dense_weight_is_built(tmp_path, net, mmap):
    class Allocations(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            if isinstance(out, torch.Tensor) and out.is_floating_point() and not out.is_meta:
                self.largest = max(self.largest, out.numel())
            return out

    fxlathe.save(net, tmp_path)
    empty = skeleton()
    with Allocations() as seen:
        loaded = fxlathe.load(tmp_path, empty, mmap=mmap)
    assert seen.largest == 40
    lines = Path("/proc/self/maps").read_text().splitlines()
    mapped = [line.split()[0].split("-") for line in lines if str(tmp_path) in line]
    for name, place in attributes_of(loaded).items():
        if place.tensor is not None:
            address = place.tensor.data_ptr()
            assert address % 64 == 0, name
            assert any(int(low, 16) <= address < int(high, 16) for low, high in mapped) == mmap


def test_a_read_only_folder_loads(tmp_path, net, monkeypatch):
    fxlathe.save(net, tmp_path)
    fxlathe.load(tmp_path, skeleton())  # Imports what it needs, while it may.
    for path in (tmp_path, *tmp_path.iterdir()):
        path.chmod(0o555)
    monkeypatch.chdir(tmp_path)
    user, empty = os.geteuid(), skeleton()
    os.seteuid(user or 65534)  # Root could write anyway.
    try:
        with pytest.raises(PermissionError):
            Path("fxlathe.safetensors").open("r+b")  # noqa: SIM115
        loaded = fxlathe.load(".", empty, verify=True)
    finally:
        os.seteuid(user)
        tmp_path.chmod(0o755)
    assert torch.equal(loaded(IDS), net(IDS))


def test_odd_tensors_and_extra_state(tmp_path):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.lstm, self.steps = nn.Linear(8, 8), nn.LSTM(8, 8), 0
            self.again = self.linear
            self.register_buffer("empty", torch.empty(0, 3))
            self.register_buffer("flags", torch.rand(3) > 0.5)
            self.register_buffer("strided", torch.rand(4, 6).T[::2])
            self.register_buffer("repeated", torch.rand(1).expand(5))
            self.register_buffer("phases", torch.randn(3, dtype=torch.complex64).conj())

        def get_extra_state(self):
            return {"steps": self.steps}

        def set_extra_state(self, state):
            self.steps = state["steps"]

    with pytest.warns(UserWarning, match="stays uncompressed"):
        model = fxlathe.compress(Odd())
    model.steps = 7
    fxlathe.save(model, tmp_path)
    loaded, x = fxlathe.load(tmp_path, skeleton(Odd)), torch.randn(3, 8)
    torch.testing.assert_close(dict(loaded.named_buffers()), dict(model.named_buffers()))
    assert torch.equal(loaded.lstm(loaded.again(x))[0], model.lstm(model.linear(x))[0])
    assert loaded.steps == 7
    model.steps = torch.ones(1)
    with pytest.raises(ValueError, match="extra state of its root is not plain JSON"):
        fxlathe.save(model, tmp_path)


def test_a_model_loaded_in_inference_mode_works_outside_it(tmp_path, net):
    fxlathe.save(net, tmp_path)
    with torch.inference_mode():
        loaded = fxlathe.load(tmp_path, skeleton())
    loaded(IDS).sum().backward()
    assert loaded.norm.weight.grad.any()


def test_a_bare_layer(tmp_path):
    layer, x = fxlathe.compress(nn.Linear(33, 7)), torch.randn(2, 33)
    fxlathe.save(layer, str(tmp_path / "a" / "b"))
    assert torch.equal(fxlathe.load(str(tmp_path / "a" / "b"), nn.Linear(33, 7))(x), layer(x))


def test_other_tools_read_the_tensors(tmp_path, net):
    fxlathe.save(net, tmp_path)
    tensors = safetensors.torch.load((tmp_path / "fxlathe.safetensors").read_bytes())
    assert torch.equal(tensors["layers.int4.weight"], net.layers["int4"].weight_packed)


def test_a_model_is_built_on_the_tensors_that_were_read(tmp_path):
    fxlathe.save(fxlathe.compress(tiny_hf("llama")), tmp_path)
    checkpoint = Checkpoint(tmp_path)
    with torch.inference_mode():
        model = build(checkpoint)
    assert model.lm_head.weight_packed is checkpoint.tensors["lm_head.weight"]
    assert not model.training and not model.model.norm.weight.is_inference()


@pytest.mark.parametrize(
    ("kind", "auto", "settings"),
    [
        ("llama", "AutoModelForCausalLM", {"tie_word_embeddings": True}),
        ("llama", "AutoModelForCausalLM", {"attn_implementation": "eager"}),
        ("gemma2", "AutoModelForCausalLM", {}),
        ("gpt2", "AutoModelForCausalLM", {}),
        ("mixtral", "AutoModelForCausalLM", {"num_local_experts": 2}),
        ("bert", "AutoModelForMaskedLM", {}),
        ("t5", "AutoModelForSeq2SeqLM", {"num_decoder_layers": 1}),
    ],
)
def test_hugging_face_models_need_no_skeleton(tmp_path, kind, auto, settings):
    inputs = {"input_ids": TOKENS} | ({"decoder_input_ids": TOKENS} if kind == "t5" else {})
    model = fxlathe.compress(
        tiny_hf(kind, auto, num_hidden_layers=1, **settings), example_inputs=inputs
    )
    fxlathe.save(model, tmp_path)
    loaded = fxlathe.load(tmp_path, verify=True)
    assert_same_tensors(loaded, model)
    assert torch.equal(loaded(**inputs).logits, model(**inputs).logits)


def test_the_tokenizer_and_generation_settings_travel_with_the_model(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tiny_hf("llama").save_pretrained(tmp_path / "dense")
    word_tokenizer().save_pretrained(tmp_path / "dense")
    model = fxlathe.compress(AutoModelForCausalLM.from_pretrained(tmp_path / "dense"))
    model.generation_config.update(max_new_tokens=3, disable_compile=True)
    fxlathe.save(model, tmp_path / "first")
    fxlathe.save(fxlathe.load(tmp_path / "first"), tmp_path / "second")
    assert AutoTokenizer.from_pretrained(tmp_path / "second")("b a").input_ids == [3, 2]
    assert fxlathe.load(tmp_path / "second").generation_config.max_new_tokens == 3
    assert torch.equal(fxlathe.load(tmp_path / "second").generate(TOKENS), model.generate(TOKENS))
    assert (
        AutoModelForCausalLM.from_pretrained(tmp_path / "second").generation_config.max_new_tokens
        == 3
    )


def test_buffers_that_another_transformers_adds_or_drops(tmp_path):
    def drop_derived(document):
        document["tensors"] = [entry for entry in document["tensors"] if entry["role"] != "derived"]

    model = fxlathe.compress(tiny_hf("llama"))
    model.register_buffer("dropped", torch.ones(1), persistent=False)
    fxlathe.save(model, tmp_path)
    assert torch.equal(fxlathe.load(tmp_path)(TOKENS).logits, model(TOKENS).logits)
    edit_manifest(tmp_path, drop_derived)
    assert torch.equal(fxlathe.load(tmp_path)(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("routed", [False, True])
def test_a_sentence_transformer_round_trips_whole(tmp_path, routed):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules

    tiny_hf("bert", "AutoModel").save_pretrained(tmp_path / "bert")
    word_tokenizer().save_pretrained(tmp_path / "bert")
    dense = modules.Dense(32, 24, activation_function=nn.GELU())
    if routed:
        dense = modules.Router.for_query_document([dense], [modules.Dense(32, 24)])
    parts = [modules.Transformer(str(tmp_path / "bert")), modules.Pooling(32, "cls"), dense]
    settings = {"prompts": {"query": "q "}, "similarity_fn_name": "dot", "truncate_dim": 20}
    model = library.SentenceTransformer(modules=[*parts, modules.Normalize()], **settings).eval()
    model.max_seq_length = 4
    fxlathe.save(fxlathe.compress(model), tmp_path / "saved")
    loaded = fxlathe.load(tmp_path / "saved", verify=True)
    assert "outline" not in read_manifest(tmp_path / "saved").model
    assert [type(part) for part in loaded] == [type(part) for part in model]
    assert_same_tensors(loaded, model)
    texts = ["a b c d e f", "z"]
    assert (loaded.encode_query(texts) == model.encode_query(texts)).all()
    assert (loaded.encode(texts) == model.encode(texts)).all()
    assert (loaded.similarity_fn_name, loaded.encode(texts).shape) == ("dot", (2, 20))
    stored = [path.name for path in (tmp_path / "saved").glob("*.safetensors")]
    assert stored == ["fxlathe.safetensors"]
