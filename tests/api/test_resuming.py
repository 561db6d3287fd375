"""`fxlathe compress` streams from the files, and takes up a run that was killed."""

import errno
import json
import re
import shutil
from pathlib import Path

import filelock
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import fxlathe
from fxlathe._cli import main
from fxlathe.compression import spill
from fxlathe.compression.calibration import calibrate, moments
from fxlathe.generation import fingerprint, own_text
from support.checkpoints import tiny_hf, word_tokenizer
from support.faults import command_error

pytestmark = pytest.mark.filterwarnings("ignore:.*says little")

FLAGS = ("--bits", "7", "--calibration", "self", "--chunks", "0")
STATE, WEIGHTS = Path("out.fxlathe-resume"), Path("dense/model.safetensors")
STAGES = 9  # Four in each layer, and the tied table.
KILLED_AT = 5


def run(patch, *flags, killed_at=None):
    """Returns how many stages it rounded, and the files of the resume state as a kill left them."""
    finish, rounded, left = moments.Moments.finish, [], {}

    def counted(self, groups):
        if len(rounded) == killed_at:  # Before any handler can tidy up.
            left.update({path.name: path.read_bytes() for path in STATE.iterdir()})
            raise KeyboardInterrupt
        rounded.append(self)
        return finish(self, groups)

    with patch.context() as inner:
        inner.setattr(moments.Moments, "finish", counted)
        status = main(["compress", "dense", "-o", "out", *(flags or FLAGS)])
    assert status == (0 if killed_at is None else 130)
    return len(rounded), left


def shorten(patch):
    patch.setattr(calibrate, "SAMPLED_TOKENS", 1024)


def result(folder="out"):
    return Path(folder, "fxlathe.safetensors").read_bytes()


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A folder with the model and a killed run's state, and the bytes of a run that was not."""
    folder = tmp_path_factory.mktemp("killed")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        shorten(patch)
        torch.manual_seed(0)
        settings = {"max_position_embeddings": 24, "hidden_size": 64, "tie_word_embeddings": True}
        tiny_hf("llama", **settings).save_pretrained("dense")
        word_tokenizer().save_pretrained("dense")
        assert run(patch)[0] == STAGES
        expected = result()
        shutil.rmtree("out")
        for name, data in run(patch, killed_at=KILLED_AT)[1].items():
            (STATE / name).write_bytes(data)
    return folder, expected


@pytest.fixture
def expected(prepared, tmp_path, monkeypatch):
    shutil.copytree(prepared[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    shorten(monkeypatch)
    return prepared[1]


def test_streaming_gives_the_bytes_of_a_model_in_memory(expected):
    fxlathe.save(
        fxlathe.compress(AutoModelForCausalLM.from_pretrained("dense"), "self", bits=7), "out"
    )
    assert result() == expected


def test_it_does_only_what_is_left_and_gives_the_same_bytes(expected, monkeypatch, capsys):
    monkeypatch.setattr(calibrate, "trace_gradients", None)
    monkeypatch.setattr(own_text, "_write", None)
    assert run(monkeypatch, killed_at=1)[0] == 1
    assert run(monkeypatch)[0] == STAGES - KILLED_AT - 1
    assert result() == expected and "resuming from" in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["dense", "out"]


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


@pytest.mark.parametrize(
    ("damage", "redone"),
    [
        (lambda data: data[:-100], 1),
        (lambda data: flipped(data, -200), 1),
        (lambda data: data + data, 0),
        (lambda data: flipped(data, 7), KILLED_AT),
    ],
    ids=["torn", "flipped", "repeated", "first length"],
)
def test_a_damaged_step_is_done_again(expected, monkeypatch, damage, redone):
    (STATE / "journal").write_bytes(damage((STATE / "journal").read_bytes()))
    assert run(monkeypatch)[0] == STAGES - KILLED_AT + redone
    assert result() == expected


def change_a_weight(patch):
    tensors = {name: each.clone() for name, each in load_file(WEIGHTS).items()}
    tensors["model.layers.1.mlp.down_proj.weight"][-1, -1] += 1
    save_file(tensors, WEIGHTS, {"format": "pt"})


def change_the_config(patch):
    path = Path("dense/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rms_norm_eps": 0.1}))


@pytest.mark.parametrize(
    "change",
    [
        change_a_weight,
        change_the_config,
        lambda patch: ("--bits", "7.5", *FLAGS[2:]),
        lambda patch: patch.setattr(fingerprint, "_software", lambda: ["a later version"]),
    ],
    ids=["weight", "config", "options", "version"],
)
def test_another_runs_state_is_not_used(expected, monkeypatch, capsys, change):
    run(monkeypatch, *(change(monkeypatch) or ()), killed_at=0)
    errors = capsys.readouterr().err
    assert "starting anew" in errors and "resuming" not in errors


def test_nor_is_that_of_another_text(expected, monkeypatch, capsys):
    for text, said in (("a b c", "starting anew"), ("a b c", "resuming"), ("a b d", "anew")):
        Path("text").write_text(text)
        run(monkeypatch, *FLAGS[:2], "--calibration", "text", killed_at=0)
        assert said in capsys.readouterr().err


def test_two_runs_do_not_share_a_state(expected, capsys):
    before = (STATE / "journal").read_bytes()
    with filelock.FileLock(STATE / "lock"):
        assert "another process" in command_error(capsys, "compress", "dense", "-o", "out", *FLAGS)
    assert (STATE / "journal").read_bytes() == before


def test_a_source_that_changes_meanwhile_stops_the_run(expected, monkeypatch, capsys):
    monkeypatch.setattr(moments.Moments, "finish", lambda *_: change_a_weight(None))
    assert "changed while" in command_error(capsys, "compress", "dense", "-o", "out", *FLAGS)


def test_a_full_disk_is_named(expected, monkeypatch, capsys):
    def full(tensor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(spill, "memory_of", full)
    said = command_error(capsys, "compress", "dense", "-o", "out", "--calibration", "none")
    assert re.search("cannot write working files in .*No space left.*Make room", said)
