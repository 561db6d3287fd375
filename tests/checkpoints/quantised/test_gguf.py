import gguf
import numpy as np
import pytest
import torch

import fxlathe
from fxlathe._cli import main
from fxlathe.checkpoints.quantised.gguf_configs import ARCHITECTURES
from fxlathe.checkpoints.quantised.gguf_file import GgufFile
from fxlathe.checkpoints.quantised.gguf_header import metadata_of
from fxlathe.compression.modules import packed_weights
from fxlathe.formats.linear import unpack
from support.gguf_files import GGUF, quantising, rewritten, vocabulary
from support.grids import packed_grid

IDS = torch.arange(24)[None] * 7 % 32
NAMES = sorted(path.stem for path in GGUF.glob("*.gguf"))
TYPES = gguf.GGMLQuantizationType


def test_every_architecture_has_a_file():
    found = {metadata_of(GGUF / f"{name}.gguf")["general.architecture"] for name in NAMES}
    assert found == ARCHITECTURES.keys()


@pytest.mark.parametrize("name", NAMES)
def test_what_llama_cpp_converted_gives_its_originals_logits(name):
    model = fxlathe.load(GGUF / f"{name}.gguf")
    model.set_attn_implementation("eager")
    expected = torch.from_numpy(np.load(GGUF / f"{name}.npy"))
    torch.testing.assert_close(model(IDS).logits[0, -4:], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "error"),
    [
        ("Q4_0", 0),
        ("Q8_0", 0),
        ("IQ4_NL", 0),
        ("MXFP4", 0),
        ("Q4_1", 1e-3),
        ("Q4_K", 1e-3),
        ("IQ4_XS", 1e-3),
    ],
)
def test_random_blocks_are_what_the_library_decodes(kind, error, tmp_path):
    block, size = gguf.GGML_QUANT_SIZES[TYPES[kind]]
    data = np.random.default_rng(0).integers(256, size=(19, 512 // block, size), dtype=np.uint8)
    scales = [0] if kind == "MXFP4" else [1, 3] if kind in ("Q4_1", "Q4_K") else [1]
    data[..., scales] = data[..., scales] & 0x87 | 0x18  # Of a size that scales have.
    only = lambda name, _: (data.reshape(19, -1), TYPES[kind]) if "embd" in name else None  # noqa: E731
    [lazy] = GgufFile(rewritten("llama", tmp_path / "a.gguf", only)).tensors.values()
    values = unpack(*packed_grid(*lazy.grids()), torch.float32)
    expected = torch.from_numpy(gguf.dequantize(data.reshape(19, -1), TYPES[kind]))
    peaks = expected.view(-1, 32).abs().amax(1, keepdim=True)
    assert ((values - expected).view(-1, 32).abs() <= 2 * error * peaks).all()


def decoded(path):
    """The model with the floats that the library decodes from the file."""
    stored = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    floats = path.with_name("floats.gguf")
    return fxlathe.load(rewritten(path.stem, floats, lambda name, _: (stored[name], None)))


@pytest.mark.parametrize(
    ("name", "kind", "format"),
    [("llama", "Q4_0", "q4"), ("qwen35moe", "Q8_0", "q8"), ("gpt-oss", "MXFP4", "fp4")],
)
def test_a_grid_survives_every_move_of_rows_and_a_checkpoint(name, kind, format, tmp_path, capsys):
    path = rewritten(name, tmp_path / f"{name}.gguf", quantising(kind))
    model, dense = fxlathe.load(path), decoded(path)
    assert f"{kind} kept exactly." in capsys.readouterr().err
    packed = packed_weights(model)
    assert {each.layout.format for each in packed.values()} == {format}
    assert {name for name, _ in dense.named_parameters() if name.endswith("proj")} <= packed.keys()
    for own, expected in dense.named_parameters():
        assert torch.equal(model.get_parameter(own).clone(), expected), own
    logits = model(IDS).logits
    assert (logits - dense(IDS).logits).norm(dim=-1).median() < 0.05 * logits.norm(dim=-1).median()
    fxlathe.save(model, tmp_path / "saved")
    assert torch.equal(fxlathe.load(tmp_path / "saved")(IDS).logits, logits)


def test_another_type_is_converted_and_a_split_file_opens_by_any_part(tmp_path, capsys):
    whole = rewritten("llama", tmp_path / "llama.gguf", quantising("Q5_0"))
    rewritten("llama", tmp_path / "part.gguf", quantising("Q5_0"), split_max_tensors=8)
    model = fxlathe.load(last := tmp_path / "part-00002-of-00002.gguf")
    assert "8 Q5_0 converted to int8" in capsys.readouterr().err
    for name, expected in decoded(whole).named_parameters():
        assert (model.get_parameter(name) - expected).norm() <= 0.01 * expected.norm()
    (tmp_path / "part-00001-of-00002.gguf").unlink()
    with pytest.raises(FileNotFoundError, match=r"00001-of-00002.gguf is missing"):
        fxlathe.load(last)


def test_the_commands_keep_its_values_unless_they_are_given_a_format(tmp_path, capsys):
    path = str(rewritten("llama", tmp_path / "a.gguf", quantising("Q4_0"), vocabulary()))
    model, tokenizer = fxlathe.load(path), fxlathe.load_tokenizer(path)
    assert tokenizer.tokenize("a12<|im_end|>") == ["a", "1", "2", "<|im_end|>"]
    assert model.generation_config.eos_token_id == [2, 0]
    ids = tokenizer("abc", return_tensors="pt").input_ids
    expected = model.generate(ids, max_new_tokens=4, disable_compile=True)[0, 3:]
    command = ["--prompt", "abc", "--raw", "--max-new-tokens", "4", "--kv-dtype", "f32"]
    assert main(["generate", path, *command]) == 0
    assert tokenizer.decode(expected, skip_special_tokens=True) in capsys.readouterr().out
    assert main(["compress", path, "-o", out := str(tmp_path / "out")]) == 0
    assert torch.equal(fxlathe.load(out)(IDS).logits, model(IDS).logits)
    assert fxlathe.load_tokenizer(out).tokenize("a12") == ["a", "1", "2"]
    assert "license: mit" in (tmp_path / "out/README.md").read_text()
    assert main(["compress", path, "-o", out, "--weights", "int6", "--calibration", "none"]) == 0
    assert "rounding it again" in capsys.readouterr().err
    assert {w.layout.format for w in packed_weights(fxlathe.load(out)).values()} == {"int6", "int8"}


def test_a_tokenizer_starts_a_text_as_llama_cpp_does(tmp_path):
    start = {"tokenizer.ggml.bos_token_id": 1}
    path = rewritten("llama", tmp_path / "a.gguf", metadata=vocabulary("llama-bpe") | start)
    assert fxlathe.load_tokenizer(path)("12").input_ids == [1, 4]
    pieces = {"model": "llama", "tokens": ["<unk>", "<s>", "</s>", "▁", "a", "▁a"]}
    pieces |= {"scores": [0.0] * 6, "token_type": [2, 3, 3, 1, 1, 1], "eos_token_id": 2}
    for prefix, expected in [(True, [1, 3, 5]), (False, [1, 5])]:
        own = {f"tokenizer.ggml.{k}": v for k, v in (pieces | {"add_space_prefix": prefix}).items()}
        path = rewritten("llama", tmp_path / f"{prefix}.gguf", metadata=own | start)
        assert fxlathe.load_tokenizer(path)(" a").input_ids == expected


def test_phi3s_markers_take_the_space_after_them(tmp_path):
    pieces = {"model": "llama", "tokens": ["<unk>", "<s>", "<|user|>", "▁", "a", "▁a"]}
    pieces |= {"scores": [0.0] * 6, "token_type": [2, 3, 3, 1, 1, 1], "add_bos_token": False}
    own = {f"tokenizer.ggml.{key}": value for key, value in pieces.items()}
    path = rewritten("phi3", tmp_path / "a.gguf", metadata=own)
    assert fxlathe.load_tokenizer(path)("<|user|>\na").input_ids == [2, 5]


def test_settings_that_change_nothing_in_llama_cpp_change_nothing(tmp_path):
    idle = {"rope.scaling.yarn_attn_factor": 0.9, "vision.block_count": 2, "attention.causal": True}
    metadata = {f"qwen2.{key}": value for key, value in idle.items()}
    model = fxlathe.load(rewritten("qwen2", tmp_path / "a.gguf", metadata=metadata))
    assert torch.equal(model(IDS).logits, fxlathe.load(GGUF / "qwen2.gguf")(IDS).logits)


def test_an_unknown_way_to_split_text_is_refused(tmp_path):
    path = rewritten("llama", tmp_path / "a.gguf", metadata=vocabulary("jais"))
    with pytest.raises(OSError, match=r"splits text as 'jais'.*tokenizer.json"):
        fxlathe.load_tokenizer(path)


def without(dropped):
    return lambda name, values: None if dropped in name else (values, None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": {"general.architecture": "rwkv7"}}, "architecture is rwkv7, and .* llama"),
        ({"metadata": {"llama.attention.max_alibi_bias": 8.0}}, "setting attention.max_alibi_bias"),
        ({"metadata": {"prism.hadamard.version": 1}}, "does not know its setting prism"),
        ({"metadata": {"llama.feed_forward_length": 96}}, r"is \(64, 32\), where its settings"),
        ({"metadata": {"llama.attention.head_count": 0}}, "settings do not describe"),
        ({"tensor": without("ffn_down")}, "no tensor for model.layers.0.mlp.down_proj"),
        ({"tensor": without("attn_q.bias")}, "no use for its tensor blk.0.attn_k.bias"),
    ],
)
def test_what_would_give_another_model_is_refused(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        fxlathe.load(rewritten("llama", tmp_path / "a.gguf", **changes))


@pytest.mark.parametrize("kept", [10, 400, -100])
def test_a_truncated_file_is_named(kept, tmp_path):
    (path := tmp_path / "a.gguf").write_bytes((GGUF / "llama.gguf").read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"a.gguf is truncated"):
        fxlathe.load(path)
