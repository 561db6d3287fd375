"""A mixture's experts, cut by expert and within each, with every rank run in this process."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import fxlathe
from fxlathe.backends.mesh.shard import solve
from fxlathe.compression.modules import packed_weights
from fxlathe.passes.pack import read_packed
from fxlathe.sharding_prop.costs import Machine
from fxlathe.sharding_prop.planner import planned
from fxlathe.sharding_prop.problem import Problem
from support.shards import simulate

EXPERTS, PICKS, WIDTH = 5, 2, 32


class Mixture(nn.Module):
    """Gate and up are fused, in halves or `interleaved`. Rows are `grouped` by expert or not."""

    def __init__(self, grouped, interleaved, hidden=96):
        super().__init__()
        self.grouped, self.interleaved = grouped, interleaved
        self.router = nn.Parameter(torch.randn(EXPERTS, WIDTH))
        self.both = nn.Parameter(torch.randn(EXPERTS, 2 * hidden, WIDTH) / 6)
        self.down = nn.Parameter(torch.randn(EXPERTS, hidden, WIDTH) / 9)
        self.both_bias = nn.Parameter(torch.randn(EXPERTS, 2 * hidden))
        self.down_bias = nn.Parameter(torch.randn(EXPERTS, WIDTH))

    def forward(self, x):
        shares, ids = F.linear(x, self.router).softmax(-1).topk(PICKS)
        ids, rows = ids.flatten(), x.repeat_interleave(PICKS, 0)
        if self.grouped:
            ids, order = ids.sort()
            rows, ends = rows[order], (ids <= torch.arange(EXPERTS)[:, None]).sum(1).int()
            both = F.grouped_mm(rows, self.both.mT, offs=ends)
        else:
            both = torch.bmm(self.both[ids], rows.unsqueeze(-1)).squeeze(-1)
        both = both + self.both_bias[ids]
        gate, up = (both[:, ::2], both[:, 1::2]) if self.interleaved else both.chunk(2, -1)
        hidden = F.silu(gate.clamp(max=2)) * (up + 1)
        if self.grouped:
            y = F.grouped_mm(hidden, self.down, offs=ends) + self.down_bias[ids]
            y = torch.empty_like(y).index_copy_(0, order, y)
        else:
            y = torch.bmm(hidden.view(-1, 1, hidden.shape[1]), self.down[ids]).squeeze(1)
        return x + (y.view(-1, PICKS, WIDTH) * shares[..., None]).sum(1)


def traced(model, x, weights):
    if weights:
        model = fxlathe.compress(model, example_inputs=x, weights=weights)
        assert packed_weights(model).keys() == {"router", "both", "down"}
    gm = fxlathe.trace(model, x)
    read_packed(gm)
    return gm


@pytest.mark.parametrize("weights", [None, "sfp"])
@pytest.mark.parametrize(("grouped", "interleaved"), [(True, False), (False, True)])
@torch.no_grad()
def test_each_cut_gives_the_whole_result_with_one_sum_over_tokens(grouped, interleaved, weights):
    # On fake tensors, torch's grouped product takes only bfloat16.
    dtype, tolerance = (torch.bfloat16, 0.01) if grouped else (torch.float32, 1e-6)
    model, x = Mixture(grouped, interleaved).to(dtype), torch.randn(7, WIDTH).to(dtype)
    gm, hidden = traced(model, x, weights), Shard(2 if weights else 1)
    cuts = [[hidden], [hidden, hidden]] + [[Shard(0)], [Shard(0), hidden]] * bool(weights)
    for cut in cuts:
        mesh = (2,) * len(cut)
        solution = solve(gm, mesh, {"down": cut, "router": [Replicate()] * len(cut)})
        (op,) = (op for op in solution.problem.ops if op.mixture)
        assert solution.strategies[op].letters == tuple("i" if c.dim else "e" for c in cut)
        assert op.results[0].shape == x.shape
        assert solution.collectives()["all_reduce"] == 1
        (actual,), _ = simulate(solution, (x,))
        assert (actual - model(x)).norm() < tolerance * actual.norm()


@pytest.mark.parametrize(("hidden", "factor"), [(192, "i"), (256, "e")])
@torch.no_grad()
def test_the_planner_cuts_by_expert_where_a_rotation_leaves_no_cut_within(hidden, factor):
    x = torch.randn(1, WIDTH)
    gm = traced(Mixture(False, False, hidden), x, "int8")
    solution, _ = planned(Problem(gm, (3,), to_run=True), Machine(), cut_matrices=True)
    assert [each.letters for op, each in solution.strategies.items() if op.mixture] == [(factor,)]
