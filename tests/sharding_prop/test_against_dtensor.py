"""The bytes that the mm family sends, beside DTensor's, under every combination of placements.

DTensor takes milliseconds for each. Beyond 256 of them, only FXLATHE_EXHAUSTIVE=1 runs all.
"""

import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, init_device_mesh

from fxlathe.kernels.torch_private import TorchDispatchMode
from fxlathe.sharding_prop.costs import Costs, Machine, sent
from fxlathe.sharding_prop.placements import all_specs, to_torch
from fxlathe.sharding_prop.problem import Problem
from fxlathe.sharding_prop.propagation import propagated
from support.shards import graph_of, scatter

SHAPES = {
    "t": [(8, 4)],
    "mm": [(8, 16), (16, 4)],
    "bmm": [(4, 8, 4), (4, 4, 16)],
    "addmm": [(16,), (4, 8), (8, 16)],
    "baddbmm": [(4, 1, 4), (4, 16, 8), (4, 8, 4)],
}
MOST = None if os.environ.get("FXLATHE_EXHAUSTIVE") else 256


class _Traffic(TorchDispatchMode):
    """Adds up the bytes that DTensor's collectives send."""

    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        for kind in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all"):
            if op.__name__.startswith(kind):
                self.total += sent(kind, args[0].nbytes, 2)
        return op(*args, **kwargs or {})


@pytest.fixture
def fake_ranks():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    yield lambda count: dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=count)
    dist.destroy_process_group()


def our_traffic(gm, mesh, specs):
    problem = Problem(gm, mesh)
    for source, spec in zip(problem.sources, specs, strict=True):
        source.named = spec
    return sum(
        sent(step.kind, Costs(problem, Machine()).nbytes(x, step.before), 2)
        for (call, slot), steps in propagated(problem).transitions.items()
        for step in steps
        for x in [call.operands[slot]]
    )


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("mesh", [(2,), (2, 2)], ids=["2", "2x2"])
def test_the_mm_family_never_sends_more_than_dtensor(name, mesh, fake_ranks):
    fake_ranks(2 ** len(mesh))
    device_mesh, op = init_device_mesh("cpu", mesh), getattr(torch.ops.aten, name).default

    def every_placement(x):
        for spec in all_specs(x.dim(), mesh, ["sum"]):
            local, form = scatter(x, spec, mesh)[(0,) * len(mesh)], (x.shape, x.stride())
            yield (
                spec,
                DTensor.from_local(
                    local, device_mesh, to_torch(spec), shape=form[0], stride=form[1]
                ),
            )

    args = [torch.randn(shape) for shape in SHAPES[name]]
    gm, every = graph_of(op, *args), list(itertools.product(*map(every_placement, args)))
    compared = 0
    for chosen in every[:: len(every) // 100 | 1] if MOST and len(every) > MOST else every:
        specs, tensors = zip(*chosen, strict=True)
        if ours := our_traffic(gm, mesh, specs):
            with _Traffic() as theirs:
                op(*tensors)
            assert ours <= theirs.total, specs
            compared += 1
    assert bool(compared) == (name != "t")
