import json

import huggingface_hub
import pytest
import torch
from transformers import AutoModelForCausalLM

import fxlathe
from fxlathe._cli import main
from fxlathe.checkpoints.manifest import read_manifest
from fxlathe.compression.divergence import divergence, predictions
from fxlathe.compression.text import read_chunks
from support.checkpoints import contents, tiny_hf, word_tokenizer
from support.gguf_files import GGUF
from support.hub import TOKEN, serving

IDS = torch.arange(9)[None]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path / "cache", monkeypatch) as running:
        yield running


def files_of(folder):
    return {path.as_posix(): data for path, data in contents(folder).items()}


def test_what_is_pushed_loads_by_name_at_each_revision_and_then_offline(hub, monkeypatch):
    first, second = (fxlathe.compress(tiny_hf("llama", num_hidden_layers=1)) for _ in "12")
    first.push_to_hub("me/small", max_shard_size="6KB")
    old = hub.refs["me/small", "main"]
    assert sum(name.endswith(".safetensors") for name in hub.commits[old]) > 2
    second.save_pretrained("local", push_to_hub=True, repo_id="me/small")
    for offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        for load in (AutoModelForCausalLM.from_pretrained, fxlathe.load):
            assert torch.equal(load("me/small", revision=old)(IDS).logits, first(IDS).logits)
            assert torch.equal(load("me/small")(IDS).logits, second(IDS).logits)


def test_from_pretrained_needs_only_what_it_fetches_with_its_own_token(hub, tmp_path):
    fxlathe.save(model := fxlathe.compress(tiny_hf("gpt2", num_hidden_layers=1)), "saved")
    hub.commit("private/model", files_of(tmp_path / "saved"))
    loaded = AutoModelForCausalLM.from_pretrained("private/model", token=TOKEN, cache_dir="own")
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    [fetched] = (tmp_path / "own").glob("*/snapshots/*")
    assert torch.equal(fxlathe.load(fetched)(IDS).logits, model(IDS).logits)
    with pytest.raises(FileNotFoundError, match="private or gated, log in"):
        fxlathe.load("private/model")


def test_compress_fetches_one_form_and_writes_a_card_with_the_licence(hub, tmp_path, capsys):
    (dense := tiny_hf("llama", num_hidden_layers=1, initializer_range=0.2)).save_pretrained("dense")
    (tokenizer := word_tokenizer()).save_pretrained("dense")
    card = "\ufeff---\r\nlicense: other\r\nlicense_name: a`b|c\r\n---\r\n# Dense\r\n".encode()
    others = dict.fromkeys(["pytorch_model.bin", "onnx/model.json", "a.gguf", "run.py"], b"")
    hub.commit("me/dense", {})
    hub.commit(
        "me/dense",
        files_of(tmp_path / "dense") | others | {"README.md": card, "LICENSE": b"Terms"},
        "v2",
    )
    (tmp_path / "text.txt").write_text(" ".join("thequickbrownfox" * 70))
    assert (
        len(fxlathe.load_tokenizer("me/dense@v2")) == 28 and "model.safetensors" not in hub.fetched
    )
    command = ["compress", "me/dense", "-o", "out", "--calibration", "none", "--text", "text.txt"]
    assert main([*command, "--revision", "v3"]) == 1
    assert "has no revision 'v3'" in capsys.readouterr().err
    assert main([*command, "--revision", "v2", "--json"]) == 0
    assert not others.keys() & {*hub.fetched}
    kl, model = json.loads(capsys.readouterr().out)["divergence"]["kl"], fxlathe.load("out")
    chunks = read_chunks("text.txt", tokenizer)
    scored = ((ids, predictions(dense, ids), predictions(model, ids)) for ids in chunks)
    assert kl == pytest.approx(divergence(scored).kl, rel=1e-2)
    written = huggingface_hub.ModelCard.load(path := tmp_path / "out/README.md")
    assert (written.data.base_model, written.data.license_name) == ("me/dense", "a`b|c")
    assert f"{kl:.3g}" in written.text and "`` a`b\\|c ``" in written.text
    assert (tmp_path / "out/LICENSE").read_bytes() == b"Terms"

    again = ["compress", "me/dense@v2", "-o", "out", "--calibration", "none", "--chunks", "0"]
    assert main(again) == 0 and "KL" not in path.read_text()
    fxlathe.save(fxlathe.load("out"), "out")
    assert {"README.md", "LICENSE"} < read_manifest(tmp_path / "out").files.keys() and path.exists()
    path.write_text("Mine")
    fxlathe.load("out", verify=True)
    with pytest.warns(UserWarning, match="is yours, so it stays"):
        assert main(again) == 0
    assert path.read_text() == "Mine"


def test_a_gguf_file_is_picked_by_its_name_or_its_type(hub, monkeypatch):
    named = {"a-F16.gguf": "llama", "more/a-Q4_0.gguf": "qwen2", "mmproj-F16.gguf": "gemma"}
    hub.commit("me/gguf", {n: (GGUF / f"{own}.gguf").read_bytes() for n, own in named.items()})
    with pytest.raises(ValueError, match=r"one of these: a-F16.gguf, more/a-Q4_0.gguf"):
        fxlathe.load("me/gguf")
    assert fxlathe.load("me/gguf:f16").config.model_type == "llama"
    assert hub.fetched == ["a-F16.gguf"]
    assert fxlathe.load("me/gguf/more/a-Q4_0.gguf").config.model_type == "qwen2"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert fxlathe.load("me/gguf:Q4_0").config.model_type == "qwen2"
