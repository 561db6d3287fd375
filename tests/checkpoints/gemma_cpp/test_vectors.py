"""Against the files that gemma.cpp itself wrote."""

import hashlib

import numpy as np
import pytest
import torch

from fxlathe.checkpoints.gemma_cpp.container import write_blobs
from fxlathe.checkpoints.gemma_cpp.models import resolve
from fxlathe.checkpoints.gemma_cpp.records import config_bytes, toc_entry
from fxlathe.checkpoints.gemma_cpp.slots import slots_of
from fxlathe.compression import gemma_cpp
from fxlathe.compression.modules import packed_weights
from fxlathe.formats import nuq, sfp
from support.gemma import logits, rewrite_raw
from support.vectors import manifest_entry, vector, vector_path

MICRO = ["micro-mqa", "micro-mha", "micro-gqa", "micro-griffin"]
TYPES = ["f32", "bf16", "sfp"]
V2_SETTINGS = {"name": "micro", "max_seq_len": 32, "window": 16}


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def raw_tensors(name):
    slots = slots_of(resolve(manifest_entry(name)))
    values = vector(f"{name}.bin").split([slot.size for slot in slots])
    return {slot.name: flat.view(slot.shape) for slot, flat in zip(slots, values, strict=True)}


def v2_input():
    tensors = raw_tensors("micro-gqa")
    return {n: t * 16 if n.startswith(("qkv", "gating")) else t for n, t in tensors.items()}


@pytest.mark.parametrize("name", MICRO)
@pytest.mark.parametrize("weight_type", TYPES)
def test_v1_files_have_upstreams_hashes(tmp_path, name, weight_type):
    entry, raw = manifest_entry(name), vector_path(f"{name}.bin")
    assert sha256(raw) == entry["bin_sha256"]
    gemma_cpp.convert(raw, tmp_path / "out.sbs", entry, weight_type)
    assert sha256(tmp_path / "out.sbs") == entry["sbs_sha256"][weight_type]


@pytest.mark.parametrize("weight_type", TYPES)
def test_tiny_has_the_unmodified_converters_hashes(tmp_path, weight_type):
    entry = manifest_entry("tiny")
    h = (np.arange(365440, dtype=np.uint32) + entry["seed"]) * np.uint32(2654435761)
    h = (h ^ h >> 15) * np.uint32(2246822519)
    h = (h ^ h >> 13).astype(np.int64)
    (((h >> 8) - 2**23) / 2.0 ** (23 + (h & 15))).astype("<f4").tofile(tmp_path / "tiny.bin")
    assert sha256(tmp_path / "tiny.bin") == entry["bin_sha256"]
    gemma_cpp.convert(tmp_path / "tiny.bin", tmp_path / "tiny.sbs", "tiny", weight_type)
    assert sha256(tmp_path / "tiny.sbs") == entry["sbs_sha256"][weight_type]


@pytest.mark.filterwarnings("ignore:the file will hold no tokenizer")
def test_the_v2_file_is_reproduced(tmp_path):
    rewrite_raw(tmp_path / "in.bin", v2_input())
    config = manifest_entry("micro-gqa") | V2_SETTINGS
    gemma_cpp.convert(tmp_path / "in.bin", tmp_path / "out.sbs", config, container="v2")
    assert (tmp_path / "out.sbs").read_bytes() == vector_path("v2-sfp.sbs").read_bytes()


def split_v2_input():
    tensors = v2_input()
    for layer in range(2):
        qkv, gating = tensors[f"qkv_ein_{layer}"], tensors[f"gating_ein_{layer}"]
        tensors[f"att_w_{layer}"] = tensors[f"att_ein_{layer}"].transpose(0, 1)
        tensors[f"qkv1_w_{layer}"], tensors[f"qkv2_w_{layer}"] = qkv[:4], qkv[4:]
        tensors[f"gating1_w_{layer}"], tensors[f"gating2_w_{layer}"] = gating
    return tensors


def test_the_mixed_v2_file_is_reproduced_from_the_parts(tmp_path):
    listed, tensors, entries = manifest_entry("v2-mixed")["tensors"], split_v2_input(), []
    encoders = {"sfp": sfp.encode, "nuq": nuq.encode, "bf16": torch.Tensor.bfloat16}
    blobs = {}
    for name, kind, rows, cols, _ in listed:
        values = tensors[name].flatten()
        scale = sfp.scale_for(values) if kind in ("sfp", "nuq") else 1.0
        encoded = encoders.get(kind, torch.clone)(sfp.scaled(values, scale))
        blobs[name] = [encoded.view(torch.uint8).numpy().tobytes()]
        entries.append(toc_entry(name, kind, (rows, cols), scale))
    config = config_bytes(resolve(manifest_entry("micro-gqa") | V2_SETTINGS), "nuq")
    blobs |= {"config": [config], "tokenizer": [b"unavailable"], "toc": entries}
    write_blobs(tmp_path / "out.sbs", 2, blobs)
    assert (tmp_path / "out.sbs").read_bytes() == vector_path("v2-mixed.sbs").read_bytes()


@pytest.mark.filterwarnings("ignore:the file will hold no tokenizer")
def test_split_tensors_have_upstreams_names_shapes_and_nuq_bytes(tmp_path):
    rewrite_raw(tmp_path / "in.bin", v2_input())
    config = manifest_entry("micro-gqa") | V2_SETTINGS
    gemma_cpp.convert(tmp_path / "in.bin", tmp_path / "out.sbs", config, "nuq", container="v2")
    ours, theirs = gemma_cpp.read(tmp_path / "out.sbs"), gemma_cpp.read(vector_path("v2-mixed.sbs"))
    assert {n: t.shape for n, t in ours.items()} == {n: t.shape for n, t in theirs.items()}
    assert theirs["gating1_w_0"].type == "nuq"
    for name in (name for name, tensor in theirs.items() if tensor.type == "nuq"):
        assert ours[name].scale == theirs[name].scale
        assert torch.equal(ours[name].data(), theirs[name].data())


@pytest.mark.parametrize("name", ["v2-sfp", "v2-mixed"])
def test_v2_files_are_listed_as_upstream_lists_them(name):
    file, tensors = gemma_cpp.read(vector_path(f"{name}.sbs")), split_v2_input()
    expected = [[*row[:4], np.float32(row[4])] for row in manifest_entry(name)["tensors"]]
    assert [[t.name, t.type, *t.shape, t.scale] for t in file.values()] == expected
    assert (file.version, file.tokenizer) == (2, None)
    for tensor in file.values():
        original = tensors[tensor.name].reshape(tensor.shape)
        bound = {"f32": 0, "bf16": 2**-8, "sfp": 2**-4, "nuq": 0.1}[tensor.type]
        assert (tensor.decode() - original).norm() <= bound * original.norm()


@pytest.mark.parametrize("name", [*(f"{name}.sfp" for name in MICRO), "micro-griffin.bf16"])
def test_v1_files_decode_to_their_input(name):
    model = name.partition(".")[0]
    file = gemma_cpp.read(vector_path(f"{name}.sbs"), manifest_entry(model))
    decoded = {name: tensor.decode() for name, tensor in file.items()}
    torch.testing.assert_close(decoded, raw_tensors(model), rtol=0.15, atol=1e-5)


@pytest.mark.parametrize("name", MICRO)
def test_logits_are_gemma_cpps(tmp_path, name):
    entry = manifest_entry(name)
    gemma_cpp.convert(vector_path(f"{name}.bin"), tmp_path / "f32.sbs", entry, "f32")
    ours = logits(gemma_cpp.to_hf(tmp_path / "f32.sbs", entry), entry["tokens"])
    torch.testing.assert_close(ours.flatten(), vector(f"{name}.logits.f32"), rtol=0, atol=0.03)


def test_split_and_mixed_tensors_stay_packed_and_mean_what_they_decode_to(tmp_path):
    file = gemma_cpp.read(vector_path("v2-mixed.sbs"))
    model = gemma_cpp.to_hf(vector_path("v2-mixed.sbs"))
    formats = {name: weight.layout.format for name, weight in packed_weights(model).items()}
    parts = ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.down"]
    stored = [formats[f"model.layers.0.{part}_proj.weight"] for part in parts]
    assert stored == ["sfp", "bf16", "bf16", "sfp", "nuq", "nuq"]
    decoded = {name: tensor.decode() for name, tensor in file.items()}
    for n in range(2):
        decoded[f"att_ein_{n}"] = decoded[f"att_w_{n}"].view(32, 4, 16).transpose(0, 1)
        for fused in ("qkv", "gating"):
            decoded[f"{fused}_ein_{n}"] = torch.cat([decoded[f"{fused}{i}_w_{n}"] for i in (1, 2)])
    config = manifest_entry("micro-gqa") | V2_SETTINGS
    rewrite_raw(tmp_path / "in.bin", {s.name: decoded[s.name] for s in slots_of(resolve(config))})
    gemma_cpp.convert(tmp_path / "in.bin", tmp_path / "f32.sbs", config, "f32")
    dense, tokens = gemma_cpp.to_hf(tmp_path / "f32.sbs", config), range(24)
    torch.testing.assert_close(logits(model, tokens), logits(dense, tokens), rtol=0, atol=1e-3)
