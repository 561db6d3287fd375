"""Calibration on a GPU, against the same on the CPU."""

import copy
import json

import pytest
import torch

import fxlathe
from fxlathe._cli import main
from fxlathe.compression.calibration import calibrate, moments
from fxlathe.compression.modules import packed_weights
from fxlathe.kernels import library
from support.checkpoints import tiny_hf, word_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*says little", "error:cannot differentiate")


@pytest.fixture(autouse=True)
def rounded_on(device, monkeypatch):
    """The device of each second moment."""
    devices, finish = [], moments.Moments.finish

    def noted(self, groups):
        devices.append(self.channels.device)
        return finish(self, groups)

    monkeypatch.setattr(moments.Moments, "finish", noted)
    monkeypatch.setattr(calibrate, "SAMPLED_TOKENS", 1024)
    if device.type != "cuda":  # The interpreter would take minutes, and has tests of its own.
        monkeypatch.setattr(library, "has_kernels", lambda device: False)
    return devices


def test_a_model_is_calibrated_where_it_is(device, rounded_on):
    dense = tiny_hf("mixtral", num_hidden_layers=1, initializer_range=0.2, num_local_experts=2)
    held_out, ids = torch.randint(64, (2, 4, 32))
    batch = {"input_ids": ids, "attention_mask": (torch.arange(32) < 28).long().expand(4, 32)}
    ours = fxlathe.compress(copy.deepcopy(dense).to(device), [batch], weights="int4")
    assert set(rounded_on) == {device} == {w.data.device for w in packed_weights(ours).values()}
    theirs = fxlathe.compress(copy.deepcopy(dense), [batch], weights="int4")
    errors = [fxlathe.compare(dense, each, [held_out]).error for each in (ours.cpu(), theirs)]
    assert errors[0] == pytest.approx(errors[1], rel=0.2)


def test_the_command_streams_onto_the_device(device, rounded_on, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    settings = {"max_position_embeddings": 16, "hidden_size": 64, "tie_word_embeddings": True}
    tiny_hf("llama", num_hidden_layers=1, **settings).save_pretrained("dense")
    word_tokenizer().save_pretrained("dense")
    reports = []
    for name in (str(device), "cpu"):
        flags = "--weights", "int4", "--override", "*.o_proj.*=sfp", "--device", name, "--json"
        assert main(["compress", "dense", "-o", "out", *flags]) == 0
        reports.append(json.loads(capsys.readouterr().out))
    assert rounded_on == [device] * 4 + [torch.device("cpu")] * 4
    ours, theirs = ([layer["error"] for layer in each["layers"]] for each in reports)
    assert ours == pytest.approx(theirs, rel=0.2) and reports[0]["bytes"] == reports[1]["bytes"]
    assert reports[0]["divergence"]["kl"] == pytest.approx(reports[1]["divergence"]["kl"], rel=0.5)


def test_a_model_on_two_devices_is_refused(device):
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32).to(device))
    with pytest.raises(ValueError, match="runs on one device"):
        fxlathe.compress(model, [torch.randn(64, 32)])
