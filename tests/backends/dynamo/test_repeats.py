"""A layer that is copied gets the nodes and the guards that Dynamo would have given it."""

import collections
import copy
import random
import re

import pytest
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import fxlathe
from fxlathe.backends.dynamo import hooks
from fxlathe.backends.dynamo.repeats import template, tracing
from fxlathe.kernels.torch_private import PendingFrame, source_of

WIDTH, LAYERS = 4, 4

pytestmark = pytest.mark.skipif(not hooks.knows_tracer(), reason="off on this torch")


@pytest.fixture
def copies(monkeypatch):
    """Counts the copies by the class of their module."""
    counts, run = collections.Counter(), template.Copy.run

    def counted(self):
        counts[type(self.template.call.module.value).__name__] += 1
        return run(self)

    monkeypatch.setattr(template.Copy, "run", counted)
    torch.compiler.reset()
    with torch.no_grad():
        yield counts


def record_traces(monkeypatch):
    """A backend that counts as ours and runs each graph as it is, and a list of what it saw."""
    traces = []

    def backend(gm, inputs):
        names, calls = {}, []
        for node in gm.graph.nodes:
            if node.op == "placeholder":
                names[node] = source_of(node)
            elif not isinstance(node.meta.get("example_value"), torch.SymInt):
                read = [names.get(each) for each in node.all_input_nodes]
                stack = [name for name, _ in node.meta.get("nn_module_stack", {}).values()]
                # What a hole makes lacks the layer's name.
                calls.append((node.target, read, None if node.target is torch.cat else stack))
                names[node] = len(calls)
        guards = [(each.kind, each.original.name) for each in PendingFrame.current().guards()]
        guards = {(kind, re.sub(r"___\d+", "", name)) for kind, name in guards}  # A frame's number.
        traces.append((calls, guards))
        return gm.forward

    hooks.watch_frames()
    monkeypatch.setattr(hooks, "backend", backend)
    return backend, traces


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=3, vocab_size=64, **sizes)).eval()


def test_a_transformer_gets_dynamos_own_graph_and_guards(copies, monkeypatch):
    model, ids = llama(), torch.tensor([[3, 1, 4]])
    cache = model(ids).past_key_values
    backend, traces = record_traces(monkeypatch)
    for _ in range(2):
        torch.compiler.reset()
        torch.compile(model, backend=backend)(ids[:, :1], cache=copy.deepcopy(cache))
        assert copies["LlamaDecoderLayer"] == 1
        monkeypatch.setattr(tracing.Repeats, "_find", lambda *_: None)
    (ours, our_guards), (theirs, their_guards) = traces
    assert ours == theirs
    assert our_guards == their_guards


class Store:
    """Like a cache: each layer has a slot."""

    def __init__(self, lengths=(2,) * LAYERS):
        self.slots, self.count, self.scale, self.kept = [torch.ones(n) for n in lengths], 0, 1, None

    def grow(self, x, index):
        self.slots[index] = torch.cat([self.slots[index], x])
        return self.slots[index]

    def counting(self, x, index):
        self.count += 1
        return x + index

    def scaled(self, x, index):
        return x * self.scale + index

    def pick(self, x, index):
        return x + 1 if index < 3 else x

    def is_last(self, index):
        return index == LAYERS - 1

    def push(self, items, index):
        if index == 3:
            items.append(1)

    def keep(self, value, index):
        self.slots[index] = value

    def fresh(self, index):
        self.slots[index] = []
        return self.slots[index]

    def tag(self, x, index):
        if index == 3:
            x.tag = 3

    def tune(self, index):
        if index == 3:
            ALIAS[3].gain = 7.0

    def dense(self, x, index):
        return x.contiguous() if index == 3 else x.clone()

    def breaking(self, x, index):
        if index == 3:
            torch._dynamo.graph_break()
        return x + index


STORE, TOTAL, ALIAS = Store(), 0, []


class Layer(nn.Module):
    def __init__(self, body, index):
        super().__init__()
        self.body, self.index, self.gain = body, index, 2.0
        self.weight = nn.Parameter(torch.rand(WIDTH) + 1)

    def forward(self, x, store, first):
        return self.body(self, x * self.weight, store, first)


class Net(nn.Module):
    def __init__(self, body, between=lambda *_: None):
        super().__init__()
        self.layers = nn.ModuleList(Layer(body, index) for index in range(LAYERS))
        self.between = between

    def forward(self, x, store):
        first, x = x + 2, x + 1
        for at, layer in enumerate(self.layers):
            other = self.between(at, layer, x, store)
            x = layer(x, store, first if other is None else other)
        return x


def caches(layer, x, store, first):
    slot = store.grow(x, layer.index)
    return x + slot.mean() * layer.gain if slot.shape[0] < 12 else x - slot.mean()


def counts(layer, x, store, first):
    store.count += 1
    return x + store.count


def counts_globally(layer, x, store, first):
    global TOTAL
    TOTAL += 1
    return x + TOTAL


def restores(layer, x, store, first):
    before, store.scale = store.scale, 3
    x = store.scaled(x, layer.index)
    store.scale = before
    return x


def set_scale(at, layer, x, store):
    store.scale = 1 if at < 3 else 5


def set_gain(at, layer, x, store):
    if at == 3:
        layer.gain = 7.0


def keep_second(at, layer, x, store):
    if at == 1:
        store.kept = x


def keeps_second(layer, x, store, first):
    return x if store.kept is None else x + store.kept


def has_its_list_changed(layer, x, store, first):
    store.push(items := [x], layer.index)
    return sum(items)


def changes_a_kept_list(layer, x, store, first):
    store.keep(items := [x], layer.index)
    items.append(-x)
    return x


def tags_a_kept_tensor(layer, x, store, first):
    store.keep(x, layer.index)
    x.tag = 3
    return -x


def hand_out(make):
    def between(at, layer, x, store):
        if at == 0:
            store.kept = make()
        return store.kept

    return between


def takes_next(layer, x, store, first):
    return x + next(first)


TRAPS = {
    "advances a range": (takes_next, hand_out(lambda: iter(range(9)))),
    "advances a dict": (takes_next, hand_out(lambda: iter({1: 0, 2: 0, 3: 0, 4: 0}))),
    "advances a generator": (takes_next, hand_out(lambda: (n for n in range(9)))),
    "advances what it finds": (
        lambda m, x, s, f: x + next(s.kept),
        lambda *args: hand_out(lambda: map(abs, range(9)))(*args) and None,
    ),
    "has a hole that changes its list": (has_its_list_changed,),
    "has a hole that tags its tensor": (
        lambda m, x, s, f: s.tag(x, m.index) or x * getattr(x, "tag", 1),
    ),
    "has a hole that changes it": (lambda m, x, s, f: s.tune(m.index) or x * m.gain,),
    "has a hole that makes no copy": (lambda m, x, s, f: -x if s.dense(x, m.index) is x else x,),
    "changes a list that a hole keeps": (changes_a_kept_list,),
    "changes a list that a hole made": (lambda m, x, s, f: s.fresh(m.index).append(x) or x,),
    "tags a tensor that a hole keeps": (
        tags_a_kept_tensor,
        lambda at, m, x, s: setattr(s, "count", getattr(s.slots[2], "tag", 0)) if at == 3 else None,
    ),
    "gets one tensor by two nodes": (
        lambda m, x, s, f: -x if f[0] is f[1] else x,
        lambda at, m, x, s: (x, x.contiguous() if at == 3 else x.clone()),
    ),
    "asks whether it got a view": (
        lambda m, x, s, f: -x if f._base is None else x,
        lambda at, m, x, s: x[:] if at == 3 else x + 1,
    ),
    "branches on its index": (lambda m, x, s, f: x * 2 if m.index == 3 else x,),
    "computes with its index": (lambda m, x, s, f: x + m.index * 2,),
    "takes its index from its dict": (lambda m, x, s, f: x + vars(m)["index"],),
    "asks about its index": (lambda m, x, s, f: -x if s.is_last(m.index) else x,),
    "has a hole that gives its argument back": (lambda m, x, s, f: s.pick(x, m.index) + x,),
    "has a hole that breaks": (lambda m, x, s, f: s.breaking(x, m.index),),
    "reads what a hole changes": (lambda m, x, s, f: s.counting(x, m.index) + s.count,),
    "reads a slot that a hole fills": (
        lambda m, x, s, f: x + s.grow(x, m.index).sum() + s.slots[2].sum(),
    ),
    "counts": (counts,),
    "counts in a global": (counts_globally,),
    "sets what a hole reads": (restores, set_scale),
    "reads what the caller sets": (lambda m, x, s, f: x * s.scale, set_scale),
    "is changed by the caller": (lambda m, x, s, f: x * m.gain, set_gain),
    "gets one tensor twice": (lambda m, x, s, f: x + f, lambda at, m, x, s: None if at > 1 else x),
    "finds its argument elsewhere": (keeps_second, keep_second),
    "finds its weight elsewhere": (lambda m, x, s, f: x + ALIAS[0],),
    "is singled out in a dict": (lambda m, x, s, f: -x if m in ALIAS[1] else x,),
    "has the weight that is singled out": (lambda m, x, s, f: -x if m.weight is ALIAS[2] else x,),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_a_layer_that_only_looks_like_the_last(trap, copies, monkeypatch):
    backend, traces = record_traces(monkeypatch)
    model, x = Net(*TRAPS[trap]), torch.rand(WIDTH)
    twin, results = copy.deepcopy(model), []
    for net, run in [(model, torch.compile(model, backend=backend)), (twin, twin)]:
        monkeypatch.setitem(globals(), "TOTAL", 0)
        _, second, _, last = net.layers
        monkeypatch.setitem(globals(), "ALIAS", [second.weight, {last: 0}, last.weight, last])
        store = Store()
        results.append((run(x, store), store.slots, store.count, store.scale))
    assert traces
    torch.testing.assert_close(*results)


def test_weights_that_dynamo_holds_as_constants(copies, monkeypatch):
    backend, _ = record_traces(monkeypatch)
    model = Net(lambda m, x, s, f: x, lambda at, m, x, s: m.weight.dim())
    with torch._dynamo.config.patch(install_free_tensors=True):
        result = torch.compile(model, backend=backend)(x := torch.rand(WIDTH), None)
    torch.testing.assert_close(result, model(x, None))


def test_each_layer_draws_its_own_number(copies, monkeypatch):
    backend, traces = record_traces(monkeypatch)
    torch.compile(Net(lambda m, x, s, f: x + random.uniform(0, 1)), backend=backend)(
        torch.ones(4), None
    )
    assert traces and not copies


def test_copies_are_guarded(copies, monkeypatch):
    backend, _ = record_traces(monkeypatch)
    model, x = Net(caches), torch.rand(WIDTH)
    compiled = torch.compile(model, backend=backend)

    def check(lengths):
        ours, theirs = Store(lengths), Store(lengths)
        torch.testing.assert_close(
            (compiled(x, ours), ours.slots), (model(x, theirs), theirs.slots)
        )

    check([2] * LAYERS)
    check([3] * LAYERS)  # The lengths are now symbols.
    assert copies == {"Layer": 2 * (LAYERS - 2)}
    check([3, 3, 3, 9])
    for name, value in [("gain", 3.0), ("index", 0), ("weight", nn.Parameter(torch.ones(1)))]:
        setattr(model.layers[3], name, value)
        check([2] * LAYERS)


def test_a_cache_that_is_as_long_as_the_prompt_may_grow_at_once(copies, monkeypatch):
    def step(x, cache):
        y = -x
        return y if cache is None else torch.cat([cache, y])

    backend, traces = record_traces(monkeypatch)
    compiled, cache = torch.compile(step, backend=backend), None
    for length in (5, 1, 1, 1):
        cache = compiled(torch.ones(length, 3), cache)
    assert len(traces) == 2 and torch.equal(cache, -torch.ones(8, 3))


@pytest.mark.parametrize("compile", [fxlathe.compile, torch.compile])
def test_both_ways_in_copy(compile, copies):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    expected = model(x := torch.rand(WIDTH))
    settings = {"backend": "fxlathe"} if compile is torch.compile else {}
    torch.testing.assert_close(compile(model, **settings)(x), expected)
    assert copies == {"Linear": LAYERS - 2}


def test_other_backends_are_left_alone(copies):
    hooks.watch_frames()
    torch.compile(Net(caches), backend="eager")(torch.ones(WIDTH), Store())
    assert not copies
