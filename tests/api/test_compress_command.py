import json
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import fxlathe
from fxlathe._cli import main
from fxlathe.checkpoints.manifest import INDEX, read_manifest
from fxlathe.checkpoints.opening import load_model, load_tokenizer
from fxlathe.compression.modules import packed_weights
from support.checkpoints import contents, tiny_hf, word_tokenizer
from support.faults import WRONG_KINDS, command_error, one_line_error
from support.zoo.architectures import ZOO

pytestmark = pytest.mark.filterwarnings("ignore:.*(without calibration|says little)")

TOKENS = torch.tensor([[5, 9, 21, 2, 17]])
PLAIN = ("--calibration", "none")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def save_dense(kind="llama", auto="AutoModelForCausalLM", shard="1GB", **settings):
    model = tiny_hf(kind, auto, **{"num_hidden_layers": 1} | settings)
    model.save_pretrained("dense", max_shard_size=shard)
    word_tokenizer().save_pretrained("dense")
    return model


def compress(capsys, *flags):
    capsys.readouterr()
    assert main(["compress", "dense", "-o", "out", "--json", *flags]) == 0
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def add_tensors(folder, tensors):
    path = folder / "dense/model.safetensors"
    save_file({name: each.clone() for name, each in load_file(path).items()} | tensors, path)


BART = {
    "decoder_layers": 1,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 8,
    "decoder_ffn_dim": 8,
}


@pytest.mark.parametrize(
    ("kind", "auto", "settings"),
    [
        ("llama", "AutoModelForCausalLM", {"dtype": torch.bfloat16, "tie_word_embeddings": True}),
        ("bart", "AutoModelForSeq2SeqLM", BART),
    ],
)
def test_it_writes_what_from_pretrained_compress_and_save_do(folder, capsys, kind, auto, settings):
    model = save_dense(kind, auto, **settings)  # These weights are not the ones that it names.
    for tensor in model.state_dict().values():
        tensor.normal_(std=0.1)
    model.save_pretrained("other")
    (folder / "other/model.safetensors").rename("dense/named.safetensors")
    (folder / "dense/generation_config.json").unlink()
    edit_json(folder / "dense/config.json", transformers_weights="named.safetensors", min_length=3)
    compress(capsys, "--weights", "int4", "--override", "*.0.*=nuq", *PLAIN)
    dense = getattr(transformers, auto).from_pretrained("dense")
    torch.testing.assert_close(dense.state_dict(), model.state_dict())
    whole = fxlathe.compress(dense, weights="int4", overrides={"*.0.*": "nuq"})
    fxlathe.save(whole, "expected")
    written, expected = contents(folder / "out"), contents(folder / "expected")
    differing = {path.name for path in written if written[path] != expected.pop(path, None)}
    assert not expected and differing == {"README.md", "fxlathe.json", INDEX}  # They list the card.
    assert read_manifest(folder / "out").entries == read_manifest(folder / "expected").entries
    loaded = load_model("out", "auto")
    assert torch.equal(loaded(TOKENS).logits, whole(TOKENS).logits)
    assert loaded.generation_config.min_length == 3
    assert load_model("out")(TOKENS).logits.dtype == torch.float32
    assert load_tokenizer("out")("b a").input_ids == [3, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings from /proc")
def test_dense_weights_stay_in_their_files(folder):
    save_dense(dtype=torch.bfloat16, shard="9KB")
    model, lines = load_model("dense", "auto"), Path("/proc/self/maps").read_text().splitlines()
    mapped = [line.split()[0].split("-") for line in lines if str(folder) in line]
    for name, parameter in model.named_parameters():
        assert any(int(a, 16) <= parameter.data_ptr() < int(b, 16) for a, b in mapped), name


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.mlp.up_proj.weight_scale_inv",
        "lm_head.bias",
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.2.mlp.up_proj.weight",
    ],
)
def test_an_unused_tensor_of_a_layer_stops_every_command(folder, capsys, name):
    weight = save_dense(num_hidden_layers=2).model.layers[0].mlp.up_proj.weight.detach()
    add_tensors(folder, {name: torch.ones(1)})
    assert name in command_error(capsys, "compress", "dense", "-o", "out")
    if "scale" in name:
        add_tensors(folder, {name.removesuffix("_scale_inv"): weight.to(torch.float8_e4m3fn)})
    assert name in command_error(capsys, "generate", "dense", "--prompt", "a")


def test_another_tasks_head_is_named_and_old_masks_are_not(folder, capsys):
    save_dense("gpt2", n_positions=32)
    add_tensors(folder, {"transformer.h.0.attn.bias": torch.ones(1, 1, 32, 32)})
    assert "does not use" not in compress(capsys, *PLAIN)[1]
    add_tensors(folder, {"score.weight": torch.ones(2, 32)})
    assert "such as score.weight" in compress(capsys, *PLAIN)[1]


def test_an_adapter_is_applied_or_refused(folder, capsys):
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)
    adapted = peft.get_peft_model(save_dense(), config).eval()
    adapted.save_pretrained("dense")
    assert "has an adapter" in command_error(capsys, "compress", "dense", "-o", "out")
    torch.testing.assert_close(load_model("dense")(TOKENS).logits, adapted(TOKENS).logits)
    add_tensors(folder, {"lm_head.bias": torch.ones(64)})
    with one_line_error("such as lm_head.bias"):
        load_model("dense")


def test_the_figures_are_those_of_the_checkpoint(folder, capsys):
    dense = dict(save_dense("gpt2", n_positions=32).named_parameters())
    report, _ = compress(capsys, "--weights", "int5", *PLAIN)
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
    assert main(["compress", "dense", "-o", "out", *PLAIN]) == 0
    table = capsys.readouterr().out.splitlines()
    assert table[1].split()[:3] == ["transformer.wte.weight", "int8", "64x32"]
    assert table[-1].startswith("wrote out: ")


def test_experts_are_packed(capsys):
    dense = save_dense("mixtral", num_local_experts=2)
    report, _ = compress(capsys, *PLAIN)
    assert any(len(layer["shape"]) == 3 for layer in report["layers"])
    torch.testing.assert_close(
        fxlathe.load("out")(TOKENS).logits, dense(TOKENS).logits, rtol=0, atol=0.02
    )


def test_calibration_is_the_default_and_bits_are_kept_to(folder, capsys, monkeypatch):
    monkeypatch.setattr("fxlathe.compression.calibration.calibrate.SAMPLED_TOKENS", 1024)
    save_dense(max_position_embeddings=24, hidden_size=64)
    (folder / "text").write_text("a b c z y x q " * 20)
    checkpoints = []
    for flags in (PLAIN, (), ("--calibration", "text")):
        _, errors = compress(capsys, "--weights", "int4", *flags)
        assert ("calibrating on the model's own text" in errors) == (not flags)
        checkpoints.append((folder / "out/fxlathe.safetensors").read_bytes())
    assert len(set(checkpoints)) == 3
    report, _ = compress(capsys, "--bits", "7.5", "--calibration", "text")
    assert 6.5 < report["bits_per_weight"] <= 7.5


@pytest.mark.parametrize(("kind", "auto"), [("bert", "AutoModel"), ("t5", "AutoModelForSeq2SeqLM")])
@pytest.mark.parametrize("flags", [(), ("--calibration", "text")])
def test_other_kinds_of_model(folder, capsys, kind, auto, flags):
    dense = save_dense(kind, auto, max_position_embeddings=64, num_decoder_layers=1)
    (folder / "text").write_text("a b c z y x q " * 20)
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
    add_tensors(folder, {"encoder.layer.0.output.dense.weight_scale": torch.ones(1)})
    assert "weight_scale" in command_error(capsys, "compress", "dense", "-o", "out")


def test_wrong_inputs_and_outputs_give_one_line(folder, capsys):
    save_dense()
    compress(capsys, *PLAIN)
    (folder / "model.gguf").write_bytes(WRONG_KINDS["GGUF"])
    before = contents(folder)
    for arguments, message in {
        ("out", "-o", "again"): "is quantised already",
        ("model.gguf", "-o", "again"): "its architecture is not given",
        (".", "-o", "again"): "model.gguf is a GGUF file",
        ("./absent", "-o", "again"): "there is no folder",
        ("dense", "-o", "dense"): "is not an fxlathe checkpoint",
        ("dense", "-o", "model.gguf/out"): "is not a writable folder",
        ("dense", "-o", "out", "--bits", "5", *PLAIN): "cannot go with --bits",
        ("dense", "-o", "out", "--weights", "none"): "compress nothing",
        ("dense", "-o", "out", "--override", "typo=int4", *PLAIN): "matches no parameter",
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
        capsys, "compress", "dense", "-o", "out", *PLAIN
    )
    del state["lm_head.weight"]
    model.save_pretrained("dense", state_dict=state)
    assert "such as lm_head.weight" in command_error(
        capsys, "compress", "dense", "-o", "out", *PLAIN
    )
    assert [path.name for path in folder.iterdir()] == ["dense"]


def test_a_masked_model_with_a_causal_name_is_not_asked_for_text(capsys):
    config = ZOO["xlnet"].build()[0].config
    AutoModelForCausalLM.from_config(config).save_pretrained("dense")
    report, errors = compress(capsys)
    assert report["layers"] and "calibrating" not in errors
