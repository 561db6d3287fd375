import json
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM

import fxlathe
from fxlathe._cli import main
from fxlathe._cli.loading import load_model, load_tokenizer
from fxlathe.compression.hf_folder import HfFolder
from fxlathe.compression.modules import packed_weights
from support.checkpoints import contents, tiny_hf, word_tokenizer
from support.faults import WRONG_KINDS, command_error
from support.zoo.architectures import ZOO

pytestmark = pytest.mark.filterwarnings("ignore:.*(without calibration|fewer usable inputs)")

TOKENS = torch.tensor([[5, 9, 21, 2, 17]])
STREAM = ("--calibration", "none")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def save_dense(kind="llama", auto="AutoModelForCausalLM", shard="1GB", **settings):
    model = tiny_hf(kind, auto, **settings)
    model.save_pretrained("dense", max_shard_size=shard)
    word_tokenizer().save_pretrained("dense")
    return model


def compress(capsys, *flags):
    capsys.readouterr()
    assert main(["compress", "dense", "-o", "out", "--json", *flags]) == 0
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"dtype": torch.bfloat16, "tie_word_embeddings": True, "shard": "9KB"}),
        ("gemma2", {"dtype": torch.float16}),
        ("gpt2", {"n_positions": 32}),
    ],
)
def test_streaming_writes_what_compress_and_save_do(folder, capsys, kind, settings):
    save_dense(kind, **settings)
    _, errors = compress(capsys, "--weights", "int4", "--override", "*.0.*=nuq", *STREAM)
    assert "whole model" not in errors
    whole = fxlathe.compress(
        load_model("dense", "auto"), weights="int4", overrides={"*.0.*": "nuq"}
    )
    fxlathe.save(whole, "expected")
    assert contents(folder / "out") == contents(folder / "expected")
    assert torch.equal(load_model("out", "auto")(TOKENS).logits, whole(TOKENS).logits)
    assert load_model("out")(TOKENS).logits.dtype == torch.float32
    assert load_tokenizer("out")("b a").input_ids == [3, 2]


def test_streaming_holds_one_dense_weight_at_a_time(capsys, monkeypatch):
    save_dense()
    read, alive, counts = HfFolder.tensor, [], []

    def watched(self, name):
        counts.append(sum(reference() is not None for reference in alive))
        tensor = read(self, name)
        if tensor.dim() == 2:
            alive.append(weakref.ref(tensor))
        return tensor

    monkeypatch.setattr(HfFolder, "tensor", watched)
    compress(capsys, *STREAM)
    assert len(alive) >= 16
    assert max(counts) <= 1


def test_the_figures_are_those_of_the_checkpoint(folder, capsys):
    dense = dict(save_dense("gpt2", n_positions=32).named_parameters())
    report, _ = compress(capsys, "--weights", "int5", *STREAM)
    loaded = fxlathe.load("out", verify=True)
    assert report["bytes"] == (folder / "out/fxlathe.safetensors").stat().st_size
    assert {layer["name"] for layer in report["layers"]} == packed_weights(
        loaded
    ).keys() & dense.keys()
    for layer in report["layers"]:
        module, original = (
            loaded.get_submodule(layer["name"].removesuffix(".weight")),
            dense[layer["name"]],
        )
        assert layer["bytes"] == module.weight_packed.numel()
        error = (module.weight - original).norm() / original.norm()
        assert layer["error"] == pytest.approx(error.item(), rel=1e-3)
    assert main(["compress", "dense", "-o", "out", *STREAM]) == 0
    table = capsys.readouterr().out.splitlines()
    assert table[1].split()[:3] == ["transformer.wte.weight", "int8", "64x32"]
    assert table[-1].startswith("wrote out: ")


def test_experts_are_loaded_whole_and_packed(capsys):
    dense = save_dense("mixtral", num_local_experts=2)
    report, errors = compress(capsys, *STREAM)
    assert "loading the whole model, because" in errors
    assert any(len(layer["shape"]) == 3 for layer in report["layers"])
    torch.testing.assert_close(
        fxlathe.load("out")(TOKENS).logits, dense(TOKENS).logits, rtol=0, atol=0.02
    )


def test_calibration_is_the_default_and_bits_are_kept_to(folder, capsys):
    save_dense(max_position_embeddings=24, hidden_size=64)
    (folder / "text").write_text("a b c z y x q " * 80)
    checkpoints = []
    for flags in (STREAM, (), ("--calibration", "text")):
        _, errors = compress(capsys, "--weights", "int4", *flags)
        assert ("calibrating on the model's own text" in errors) == (not flags)
        checkpoints.append((folder / "out/fxlathe.safetensors").read_bytes())
    assert len(set(checkpoints)) == 3
    report, _ = compress(capsys, "--bits", "7.5", "--calibration", "text")
    assert 6.5 < report["bits_per_weight"] <= 7.5


@pytest.mark.parametrize(("kind", "auto"), [("bert", "AutoModel"), ("t5", "AutoModelForSeq2SeqLM")])
@pytest.mark.parametrize("flags", [(), ("--calibration", "text")])
def test_other_kinds_of_model(folder, capsys, kind, auto, flags):
    dense = save_dense(kind, auto, max_position_embeddings=64)
    (folder / "text").write_text("a b c z y x q " * 80)
    compress(capsys, *flags)
    inputs = {"input_ids": TOKENS} | ({"decoder_input_ids": TOKENS} if kind == "t5" else {})
    ours, theirs = fxlathe.load("out")(**inputs)[0], dense(**inputs)[0]
    assert 0 < (ours - theirs).norm() < 0.05 * theirs.norm()


@pytest.mark.parametrize("flags", [(), ("--calibration", "text")])
def test_a_sentence_transformer_keeps_its_pooling(folder, capsys, flags):
    library = pytest.importorskip("sentence_transformers")
    save_dense("bert", "AutoModel")
    (folder / "text").write_text("a b c z y x q " * 80)
    dense = library.SentenceTransformer("dense")
    dense.save("dense", create_model_card=False)
    compress(capsys, *flags)
    ours, theirs = (
        model.encode("a b", convert_to_tensor=True) for model in (fxlathe.load("out"), dense)
    )
    assert 0 < (ours - theirs).norm() < 0.05 * theirs.norm()


def test_wrong_inputs_and_outputs_give_one_line(folder, capsys):
    save_dense()
    compress(capsys, *STREAM)
    (folder / "model.gguf").write_bytes(WRONG_KINDS["GGUF"])
    before = contents(folder)
    for arguments, message in {
        ("out", "-o", "again"): "is quantised already",
        ("model.gguf", "-o", "again"): "is a GGUF file",
        (".", "-o", "again"): "model.gguf is a GGUF file",
        ("./absent", "-o", "again"): "there is no folder",
        ("dense", "-o", "dense"): "is not an fxlathe checkpoint",
        ("dense", "-o", "model.gguf/out"): "is not a writable folder",
        ("dense", "-o", "out", "--bits", "5", *STREAM): "cannot go with --bits",
        ("dense", "-o", "out", "--weights", "none"): "compress nothing",
        ("dense", "-o", "out", "--override", "typo=int4", *STREAM): "matches no parameter",
        ("dense", "-o", "out", "--calibration", "absent.txt"): "absent.txt",
    }.items():
        assert message in command_error(capsys, "compress", *arguments)
    assert contents(folder) == before
    weights = folder / "dense/model.safetensors"
    for cause, data in {**WRONG_KINDS, "truncated": weights.read_bytes()[:-1]}.items():
        weights.write_bytes(data)
        assert cause in command_error(capsys, "compress", "dense", "-o", "again")


def test_a_missing_or_broken_weight_is_never_replaced_by_a_random_one(folder, capsys):
    model = save_dense()
    state = model.state_dict()
    state["lm_head.weight"][0, 0] = torch.nan
    model.save_pretrained("dense", state_dict=dict(state))
    assert "lm_head.weight holds NaN" in command_error(
        capsys, "compress", "dense", "-o", "out", *STREAM
    )
    del state["lm_head.weight"]
    model.save_pretrained("dense", state_dict=state)
    assert "such as lm_head.weight" in command_error(
        capsys, "compress", "dense", "-o", "out", *STREAM
    )
    assert [path.name for path in folder.iterdir()] == ["dense"]


def test_a_masked_model_with_a_causal_name_is_not_asked_for_text(capsys):
    config = ZOO["xlnet"].build()[0].config
    AutoModelForCausalLM.from_config(config).save_pretrained("dense")
    report, errors = compress(capsys)
    assert report["layers"] and "calibrating" not in errors
