"""Python floats under `dynamic=True`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxlathe
from fxlathe.backends.plan.planner import plan
from support.backend import Mlp, compressed, error
from support.plans import kernels_of

USES = {
    "epsilon": lambda x, k: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + k),
    "keyword": lambda x, k: F.layer_norm(x, (32,), eps=k),
    "arithmetic": lambda x, k: x * (1 / k + 2),
    "with a size": lambda x, k: x * (k * x.shape[0]),
    "branch": lambda x, k: x * k if k < 2 else x - k,
    "in a subgraph": lambda x, k: checkpoint(lambda x: x * k, x, use_reentrant=False),
}


class Scaled(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use, self.amount, self.mlp = USES[use], 0.5, Mlp()

    def forward(self, x, factor=None):
        y = self.mlp(self.use(x, self.amount))
        return (y if factor is None else y * factor), self.amount


@pytest.mark.parametrize("use", USES)
def test_a_changed_attribute_is_followed_in_few_graphs(spy, use):
    model = fxlathe.compile(Scaled(use), dynamic=True)
    for rows, amount in enumerate((0.5, 0.25, 0.75, 1.5, 0.5), 3):
        model.amount, x = amount, torch.randn(rows, 32)
        y, returned = spy.call(model, x)
        assert error(y, model.forward(x)[0]) < 1e-6 and returned == amount
    assert len(spy.graphs) <= 2 or use == "keyword"  # torch itself fixes a norm's `eps`.


def test_an_argument_stays_dynamic(spy):
    model, x = fxlathe.compile(Scaled("epsilon"), dynamic=True), torch.randn(3, 32)
    for factor in (2.0, 3.0):
        assert error(spy.call(model, x, factor)[0], model.forward(x, factor)[0]) < 1e-6
    assert len(spy.graphs) == 1


@pytest.mark.parametrize("use", ["epsilon", "keyword"])
def test_a_norm_is_fused_as_with_static_sizes(spy, use):
    for dynamic in (False, True):
        model = fxlathe.compile(compressed(Scaled(use)), dynamic=dynamic)
        spy.call(model, torch.randn(3, 32), linears=2)
    assert [kernels_of(plan(gm)) for gm in spy.graphs] == [["int_linear int_linear"]] * 2
