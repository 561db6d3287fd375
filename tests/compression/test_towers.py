"""Calibration of models that take pictures or sound."""

import pytest
import torch
import transformers

import fxlathe
from fxlathe.compression.calibration import calibrate
from fxlathe.compression.modules import packed_weights
from fxlathe.formats.linear import unpack
from support.backend import compressed, error, spy  # noqa: F401

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(is coarse|says little)", "error:cannot differentiate", "error:no calibration input"
)
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}
MIXING = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -3, 64)


def picture_and_text():
    pixels = (torch.randn(4, 3, 64) @ MIXING.T).view(4, 3, 8, 8).repeat(1, 1, 4, 4)
    ids = torch.randint(1, 96, (4, 24)).index_fill(1, torch.arange(16), 0)
    return transformers.BatchFeature({"input_ids": ids, "pixel_values": pixels})


def seen_by(model, inputs):
    return model.model.multi_modal_projector(model.model.vision_tower(inputs.pixel_values)[0])


@torch.no_grad()
def test_pictures_calibrate_the_tower_and_text_alone_leaves_it_as_without_data(monkeypatch):
    monkeypatch.setattr(calibrate, "SAMPLED_TOKENS", 512)
    monkeypatch.setattr(calibrate, "MEASURED_TOKENS", 1)
    monkeypatch.setattr(calibrate, "_FEWEST_TOKENS", 1)
    config = transformers.LlavaConfig(
        vision_config=transformers.SiglipVisionConfig(
            **SIZES, image_size=32, patch_size=8, vision_use_head=False
        ),
        text_config=transformers.LlamaConfig(**SIZES, vocab_size=96, max_position_embeddings=64),
        image_token_index=0,
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
    )
    dense = transformers.LlavaForConditionalGeneration(config).eval()
    torch.manual_seed(0)  # torch's releases draw initial weights differently.
    for matrix in (each for each in dense.parameters() if each.dim() > 1):
        matrix.normal_(std=matrix[0].numel() ** -0.5)
    table = dense.get_input_embeddings().weight
    table.copy_(table @ MIXING.T)  # As in a trained model, the inputs favour some directions.
    held_out, *batches = (picture_and_text() for _ in range(9))
    text = {"input_ids": torch.randint(1, 96, (4, 24))}
    options = {"weights": "int4", "overrides": {"*embed*": None}}
    plain, fitted = (
        compressed(dense, calibration=given, **options) for given in (None, [text, *batches])
    )
    for run in (seen_by, lambda model, inputs: model(**inputs).logits):
        errors = [error(run(model, held_out), run(dense, held_out)) for model in (fitted, plain)]
        assert errors[0] < 0.9 * errors[1]
    with pytest.warns(UserWarning, match="no calibration input reaches 8 .*vision_tower"):
        blind = packed_weights(compressed(dense, calibration="self", **options))
    for name, weight in packed_weights(plain).items():
        if "proj" in name or "fc" in name:
            assert torch.equal(blind[name].data, weight.data) == ("language" not in name), name


@torch.no_grad()
def test_an_encoder_decoder_is_calibrated_on_its_own_answers():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    config = transformers.WhisperConfig(
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
        vocab_size=96,
        d_model=64,
        num_mel_bins=64,
        decoder_start_token_id=1,
        max_source_positions=32,
        max_target_positions=24,
        begin_suppress_tokens=None,
    )
    dense = transformers.WhisperForConditionalGeneration(config).eval()
    held_out, *batches = ({"input_features": MIXING @ torch.randn(8, 64, 64)} for _ in range(4))
    held_out["decoder_input_ids"] = dense.generate(**held_out, max_new_tokens=8)
    options = {"weights": "int4", "overrides": {"*.embed_positions.weight": None}}
    plain, fitted = (
        compressed(dense, calibration=given, **options)(**held_out) for given in (None, batches)
    )
    for key, wanted in dense(**held_out, use_cache=False).items():
        assert error(fitted[key], wanted) < 0.8 * error(plain[key], wanted), key


class Positions(torch.nn.Embedding):
    def forward(self, ids):
        return self.weight[ids] + self.weight.index_select(0, ids[0].abs())


def test_an_indexed_table_unpacks_only_its_rows(spy):  # noqa: F811
    table, ids = compressed(Positions(9, 32)), torch.tensor([[3, -1], [0, -9]])
    dense = table.weight.clone()
    assert torch.equal(spy.call(fxlathe.compile(table), ids), dense[ids] + dense[[3, 1]])
    assert unpack not in {node.target for node in spy.graphs[0].graph.nodes}
