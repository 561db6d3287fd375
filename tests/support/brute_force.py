"""Small random networks, and the time and memory of every way to shard one.

It imports nothing of the planner: strategies, routes and prices are written again, from the manual.
"""

import functools
import itertools
import math

import networkx as nx
import torch
from torch import nn

# On one mesh axis: the places of the operands, then of the result. A number is a cut dimension.
MOVES = {
    "linear": ["RRR", "0R0", "R01", "11P", "PRP", "RPP"],
    "add": ["RRR", "000", "111", "PPP"],
    "relu": ["RR", "00", "11"],
    "softmax": ["RR", "00"],
}


class RandomNet(nn.Module):
    def __init__(self, generator, steps):
        super().__init__()
        self.widths, self.steps, self.weights = (
            [generator.choice([6, 64, 256])],
            [],
            nn.ParameterList(),
        )
        for step in range(steps):
            kind = generator.choice(["linear", "linear", "relu", "softmax", "add"])
            one = generator.choice([step, step, generator.randrange(step + 1)])
            other = generator.choice(
                [i for i, w in enumerate(self.widths) if w == self.widths[one]]
            )
            self.widths.append(self.widths[one])
            if kind == "linear" and len(self.weights) < 2:
                self.widths[-1], other = generator.choice([5, 64, 256]), len(self.weights)
                self.weights.append(torch.randn(self.widths[-1], self.widths[one]))
            elif kind == "linear":
                kind = "relu"
            self.steps.append((kind, one, other))

    def forward(self, x):
        made = [x]
        for kind, one, other in self.steps:
            if kind == "linear":
                made.append(nn.functional.linear(made[one], self.weights[other]))
            elif kind == "add":
                made.append(made[one] + made[other])
            else:
                made.append(made[one].relu() if kind == "relu" else made[one].softmax(-1))
        return made[-1], made[-2]


def held(shape, spec, mesh):
    """The first rank's shape."""
    shape = list(shape)
    for place, ranks in zip(spec, mesh, strict=True):
        if place.isdigit():
            shape[int(place)] = math.ceil(shape[int(place)] / ranks)
    return shape


def ring(old, new, nbytes, ranks):
    """The messages, the bytes sent and the bytes copied, to change a placement on one axis."""
    if old == "R":
        return 0, 0, 0
    if (old, new) == ("P", "R"):
        return 2 * (ranks - 1), 2 * nbytes * (ranks - 1) / ranks, nbytes
    if new == "R":
        return ranks - 1, nbytes * (ranks - 1), 2 * nbytes * ranks
    return ranks - 1, nbytes * (ranks - 1) / ranks, 2 * nbytes


def distances(shape, mesh, latency, bandwidth, memory_bandwidth):
    graph = nx.DiGraph()
    for spec, axis, new in itertools.product(
        itertools.product("R01P", repeat=len(mesh)), range(len(mesh)), "R01P"
    ):
        old, later = spec[axis], spec[axis + 1 :]
        nested = any(place.isdigit() and place in later for place in (old, new))
        if old != new and not nested and (new != "P" or old == "R"):
            nbytes = 4 * math.prod(held(shape, spec, mesh))
            messages, sent, copied = ring(old, new, nbytes, mesh[axis])
            seconds = messages * latency + sent / bandwidth + copied / memory_bandwidth
            graph.add_edge(spec, (*spec[:axis], new, *later), weight=seconds)
    return nx.floyd_warshall(graph)


def every_plan(net, batch, mesh, *, flops, **links):
    """Yields seconds and bytes a rank. The input comes whole, and the outputs leave whole."""
    whole, last = ("R",) * len(mesh), len(net.steps)
    between = functools.cache(lambda width: distances((batch, width), mesh, **links))

    @functools.cache
    def serve(width, start, wanted):
        """The cheapest tree of collectives that brings a tensor to all the `wanted` placements."""
        onward = between(width)[start]
        if len(wanted) == 1:
            return onward[min(wanted)]
        halves = [
            (frozenset(some), wanted.difference(some))
            for count in range(1, len(wanted) // 2 + 1)
            for some in itertools.combinations(wanted, count)
        ]
        return min(
            seconds + serve(width, fork, one) + serve(width, fork, other)
            for fork, seconds in onward.items()
            for one, other in halves
        )

    def ways(kind, one, other, result):
        for moves in itertools.product(MOVES[kind], repeat=len(mesh)):
            *operands, spec = zip(*moves, strict=True)
            elements = math.prod(held((batch, net.widths[result]), spec, mesh))
            reads = list(zip((one, other)[: 1 + (kind == "add")], operands, strict=False))
            if kind != "linear":
                yield result, spec, reads, elements / flops, 0
                continue
            rows, columns = held(net.weights[other].shape, operands[1], mesh)
            nbytes = 4 * rows * columns
            seconds = 2 * elements * columns / flops + nbytes / links["memory_bandwidth"]
            yield result, spec, reads, seconds, nbytes

    needed, options = {last, last - 1}, []
    for result, (kind, one, other) in reversed(list(enumerate(net.steps, 1))):
        if result in needed:
            needed |= {one, other} if kind == "add" else {one}
            options.append(list(ways(kind, one, other, result)))
    for chosen in itertools.product(*options):
        wanted = {last: {whole}, last - 1: {whole}}
        for _, _, reads, _, _ in chosen:
            for tensor, spec in reads:
                wanted.setdefault(tensor, set()).add(spec)
        seconds = sum(
            own + serve(net.widths[result], spec, frozenset(wanted[result]))
            for result, spec, _, own, _ in chosen
        )
        yield seconds, sum(way[-1] for way in chosen)
