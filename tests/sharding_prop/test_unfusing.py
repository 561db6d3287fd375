import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard

import fxlathe
from fxlathe.backends.mesh.shard import solve
from fxlathe.formats.cut import cut_packed
from fxlathe.passes import insert_hadamard
from fxlathe.sharding_prop.partition import partition
from support.shards import rank_at, simulate

HEADS, SIZE = 4, 16
WIDTH = HEADS * SIZE
ROWS = {"qkv.weight": [Shard(0)]}


def by_head(pieces):
    return [piece.unflatten(-1, (-1, SIZE)).transpose(1, 2) for piece in pieces]


SPELLINGS = {
    "chunk": lambda y: by_head(y.chunk(3, -1)),
    "split": lambda y: by_head(y.clamp(-1, 1).split(WIDTH, 2)),
    "fewer KV heads": lambda y: by_head(y.split([WIDTH, 32, 32, 64], -1)[:3]),
    "slices": lambda y: by_head([y[..., :WIDTH], y.narrow(2, -128, WIDTH), y[..., -WIDTH:]]),
    "unbind": lambda y: y.reshape(2, -1, 3, HEADS, SIZE).permute(2, 0, 3, 1, 4).unbind(),
    "select": lambda y: by_head(
        z[at]
        for z in [y.unflatten(-1, (3, WIDTH))[None].transpose(0, -2).squeeze(-2).contiguous()]
        for at in range(3)
    ),
}


class Fused(nn.Module):
    def __init__(self, pieces):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.pieces = pieces

    def forward(self, x):
        y = F.scaled_dot_product_attention(*self.pieces(self.qkv(x)), enable_gqa=True)
        return self.out(y.transpose(1, 2).flatten(2))


def solved(model, placements=ROWS, change=lambda gm: gm):
    """Checks the result at another length than the traced one."""
    sizes = ({1: torch.export.Dim.DYNAMIC},)
    gm = change(fxlathe.trace(model, torch.randn(2, 5, WIDTH), dynamic_shapes=sizes))
    solution, x = solve(gm, (2,), placements), torch.randn(2, 7, WIDTH)
    torch.testing.assert_close(simulate(solution, [x])[0][0], model(x))
    return solution


def parts(solution):
    return [op for op in solution.problem.sources if "is_part" in op.node.meta]


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_fused_qkv_is_cut_by_head(name):
    solution = solved(Fused(SPELLINGS[name]))
    assert solution.collectives() == {"all_reduce": 1}
    assert [solution.spec(op.results[0]) for op in parts(solution)] == [(0,)] * 6


def test_a_rotated_weight_is_cut_by_head():
    solution = solved(Fused(SPELLINGS["chunk"]), change=lambda gm: insert_hadamard(gm, "all", 16))
    assert solution.collectives() == {"all_reduce": 1}


@pytest.mark.parametrize("on_weight", [False, True], ids=["result", "weight"])
@pytest.mark.parametrize(("count", "taken_apart"), [(2, False), (3, True), (6, False)])
def test_no_piece_ends_inside_a_hadamard_block(on_weight, count, taken_apart):
    class Mixed(nn.Linear):
        def forward(self, x):
            if on_weight:
                y = F.linear(x, fxlathe.hadamard_transform(self.weight.t(), 64).t())
            else:
                y = fxlathe.hadamard_transform(super().forward(x), 64)
            return torch.cat(y.chunk(count, -1)[::-1], -1)

    assert bool(parts(solved(Mixed(WIDTH, 192), {"weight": [Shard(0)]}))) == taken_apart


def test_a_packed_weight_is_cut_in_one_step():
    solution = solved(fxlathe.compress(Fused(SPELLINGS["chunk"]), weights="sfp"))
    assert solution.collectives() == {"all_reduce": 1}
    cuts = partition(solution, rank_at((1,))).graph.find_nodes(
        op="call_function", target=cut_packed
    )
    read = [cut.args[2:4] for cut in cuts if cut.users and "qkv" in cut.args[0].target]
    assert sorted(read) == [(32, 64), (96, 128), (160, 192)]


def test_a_fused_gate_and_up_in_a_transposed_weight():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.both, self.down = nn.Parameter(torch.randn(WIDTH, 20) / 8), nn.Linear(10, 3)

        def forward(self, x):
            gate, up = (x @ self.both).chunk(2, -1)
            return self.down(F.silu(gate) * up)

    assert solved(Gated(), {"both": [Shard(1)]}).collectives() == {"all_reduce": 1}


def written(y):
    q, k, v = y[..., :WIDTH], y[..., WIDTH:-WIDTH], y[..., -WIDTH:]
    q[:, 0] = 0
    return by_head([q, k, v])


@pytest.mark.parametrize(
    "pieces",
    [
        written,
        lambda y: by_head([y[..., :WIDTH], y[..., 32:96], y[..., -WIDTH:]]),
        lambda y: by_head(y[..., at::3] for at in range(3)),
        lambda y: by_head(piece * y.mean() for piece in y.chunk(3, -1)),
        lambda y: y.unflatten(-1, (HEADS, -1)).transpose(1, 2).chunk(3, -1),
    ],
    ids=["written to", "overlapping", "stepped", "read whole too", "by head already"],
)
def test_what_has_to_stay_in_one_piece(pieces):
    assert not parts(solved(Fused(pieces)))
