"""Weights read alike from a Hugging Face folder and a checkpoint."""

import pytest
import torch
from safetensors.torch import save_file

import fxlathe
from fxlathe.checkpoints import safetensors_file
from fxlathe.checkpoints.hf_folder import dense_config, weights_in
from fxlathe.checkpoints.manifest import TENSORS
from fxlathe.checkpoints.safetensors_file import stored_tensors
from support.checkpoints import tiny_hf
from support.faults import one_line_error


@pytest.mark.filterwarnings("ignore:.*dense weights only")
def test_every_source_gives_the_same_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_file, "PIECE_VALUES", 100)
    model = tiny_hf("llama", num_hidden_layers=1)
    model.model.layers[0].mlp.bfloat16()
    model.save_pretrained(tmp_path / "hf", max_shard_size="9KB")
    fxlathe.save(model, tmp_path / "ours")
    live = dict(model.named_parameters())
    folder = weights_in(tmp_path / "hf", dense_config(tmp_path / "hf"))
    for source in (folder, stored_tensors(tmp_path / "ours" / TENSORS)):
        for name, expected in live.items():
            lazy, pieces = source[name], list(source[name].pieces())
            assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
            assert torch.equal(torch.cat(pieces), expected.flatten())
            assert max(piece.numel() for piece in pieces) <= 100
            for start, stop in ((2, 9), (5, 5), (3, 999)):
                assert torch.equal(lazy.rows(start, stop).read(), expected[start:stop])


def test_a_tensor_is_read_only_when_it_is_asked_for(tmp_path):
    save_file({"a": torch.ones(4, 4)}, file := tmp_path / "file")
    lazy = stored_tensors(file)["a"]
    file.write_bytes(file.read_bytes()[:-1])
    assert torch.equal(lazy.rows(0, 3).read(), torch.ones(3, 4))
    with one_line_error("became shorter"):
        lazy.read()
