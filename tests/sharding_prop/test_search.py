import itertools

import networkx as nx
import numpy as np
import pytest

from fxlathe.sharding_prop.search import IMPOSSIBLE, Search


def random_problem(random):
    """Any shape of graph, with cycles, forbidden pairs of labels and times of any scale."""
    graph, scale = nx.Graph(), 10.0 ** random.integers(-9, 7)
    sizes = random.integers(1, 5, random.integers(1, 7))
    for node, size in enumerate(sizes):
        own = {"time": scale * random.random(size), "memory": random.integers(0, 9, size) * 1.0}
        graph.add_node(node, axes=np.arange(size)[:, None], **own)
    for pair in itertools.combinations(range(len(sizes)), 2):
        if random.random() < 0.5:
            times = scale * random.random(sizes[list(pair)])
            graph.add_edge(
                *pair, time=np.where(random.random(times.shape) < 0.1, IMPOSSIBLE, times)
            )
    return graph, sizes


def price(graph, labels):
    time, memory = (
        sum(table[labels[node]] for node, table in graph.nodes(data=name))
        for name in ("time", "memory")
    )
    edges = (table[labels[one], labels[other]] for one, other, table in graph.edges(data="time"))
    return time + sum(edges), memory


@pytest.mark.parametrize("seed", range(30))
def test_equals_trying_every_labelling_under_every_limit(seed):
    graph, sizes = random_problem(np.random.default_rng(seed))
    every = [price(graph, labels) for labels in itertools.product(*map(range, sizes))]
    every = [(time, memory) for time, memory in every if time < IMPOSSIBLE]
    limits = sorted({memory for _, memory in every})
    assert Search(graph).fastest(limits[0] - 1 if limits else np.inf) is None
    for limit in limits:
        found = (search := Search(graph)).fastest(limit)
        time, memory = price(graph, found.labels)
        assert search.exact and memory <= limit
        assert time == pytest.approx(min(t for t, m in every if m <= limit), rel=1e-9, abs=0)
