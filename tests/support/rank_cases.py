"""What `support.ranks` runs on real process groups. Each case gets its mesh."""

import copy
import functools
import itertools
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fxlathe
from fxlathe.backends import store
from fxlathe.backends.mesh import shard
from fxlathe.backends.mesh.checks import agree, broadcast
from fxlathe.compression.modules import packed_weights
from fxlathe.formats.cut import cut_layout, cut_packed
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_linear, unpack
from fxlathe.formats.pack import pack
from fxlathe.sharding_prop import ShardingError, collectives
from fxlathe.sharding_prop.costs import Machine
from fxlathe.sharding_prop.groups import SMALL_BYTES, Group
from support.checkpoints import tiny_hf
from support.shards import MEGATRON, Block, Mlp, llama, scatter

CASES = {}
_TWO_KV_HEADS = {"num_key_value_heads": 2, "vocab_size": 101, "initializer_range": 0.2}
MLP = {"up.weight": [Shard(0)]}


def on(*meshes):
    def register(case):
        CASES.update({f"{case.__name__} on {mesh}": (case, mesh) for mesh in meshes})

    return register


def warm_up():
    """Imports and caches, once for all ranks, what a first compile and a first generation need."""
    with torch.no_grad():
        fxlathe.compile(Block())(torch.randn(2, 3, 24))
        fxlathe.generate(llama(num_hidden_layers=1), torch.ones(1, 2).long(), 1, kv_dtype="f32")


def counted(function, *args, **kwargs):
    """A call's result, and the number of collectives that carried tensors of the model."""
    with (
        mock.patch.object(Group, "_run", autospec=True, side_effect=Group._run) as run,
        mock.patch.object(Group, "swap", autospec=True, side_effect=Group.swap) as swap,
    ):
        result = function(*args, **kwargs)
    return result, run.call_count + sum(c.args[1].dtype != torch.uint8 for c in swap.call_args_list)


def compiled(model, mesh, **options):
    return torch.compile(model, backend="fxlathe", options={"mesh": mesh, **options})


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@on("3", "rotated 3")
def collectives_take_uneven_and_empty_shards(mesh):
    (group,), (rank,) = shard.rank_in(mesh).groups, mesh.get_coordinate()
    x, rows, columns = torch.randn(5, 2), [2, 2, 1], [1, 1, 0]
    by_rows, by_columns = (scatter(x, [dim], (3,))[rank,] for dim in (0, 1))
    assert torch.equal(collectives.all_gather(by_columns, 1, columns, group), x)
    assert torch.equal(collectives.all_gather(by_rows > 0, 0, rows, group), x > 0)
    assert torch.equal(
        collectives.all_to_all(by_rows, 0, rows, 1, columns, rank, group), by_columns
    )
    for op in ("sum", "avg", "max", "min"):
        mine = scatter(x, [op], (3,))[rank,]
        before = mine.clone()
        torch.testing.assert_close(collectives.all_reduce(mine, op, group), x)
        part = collectives.reduce_scatter(mine, op, 1, columns, rank, group)
        torch.testing.assert_close(part, by_columns)
        assert torch.equal(mine, before)
        with mock.patch.object(collectives, "_MOST_EXTRA_BYTES", 0):
            torch.testing.assert_close(collectives.all_reduce(mine, op, group), x)


@on("2", "3")
def collectives_of_all_sizes_follow_each_other(mesh):
    """Small ones land in buffers that are used again, and larger ones take other routes."""
    (group,), (rank,), ranks = shard.rank_in(mesh).groups, mesh.get_coordinate(), mesh.size()
    results, limit = [], SMALL_BYTES // 4
    for shape in [(3,), (), (limit,), (2, 3), (limit + 1,), (0,), (3,), (3,), (3,), (limit // 2,)]:
        for dtype in (torch.float32, torch.bfloat16, torch.int64):
            parts = torch.randint(9, (ranks, *shape)).to(dtype)
            results += [
                (collectives.all_reduce(parts[rank], "sum", group), parts.sum(0)),
                (collectives.all_gather(parts[rank, None], 0, [1] * ranks, group), parts),
            ]
        # A user's own traffic on the group goes on beside ours.
        mine = torch.tensor([rank + 1])
        if rank < 2:
            (dist.recv if rank else dist.send)(mine, 1 - rank, mesh.get_group())
            assert mine == 1
    assert all(torch.equal(*pair) for pair in results)


def _a_block_equals_one_process(mesh, sizes):
    model, x = Block(36, 9, 3), torch.randn(3, 5, 36)
    outer = mesh.ndim - 1
    named = {f"{name}.weight": [Replicate()] * outer + [Shard(0)] for name in ("b.q", "d.up")}
    named["x"] = [Shard(0)] * outer + [Replicate()]
    sharded = compiled(model, mesh, placements=named)
    for batch in (x[:rows, :length] for rows, length in sizes):
        actual, count = counted(sharded, batch)
        torch.testing.assert_close(actual, model(batch))
        assert count >= 2


@on("2", "3", "4", "shuffled 2x2")
def a_block_equals_one_process(mesh):
    _a_block_equals_one_process(mesh, [(3, 5)])


@on("2x2")
def a_block_equals_one_process_as_its_sizes_change(mesh):
    """The second call makes both sizes dynamic, of which the batch is cut."""
    _a_block_equals_one_process(mesh, [(3, 5), (2, 3), (2, 5)])


@on("other 2", "2x2")
def the_planner_is_the_default(mesh):
    model, x = Block(64, 4, 4), torch.randn(2, 3, 64)
    with mock.patch.object(shard, "Machine", functools.partial(Machine, 1e-9, 2e10)):
        actual, count = counted(compiled(model, mesh), x)
    torch.testing.assert_close(actual, model(x))
    assert count


@on("2")
def split_and_hadamard_compose(mesh):
    model, x = Mlp(64, 192), torch.randn(5, 64)
    options = {"hadamard": "ffn", "split": {"out_max_splits": 2, "in_max_splits": 2}}
    actual, count = counted(compiled(model, mesh, placements=MLP, **options), x)
    torch.testing.assert_close(actual, model(x))
    assert count == 1


def _by_hand(model, x, share):
    """The MLP cut in two within one process. `share` packs a rectangle of a layer's weight."""
    total = model.down.bias
    for start, stop in itertools.pairwise((0, 128, 256)):
        hidden = packed_linear(x, *share("up", start, stop, 0, 64, model.up.bias[start:stop]))
        total = total + packed_linear(hidden.relu(), *share("down", 0, 64, start, stop, None))
    return total


@on("other 2")
def each_rank_packs_its_own_share(mesh):
    model, x = Mlp(64, 256), torch.randn(5, 64)

    def share(name, top, bottom, left, right, bias):
        layout = str(Layout.choose("int8", bottom - top, right - left))
        return pack(getattr(model, name).weight[top:bottom, left:right], layout), bias, layout

    actual = compiled(model, mesh, placements=MLP, weights="int8")(x)
    torch.testing.assert_close(actual, _by_hand(model, x, share))
    assert error(actual, model(x)) < 0.03
    held = sum(each.nbytes for each in store.folded.values([model.up.weight]))
    assert held == Layout.choose("int8", 128, 64).nbytes
    report = fxlathe.explain(model, x, options={"mesh": mesh, "placements": MLP}).to_dict()
    assert [layer["sharding"] for layer in report["layers"]] == ["S0", "S1"]


@on("2")
def a_compressed_model_is_cut_without_rounding_again(mesh):
    model, x = fxlathe.compress(Mlp(64, 256), weights="int6", hadamard=None), torch.randn(5, 64)
    weights = packed_weights(model)

    def share(name, top, bottom, left, right, bias):
        weight, corners = weights[f"{name}.weight"], (top, bottom, left, right)
        part = cut_packed(weight.data, str(weight.layout), *corners)
        return part, bias, str(cut_layout(weight.layout, *corners))

    whole, expected = model(x), _by_hand(model, x, share)
    actual = fxlathe.compile(model, mesh=mesh, placements=MLP)(x)
    torch.testing.assert_close(actual, expected)
    # Each rank rounds activations by its own largest, which is no coarser than the whole's.
    up, down = (unpack(each.data, str(each.layout), x.dtype) for each in weights.values())
    exact = F.linear(F.linear(x, up, model.up.bias).relu(), down, model.down.bias)
    assert error(actual, exact) <= 1.1 * error(whole, exact)


class _Mixture(nn.Module):
    """A fused gate and up, then experts that a router picks."""

    def __init__(self):
        super().__init__()
        self.both, self.down, self.router = (
            nn.Linear(64, 1024),
            nn.Linear(512, 64),
            nn.Linear(64, 3),
        )
        self.experts = nn.Parameter(torch.randn(3, 32, 64) / 8)

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)
        x = self.down(F.silu(gate) * up)
        return torch.bmm(self.experts[self.router(x).argmax(-1)], x[..., None])


@on("other 2")
def fused_nuq_layers_are_cut(mesh):
    x, named = torch.randn(5, 64), {"both.weight": [Shard(0)]}
    model = fxlathe.compress(_Mixture(), example_inputs=(x,), weights="nuq")
    weights, expected = packed_weights(model), model(x)
    actual, count = counted(fxlathe.compile(model, mesh=mesh, placements=named, dynamic=True), x)
    torch.testing.assert_close(actual, expected)
    assert count == 1
    for data in (weights["both.weight"].data, weights["down.weight"].data):
        held = sum(share.nbytes for share in store.folded.values([data]))
        assert held / data.nbytes == pytest.approx(0.5, abs=0.01)


@on("other 2")
def dtensors_go_in_and_come_out(mesh):
    model, x = Mlp(), torch.randn(5, 8)
    expected, rows = model(x), distribute_tensor(x, mesh, [Shard(0)])
    actual, count = counted(fxlathe.compile(copy.deepcopy(model), mesh=mesh, placements={}), rows)
    assert (actual.placements, count) == ((Shard(0),), 0)
    torch.testing.assert_close(actual.full_tensor(), expected)

    weight = distribute_tensor(model.up.weight.detach(), mesh, [Shard(0)])
    halves = DTensor.from_local(x / 2, mesh, [Partial()])
    product = compiled(lambda x, w: F.linear(x, w).relu(), mesh)(halves, weight)
    torch.testing.assert_close(product.full_tensor(), F.linear(x, model.up.weight).relu())

    parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    with pytest.raises(Exception, match="fxlathe places every tensor itself"):
        compiled(model, mesh)(x)


class _Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(8, 6)
        self.register_buffer("cache", torch.zeros(4, 6))

    def forward(self, x, at):
        return self.cache.index_copy_(0, at, self.up(x)).softmax(1).sum(0)


@on("2")
def written_state_stays_whole_unless_it_is_named(mesh):
    for named in (MLP, MLP | {"cache": [Shard(1)]}):
        model = _Remembering()
        twin, sharded = copy.deepcopy(model), compiled(model, mesh, placements=named)
        for at in torch.arange(3)[:, None]:
            x = torch.randn(1, 8)
            torch.testing.assert_close(sharded(x, at), twin(x, at))
        own = slice(3 * mesh.get_local_rank(), 3 * mesh.get_local_rank() + 3)
        torch.testing.assert_close(model.cache[:, own], twin.cache[:, own])
        assert torch.allclose(model.cache, twin.cache, atol=1e-6) == (named is MLP)


def _generates_alike(model, mesh, **options):
    ids = torch.randint(101, (2, 6))
    mask = torch.ones_like(ids).index_fill(1, torch.tensor(0), 0).index_fill(0, torch.tensor(0), 1)
    settings = {"attention_mask": mask, "max_new_tokens": 5, "eos_token_id": None}
    model.generation_config.disable_compile = True
    expected = model.generate(ids, **settings, output_logits=True, return_dict_in_generate=True)
    fxlathe.compile(model, mesh=mesh, **options)
    seen, cache = [], fxlathe.KVCache()
    settings |= {"logits_processor": lambda _, logits: seen.append(logits.clone()) or logits}
    settings |= {"eos_token_id": [], "kv_dtype": "f32"}
    actual = fxlathe.generate(model, ids, cache=cache, **settings)
    torch.testing.assert_close(seen, list(expected.logits), atol=1e-4, rtol=0)
    assert torch.equal(actual, expected.sequences)
    return [tensor.shape[1] for tensor in cache._sequence.state.tensors], ids


@on("2")
def generation_shards_9_and_3_heads_and_an_odd_vocabulary(mesh):
    model = llama(num_hidden_layers=1)
    heads, ids = _generates_alike(model, mesh)
    assert heads == [2 - mesh.get_local_rank()] * 2
    torch.manual_seed(dist.get_rank())
    drawn = fxlathe.generate(model, ids, 8, do_sample=True, kv_dtype="f32")
    agree(shard.rank_in(mesh).groups, {"the samples": drawn.tolist()})
    with pytest.raises(ShardingError, match="disagree on the tokens"):
        fxlathe.generate(model, ids[:, mesh.get_local_rank() :], 2, kv_dtype="f32")


@on("other 2")
def generation_takes_placements_and_packed_weights(mesh):
    sizes = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = fxlathe.compress(
        llama(num_hidden_layers=1, intermediate_size=256, **sizes), weights="sfp"
    )
    named = {glob: [Shard(dim)] for glob, dim in MEGATRON.items()}
    assert _generates_alike(model, mesh, placements=named)[0] == [1, 1]
    data = list({id(each.data): each.data for each in packed_weights(model).values()}.values())
    held = sum(share.nbytes for each in data for share in store.folded.values([each]))
    assert 0.4 < held / sum(each.nbytes for each in data) < 0.6


def _share_held(stacks):
    held = sum(share.nbytes for each in stacks for share in store.folded.values([each]))
    return held / sum(each.nbytes for each in stacks)


@on("other 2")
def generation_shards_experts(mesh):
    sizes = {"num_local_experts": 8, "vocab_size": 101, "initializer_range": 0.2}
    model = fxlathe.compress(tiny_hf("mixtral", num_hidden_layers=1, **sizes), weights="bf16")
    _generates_alike(model, mesh)
    stacks = [each.data for each in packed_weights(model).values() if each.data.dim() == 2]
    assert _share_held(stacks) == pytest.approx(0.5, abs=0.02)


@on("2")
def generation_keeps_recurrent_state_whole(mesh):
    model = tiny_hf("lfm2", layer_types=["conv", "full_attention"], **_TWO_KV_HEADS)
    assert _generates_alike(model, mesh)[0] == [1, 1, model.config.hidden_size]


@on("other 2")
def generation_cuts_a_window_that_the_text_outgrows(mesh):
    model = tiny_hf("mistral", num_hidden_layers=1, sliding_window=4, **_TWO_KV_HEADS)
    assert _generates_alike(model, mesh)[0] == [1, 1]


@on("3")
def generation_with_fewer_kv_heads_than_ranks(mesh):
    sizes = {"hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 2}
    _generates_alike(llama(num_hidden_layers=1, **sizes), mesh)


@on("other 2")
def ranks_that_disagree_all_stop(mesh):
    rank, model, x = mesh.get_local_rank(), Mlp(), torch.randn(4, 8)
    with pytest.raises(ShardingError, match="disagree on the plan"):
        compiled(model, mesh, placements={"up.weight": [Shard(rank)]})(x)
    sharded = compiled(model, mesh, placements=MLP)
    with pytest.raises(ShardingError, match="disagree on the inputs"):
        sharded(x * (1 + rank))
    torch.testing.assert_close(sharded(x), model(x))
    torch.manual_seed(rank)
    with pytest.raises(ShardingError, match="disagree on the weights"):
        fxlathe.compile(Mlp(), mesh=mesh)(x)


@on("other 2")
def any_difference_in_integer_inputs_is_noticed(mesh):
    rank, model = mesh.get_local_rank(), nn.Embedding(9, 4)
    sharded = compiled(model, mesh, placements={"weight": [Shard(0)]})
    ids = torch.arange(128).view(64, 2) % 9
    one_changed = ids.clone()
    one_changed[7, 1] = rank
    for different in (one_changed, ids.roll(rank, 0)):
        with pytest.raises(ShardingError, match="disagree on the inputs"):
            sharded(different)
    torch.testing.assert_close(sharded(ids), model(ids))


@on("2x2")
def any_difference_in_float_inputs_beyond_rounding_is_noticed(mesh):
    odd, x = dist.get_rank() == 3, torch.randn(40, 8)
    x[0, :3] = torch.tensor([0, -torch.inf, torch.finfo().min])
    sharded = compiled(lambda x: x[1:].relu(), mesh, placements={"x": [Shard(0), Replicate()]})

    def changed(value, at=(17, 5)):
        return x.index_put(tuple(torch.tensor(at)), torch.as_tensor(value))

    others = [changed(x[17, 5] + 0.1), changed(torch.nan), changed(torch.inf, (0, 1))]
    for other in (*others, changed(torch.inf, (0, 0)), -x, x.roll(1, 0), x * 0.95):
        with pytest.raises(ShardingError, match="disagree on the inputs' values"):
            sharded(other if odd else x)
    for rounded in (x, x.nextafter(torch.tensor(-torch.inf)).maximum(x - 1), changed(1e-7, (0, 0))):
        torch.testing.assert_close(sharded(rounded if odd else x), x[1:].relu())


@on("other 2")
def numbers_buffers_and_later_weights_are_compared(mesh):
    rank, x = mesh.get_local_rank(), torch.randn(4, 8)
    scaled = torch.compile(lambda x, n: x * n, backend="fxlathe", options={"mesh": mesh})
    with pytest.raises(ShardingError, match="disagree on the plan"):
        scaled(x, 2 + rank)
    with pytest.raises(ShardingError, match="disagree on the inputs"):
        scaled(x, 5 + rank)  # By now the number is an input of the graph.
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval()
    sharded = fxlathe.compile(model, mesh=mesh)
    sharded(x)
    model[1].running_mean[5] = rank
    with pytest.raises(ShardingError, match="disagree on the buffers' values"):
        sharded(x)
    model[0].weight.data[7, 7] += rank
    with pytest.raises(ShardingError, match="disagree on the weights"):
        sharded(x)
    groups = shard.rank_in(mesh).groups
    with pytest.raises(ShardingError, match="order of their calls"):
        agree(groups, {}) if rank else broadcast(groups, b"a seed")


@on("3", "other 2")
def a_rank_that_has_left_a_call_is_not_taken_for_a_tensor(mesh):
    """The last rank goes on to its next call, as after an error that only its shard causes."""
    groups, left = shard.rank_in(mesh).groups, mesh.get_local_rank() == mesh.size() - 1
    for x in (torch.ones(1, dtype=torch.uint8), torch.ones(12), torch.ones(99)):
        for collective in (
            functools.partial(collectives.all_reduce, x, "sum", *groups),
            functools.partial(collectives.all_gather, x, 0, [len(x)] * mesh.size(), *groups),
        ):
            with pytest.raises(ShardingError, match="order of their calls"):
                agree(groups, {}) if left else collective()
    # Nor is what remains of a note taken for a new one.
    for _ in range(2):
        agree(groups, {})
    for _ in range(2):
        assert not collectives.all_gather(x[:0], 0, [0] * mesh.size(), *groups).numel()


@on("reversed 2")
def the_meshs_order_says_who_is_first_and_dtensors_cannot_follow_it(mesh):
    assert broadcast(shard.rank_in(mesh).groups, b"%d" % dist.get_rank()) == b"1"
    rows = DTensor.from_local(torch.ones(2, 8), mesh, [Shard(0)])
    with pytest.raises(Exception, match="Sort the mesh's ranks"):
        fxlathe.compile(Mlp(), mesh=mesh)(rows)


@on("other 2")
def a_partial_sum_meets_infinity_as_the_whole_does(mesh):
    """The two ranks' terms are 100,001 and -100,000."""

    def function(x, w, factor):
        y = F.linear(x, w)
        return y * factor, y * torch.inf, y / 0, y.half(), y @ factor

    inputs = torch.ones(3, 2), torch.tensor([[100_001.0, -100_000]]), torch.full((1, 1), torch.inf)
    actual = compiled(function, mesh, placements={"w": [Shard(1)]})(*inputs)
    torch.testing.assert_close(actual, function(*inputs))


@on("other 2")
def generation_compares_every_bias_buffer_and_packed_byte(mesh):
    model, odd = llama(num_hidden_layers=1, mlp_bias=True), mesh.get_local_rank()
    fxlathe.compile(fxlathe.compress(model), mesh=mesh)
    generate = functools.partial(fxlathe.generate, model, torch.tensor([[3, 4]]), 2)
    expected, up = generate(), model.model.layers[0].mlp.up_proj
    for tensor, what in (
        (up.bias, "the weights"),
        (model.model.rotary_emb.inv_freq, "the buffers"),
        (model.model.embed_tokens.weight_packed, "weights"),
    ):
        tensor[len(tensor) // 2] += odd
        with pytest.raises(ShardingError, match=f"disagree on .*{what}"):
            generate()
        tensor[len(tensor) // 2] -= odd
    assert torch.equal(generate(), expected)


@on("2")
def written_buffers_and_the_random_state_are_compared(mesh):
    model, x = _Remembering(), torch.randn(1, 8)
    model.cache[3, 5] = mesh.get_local_rank()
    with pytest.raises(ShardingError, match="disagree on the inputs' values"):
        compiled(model, mesh)(x, torch.tensor([0]))
    noisy = compiled(lambda x: x + torch.rand(8), mesh)
    noisy(x)
    torch.manual_seed(mesh.get_local_rank())
    with pytest.raises(ShardingError, match="disagree on the random state"):
        noisy(x)


@on("2")
def mistakes_are_named(mesh):
    model, x = Mlp(), torch.randn(4, 8)
    with torch.enable_grad(), pytest.raises(Exception, match="inference only"):
        compiled(model, mesh)(x)
    with pytest.raises(Exception, match=r"'upp\.weight' matches no input"):
        compiled(model, mesh, placements={"upp.weight": [Shard(0)]})(x)
    with pytest.raises(TypeError, match="'auto' or a dict"):
        fxlathe.compile(model, mesh=mesh, placements="rows")
    with pytest.raises(ValueError, match="Compress without a mesh"):
        fxlathe.compress(model, mesh=mesh)


def _after_one_call(mesh):
    model, x = Mlp(), torch.randn(4, 8)
    sharded = compiled(model, mesh, placements=MLP)
    sharded(x)
    return functools.partial(sharded, x)


@on("silent")
def a_silent_rank_times_out(mesh):
    call, signal = _after_one_call(mesh), dist.distributed_c10d._get_default_store()
    if mesh.get_local_rank():
        while not signal.check(["timed out"]):
            time.sleep(0.05)
        return
    try:
        with (
            mock.patch.dict(os.environ, FXLATHE_TIMEOUT="0.5"),
            pytest.raises(ShardingError, match=r"did not join within 0\.5 s.*Timed out"),
        ):
            call()
    finally:
        signal.set("timed out", "")


@on("dying")
def a_dead_rank_stops_the_others(mesh):
    call = _after_one_call(mesh)
    if mesh.get_local_rank():
        raise SystemExit
    with pytest.raises(ShardingError, match="another rank has died") as caught:
        call()
    assert "Timed out" not in str(caught.value)
