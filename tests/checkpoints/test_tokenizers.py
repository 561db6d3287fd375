"""A checkpoint gets the tokenizer of the place that its model came from."""

import json

import huggingface_hub
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer, ProphetNetTokenizer

import fxlathe
from support.checkpoints import tiny_hf, word_tokenizer
from support.faults import one_line_error


def publish(folder, letters, model=None):
    (model or tiny_hf("llama")).save_pretrained(folder)
    word_tokenizer(letters).save_pretrained(folder)


def first_letter(tmp_path, name, **keywords):
    model = AutoModelForCausalLM.from_pretrained(name, local_files_only=True, **keywords)
    fxlathe.save(fxlathe.compress(model), tmp_path / "out")
    return AutoTokenizer.from_pretrained(tmp_path / "out").decode([2])


def test_a_subfolder(tmp_path):
    root = tmp_path / "repository"
    publish(root, "abc")
    publish(root / "tuned", "xyz")
    tiny_hf("llama").save_pretrained(root / "bare")
    found = [first_letter(tmp_path, root, subfolder=each) for each in ("", "tuned", "bare")]
    assert found == ["a", "x", "a"]


def test_a_revision(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    repository, model = tmp_path / "cache/models--nobody--model", tiny_hf("llama")
    publish(repository / "snapshots" / ("0" * 40), "abc", model)
    model.model.norm.weight.data += 1e-3  # Far less than compression changes a weight.
    publish(repository / "snapshots" / ("1" * 40), "xyz", model)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    assert first_letter(tmp_path, "nobody/model") == "a"
    assert first_letter(tmp_path, "nobody/model", revision="1" * 40) == "x"
    model.save_pretrained(repository / "snapshots" / ("2" * 40))  # Its tokenizer was not fetched.
    assert first_letter(tmp_path, "nobody/model", revision="2" * 40) == "x"
    publish(repository / "snapshots" / ("2" * 40), "pqr", model)
    with one_line_error("cannot tell which tokenizer.*pass tokenizer="):
        first_letter(tmp_path, "nobody/model", revision="1" * 40)


def test_a_tokenizer_with_files_of_its_own(tmp_path):
    (tmp_path / "words").write_text("[PAD]\n[SEP]\nq\n[UNK]\n[MASK]\n[X_SEP]\n")
    tiny_hf("llama").save_pretrained(tmp_path / "dense")
    ProphetNetTokenizer(str(tmp_path / "words")).save_pretrained(tmp_path / "dense")
    (tmp_path / "dense/preprocessor_config.json").write_text("{}")
    assert (tmp_path / "dense/prophetnet.tokenizer").exists()
    assert first_letter(tmp_path, tmp_path / "dense") == "q"
    assert (tmp_path / "out/preprocessor_config.json").exists()


def test_one_that_cannot_be_loaded_is_not_left_out_in_silence(tmp_path):
    publish(tmp_path / "dense", "abc")
    (tmp_path / "dense/tokenizer.json").write_text(json.dumps({}))
    model = fxlathe.compress(AutoModelForCausalLM.from_pretrained(tmp_path / "dense"))
    with pytest.warns(UserWarning, match="gets no tokenizer"):
        fxlathe.save(model, tmp_path / "out")
