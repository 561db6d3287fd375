"""Routing in a native plan, against torch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlathe
from fxlathe.backends import pipeline
from fxlathe.backends.plan.planner import plan
from fxlathe.backends.plan.segment import Segment
from fxlathe.compression.options import Options
from fxlathe.passes.effects import op_of
from fxlathe.passes.graphs import history
from support.backend import compressed

EXPERTS, SLOTS, WIDTH = 4, 2, 32


def planned(function, *inputs):
    lowered = pipeline.lower(fxlathe.trace(function, *inputs), Options()).graph
    graph = plan(lowered)
    plans = [node.target.data for node in graph.graph.nodes if isinstance(node.target, Segment)]
    kernels = [kernel for data in plans for kernel, *_ in data["steps"]]
    return lowered, graph, kernels


def test_top_k_and_sort_pick_as_torch_does(isa):
    def pick(x):
        x = F.rms_norm(x, x.shape[-1:], eps=1e-6).masked_fill(x > 50, torch.nan)
        ordered = x.sort(descending=True, stable=True)
        tops = x.topk(3), x.topk(2, largest=False), x[:, :5].topk(5), x.topk(40), x[:, :37].topk(4)
        return [*(each for top in (*tops, ordered) for each in top)]

    x = torch.randn(4, 200)
    x[1], x[2, 1:], x[3, 7] = x[1].round(), x[2, 0], 99
    _, graph, kernels = planned(pick, x)
    assert kernels.count("top_k") == 6
    torch.testing.assert_close(list(graph.forward(x)), pick(x), equal_nan=True)


class Grouped(nn.Module):
    """Sorts its picks for a grouped matmul, and does `between` to the sorted rows."""

    def __init__(self, between):
        super().__init__()
        self.between, self.bias = between, nn.Parameter(torch.randn(EXPERTS, WIDTH))
        self.up = nn.Parameter(torch.randn(EXPERTS, 2 * WIDTH, WIDTH) / 6)
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 6)

    def forward(self, x):
        picks, order = x[:, :EXPERTS].topk(SLOTS)[1].reshape(-1).sort()
        ends = picks.float().histc(EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
        gate, up = F.grouped_mm(x[order // SLOTS], self.up.mT, offs=ends).chunk(2, -1)
        rows = F.grouped_mm(F.silu(gate) * up, self.down.mT, offs=ends) + self.bias[picks]
        return self.between(rows)[order.argsort()]


@pytest.mark.parametrize(
    ("between", "stays"),
    [
        (lambda rows: rows, None),
        (lambda rows: rows.cumsum(0), "cumsum"),
        (lambda rows: rows * torch.arange(len(rows))[:, None], "arange"),
    ],
)
@torch.no_grad()
def test_a_sort_goes_if_nothing_depends_on_the_order(between, stays):
    x = torch.randn(5, WIDTH).bfloat16()
    model = Grouped(between).bfloat16()
    lowered, graph, kernels = planned(compressed(model, example_inputs=x, weights="bf16"), x)
    [actual], expected = graph.forward(x), model.float()(x.float())
    torch.testing.assert_close(actual.float(), expected, atol=expected.abs().max() / 64, rtol=0)
    assert ("sort" in map(op_of, lowered.graph.nodes)) == bool(stays)
    if stays:
        assert any(stays in decline.reason for decline in history(lowered).declines)
    else:
        assert "top_k experts experts" in " ".join(kernels)  # With the repeat and the gate inside.
