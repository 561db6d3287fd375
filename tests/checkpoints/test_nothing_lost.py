import copy
import functools
import json
import os
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxlathe
from fxlathe.checkpoints import safetensors_file, tensor_file
from fxlathe.checkpoints.manifest import checksum
from fxlathe.checkpoints.reading import Checkpoint
from fxlathe.formats.table import FORMATS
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
from support.faults import WRONG_KINDS, disk_full_after, one_line_error


@pytest.fixture(scope="module")
def net():
    return compressed_net()


@pytest.fixture(scope="module")
def original(net, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    fxlathe.save(net, folder)
    return folder


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "saved")


def test_a_failed_save_leaves_the_earlier_checkpoint(saved, monkeypatch):
    before, other = contents(saved.parent), compressed_net()
    with disk_full_after(9000), one_line_error("cannot write .*saved", OSError):
        fxlathe.save(other, saved)

    def interrupted(*_):
        yield b"half"
        raise KeyboardInterrupt

    monkeypatch.setattr(safetensors_file, "_pieces", interrupted)
    for folder in (saved, saved.with_name("fresh")):
        with pytest.raises(KeyboardInterrupt):
            fxlathe.save(other, folder)
    assert contents(saved.parent) == before
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("name", ["model.safetensors", "fxlathe.json", "fxlathe.safetensors"])
def test_what_is_not_our_checkpoint_is_never_overwritten(tmp_path, net, name):
    (tmp_path / name).write_text("{}")
    for target in (tmp_path, tmp_path / name):
        with one_line_error("not overwritten", FileExistsError):
            fxlathe.save(net, target)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_replacing_a_checkpoint_keeps_the_users_files_and_drops_its_own(tmp_path, net):
    fxlathe.save(fxlathe.compress(tiny_hf("llama")), tmp_path)
    (tmp_path / ".git").mkdir()
    (tmp_path / ".git/HEAD").write_text("main")
    (tmp_path / "README.md").write_text("mine")
    fxlathe.save(net, tmp_path)
    kept = {str(path) for path in contents(tmp_path)}
    assert kept == {".git/HEAD", "README.md", "fxlathe.json", "fxlathe.safetensors"}
    assert torch.equal(fxlathe.load(tmp_path, skeleton(), verify=True)(IDS), net(IDS))


@pytest.mark.parametrize("holds_one", [False, True])
def test_the_current_folder_is_not_swapped_away(tmp_path, saved, net, monkeypatch, holds_one):
    folder = saved if holds_one else tmp_path / "empty"
    folder.mkdir(exist_ok=True)
    monkeypatch.chdir(folder)
    for spelling in (".", "", folder, f"../{folder.name}"):
        with one_line_error("is the current folder"):
            fxlathe.save(net, spelling)
    fxlathe.save(net, "inside")
    assert folder.samefile(".") and (folder / "inside/fxlathe.json").exists()


def test_models_that_cannot_be_saved_or_gain_nothing(tmp_path):
    with one_line_error("experts is on the meta device"):
        fxlathe.save(skeleton(), tmp_path / "out")
    with one_line_error("takes an nn.Module", TypeError):
        fxlathe.save(tmp_path / "out", Net())
    assert not any(tmp_path.iterdir())
    with pytest.warns(UserWarning, match="dense weights only"):
        fxlathe.save(Net(), tmp_path)


@pytest.mark.parametrize("name", ["fxlathe.json", "fxlathe.safetensors"])
def test_damaged_files_are_named(saved, name):
    whole = (saved / name).read_bytes()
    for cause, data in {**WRONG_KINDS, "truncated|not valid JSON": whole[:-40]}.items():
        (saved / name).write_bytes(data)
        with one_line_error(f"{name} is .*({cause})"):
            fxlathe.load(saved, skeleton())
    (saved / name).unlink()
    with one_line_error(f"no .*{name}", (ValueError, FileNotFoundError)):
        fxlathe.load(saved, skeleton())


def test_a_flipped_bit_is_found(saved):
    manifest = (saved / "fxlathe.json").read_text()
    (saved / "fxlathe.json").write_text(manifest.replace(":h64", ":h32", 1))
    with one_line_error("its own checksum"):
        fxlathe.load(saved, skeleton())
    (saved / "fxlathe.json").write_text(manifest.replace("\n", "\r\n"), encoding="utf-8-sig")
    fxlathe.load(saved, skeleton())
    data = bytearray((saved / "fxlathe.safetensors").read_bytes())
    data[len(data) // 2] ^= 1
    (saved / "fxlathe.safetensors").write_bytes(data)
    fxlathe.load(saved, skeleton(), verify=False)
    for keywords in ({}, {"verify": True}, {"mmap": True}):
        with one_line_error(r"fxlathe\.safetensors is corrupt"):
            fxlathe.load(saved, skeleton(), **keywords)


def test_a_file_is_hashed_once_and_later_damage_is_still_found(saved, monkeypatch, tmp_path):
    monkeypatch.setenv("FXLATHE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tensor_file, "_NOTED_FROM_BYTES", 0)
    monkeypatch.setattr(tensor_file, "_PIECE_BYTES", 1000)
    fxlathe.load(saved, skeleton())
    (note,) = (tmp_path / "cache/verified").iterdir()
    os.utime(note, (0, 0))
    fxlathe.load(saved, skeleton())
    assert note.stat().st_mtime == 0, "it was hashed and noted again"

    def decayed(descriptor, buffers, offset, read=os.preadv):
        count = read(descriptor, buffers, offset)
        max(buffers, key=len)[-1] ^= 1
        return count

    with monkeypatch.context() as patch, one_line_error("is corrupt"):
        patch.setattr(os, "preadv", decayed)  # As a failing disk: no time of the file moves.
        fxlathe.load(saved, skeleton())
    file = saved / "fxlathe.safetensors"
    data, status = file.read_bytes(), file.stat()
    file.write_bytes(data)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    fxlathe.load(saved, skeleton())
    assert note.stat().st_mtime > 0, "a write went unseen, and a quick hash can be forged"
    at = data.index(Checkpoint(saved).tensors["norm.running_mean"].numpy().tobytes())
    file.write_bytes(data[:at] + data[at + 8 : at + 16] + data[at : at + 8] + data[at + 16 :])
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    with one_line_error("is corrupt"):  # Two words changed places.
        fxlathe.load(saved, skeleton())


@pytest.mark.parametrize("verify", [None, False])
def test_a_loaded_model_outlives_its_file(saved, net, verify):
    loaded, file = fxlathe.load(saved, skeleton(), verify=verify), saved / "fxlathe.safetensors"
    for data in (bytes(file.stat().st_size), b""):
        file.write_bytes(data)
        assert torch.equal(loaded(IDS), net(IDS))


def test_only_settings_may_be_edited(tmp_path):
    fxlathe.save(fxlathe.compress(tiny_hf("llama")), tmp_path, tokenizer=word_tokenizer())

    def edit(name, **changes):
        (tmp_path / name).write_text(
            json.dumps(json.loads((tmp_path / name).read_text()) | changes)
        )

    config = tmp_path / "config.json"
    config.write_bytes(config.read_bytes().replace(b"\n", b"\r\n"))
    edit("generation_config.json", max_new_tokens=3)
    assert fxlathe.load(tmp_path).generation_config.max_new_tokens == 3
    with one_line_error("generation_config.json is corrupt or was edited"):
        fxlathe.load(tmp_path, verify=True)
    edit("tokenizer.json", version="1.1")
    with one_line_error("tokenizer.json is corrupt or was edited"):
        fxlathe.load(tmp_path)
    fxlathe.load(tmp_path, verify=False)
    edit("config.json", rope_parameters={"rope_type": "default", "rope_theta": 10.0})
    for verify in (None, False):
        with one_line_error("/config.json is corrupt or was edited.*model="):
            fxlathe.load(tmp_path, verify=verify)
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    skeleton = transformers.AutoModelForCausalLM.from_config(config)
    expected = skeleton.model.rotary_emb.inv_freq.clone()
    loaded = fxlathe.load(tmp_path, skeleton, verify=False)
    assert torch.equal(loaded.model.rotary_emb.inv_freq, expected)


def first_packed(document):
    return next(entry for entry in document["tensors"] if entry["role"] == "packed")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.update(version=4, tensors=None), "version 4.*Upgrade"),
        (lambda d: first_packed(d).update(layout="int7:40x40"), "needs a newer fxlathe"),
        (lambda d: first_packed(d).update(layout="int8:999999999x40"), "is not the int8:9"),
        (lambda d: d["files"].update({"../x": d["files"]["fxlathe.safetensors"]}), "not inside"),
    ],
)
def test_manifests_that_cannot_be_followed(saved, edit, message):
    edit_manifest(saved, edit)
    with one_line_error(message):
        fxlathe.load(saved, skeleton())


def test_other_paths_are_named(tmp_path, saved):
    with one_line_error("there is no folder", FileNotFoundError):
        fxlathe.load(tmp_path / "absent")
    (tmp_path / "model.gguf").write_bytes(WRONG_KINDS["GGUF"])
    with one_line_error("model.gguf: its architecture is not given"):
        fxlathe.load(tmp_path / "model.gguf")
    (tmp_path / "model.sbs").write_bytes(b"SBS\n")
    with one_line_error(r"fxlathe\.compression\.gemma_cpp\.to_hf opens it"):
        fxlathe.load(tmp_path / "model.sbs")
    (tmp_path / "config.json").write_text("{}")
    with one_line_error("`fxlathe compress` makes one"):
        fxlathe.load(tmp_path)
    with one_line_error("holds a Net, whose code is not in the checkpoint"):
        fxlathe.load(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m, "norm", nn.BatchNorm1d(8)), r"norm.weight is \(40,\) in the check"),
        (lambda m: delattr(m, "flipped"), "the model has no flipped.weight"),
        (lambda m: setattr(m, "extra", nn.Linear(2, 2)), "the checkpoint has no extra.weight"),
        (lambda m: m.layers.update({"int4": nn.Linear(41, 40)}), r"and \(40, 41\) in the model"),
    ],
)
def test_a_model_that_does_not_fit_is_left_as_it_was(saved, change, message):
    model = Net()
    change(model)
    before = copy.deepcopy(model.state_dict())
    with one_line_error(message):
        fxlathe.load(saved, model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def slots(value):
    """Every (container, key) of a JSON value."""
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], list | dict):
            yield from slots(value[key])


SIZES = st.integers(0, 99)
LAYOUTS = st.builds(
    "{}:{}x{}{}{}".format,
    st.sampled_from(list(FORMATS)),
    SIZES,
    SIZES,
    st.sampled_from(["", ":g64"]),
    st.just("") | SIZES.map(":h{}".format),
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | LAYOUTS
VALUES = SCALARS | st.lists(SCALARS, max_size=2)


@functools.cache
def scratch_copy(original, name):
    """Where one file is changed again and again, while the other stays."""
    return shutil.copytree(original, original.with_name(f"fuzzed-{name}"))


@pytest.mark.filterwarnings("ignore:the model takes")
@settings(max_examples=300)
@given(data=st.data())
def test_fuzzed_manifests_load_and_run_or_give_one_line(original, data):
    folder = scratch_copy(original, "manifest")
    document = json.loads((original / "fxlathe.json").read_text())
    outline = dict(document["model"]["outline"])
    places = list(slots(document))
    holder, key = places[data.draw(st.integers(0, len(places) - 1))]
    if data.draw(st.booleans()):
        del holder[key]
    elif data.draw(st.integers(0, 7)):
        holder[key] = data.draw(VALUES)
    else:
        other, its_key = places[data.draw(st.integers(0, len(places) - 1))]
        holder[key] = copy.deepcopy(other[its_key])
    (folder / "fxlathe.json").write_text(json.dumps(document | {"sha256": checksum(document)}))
    try:
        model = fxlathe.load(folder, skeleton(), verify=data.draw(st.booleans()))
    except ValueError as error:
        assert "\n" not in str(error)
    else:
        # With any other settings, it is another model.
        is_same = document["model"].get("outline") == outline
        assert not is_same or model.float()(IDS).shape == (4, 20)


@settings(max_examples=150)
@given(position=st.integers(0, 3000), byte=st.sampled_from(b'0189,"]U\0\xff'))
def test_fuzzed_tensor_headers_load_or_give_one_line(original, position, byte):
    folder = scratch_copy(original, "header")
    content = bytearray((original / "fxlathe.safetensors").read_bytes())
    content[position] = byte
    (folder / "fxlathe.safetensors").write_bytes(content)
    try:
        assert fxlathe.load(folder, skeleton(), verify=False)(IDS).shape == (4, 20)
    except ValueError as error:
        assert "\n" not in str(error)
