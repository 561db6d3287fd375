"""Folders in, and models out."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import fxlathe
from fxlathe.checkpoints import safetensors_file
from fxlathe.checkpoints.gemma_cpp import converting
from fxlathe.compression import gemma_cpp
from fxlathe.compression.modules import packed_weights
from support.faults import LFS_POINTER, one_line_error
from support.gemma import CONFIGS, hf_model, logits, rewrite_raw, write_raw

pytestmark = pytest.mark.filterwarnings("ignore:.*(hold no tokenizer|records no sizes|no soft cap)")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.sbs"


def saved(folder, name, **settings):
    model = hf_model(CONFIGS[name], **settings)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("name", "container"), [*((name, "v1") for name in CONFIGS), ("gemma2-mha", "v2")]
)
def test_a_model_survives_the_round_trip(tmp_path, out, monkeypatch, name, container):
    monkeypatch.setattr(safetensors_file, "PIECE_VALUES", 1000)
    model = saved(tmp_path / "hf", name)
    gemma_cpp.convert(tmp_path / "hf", out, weight_type="f32", container=container)
    back = gemma_cpp.to_hf(out, CONFIGS[name])
    assert type(back) is type(model)
    torch.testing.assert_close(back.state_dict(), model.state_dict())
    torch.testing.assert_close(logits(back), logits(model))


@pytest.mark.parametrize(
    ("name", "container", "order"),
    [
        ("mqa", "v1", "q0 q1 k0 v0"),
        ("gemma2-mha", "v1", "q0 k0 v0 q1 k1 v1"),
        ("gemma2-mha", "v2", "q0 q1 k0 v0 k1 v1"),
    ],
)
def test_heads_are_ordered_as_each_gemma_cpp_expects(tmp_path, out, name, container, order):
    attention = saved(tmp_path / "hf", name).model.layers[1].self_attn
    gemma_cpp.convert(tmp_path / "hf", out, weight_type="f32", container=container)
    file = gemma_cpp.read(out, CONFIGS[name])
    blocks = [getattr(attention, f"{p}_proj").weight.split(16)[int(h)] for p, h in order.split()]
    assert torch.equal(file["qkv_ein_1"].decode().view(-1, 32), torch.cat(blocks))
    assert torch.equal(
        file["att_ein_1"].decode().view(2, 32, 16)[1], attention.o_proj.weight[:, 16:]
    )


def test_a_raw_file_means_the_same_in_both_containers(tmp_path, out):
    config, results = CONFIGS["gemma2-mha"], []
    write_raw(tmp_path / "in.bin", config)
    for container in ("v1", "v2"):
        gemma_cpp.convert(tmp_path / "in.bin", out, config, container=container)
        results.append(logits(gemma_cpp.to_hf(out, config)))
    assert torch.equal(*results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shards_of_16_bits_give_the_bytes_of_one_f32_file(tmp_path, out, dtype):
    model = hf_model(CONFIGS["griffin"]).to(dtype)
    model.save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    model.float().save_pretrained(tmp_path / "single")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 1
    gemma_cpp.convert(tmp_path / "shards", out)
    gemma_cpp.convert(tmp_path / "single", tmp_path / "other.sbs")
    assert out.read_bytes() == (tmp_path / "other.sbs").read_bytes()


def test_a_v2_file_keeps_the_folders_settings_and_tokenizer(tmp_path, out):
    settings = {"sliding_window": 3, "attn_logit_softcapping": None, "final_logit_softcapping": 2.0}
    model = hf_model(CONFIGS["gemma2"] | {"Q": 8}, query_pre_attn_scalar=16, **settings)
    model.save_pretrained(tmp_path / "hf")
    (tmp_path / "hf/tokenizer.model").write_bytes(b"\n\x01x")
    gemma_cpp.convert(tmp_path / "hf", out, weight_type="f32", container="v2")
    assert gemma_cpp.read(out).tokenizer == b"\n\x01x"
    torch.testing.assert_close(logits(gemma_cpp.to_hf(out)), logits(model))


def test_a_v2_file_keeps_the_stop_tokens(tmp_path, out):
    def ends(given):
        if given:
            (tmp_path / "hf/generation_config.json").write_text(json.dumps({"eos_token_id": given}))
        gemma_cpp.convert(tmp_path / "hf", out, container="v2")
        return gemma_cpp.to_hf(out).generation_config.eos_token_id

    saved(tmp_path / "hf", "gemma2", eos_token_id=7)
    (tmp_path / "hf/generation_config.json").unlink()
    assert (ends(None), ends([9, 33])) == ([7], [9, 33])
    (tmp_path / "hf/chat_template.jinja").write_text("")
    assert (ends(1), ends([9, 33])) == ([1, 107], [9, 33])
    with one_line_error("stops at only two"):
        ends([1, 9, 33])


def test_tiny_has_its_soft_cap(tmp_path, out):
    write_raw(tmp_path / "in.bin", "tiny", spread=1)
    gemma_cpp.convert(tmp_path / "in.bin", out, "tiny", "f32")
    model = gemma_cpp.to_hf(out)
    hidden = model.model(torch.tensor([[5, 9]])).last_hidden_state[0]
    plain = hidden @ model.model.embed_tokens.weight.T
    assert plain.max() > 30
    torch.testing.assert_close(logits(model, (5, 9)), 30 * (plain / 30).tanh())


@pytest.mark.parametrize(
    ("config", "weight_type", "container", "formats"),
    [
        (CONFIGS["mha"], "sfp", "v1", {"sfp"}),
        (CONFIGS["griffin"], "sfp", "v1", {"sfp"}),
        (CONFIGS["griffin"], "bf16", "v1", {"bf16"}),
        (CONFIGS["gemma2"], "nuq", "v2", {"nuq"}),
        (CONFIGS["gemma2"] | {"Q": 256}, "fused nuq", "v2", {"nuq"}),
        (CONFIGS["gemma2"], "fused nuq", "v2", {"nuq", "sfp"}),
        (CONFIGS["gemma2"] | {"D": 18, "F": 21, "Q": 6}, "nuq", "v2", {"sfp"}),
    ],
)
def test_packed_models_compute_with_the_files_values(
    tmp_path, out, monkeypatch, config, weight_type, container, formats
):
    config = config if config["family"] == "griffin" else config | {"L": 1}
    tensors = write_raw(tmp_path / "in.bin", config)
    if container == "v2" or config["family"] == "griffin":
        for name in ("gating_ein_0", f"att_ein_{config['L'] - 1}"):
            tensors[name][0, 0, 0] = 5  # To be scaled.
        rewrite_raw(tmp_path / "in.bin", tensors)
    with monkeypatch.context() as patch:
        if weight_type == "fused nuq":  # As earlier versions wrote it.
            patch.setattr(converting, "split", lambda slot: [slot])
        stored = weight_type.removeprefix("fused ")
        gemma_cpp.convert(tmp_path / "in.bin", out, config, stored, container=container)
    file, model = gemma_cpp.read(out, config), gemma_cpp.to_hf(out, config)
    packed = {name: weight.layout.format for name, weight in packed_weights(model).items()}
    assert {format for name, format in packed.items() if ".layers." in name} == formats
    assert model.lm_head.weight_packed is model.model.embed_tokens.weight_packed
    decoded = {name: tensor.decode() for name, tensor in file.items()}
    for n in range(config["L"] if weight_type == "nuq" else 0):
        decoded[f"att_ein_{n}"] = torch.stack(decoded[f"att_w_{n}"].chunk(config["H"], 1))
        for fused in ("qkv", "gating"):
            decoded[f"{fused}_ein_{n}"] = torch.cat([decoded[f"{fused}{i}_w_{n}"] for i in (1, 2)])
    rewrite_raw(tmp_path / "in.bin", {name: decoded[name] for name in tensors})
    gemma_cpp.convert(tmp_path / "in.bin", tmp_path / "f32.sbs", config, "f32")
    dense = gemma_cpp.to_hf(tmp_path / "f32.sbs", config)
    torch.testing.assert_close(logits(model), logits(dense), rtol=1e-4, atol=1e-4)
    fxlathe.save(model, tmp_path / "checkpoint")
    assert torch.equal(logits(fxlathe.load(tmp_path / "checkpoint")), logits(model))


def edit_config(**changes):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def edit_tensors(changes):
    def edit(folder):
        path = folder / "model.safetensors"
        tensors = {name: t.clone() for name, t in load_file(path).items()} | changes
        save_file({name: t for name, t in tensors.items() if t is not None}, path)

    return edit


def edit_bytes(change):
    return lambda folder: (path := folder / "model.safetensors").write_bytes(
        change(path.read_bytes())
    )


@pytest.fixture(scope="module")
def gemma2(tmp_path_factory):
    saved(folder := tmp_path_factory.mktemp("gemma2"), "gemma2")
    return folder


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (edit_config(model_type="llama"), "model_type is 'llama'"),
        (edit_config(rope_parameters={"rope_theta": 1e6}), "rope_theta is 1000000"),
        (edit_config(query_pre_attn_scalar=7), "query_pre_attn_scalar is 7"),
        (edit_config(hidden_size="32"), "D must be a whole number"),
        (edit_config(intermediate_size=65), r"the config says \(65, 32\)"),
        (edit_config(quantization_config={"quant_method": "awq"}), "quantised already"),
        (edit_tensors({UP: torch.zeros(64, 32, dtype=torch.int8)}), "I8, so .* quantised already"),
        (edit_tensors({UP: None}), f"lacks the tensor {UP}"),
        (edit_tensors({UP: torch.full((64, 32), 3.0)}), f"{UP}.*outside.*--container v2"),
        (edit_tensors({"model.layers.0.self_attn.q_proj.bias": torch.ones(32)}), "has no place"),
        (edit_tensors({"lm_head.weight": torch.ones(120, 32)}), "differs from the embedding"),
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "has an adapter"),
        (edit_config(transformers_weights="other.bin"), "has no model.safetensors"),
        (edit_bytes(lambda data: data[:-9]), "truncated or corrupt"),
        (edit_bytes(lambda data: LFS_POINTER), "Git LFS pointer"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
    ],
)
def test_folders_that_gemma_cpp_would_misread_are_refused(tmp_path, out, gemma2, edit, message):
    edit(shutil.copytree(gemma2, tmp_path / "hf"))
    with one_line_error(message):
        gemma_cpp.convert(tmp_path / "hf", out)
    assert not out.exists()


def test_a_folder_is_checked_against_the_named_model(tmp_path, out):
    saved(tmp_path / "hf", "mqa")
    with one_line_error("is gemma with L=3, .*not gemma with L=18"):
        gemma_cpp.convert(tmp_path / "hf", out, "2b-it")
    with pytest.warns(UserWarning, match="records no sizes"):
        gemma_cpp.convert(tmp_path / "hf", out)
    with one_line_error("its config is needed"):
        gemma_cpp.to_hf(out)
