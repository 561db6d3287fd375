"""Helpers for tests of the backend, each of which has to show that the backend ran."""

import collections
import copy

import pytest
import torch
from torch import nn

import fxlathe
from fxlathe.backends import pipeline, store
from fxlathe.formats.linear import packed_linear
from fxlathe.kernels import native


class Spy:
    """The lowered graphs, and how often they, their packed layers and each kernel ran."""

    def __init__(self):
        self.graphs = []
        self.runs = self.linears = 0
        self.kernels = collections.Counter()

    def call(self, function, *args, linears=0, **kwargs):
        """Calls `function`, and checks that a lowered graph and `linears` packed layers ran."""
        runs, before = self.runs, self.linears
        result = function(*args, **kwargs)
        assert self.runs > runs, "no graph of the backend ran"
        assert self.linears - before == linears
        return result


@pytest.fixture
def spy(monkeypatch):
    """Starts Dynamo afresh, and turns gradients off, as inference does."""
    from fxlathe.backends.dynamo import entry

    torch.compiler.reset()
    seen, lower, runnable, launch = Spy(), pipeline.lower, entry.runnable, native.launch

    def spied_lower(*args, **kwargs):
        lowered = lower(*args, **kwargs)
        seen.graphs.append(lowered.graph)
        return lowered

    def spied_runnable(gm, **settings):
        linears = sum(node.target is packed_linear for node in gm.graph.nodes)
        function = runnable(gm, **settings)

        def counted(*inputs):
            seen.runs += 1
            seen.linears += linears
            return function(*inputs)

        return counted

    def spied_launch(kernel, words):
        seen.kernels[kernel] += 1
        return launch(kernel, words)

    monkeypatch.setattr(pipeline, "lower", spied_lower)
    monkeypatch.setattr(entry, "runnable", spied_runnable)
    monkeypatch.setattr(native, "launch", spied_launch)
    with torch.no_grad():
        yield seen


class Mlp(nn.Module):
    def __init__(self, width=32, hidden=64):
        super().__init__()
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        return self.down(torch.relu(self.up(x)))


class Broken(Mlp):
    """An Mlp in two graphs."""

    def forward(self, x):
        hidden = torch.relu(self.up(x))
        torch._dynamo.graph_break()
        return self.down(hidden)


class Stack(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


class TinyLm(nn.Module):
    def __init__(self, tied=True):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        self.mlp = Mlp()
        self.head = nn.Linear(32, 50, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.mlp(self.embed(ids)))


def tiny_llama(**config):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 96, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | heads | config)).eval()


def compressed(model, **options):
    """A copy that runs the same kernels eagerly, without Dynamo or the weight store."""
    return fxlathe.compress(copy.deepcopy(model), **options)


def error(actual, expected):
    actual, expected = actual.detach().double(), expected.detach().double()
    return float((actual - expected).norm() / expected.norm())


def stored(model):
    """The packed and rotated copies that the store holds of a model's weights."""
    return store.folded.values(model.parameters())
