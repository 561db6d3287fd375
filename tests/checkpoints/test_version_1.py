"""The fixtures were written once, and are never written again: users' checkpoints are like them."""

import json
from pathlib import Path

import pytest
import torch

import fxlathe
from fxlathe.compression.modules import packed_weights
from fxlathe.formats.linear import unpack
from support.checkpoints import IDS, V1_FORMATS, Net, skeleton

FIXTURES = Path(__file__).parents[1] / "fixtures"


def assert_as_recorded(name, model, outputs):
    expected = json.loads((FIXTURES / f"{name}.expected.json").read_text())
    weights = packed_weights(model)
    assert weights.keys() == expected["row_probes"].keys()
    for key, weight in weights.items():
        parts = weight.data.view(-1, weight.layout.nbytes)
        rows = torch.cat([unpack(part, str(weight.layout), torch.float32) for part in parts])
        probes = rows @ torch.arange(1, weight.layout.cols + 1).sin()
        assert probes.tolist() == pytest.approx(expected["row_probes"][key], abs=2e-5), key
    # An activation on the edge of two int8 levels may round either way.
    recorded = torch.tensor(expected["outputs"])
    assert (outputs.flatten() - recorded).norm() < 0.01 * recorded.norm()


def test_every_format_and_kind_of_tensor(isa):
    model = fxlathe.load(FIXTURES / "net-v1", skeleton(lambda: Net(V1_FORMATS)), verify=True)
    assert {weight.layout.format for weight in packed_weights(model).values()} == set(V1_FORMATS)
    assert model.head.weight_packed is model.table.weight_packed
    assert_as_recorded("net-v1", model, model(IDS))


def test_a_hugging_face_model_with_its_tokenizer():
    from transformers import AutoTokenizer

    model = fxlathe.load(FIXTURES / "llama-v1", verify=True)
    assert_as_recorded("llama-v1", model, model(IDS[None]).logits)
    assert AutoTokenizer.from_pretrained(FIXTURES / "llama-v1")("b a").input_ids == [3, 2]
