"""The oracle: runs every rank's graph in one process, with collectives in plain tensor code."""

import functools
import itertools
import math

import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

from fxlathe.passes.graphs import attribute
from fxlathe.sharding_prop import collectives
from fxlathe.sharding_prop.partition import Partitioner, Rank

COMBINE = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin}


def graph_of(function, *args):
    """A graph of exactly the ops that `function` calls."""
    gm = make_fx(function, pre_dispatch=True, tracing_mode="fake")(*args)
    for index, node in enumerate(gm.graph.find_nodes(op="placeholder")):
        node.meta["source"] = f"x{index}"
    return gm


def coordinates(mesh):
    return list(itertools.product(*map(range, mesh)))


@functools.cache
def _extent(size, unit, parts, index):
    """Written apart from the product's arithmetic: `torch.chunk` of the units."""
    units = torch.arange(math.ceil(size / unit)).chunk(parts)
    mine = units[index].tolist() if index < len(units) else []
    if not mine:
        return 0, 0
    return mine[0] * unit, min((mine[-1] + 1) * unit, size) - mine[0] * unit


def _piece(x, dim, unit, parts, index):
    return x.narrow(dim, *_extent(x.shape[dim], unit, parts, index))


def shard_shape(shape, spec, mesh, units, at):
    shape = list(shape)
    for place, parts, index in zip(spec, mesh, at, strict=True):
        if isinstance(place, int):
            shape[place] = _extent(shape[place], units[place], parts, index)[1]
    return tuple(shape)


def _partials(x, kind, count, seed):
    """Unequal terms that combine to `x`."""
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randint(1, 4, (count, *x.shape), generator=generator).to(x.dtype)
    if kind in ("max", "min"):
        owner = torch.randint(count, x.shape, generator=generator)
        noise = noise * (torch.arange(count).view(-1, *[1] * x.dim()) != owner)
        return list(x - noise if kind == "max" else x + noise)
    noise[0] = x * (count if kind == "avg" else 1) - noise[1:].sum(0)
    return list(noise)


def scatter(x, spec, mesh, units=None):
    """Each rank's shard, by its coordinates."""
    shards = {(): x}
    for count, place in zip(mesh, spec, strict=True):
        following = {}
        for at, shard in shards.items():
            if isinstance(place, int):
                unit = units[place] if units else 1
                pieces = [_piece(shard, place, unit, count, i) for i in range(count)]
            elif place == "R":
                pieces = [shard] * count
            else:
                # Replicas along earlier axes need the same terms.
                pieces = _partials(shard, place, count, seed=len(at))
            following |= {(*at, i): piece for i, piece in enumerate(pieces)}
        shards = following
    return {at: shard.clone(memory_format=torch.contiguous_format) for at, shard in shards.items()}


def gather(shards, spec, mesh, at=()):
    """The whole tensor. Checks that replicas are equal."""
    if len(at) == len(mesh):
        return shards[at]
    place = spec[len(at)]
    parts = [gather(shards, spec, mesh, (*at, i)) for i in range(mesh[len(at)])]
    if isinstance(place, int):
        return torch.cat(parts, place)
    if place != "R":
        return COMBINE[place](torch.stack(parts), 0).to(parts[0].dtype)
    for part in parts[1:]:
        assert part.shape == parts[0].shape
        assert torch.equal(part, parts[0]) or torch.allclose(part, parts[0], atol=1e-6)
    return parts[0]


def _collective(op, calls, index):
    """What rank `index` of a group gets, from the arguments of every rank in it."""
    xs, mine = [args[0] for args in calls], calls[index]
    if op in (collectives.all_reduce, collectives.reduce_scatter):
        whole = COMBINE[mine[1]](torch.stack(xs), 0).to(xs[0].dtype)
    else:
        assert [x.shape[mine[1]] for x in xs] == list(mine[2])
        whole = torch.cat(xs, mine[1])
    if op in (collectives.reduce_scatter, collectives.all_to_all):
        dim, sizes, claimed = mine[-4:-1]
        assert claimed == index
        whole = whole.split(list(sizes), dim)[index]
    return whole.contiguous()


def _interpret(root, graph, inputs):
    """Yields at each collective, and returns the value of every node."""
    env, inputs = {}, iter(inputs)
    for node in graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), env.__getitem__)
        if node.op == "placeholder":
            env[node] = next(inputs)
        elif node.op == "get_attr":
            env[node] = attribute(root, node.target)
        elif node.target in collectives.DIRECT:
            env[node] = yield node.target, args
        elif node.op == "call_function":
            env[node] = node.target(*args, **kwargs)
        elif node.op == "output":
            env["output"] = args[0]
    return env


def run_in_step(roots, graphs, inputs):
    """Runs one graph per rank. A group's name is the number of its mesh axis."""
    ranks = {at: _interpret(roots[at], graph, inputs[at]) for at, graph in graphs.items()}
    answers, finished = dict.fromkeys(ranks), {}
    while not finished:
        waiting = {}
        for at, rank in ranks.items():
            try:
                waiting[at] = rank.send(answers[at])
            except StopIteration as stop:
                finished[at] = stop.value
        assert not (waiting and finished), "some ranks wait for others that have finished"
        for at, (op, args) in waiting.items():
            axis = int(args[-1])
            peers = [p for p in ranks if (p[:axis], p[axis + 1 :]) == (at[:axis], at[axis + 1 :])]
            assert all(waiting[peer][0] is op for peer in peers)
            answers[at] = _collective(op, [waiting[peer][1] for peer in peers], at[axis])
    return finished


def rank_at(at):
    return Rank(at, tuple(map(str, range(len(at)))))


def simulate(solution, args, scatter=scatter):
    """The outputs of a solution, and the inputs that it writes by position, all made whole."""
    problem = solution.problem
    mesh, gm = problem.mesh, problem.gm
    sources = [problem.op_of[node] for node in gm.graph.find_nodes(op="placeholder")]
    placed, shards = [], []
    for op, x in zip(sources, args, strict=True):
        spec = solution.spec(op.results[0]) if op.holds_share else ("R",) * len(mesh)
        units = op.results[0].units if op.results else None
        is_tensor = isinstance(x, torch.Tensor)
        placed.append(spec if is_tensor else None)
        shards.append(scatter(x, spec, mesh, units) if is_tensor else None)
    graphs = {at: fx.Graph() for at in coordinates(mesh)}
    for at, graph in graphs.items():
        Partitioner(solution, rank_at(at), graph)
    inputs = {at: [s[at] if s else x for s, x in zip(shards, args, strict=True)] for at in graphs}
    with torch.no_grad():
        envs = run_in_step(dict.fromkeys(graphs, gm), graphs, inputs)
    output = problem.op_of[gm.graph.output_node()]
    wanted = dict(zip(output.operands, solution.strategies[output].operands, strict=True))
    results = []
    for index, node in enumerate(leaves(output.node.args[0])):
        value = problem.value_of[node]
        parts = {at: leaves(env["output"])[index] for at, env in envs.items()}
        spec = wanted[value] or solution.spec(value)
        results.append(gather(parts, spec, mesh))
        for at, part in parts.items():
            assert part.shape == shard_shape(results[-1].shape, spec, mesh, value.units, at)
    written = (at for at, op in enumerate(sources) if op.results and op.results[0].mutable)
    return results, {at: gather(shards[at], placed[at], mesh) for at in written}


def leaves(tree):
    if isinstance(tree, (tuple, list)):
        return [leaf for item in tree for leaf in leaves(item)]
    return [tree]


class Mlp(nn.Module):
    def __init__(self, width=8, hidden=32):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return self.down(torch.relu(self.up(x)))


class Attention(nn.Module):
    def __init__(self, width=24, heads=6, kv_heads=3):
        super().__init__()
        self.size = width // heads
        self.q, self.o = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(width, self.size * kv_heads, bias=False) for _ in range(2))

    def forward(self, x):
        q, k, v = (
            layer(x).unflatten(-1, (-1, self.size)).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        y = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.o(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    """A transformer block whose names say nothing."""

    def __init__(self, width=24, heads=6, kv_heads=3):
        super().__init__()
        self.a, self.b = nn.LayerNorm(width), Attention(width, heads, kv_heads)
        self.c, self.d = nn.LayerNorm(width), Mlp(width, 4 * width)

    def forward(self, x):
        x = x + self.b(self.a(x))
        return x + self.d(self.c(x))


def llama(**config):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 101, "hidden_size": 72, "intermediate_size": 160, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
    return LlamaForCausalLM(LlamaConfig(**sizes | heads | config)).eval()


MEGATRON = {
    "*.[qkv]_proj.weight": 0,
    "*.o_proj.weight": 1,
    "*.gate_proj.weight": 0,
    "*.up_proj.weight": 0,
    "*.down_proj.weight": 1,
    "*.embed_tokens.weight": 0,
    "lm_head.weight": 0,
}
"""The dimension of each weight of a Llama that Megatron shards."""
