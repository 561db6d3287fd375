"""The ways in which a model gets to the device."""

import json

import pytest
import torch
import transformers

import fxlathe
from fxlathe._cli import main
from support.causal import causal
from support.serving import save_byte_model

pytestmark = pytest.mark.usefixtures("quick_products")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_byte_model(path := tmp_path_factory.mktemp("model") / "checkpoint")
    return path


def test_a_checkpoint_goes_to_the_device_and_back_with_the_same_bytes(folder, device, tmp_path):
    for model in (
        fxlathe.load(folder, device=device.type),
        transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device),
    ):
        assert {x.device for x in model.state_dict().values() if x.numel() > 64} == {device}
    fxlathe.save(model, tmp_path / "again")
    name = "fxlathe.safetensors"
    assert (tmp_path / "again" / name).read_bytes() == (folder / name).read_bytes()


@pytest.mark.parametrize(
    ("name", "message"), [("gpu", "is not a device"), ("cuda:99", "there is no device cuda:99")]
)
def test_a_device_that_is_not_there_is_refused_first(name, message, capsys):
    with pytest.raises(ValueError, match=message):
        fxlathe.load("no-such-folder", device=name)
    assert main(["generate", "no-such-folder", "--device", name]) == 1
    assert message in capsys.readouterr().err


def test_the_command_answers_as_on_the_cpu(folder, device, capsys):
    def answer(*flags):
        given = ["--prompt", "a", "--raw", "--max-new-tokens", "3", "--kv-dtype", "f32", "--json"]
        assert main(["generate", str(folder), *given, *flags]) == 0
        return json.loads(capsys.readouterr().out)["text"]

    assert answer("--device", device.type) == answer() != ""


def test_running_out_of_memory_is_a_clear_error_that_spoils_nothing(
    folder, device, leave_free, capsys
):
    model, ids = fxlathe.load(folder, device=device), torch.tensor([[1, 2]])
    expected = fxlathe.generate(model, ids, 1, kv_dtype="f32")
    with leave_free(0):
        assert main(["generate", str(folder), "--prompt", "a", "--device", device.type]) == 1
    assert "has no room for the model's" in capsys.readouterr().err
    with (
        leave_free(32 << 20),
        pytest.raises(torch.OutOfMemoryError, match=r"no room for this step.*shorter texts"),
    ):
        fxlathe.generate(model, ids.repeat(4000, 1), 300, kv_dtype="f32")
    assert torch.equal(fxlathe.generate(model, ids, 1, kv_dtype="f32"), expected)


def test_a_model_is_compressed_and_explained_where_it_is(device):
    model, ids = causal(), torch.tensor([[1, 2, 3]])
    expected, ours = model(ids).logits, fxlathe.compress(model.to(device))
    assert (ours(ids.to(device)).logits.cpu() - expected).norm() < 0.1 * expected.norm()
    report = fxlathe.explain(ours, ids.to(device))
    assert f"on {device}" in str(report) and f"on a plan for {device}" in str(report)
    assert "gate" in {kind for layer in report.layers for kind in layer.fused}
