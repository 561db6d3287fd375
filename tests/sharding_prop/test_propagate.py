import itertools

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard

import fxlathe
from fxlathe.backends.mesh.checks import plan_digest
from fxlathe.formats.linear import packed_linear
from fxlathe.formats.pack import pack
from fxlathe.passes import fuse_attention
from fxlathe.sharding_prop import Rule, ShardingError, describe, propagate, register_rule
from fxlathe.sharding_prop.problem import Problem
from fxlathe.sharding_prop.propagation import propagated
from fxlathe.sharding_prop.rule import RULES
from support.shards import MEGATRON, Attention, Mlp, graph_of, llama, simulate

aten = torch.ops.aten


def solved(gm, mesh, placements):
    problem = Problem(gm, mesh, to_run=True)
    problem.name(placements)
    return propagated(problem)


def last(gm):
    return gm.graph.output_node().all_input_nodes[0].meta["sharding"]


def test_mlp_from_its_first_weight():
    gm = fxlathe.trace(Mlp(), torch.randn(4, 8))
    assert_expected_inline(
        describe(propagate(gm, 2, {"up.weight": [Shard(0)]})),
        """\
x [R]
up.weight [S0]
up.bias [S0]
down.weight [S1]
down.bias [R]
linear [S1]
relu [S1]
linear_1 [P]  # down.bias: R -> P
""",
    )


def test_mlp_backward_from_its_last_weight_on_two_axes():
    gm = fxlathe.trace(Mlp(), torch.randn(4, 8))
    propagate(gm, (2, 2), {"x": [Shard(0), Replicate()], "down.weight": [Replicate(), Shard(-1)]})
    assert_expected_inline(
        describe(gm),
        """\
x [S0,R]
up.weight [R,S0]
up.bias [R,S0]
down.weight [R,S1]
down.bias [R,R]
linear [S0,S1]
relu [S0,S1]
linear_1 [S0,P]  # down.bias: R,R -> R,P
""",
    )


def test_attention_is_cut_between_kv_heads():
    gm = fxlathe.trace(Attention(), torch.randn(2, 5, 24))
    assert_expected_inline(
        describe(propagate(gm, 2, {"q.weight": Shard(0)})),
        """\
x [R]
q.weight [S0 by 8]
o.weight [S1 by 8]
k.weight [S0 by 4]
v.weight [S0 by 4]
linear [S2 by 8]
unflatten [S2 by 2]
transpose [S1 by 2]
linear_1 [S2 by 4]
unflatten_1 [S2]
transpose_1 [S1]
linear_2 [S2 by 4]
unflatten_2 [S2]
transpose_2 [S1]
scaled_dot_product_attention [S1 by 2]
transpose_3 [S2 by 2]
flatten [S2 by 8]
linear_3 [P]
""",
    )


def test_llama_block():
    layer = llama(num_hidden_layers=1).model.layers[0]
    turns = torch.randn(1, 5, 8), torch.randn(1, 5, 8)
    gm = fuse_attention(fxlathe.trace(layer, torch.randn(2, 5, 72), position_embeddings=turns))
    propagate(gm, 2, {"*.q_proj.weight": [Shard(0)], "*.down_proj.weight": [Shard(1)]})
    assert_expected_inline(
        describe(gm),
        """\
hidden_states [R]
position_embeddings_0 [R]
position_embeddings_1 [R]
self_attn.q_proj.weight [S0 by 24]
self_attn.k_proj.weight [S0 by 8]
self_attn.v_proj.weight [S0 by 8]
self_attn.o_proj.weight [S1 by 24]
mlp.gate_proj.weight [S0]
mlp.up_proj.weight [S0]
mlp.down_proj.weight [S1]
input_layernorm.weight [R]
post_attention_layernorm.weight [R]
to [R]
pow [R]
mean [R]
add [R]
rsqrt [R]
mul [R]
to_1 [R]
mul_1 [R]
linear [S2 by 24]
view [S2 by 3]
transpose [S1 by 3]
linear_1 [S2 by 8]
view_1 [S2]
transpose_1 [S1]
linear_2 [S2 by 8]
view_2 [S2]
unsqueeze [R]
unsqueeze_1 [R]
mul_2 [S1 by 3]
slice [S1 by 3]
slice_1 [S1 by 3]
neg [S1 by 3]
cat [S1 by 3]
mul_3 [S1 by 3]
add_1 [S1 by 3]
mul_4 [S1]
slice_2 [S1]
slice_3 [S1]
neg_1 [S1]
cat_1 [S1]
mul_5 [S1]
add_2 [S1]
permute [S1]
attention [S1 by 3]
reshape [S1 by 3]
transpose_2 [S2 by 3]
reshape_1 [S2 by 24]
linear_3 [P]
add_3 [P]  # to: R -> P
to_2 [P]
pow_1 [R]  # to_2: P -> R all_reduce
mean_1 [R]
add_4 [R]
rsqrt_1 [R]
mul_6 [R]  # to_2: P -> R
to_3 [R]
mul_7 [R]
linear_4 [S2]
silu [S2]
linear_5 [S2]
mul_8 [S2]
linear_6 [P]
add_5 [P]
""",
    )


@pytest.mark.parametrize("fused", [False, True])
def test_a_llama_equals_eager_shard_by_shard(fused):
    model, ids = llama().double(), torch.randint(101, (3, 5))
    expected = model(ids, use_cache=False).logits
    gm = fxlathe.trace(model, ids, use_cache=False)
    gm = fuse_attention(gm) if fused else gm
    megatron = {glob: [Shard(dim)] for glob, dim in MEGATRON.items()}
    by_batch = {glob: [Replicate(), *each] for glob, each in megatron.items()}
    for mesh, placements in [
        *((ranks, megatron) for ranks in (2, 3, 4)),
        (2, {"input_ids": [Shard(1)]}),
        ((2, 2), by_batch | {"input_ids": [Shard(0), Replicate()]}),
        ((2, 2), {glob: each * 2 for glob, each in megatron.items()}),
    ]:
        solution = solved(gm, mesh, placements)
        torch.testing.assert_close(
            simulate(solution, [ids, False])[0][0], expected, atol=1e-6, rtol=0
        )
        if mesh in (2, 3) and placements is megatron:
            assert solution.collectives() == {"all_reduce": 5, "all_gather": 1}


def test_an_id_that_no_rank_has_is_an_error():
    ids = torch.tensor([1, 4])
    solution = solved(fxlathe.trace(nn.Embedding(5, 3), ids), 2, {"weight": [Shard(0)]})
    for wrong in (-1, 5):
        with pytest.raises(IndexError):
            simulate(solution, [torch.tensor([1, wrong])])


def test_conflicting_inputs_get_the_cheapest_placements_for_the_whole_op():
    small, large = torch.randn(4, 64), torch.randn(64, 512)
    gm = propagate(graph_of(aten.mm.default, small, large), 2, {"x0": Shard(0), "x1": Shard(1)})
    (change,) = last(gm).reshardings
    assert (change.input.meta["source"], change.target) == ("x0", (Replicate(),))
    assert change.collectives == (("all_gather", 0),)
    assert (last(gm).placements, last(gm).rule) == ((Shard(1),), "mk,kn->mn")


def test_what_needs_no_communication_gets_none():
    linear = graph_of(aten.linear.default, torch.randn(2, 5, 4), torch.randn(3, 4))
    assert last(propagate(linear, 2, {"x0": Shard(1)})).placements == (Shard(1),)
    t = graph_of(aten.t.default, torch.randn(2, 5))
    assert last(propagate(t, (2, 2), {"x0": [Partial("avg"), Shard(0)]})).placements == (
        Partial("avg"),
        Shard(1),
    )
    assert not last(linear).reshardings and not last(t).reshardings


def test_a_view_that_cuts_across_an_input_gathers_it():
    gm = graph_of(lambda x: x.view(5, 2), torch.randn(10))
    assert last(propagate(gm, 2, {"x0": Shard(0)})).reshardings[0].collectives
    assert not last(propagate(gm, 5, {"x0": Shard(0)})).reshardings


def test_a_cache_follows_the_heads_that_are_written_to_it():
    def step(cache, at, entries):
        return cache.index_copy_(1, at, entries).sum(1)

    gm = graph_of(step, torch.zeros(4, 6, 2), torch.tensor([1]), torch.randn(4, 1, 2))
    cache = propagate(gm, 2, {"x2": Shard(0)}).graph.find_nodes(op="placeholder")[0]
    assert cache.meta["sharding"].placements == last(gm).placements == (Shard(0),)
    with pytest.raises(ShardingError, match="cannot be copied"):
        propagate(gm, 2, {"x0": Shard(1)})


def test_a_temporary_that_is_written_across_its_cut_stays_whole():
    def function(x, w):
        y = x @ w
        y[:, 1:3].mul_(2)
        return y

    args = torch.randn(3, 4), torch.randn(4, 6)
    (result,), _ = simulate(solved(graph_of(function, *args), 2, {"x1": Shard(1)}), args)
    torch.testing.assert_close(result, function(*args))


VIEWS_OR_COPIES = {
    "reshape": lambda y: y.reshape(-1),
    "flatten": lambda y: y.flatten(0, 1),
    "contiguous": lambda y: y.contiguous(),
    "view": lambda y: y.view(-1) if y.is_contiguous() else y,
    "as_strided": lambda y: y.as_strided((3, 2), (1, 3)),
}


@pytest.mark.parametrize("name", VIEWS_OR_COPIES)
def test_a_write_reaches_what_it_does_in_one_process(name):
    """Whether these alias depends on strides, which collectives and cuts to one element change."""
    args = torch.randn(2, 3, 4), torch.randn(4, 2)

    def writing(order, across):
        def function(x, w):
            y = (x @ w).permute(2, 0, 1).exp().permute(order).neg()
            z = VIEWS_OR_COPIES[name](y)
            (z[1:] if across else z).mul_(2)
            return y, z

        return function

    orders = [(0, 1, 2), (1, 2, 0), (2, 0, 1)]
    for function in itertools.starmap(writing, itertools.product(orders, (False, True))):
        solution = solved(graph_of(function, *args), 2, {"x1": Shard(1)})
        torch.testing.assert_close(simulate(solution, args)[0], list(function(*args)))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8])
def test_partial_sums_are_added_before_a_coarse_rounding(dtype):
    def function(x, w):
        return (x @ w).to(dtype).float()

    args = torch.randint(-9, 9, (3, 6)) / 4, torch.randint(-9, 9, (6, 5)) / 4
    (result,), _ = simulate(solved(graph_of(function, *args), 2, {"x1": Shard(0)}), args)
    assert torch.equal(result, function(*args))


def test_every_difference_between_graphs_changes_the_digest():
    class Scaled(nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def forward(self, x):
            return self.function(x, x.exp())

    functions = [
        lambda x, y: (x * (2 + x.shape[0]), y),
        lambda x, y: (x * (1 + x.shape[0]), y),
        lambda x, y: (y, x * (1 + x.shape[0])),
    ]
    sizes = ({0: torch.export.Dim.DYNAMIC},)
    graphs = [
        fxlathe.trace(Scaled(each), torch.randn(4, 3), dynamic_shapes=sizes)
        for each in (*functions, functions[0])
    ]
    digests = [plan_digest(solved(gm, 2, {})) for gm in graphs]
    assert len(set(digests)) == len(functions) and digests[0] == digests[-1]


def test_sizes_may_be_dynamic_or_depend_on_data():
    class Picking(Mlp):
        def forward(self, x):
            picked = x[x[:, 0] > 0]
            return self.down(self.up(picked).view(-1, 4, 8).softmax(2).flatten(1))

    model, sizes = Picking(), ({0: torch.export.Dim.DYNAMIC},)
    gm = fxlathe.trace(model, torch.randn(6, 8), dynamic_shapes=sizes)
    solution, x = solved(gm, 3, {"up.weight": Shard(0)}), torch.randn(9, 8)
    assert solution.collectives() == {"all_reduce": 1}
    torch.testing.assert_close(simulate(solution, [x])[0][0], model(x))


def test_packed_weights_that_cannot_be_cut():
    gm = fxlathe.trace(fxlathe.compress(Mlp(64, 64), weights="nuq"), torch.randn(2, 64))
    with pytest.raises(ShardingError, match=r"up\.weight is packed as nuq"):
        propagate(gm, 2, {"up.weight": Shard(1)})

    def routed(x, stack, at):
        return packed_linear(x, stack.index_select(0, at)[0], None, "bf16:32x64")

    stack = torch.stack([pack(torch.randn(32, 64), "bf16:32x64") for _ in range(2)])
    args = torch.randn(3, 64), stack, torch.tensor([1])
    (result,), _ = simulate(solved(graph_of(routed, *args), 2, {"x0": Shard(1)}), args)
    torch.testing.assert_close(result, routed(*args))


def test_an_op_without_a_rule_is_replicated_and_reported_until_it_gets_one(monkeypatch):
    args = torch.randn(5, 3), torch.randn(4, 3)
    gm = graph_of(aten.cdist.default, *args)
    assert last(propagate(gm, 2, {"x0": Shard(0)})).lacks_rule
    assert describe(gm).endswith("cdist [R]  # x0: S0 -> R all_gather; no rule\n")
    monkeypatch.setitem(RULES, aten.cdist.default, None)
    register_rule(aten.cdist, Rule("pd,rd->pr"))
    assert str(last(propagate(gm, 2, {"x0": Shard(0)}))) == "[S0]"
    (result,), _ = simulate(solved(gm, 2, {"x0": Shard(0)}), args)
    torch.testing.assert_close(result, torch.cdist(*args))
    register_rule(aten.cdist, Rule("pd->pd"))
    with pytest.raises(ShardingError, match=r"does not fit aten\.cdist\.default: the op has 2"):
        propagate(gm, 2, {})


@pytest.mark.parametrize(
    ("mesh", "placements", "message"),
    [
        (0, {}, "one positive number per axis"),
        ((2, 2), {"x": [Shard(0)]}, "x has 1 placements"),
        (2, {"x": [Shard(2)]}, "x has 2 dimensions"),
        (2, {"x": ["S0"]}, "cannot be placed as 'S0'"),
        (2, {"upp.weight": [Shard(0)]}, "matches no input.*'up.weight'"),
        ((2, 2), {"x": [Partial(), Partial("max")]}, "one kind of Partial"),
    ],
)
def test_bad_placements(mesh, placements, message):
    with pytest.raises(ShardingError, match=message):
        propagate(fxlathe.trace(Mlp(), torch.randn(4, 8)), mesh, placements)


def test_bad_graphs_and_rules():
    with pytest.raises(TypeError, match=r"fxlathe\.trace"):
        propagate(Mlp(), 2, {})
    with pytest.raises(ShardingError, match="no shapes"):
        propagate(torch.fx.symbolic_trace(Mlp()), 2, {})
    for equation, more in [("mk,kn", {}), ("i->i", {"summed": "i"}), ("i->i", {"whole": "j"})]:
        with pytest.raises(ShardingError, match="rule"):
            Rule(equation, **more)


DYNAMIC_PARTS = {
    "a quarter": lambda x: x[:, :, : x.shape[2] // 4],
    "a 128th": lambda x: x[:, :, : x.shape[2] // 128],
    "picked by data": lambda x: x[:, :, x[0, 0] > 0],
}


@pytest.mark.parametrize("part", DYNAMIC_PARTS)
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 1, 0)])
def test_a_write_reaches_the_same_under_dynamic_strides(order, part):
    class Writing(nn.Module):
        def forward(self, x):
            y = DYNAMIC_PARTS[part](x).permute(order).exp()
            z = y.reshape(-1)
            z.mul_(2)
            return y, z

    x = torch.randn(4, 3, 640)
    gm = fxlathe.trace(Writing(), x, dynamic_shapes=({2: torch.export.Dim.DYNAMIC},))
    torch.testing.assert_close(simulate(solved(gm, 2, {}), (x,))[0], list(Writing()(x)))
