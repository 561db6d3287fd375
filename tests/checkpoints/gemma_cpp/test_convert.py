"""The converter's rules, on inputs made here."""

import json
import math
import struct

import pytest
import torch

from fxlathe.checkpoints import safetensors_file
from fxlathe.checkpoints.gemma_cpp.models import resolve
from fxlathe.checkpoints.gemma_cpp.slots import raw_bytes
from fxlathe.compression import gemma_cpp
from fxlathe.formats import nuq, sfp
from support.faults import WRONG_KINDS, disk_full_after, one_line_error
from support.gemma import CONFIGS, rewrite_raw, write_raw

pytestmark = pytest.mark.filterwarnings("ignore:the file will hold no tokenizer")

RAW_BYTES = {
    "2b-it": 10024689664,
    "7B-PT": 34150723584,
    "gr2b-it": 10731448320,
    "9b-pt": 36966823936,
    "27b-it": 108908513280,
    "tiny": 1461760,
}


@pytest.fixture
def raw(tmp_path):
    return tmp_path / "in.bin"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.sbs"


def v1_blobs(path):
    """Parsed apart from the product's reader."""
    data = path.read_bytes()
    magic, count, size = struct.unpack_from("<4sIQ", data)
    assert (magic, size) == (b"SBS\n", len(data))
    blobs, end = {}, 16 + 32 * count
    for i in range(count):
        offset, length = struct.unpack_from("<QQ", data, 16 + 16 * (count + i))
        assert offset == math.ceil(end / 256) * 256
        assert not any(data[end:offset])
        key = data[16 + 16 * i : 32 + 16 * i].rstrip(b"\0").decode()
        blobs[key], end = data[offset : offset + length], offset + length
    assert size == math.ceil(end / 256) * 256
    return blobs


def as_bytes(tensor):
    return tensor.flatten().view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("name", RAW_BYTES)
def test_each_model_has_its_size_and_a_wrong_choice_is_told_which_fits(raw, out, name):
    assert raw_bytes(resolve(name)) == RAW_BYTES[name]
    with raw.open("wb") as file:
        file.truncate(RAW_BYTES[name])  # A hole, which takes no space.
    wrong = "tiny" if name != "tiny" else "2b-it"
    fits = name.lower().split("-")[0]
    with one_line_error(f"{RAW_BYTES[name]} bytes, .* takes {RAW_BYTES[wrong]}.*--model {fits}"):
        gemma_cpp.convert(raw, out, wrong)
    with one_line_error(f"does not name its model.*--model {fits}"):
        gemma_cpp.convert(raw, out)
    raw.unlink()


@pytest.mark.parametrize(
    ("size", "advice"), [(1461756, "cut short"), (1461764, "No standard"), (730880, "must be f32")]
)
def test_other_sizes(raw, out, size, advice):
    raw.write_bytes(bytes(size))
    with one_line_error(f"has {size} bytes, and tiny takes 1461760.*{advice}"):
        gemma_cpp.convert(raw, out, "tiny")
    assert not out.exists()


@pytest.mark.parametrize(
    ("weight_type", "w", "n"), [("f32", *"FF"), ("BF16", *"BB"), ("sfp", *"$B")]
)
def test_a_v1_gemma_file_has_its_blobs_in_order(raw, out, monkeypatch, weight_type, w, n):
    monkeypatch.setattr(safetensors_file, "PIECE_VALUES", 700)
    tensors = write_raw(raw, CONFIGS["gemma2"])
    gemma_cpp.convert(raw, out, CONFIGS["gemma2"], weight_type)
    blobs = v1_blobs(out)
    layer = [
        f"{n}pre_ff_ns",
        *(w + name for name in ("gating_ein", "linear_w", "qkv_ein", "att_ein")),
    ]
    layer += [n + name for name in ("pre_att_ns", "post_att_ns", "post_ff_ns")]
    layers = [f"{key}_{i}" for i in range(3) for key in layer]
    assert list(blobs) == [f"{n}c_embedding", f"{n}c_final_norm", *layers]
    encoders = {"F": torch.clone, "B": torch.Tensor.bfloat16, "$": sfp.encode}
    for key, data in blobs.items():
        assert data == as_bytes(encoders[key[0]](tensors[key[1:]])), key


def test_griffin_is_scaled_even_in_f32_and_its_scales_are_in_raw_order(raw, out):
    tensors = write_raw(raw, CONFIGS["griffin"], spread=3)
    gemma_cpp.convert(raw, out, CONFIGS["griffin"], "f32")
    blobs = v1_blobs(out)
    matrices = [name for name, t in tensors.items() if "_w_" in name or "_ein_" in name]
    matrices = [name for name in matrices if "conv" not in name]
    scales = torch.stack([tensors[name].abs().max() / 1.875 for name in matrices])
    assert (len(matrices), list(blobs)[-1], blobs["Fscales"]) == (16, "Fscales", as_bytes(scales))
    for name, scale in zip(matrices, scales, strict=True):
        assert blobs[f"F{name}"] == as_bytes(tensors[name] * (1 / scale))
    decoded = {name: t.decode() for name, t in gemma_cpp.read(out, CONFIGS["griffin"]).items()}
    torch.testing.assert_close(decoded, tensors)


def test_a_v2_file_scales_its_matrices_and_describes_itself(raw, out, monkeypatch):
    monkeypatch.setattr(safetensors_file, "PIECE_VALUES", 700)
    tensors, spm = write_raw(raw, CONFIGS["gemma2"], spread=3), raw.with_name("tokenizer.spm")
    spm.write_bytes(b"\n\x0epieces")
    gemma_cpp.convert(raw, out, CONFIGS["gemma2"], container="v2", tokenizer=spm)
    data, file = out.read_bytes(), gemma_cpp.read(out)
    assert data[:16] == struct.pack("<4sIQ", b"SBS\n", 0, 65536)
    assert data[-16:] == struct.pack("<4sIQ", b"SBS\n", len(tensors) + 3, len(data))
    assert len(data) % 65536 == 0
    assert (list(file), file.tokenizer) == (list(tensors), spm.read_bytes())
    stored, original = file["gating_ein_1"], tensors["gating_ein_1"]
    assert (stored.shape, stored.scale) == ((128, 32), (original.abs().max() / 1.875).item())
    assert torch.equal(stored.data(), sfp.encode(sfp.scaled(original, stored.scale)).flatten())


@pytest.mark.filterwarnings("ignore:the file will hold no tokenizer")
def test_nuq_matrices_are_split_as_gemma_cpp_needs_them(raw, out, monkeypatch):
    monkeypatch.setattr(safetensors_file, "PIECE_VALUES", 700)
    tensors = write_raw(raw, CONFIGS["gemma2"], spread=3)
    gemma_cpp.convert(raw, out, CONFIGS["gemma2"], "nuq", container="v2")
    file, qkv, gating = gemma_cpp.read(out), tensors["qkv_ein_1"], tensors["gating_ein_1"]
    assert not [name for name in file if "_ein_" in name]
    for name, matrix in {
        "att_w_1": torch.cat(list(tensors["att_ein_1"]), 1),
        "qkv1_w_1": qkv[:2].flatten(0, 1),
        "qkv2_w_1": qkv[2:].flatten(0, 1),
        "gating1_w_1": gating[0],
        "gating2_w_1": gating[1],
        "linear_w_1": tensors["linear_w_1"],
    }.items():
        stored = file[name]
        assert (stored.shape, stored.scale) == (matrix.shape, (matrix.abs().max() / 1.875).item())
        assert torch.equal(stored.data(), nuq.encode(sfp.scaled(matrix, stored.scale)).flatten())


def test_keras_weights_are_named(tmp_path, out):
    (tmp_path / "model.weights.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(300))
    (tmp_path / "config.json").write_text("{}")
    for weights in (tmp_path / "model.weights.h5", tmp_path):
        with one_line_error("model.weights.h5 is an HDF5 file, such as Keras"):
            gemma_cpp.convert(weights, out, "2b-it")


@pytest.mark.parametrize("bad", [1.95, -2.0, math.inf, math.nan])
def test_a_value_that_upstream_loses_names_its_tensor_and_keeps_the_earlier_file(raw, out, bad):
    tensors = write_raw(raw, CONFIGS["mqa"])
    tensors["linear_w_2"][3, 5] = bad
    rewrite_raw(raw, tensors)
    out.write_bytes(b"earlier")
    advice = f"the value {bad:g} is outside.*bf16" if math.isfinite(bad) else "it holds NaN.*Repair"
    with one_line_error(f"linear_w_2: {advice}"):
        gemma_cpp.convert(raw, out, CONFIGS["mqa"])
    assert (sorted(out.parent.iterdir()), out.read_bytes()) == ([raw, out], b"earlier")


def test_a_tensor_that_no_scale_can_mend_is_named(raw, out):
    tensors = write_raw(raw, CONFIGS["griffin"])
    tensors["gr_gate_w_1"][0, 0, 0, 0] = math.inf
    rewrite_raw(raw, tensors)
    with one_line_error("gr_gate_w_1: it holds NaN or infinity"):
        gemma_cpp.convert(raw, out, CONFIGS["griffin"])


def test_a_full_disk_keeps_the_earlier_file(raw, out):
    write_raw(raw, CONFIGS["mqa"])
    out.write_bytes(b"earlier")
    with disk_full_after(5000), one_line_error("cannot write .*out.sbs", OSError):
        gemma_cpp.convert(raw, out, CONFIGS["mqa"])
    assert (sorted(out.parent.iterdir()), out.read_bytes()) == ([raw, out], b"earlier")


def test_the_input_is_never_the_output(raw, out):
    write_raw(raw, CONFIGS["mqa"])
    out.symlink_to(raw)
    for target, cause in (
        (raw, "is the input"),
        (out, "is the input"),
        (raw.parent, "is a folder"),
    ):
        with one_line_error(cause):
            gemma_cpp.convert(raw, target, CONFIGS["mqa"])


@pytest.mark.parametrize("cause", [*WRONG_KINDS, "compressed already"])
def test_wrong_kinds_of_input_are_named(raw, out, cause):
    raw.write_bytes(WRONG_KINDS.get(cause, b"SBS\n" + bytes(300)))
    with one_line_error(cause):
        gemma_cpp.convert(raw, out, "tiny")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"container": "v2"}, "cannot load the gemma family"),
        ({"weight_type": "nuq"}, "only from a v2 file"),
        ({"weight_type": "int8"}, "f32, bf16, sfp or nuq"),
        ({"model": "2b"}, "Choose from 2b-it, 2b-pt"),
        ({"model": CONFIGS["mqa"] | {"K": 3}}, "K = 3 must divide H = 2"),
        ({"model": CONFIGS["mqa"] | {"D": "32"}}, "D must be a whole number"),
        ({"model": CONFIGS["mqa"] | {"L": 10**9}}, "L must be a whole number from 1 to"),
        ({"model": CONFIGS["mqa"] | {"windw": 4}}, "'windw' is unknown"),
        ({"model": {"family": "gemma"}}, "'L' is missing"),
    ],
)
def test_choices_that_cannot_work(raw, out, arguments, message):
    write_raw(raw, CONFIGS["mqa"])
    with one_line_error(message):
        gemma_cpp.convert(raw, out, **{"model": CONFIGS["mqa"]} | arguments)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_config_file_in_any_encoding(tmp_path, encoding):
    typed = CONFIGS["mqa"] | {"family": " Gemma", "D": 32.0}
    text = json.dumps(typed, indent=1).replace("\n", "\r\n")
    (tmp_path / "sizes.json").write_bytes(text.encode(encoding))
    assert resolve(str(tmp_path / "sizes.json")) == resolve(CONFIGS["mqa"])
    (tmp_path / "sizes.json").write_bytes(text.replace("}", ', "L": 4}').encode(encoding))
    with one_line_error("'L' is given more than once"):
        resolve(tmp_path / "sizes.json")
