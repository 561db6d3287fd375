"""The folders in fixtures/quantised, which each quantiser wrote and decoded itself."""

import hashlib
import json
import operator
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fxlathe
from fxlathe._cli import main
from fxlathe.checkpoints.quantised.importing import import_model
from fxlathe.compression.modules import packed_weights
from support.checkpoints import tiny_hf

FOLDERS = Path(__file__).parents[2] / "fixtures/quantised"
IDS = torch.arange(12)[None] * 7 % 32
FORMATS = {
    **dict.fromkeys(["gptq-4", "gptq-3", "awq", "auto-round", "w4a16", "w4a16-experts"], "q4"),
    **dict.fromkeys(["gptq-8", "w8a8", "llm-int8"], "q8"),
    "mxfp4": "fp4",
    "nf4": "nf4",
    "nf4-conv1d": "nf4",
    **dict.fromkeys(["nvfp4", "fp8", "fp4"], "int8"),
}


def digest(weight):
    return hashlib.sha256((weight.detach().float() + 0).contiguous().numpy()).hexdigest()[:16]


@pytest.mark.parametrize("name", FORMATS)
def test_the_weights_are_those_that_their_own_library_decodes(name, capsys):
    decoded = json.loads((FOLDERS / name / "decoded.json").read_text())
    model, source = fxlathe.load(FOLDERS / name), import_model(FOLDERS / name, keep=False)
    is_kept = FORMATS[name] != "int8"
    assert ("kept exactly" if is_kept else "converted to int8") in capsys.readouterr().err
    formats = {own: each.layout.format for own, each in packed_weights(model).items()}
    assert formats == dict.fromkeys(decoded, FORMATS[name])
    for own, expected in decoded.items():
        ours, theirs = (operator.attrgetter(own)(each).clone() for each in (model, source))
        assert digest(theirs) == expected, own
        assert torch.equal(ours, theirs) if is_kept else (ours - theirs).norm() < 0.01 * ours.norm()
    logits, expected = model.float()(IDS).logits, source.float()(IDS).logits
    assert (logits - expected).norm() < 0.04 * expected.norm()


def quantised(model, folder, settings, change):
    model.config.quantization_config = settings
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    tensors = {}
    for name, tensor in model.state_dict().items():
        tensors |= change(name, tensor) or {name: tensor.clone()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_mxfp4_experts_are_what_transformers_decodes(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    expected = {}

    def change(name, tensor):
        if name.endswith("proj"):
            count, cols, rows = tensor.shape
            blocks = torch.randint(256, (count, rows, cols // 32, 16), dtype=torch.uint8)
            scales = torch.randint(118, 124, blocks.shape[:-1], dtype=torch.uint8)
            expected[name] = convert_moe_packed_tensors(blocks, scales).float()
            return {f"{name}_blocks": blocks, f"{name}_scales": scales}

    dense = tiny_hf("gpt_oss", num_local_experts=3, num_experts_per_tok=2, num_hidden_layers=1)
    model = fxlathe.load(quantised(dense, tmp_path, {"quant_method": "mxfp4"}, change))
    assert packed_weights(model).keys() == expected.keys()
    for name, values in expected.items():
        assert torch.equal(model.get_parameter(name).clone(), values)


def test_fp8_blocks_are_what_transformers_decodes_in_stacks_too(tmp_path):
    stacks = {}

    def change(name, tensor):
        if "proj" in name:
            scales = torch.rand(*tensor.shape[:-2], tensor.shape[-2] // 16, tensor.shape[-1] // 32)
            codes = (99 * tensor).to(torch.float8_e4m3fn)
            if tensor.dim() == 3:
                stacks[name] = codes.float() * torch.kron(scales, torch.ones(1, 16, 32))
            return {name: codes, f"{name}_scale_inv": scales}

    settings = {"quant_method": "fp8", "weight_block_size": [16, 32]}
    quantised(tiny_hf("llama", num_hidden_layers=1), tmp_path, settings, change)
    config = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    for name, values in import_model(tmp_path, keep=False).named_parameters():
        assert torch.equal(values, theirs.get_parameter(name)), name
    quantised(tiny_hf("mixtral", num_hidden_layers=1), tmp_path, settings, change)
    model = fxlathe.load(tmp_path)
    assert len(stacks) == 2 and stacks.keys() < packed_weights(model).keys()
    for name, values in stacks.items():
        assert (model.get_parameter(name) - values).norm() < 0.01 * values.norm()


def edited(name, folder, settings=None, edit=None):
    shutil.copytree(FOLDERS / name, folder)
    config = json.loads((folder / "config.json").read_text())
    (settings or (lambda _: None))(config)
    (folder / "config.json").write_text(json.dumps(config))
    if edit:
        edit(tensors := {n: t.clone() for n, t in load_file(folder / "model.safetensors").items()})
        save_file(tensors, folder / "model.safetensors")
    return folder


def test_awqs_scales_of_activations_go_into_the_next_layer(tmp_path):
    scales = {"model.layers.0.mlp.act.scales": (divisors := torch.rand(128) + 0.5)}
    model = fxlathe.load(edited("awq", tmp_path / "a", edit=lambda tensors: tensors.update(scales)))
    expected = fxlathe.load(FOLDERS / "awq").get_parameter(f"{DOWN}.weight") / divisors
    assert (model.get_parameter(f"{DOWN}.weight") - expected).norm() < 0.01 * expected.norm()


def old_gptq(config):
    config |= {"architectures": ["LLaMAForCausalLM"], "mlp_bias": True}
    del config["quantization_config"]["quant_method"]


def ordered_by_group(config):
    for group in config["quantization_config"]["config_groups"].values():
        group["weights"]["actorder"] = "group"


def with_biases(tensors):
    scales = [(name, each) for name, each in tensors.items() if name.endswith("scales")]
    tensors |= {name.replace("scales", "bias"): 0 * each[0] for name, each in scales}


@pytest.mark.parametrize(
    ("name", "settings", "edit"),
    [("gptq-4", old_gptq, with_biases), ("w4a16", ordered_by_group, None)],
)
def test_what_older_releases_wrote_gives_the_same_model(name, settings, edit, tmp_path):
    model = fxlathe.load(edited(name, tmp_path / "old", settings, edit))
    assert torch.equal(model(IDS).logits, fxlathe.load(FOLDERS / name)(IDS).logits)


def test_a_command_packs_what_the_quantiser_left_dense(tmp_path, capsys):
    source, out = str(FOLDERS / "gptq-4"), str(tmp_path / "out")
    assert main(["compress", source, "-o", out]) == 0
    packed, theirs = packed_weights(fxlathe.load(out)), packed_weights(fxlathe.load(source))
    assert all(torch.equal(packed.pop(name).data, each.data) for name, each in theirs.items())
    assert [each.layout.format for each in packed.values()] == ["int8", "int8"]
    assert main(["compress", source, "-o", out, "--calibration", "self"]) == 1
    assert "nothing to calibrate" in capsys.readouterr().err


DOWN = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize(
    ("name", "settings", "edit", "message"),
    [
        ("awq", {"quant_method": "hqq"}, None, "quant_method is 'hqq', and fxlathe reads gptq"),
        ("awq", {"version": "gemv"}, None, "awq with the version gemv"),
        ("gptq-4", {"checkpoint_format": "marlin"}, None, "gptq with the format marlin"),
        ("w4a16", {"transform_config": {"config_groups": 1}}, None, "a transform_config"),
        ("gptq-4", {}, lambda t: t.pop(f"{DOWN}.qzeros"), "down_proj: it has no qzeros"),
        ("gptq-4", {}, lambda t: t[f"{DOWN}.g_idx"].zero_(), "g_idx does not give each group"),
        ("awq", {}, lambda t: t[f"{DOWN}.scales"].fill_(torch.nan), "scales that are NaN"),
        ("awq", {}, lambda t: t.update({f"{DOWN}.pre_scale": torch.ones(1)}), "would not use"),
        (
            "awq",
            {},
            lambda t: t.update({"model.layers.0.mlp.factor": torch.ones(1)}),
            "would not use",
        ),
        ("fp8", {}, lambda t: t.pop(f"{DOWN}.weight_scale"), "is FP8, and has no scale"),
        ("nf4", {}, lambda t: t.pop(f"{DOWN}.weight.absmax"), "tensors or settings are wrong"),
        ("awq", {}, lambda t: t.pop("model.norm.weight"), "lacks 1 of its weights"),
    ],
)
def test_what_would_give_another_model_is_refused(name, settings, edit, message, tmp_path):
    folder = edited(name, tmp_path / "a", lambda c: c["quantization_config"].update(settings), edit)
    with pytest.raises(ValueError, match=message):
        fxlathe.load(folder)
