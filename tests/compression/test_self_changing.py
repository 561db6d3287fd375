"""Models that write to their own weights as they run."""

import copy
from operator import setitem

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


class Using(Mlp):
    def __init__(self, use):
        super().__init__()
        self.use = use

    def forward(self, x):
        return self.use(self.up.weight), super().forward(x)


def through_numpy(weight):
    weight.numpy()[1][0] = 0


def after_a_break(weight):
    row = weight[1]
    torch._dynamo.graph_break()
    row.zero_()


WRITES = {
    "whole": lambda w: w.mul_(2),
    "row": lambda w: w[3].zero_(),
    "item of a column": lambda w: setitem(w.t()[:3][0], 1, 2.0),
    "flat data": lambda w: w.data.view(-1).zero_(),
    "new data": lambda w: setattr(w, "data", torch.zeros(64, 32)),
    "foreach": lambda w: torch._foreach_mul_([torch.ones(1), w], 2.0),
    "out": lambda w: torch.ones(32, out=w.unbind()[0]),
    "numpy": through_numpy,
    "after a break": after_a_break,
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("write", WRITES)
@torch.no_grad()
def test_no_write_to_a_compressed_weight_is_lost(write, compiled):
    model = fxlathe.compress(Using(WRITES[write]))
    with pytest.raises((RuntimeError, ValueError), match=r"weight, which is compressed|read-only"):
        (fxlathe.compile(model) if compiled else model)(torch.randn(2, 32))


@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_a_part_of_a_compressed_weight_can_be_read_and_its_copy_written(compiled):
    def use(w):
        return w[1], w[:, 2].clone().mul_(2), w[3].double().add_(1), torch.zeros(32).add_(w[4])

    dense, x = Using(use).bfloat16().float(), torch.randn(2, 32)
    model = fxlathe.compress(copy.deepcopy(dense), weights="bf16")
    torch.testing.assert_close((fxlathe.compile(model) if compiled else model)(x), dense(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_may_be_cast_on_each_call(dtype):
    class Casting(Mlp):
        def forward(self, x):
            self.up.to(torch.float32)
            return self.down(self.up(x.float()).to(x.dtype)).float()

    dense, x = Casting().to(dtype), torch.randn(200, 32, dtype=dtype)
    model = fxlathe.compress(copy.deepcopy(dense), [x])
    assert 0 < fxlathe.compare(dense, model, [x]).error < 0.03
