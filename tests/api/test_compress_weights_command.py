import json

import pytest
import torch

import fxlathe
from fxlathe._cli import main
from fxlathe.checkpoints.opening import load_model, load_tokenizer
from fxlathe.compression import gemma_cpp
from support.checkpoints import word_tokenizer
from support.faults import command_error, disk_full_after, one_line_error
from support.gemma import CONFIGS, logits, write_raw
from support.stand_ins import train_sentencepiece

FILES = ("--weights", "in.bin", "--compressed_weights", "out.sbs")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_raw(tmp_path / "in.bin", "tiny")
    threads = torch.get_num_threads()
    yield tmp_path
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("flags", "weight_type"),
    [
        ("--model tiny", "sfp"),
        ("--model=TINY --weight_type=BF16 --num_threads=3", "bf16"),
        ("--weight_type f32 --model tiny --weight_type sfp --model 2b-it --num_threads 0", "f32"),
    ],
)
def test_upstreams_flags(folder, capsys, flags, weight_type):
    assert main(["compress-weights", *FILES, *flags.split()]) == 0
    gemma_cpp.convert("in.bin", "expected.sbs", "tiny", weight_type)
    assert (folder / "out.sbs").read_bytes() == (folder / "expected.sbs").read_bytes()
    assert capsys.readouterr().out == ""


def test_no_arguments_give_help(capsys):
    assert main(["compress-weights"]) == 0
    assert "--compressed_weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((*FILES, "--model", "2b-it"), "It fits --model tiny"),
        ((*FILES, "--model", "tiny", "--num_threads", "many"), "whole number"),
        ((*FILES, "--model", "tiny", "--config", "a.json"), "either --model or --config"),
        ((*FILES, "--config", "a.json"), "there is no file a.json"),
        ((*FILES, "--model"), "expected one argument"),
        ((*FILES[:2], "--model", "tiny"), "--compressed_weights is required"),
        ((*FILES[2:], "--model", "tiny", "--weights", "absent"), "there is no file absent"),
        ((*FILES[:3], "in.bin/out.sbs", "--model", "tiny"), "cannot write in.bin/out.sbs"),
    ],
)
def test_mistakes_give_one_line_and_write_nothing(folder, capsys, flags, message):
    assert message in command_error(capsys, "compress-weights", *flags)
    assert [path.name for path in folder.iterdir()] == ["in.bin"]


def test_a_failed_write_exits_non_zero(capsys):
    with disk_full_after(5000):
        assert "cannot write" in command_error(
            capsys, "compress-weights", *FILES, "--model", "tiny"
        )


def test_commands_load_a_file_with_the_sizes_and_the_tokenizer_beside_it(folder):
    write_raw(folder / "in.bin", CONFIGS["mha"])
    (folder / "out.json").write_text(json.dumps(CONFIGS["mha"]))
    assert main(["compress-weights", *FILES, "--config", "out.json"]) == 0
    expected = logits(gemma_cpp.to_hf("out.sbs", CONFIGS["mha"]))
    assert torch.equal(logits(load_model("out.sbs")), expected)
    with one_line_error("it holds none. Put tokenizer.spm", OSError):
        load_tokenizer("out.sbs")
    word_tokenizer().save_pretrained(folder)
    assert load_tokenizer("out.sbs")("b a").input_ids == [3, 2]


def test_generate_takes_a_file(folder, capsys):
    config, tokenizer = CONFIGS["mha"] | {"L": 1, "V": 28}, word_tokenizer()
    write_raw(folder / "in.bin", config, spread=0.3)
    (folder / "out.json").write_text(json.dumps(config))
    gemma_cpp.convert("in.bin", "out.sbs", config)
    tokenizer.save_pretrained(folder)
    ids = gemma_cpp.to_hf("out.sbs", config).generate(torch.tensor([[2, 3, 4]]), max_new_tokens=5)
    expected = tokenizer.decode(ids[0, 3:], skip_special_tokens=True).split()
    assert main(["generate", "out.sbs", "--prompt", "a b c", "--max-new-tokens", "5"]) == 0
    assert len(expected) > 1
    assert capsys.readouterr().out.split()[-len(expected) :] == expected


def test_a_v2_file_brings_its_tokenizer_and_chat_format(folder):
    sentencepiece = pytest.importorskip("sentencepiece")
    train_sentencepiece("tokenizer")
    pieces = sentencepiece.SentencePieceProcessor(model_file="tokenizer.model")
    write_raw(folder / "in.bin", CONFIGS["gemma2"])
    gemma_cpp.convert(
        "in.bin", "a/b.sbs", CONFIGS["gemma2"], container="v2", tokenizer="tokenizer.model"
    )
    tokenizer = load_tokenizer("a/b.sbs")
    assert tokenizer("hello the world").input_ids == [2, *pieces.encode("hello the world")]
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": "hello"}], add_generation_prompt=True
    )
    turn = "<start_of_turn>user\nhello<end_of_turn>\n<start_of_turn>model\n"
    assert chat["input_ids"] == [2, *pieces.encode(turn)]

    model = gemma_cpp.to_hf("a/b.sbs")
    fxlathe.save(model, "saved")
    saved = load_tokenizer("saved")
    assert saved("hello the world").input_ids == tokenizer("hello the world").input_ids
    assert saved.chat_template == tokenizer.chat_template
    assert "b.sbs" not in (folder / "saved/config.json").read_text()
    (folder / "a/b.sbs").unlink()
    with pytest.warns(UserWarning, match="gets no tokenizer.*b.sbs"):
        fxlathe.save(model, "again")
