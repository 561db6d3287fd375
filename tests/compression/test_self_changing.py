"""Models that write to their own weights as they run."""

import copy

import pytest
import torch

import fxlathe
from fxlathe._cli import main
from support.backend import Mlp, error
from support.checkpoints import tiny_hf
from support.zoo.architectures import randomised

IDS = torch.tensor([[5, 9, 21]])


@torch.no_grad()
def test_a_change_on_the_first_call_is_made_once(tmp_path):
    dense = randomised(tiny_hf("rwkv", rescale_every=1))
    dense.save_pretrained(tmp_path / "dense")
    model = fxlathe.compress(copy.deepcopy(dense), weights="bf16")
    fxlathe.save(model, tmp_path / "saved")
    paths = [str(tmp_path / "dense"), "-o", str(tmp_path / "command")]
    assert main(["compress", *paths, "--weights", "bf16"]) == 0
    for each in (model, fxlathe.load(tmp_path / "saved"), fxlathe.load(tmp_path / "command")):
        assert error(each(IDS).logits, dense(IDS).logits) < 1e-5


@pytest.mark.parametrize("part", [lambda w: w, lambda w: w.t()[:3], lambda w: w[0]])
@torch.no_grad()
def test_a_graph_cannot_lose_a_write_to_a_compressed_weight(part):
    class Writing(Mlp):
        def forward(self, x):
            part(self.up.weight).mul_(2)
            return super().forward(x)

    model = fxlathe.compile(fxlathe.compress(Writing()))
    with pytest.raises(RuntimeError, match=r"writes to \S*up.weight, which is compressed"):
        model(torch.randn(2, 32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_may_be_cast_on_each_call(dtype):
    class Casting(Mlp):
        def forward(self, x):
            self.up.to(torch.float32)
            return self.down(self.up(x.float()).to(x.dtype)).float()

    dense, x = Casting().to(dtype), torch.randn(200, 32, dtype=dtype)
    model = fxlathe.compress(copy.deepcopy(dense), [x])
    assert 0 < fxlathe.compare(dense, model, [x]).error < 0.03
