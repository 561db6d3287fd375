"""Python loops over experts, traced for any number of tokens and lowered to one product."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from fxlathe.backends import fold, pipeline
from fxlathe.backends.parameters import Treatment
from fxlathe.backends.plan.planner import plan
from fxlathe.compression.options import Options
from fxlathe.formats.experts import packed_experts
from fxlathe.generation.symbols import Symbols
from fxlathe.generation.tracer import trace
from fxlathe.passes.effects import op_of
from fxlathe.passes.graphs import history

EXPERTS, SLOTS, WIDTH = 3, 2, 32


def hit_experts(self, x, picks, weights):
    y, masks = torch.zeros_like(x), F.one_hot(picks, EXPERTS + 1).permute(2, 1, 0)
    for hit in torch.greater(masks.sum((-1, -2)), 0).nonzero():
        slot, token = torch.where(masks[hit].squeeze(0))
        rows = self.experts[hit](x[None, token].reshape(-1, WIDTH))
        y.index_add_(0, token, rows * weights[token, slot, None])
    return y


def every_expert(self, x, picks, weights):
    y = x * 2
    for index, expert in enumerate(self.experts):
        token, slot = torch.where(picks == index)
        if token.shape[0] == 0:
            continue
        y[token] += weights[token, slot, None] * expert(x[token])
    return y


def masks(self, x, picks, weights):
    rows = x.repeat_interleave(SLOTS, 0)
    y, flat = torch.empty_like(rows), picks.view(-1)
    for index in range(EXPERTS):
        if (mask := flat == index).any():
            y[mask] = rows[mask] @ self.stack[index]
    return (y.view(-1, SLOTS, WIDTH) * weights[..., None]).sum(1)


def capacity(self, x, picks, weights):
    y, taken = torch.zeros_like(x), F.one_hot(picks[:, :1], EXPERTS)
    masks = (taken * (taken.cumsum(0) <= 2)).permute(2, 1, 0)
    for hit in (masks.sum((1, 2)) > 0).nonzero():
        slot, token = masks[hit[0]].nonzero(as_tuple=True)
        y.index_add_(0, token, self.experts[hit[0]](x[token]) * weights[:, :1][token, slot, None])
    return y


def pieces(self, x, picks, weights):
    counts = x.new_zeros(x.shape[0], EXPERTS).scatter(1, picks, 1).long().sum(0)
    order = picks.flatten().sort()[1]
    parts = x[order // SLOTS].split(counts.tolist())
    rows = torch.cat([expert(part) for expert, part in zip(self.experts, parts, strict=True)])
    return x.index_add(0, order // SLOTS, rows * weights.flatten()[order, None])


def across_rows(self, x, picks, weights):
    y = torch.zeros_like(x)
    for index, expert in enumerate(self.experts):
        token, _ = torch.where(picks == index)
        y.index_add_(0, token, expert(x[token]).cumsum(0))
    return y


def unlike(self, x, picks, weights):
    y = torch.zeros_like(x)
    for index, expert in enumerate(self.experts):
        token, _ = torch.where(picks == index)
        y.index_add_(0, token, expert(x[token]) * (index + 1))
    return y


def all_but_one(self, x, picks, weights):
    y = torch.zeros_like(x)
    for index, expert in enumerate(self.experts[:-1]):
        token, _ = torch.where(picks == index)
        y.index_add_(0, token, expert(x[token]))
    return y


class Mixture(nn.Module):
    def __init__(self, loop):
        super().__init__()
        self.loop, self.stack = loop, nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 6)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 48), nn.SiLU(), nn.Linear(48, WIDTH, bias=False))
            for _ in range(EXPERTS)
        )
        self.bfloat16().float()

    def forward(self, x):
        weights, picks = x[:, :EXPERTS].softmax(-1).topk(SLOTS)
        return self.loop(self, x, picks, weights)


@torch.no_grad()
def lowered_and_checked(loop):
    model = Mixture(loop)
    gm = trace(model, (torch.randn(5, WIDTH),), [{0: "tokens"}], Symbols())
    weights = dict(model.named_parameters())
    treatments = dict.fromkeys(weights, Treatment("bf16"))
    lowered = pipeline.lower(gm, Options(weights="bf16"), treatments)
    folded = [fold.evaluate(each, [*map(weights.get, each.inputs)]) for each in lowered.recipes]
    planned = plan(lowered.graph)
    for x in (torch.randn(1, WIDTH), torch.randn(13, WIDTH)):  # One token leaves an expert out.
        for graph in (lowered.graph, planned):
            torch.testing.assert_close(graph.forward(x, *folded)[0], model(x))
    return lowered.graph


@pytest.mark.parametrize("loop", [hit_experts, every_expert, masks, capacity, pieces])
def test_a_loop_becomes_products_with_experts(loop):
    nodes = lowered_and_checked(loop).graph.nodes
    assert any(node.target is packed_experts for node in nodes) and "sort" not in map(op_of, nodes)
    assert not any(has_free_unbacked_symbols(node.meta.get("val", 0)) for node in nodes)


@pytest.mark.parametrize(
    ("loop", "reason"),
    [(across_rows, "row by row"), (unlike, "differ in an argument"), (all_but_one, "each expert")],
)
def test_a_loop_that_does_more_stays_unrolled(loop, reason):
    lowered = lowered_and_checked(loop)
    assert any(reason in decline.reason for decline in history(lowered).declines)
