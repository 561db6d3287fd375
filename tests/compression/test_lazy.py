import pytest
import torch

from fxlathe.compression.lazy import LazyWeight, Stored, read_all
from support.grids import random_grid

PICKS = torch.tensor([5, 0, 0, 3])
MOVES = {
    "experts": lambda a, b: torch.cat([torch.stack([a, b]), torch.stack([b, a])], 1),
    "transposed": lambda a, b: torch.cat([a.T, b.T], 1).contiguous(),
    "interleaved": lambda a, b: torch.stack([a, b], 1).reshape(1, 12, -1).mT,
    "chunk": lambda a, b: a[...].chunk(3)[1],
    "picked": lambda a, b: a[PICKS],
    "mask": lambda a, b: a[torch.arange(6) > 2],
    "cast": lambda a, b: a.half().float(),
}
OTHERS = {
    "columns": lambda a, b: a[:, :32],
    "two columns": lambda a, b: a[:, :2],
    "side by side": lambda a, b: torch.cat([a, b], 1),
    "columns picked": lambda a, b: a[:, torch.arange(64).flip(0)],
    "heads": lambda a, b: a.view(6, 2, 32),
    "with values": lambda a, b: torch.cat([a, torch.ones(1, 64)]),
    "mixed types": lambda a, b: torch.cat([a, b.half()]),
    "lookup": lambda a, b: torch.nn.functional.embedding(PICKS.view(2, 2), a),
    "arithmetic": lambda a, b: a * b + 1,
}


def lazy(grid, reads):
    read = lambda start, stop: reads.append(start) or grid.rows(slice(start, stop))  # noqa: E731
    return LazyWeight.of(Stored(*grid.codes.shape, read), torch.float32)


@pytest.mark.parametrize("name", MOVES | OTHERS)
def test_an_op_gives_what_it_gives_for_the_values_and_moving_rows_reads_none(name):
    grids, reads, op = [random_grid("q8", 6, 64) for _ in "ab"], [], (MOVES | OTHERS)[name]
    result, expected = op(*(lazy(g, reads) for g in grids)), op(*(g.values() for g in grids))
    assert isinstance(result, LazyWeight) == (name in MOVES) == (not reads)
    assert torch.equal(result, expected) and result.dtype == expected.dtype
    if name in MOVES.keys() - {"cast"}:
        values = torch.stack([each.values() for each in result.grids()])
        values = values.mT if result.axis < result.dim() - 1 else values
        assert torch.equal(values.view_as(expected), expected)


def test_rows_on_different_grids_have_none_together():
    a, b = lazy(random_grid("q8", 6, 64), []), lazy(random_grid("q4", 6, 64), [])
    assert torch.cat([a, b]).grids() is None


def test_a_write_is_refused_and_reading_keeps_ties():
    model = torch.nn.Sequential(torch.nn.Linear(64, 6), torch.nn.Linear(64, 6))
    model[0].weight = model[1].weight = torch.nn.Parameter(lazy(random_grid("q4", 6, 64), []))
    with pytest.raises(RuntimeError, match="still in its file"):
        model[0].weight.detach().zero_()
    read_all(model)
    assert model[0].weight is model[1].weight and type(model[0].weight) is torch.nn.Parameter
