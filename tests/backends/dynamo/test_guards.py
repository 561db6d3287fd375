"""The flat check of a model's modules sees every change that Dynamo's own guards see."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import fxlathe
from fxlathe.backends.dynamo import entry, guards
from fxlathe.kernels.torch_private import PendingFrame

WIDTH = 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.other = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.activation, self.kind, self.repeats = nn.ReLU(), "add", 1
        self.gain, self.shifts = nn.Parameter(torch.rand(WIDTH)), [0.5]
        self.register_buffer("offset", torch.rand(WIDTH))

    def forward(self, x):
        y = self.other(self.activation(self.linear(x))) * self.gain + self.offset + self.shifts[0]
        for _ in range(self.repeats):
            x = x + y if self.kind == "add" else x - y
        return -x if self.training else x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.inner(x) * self.inner.factor


def repack(block):
    block.linear = fxlathe.compress(nn.Linear(WIDTH, WIDTH), weights="bf16")


def narrow(block):
    block.gain.data = torch.rand(1)


def retype(block):
    block.gain.data = block.gain.data.double()


def restride(block):
    block.gain.data = torch.rand(2 * WIDTH)[::2]


CHANGES = {
    "string": lambda block: setattr(block, "kind", "subtract"),
    "integer": lambda block: setattr(block, "repeats", 2),
    "training": lambda block: block.train(),
    "list_item": lambda block: block.shifts.insert(0, 3.0),
    "module": lambda block: setattr(block, "activation", nn.Tanh()),
    "class": lambda block: setattr(block.activation, "__class__", nn.Tanh),
    "forward": lambda block: setattr(block.activation, "forward", torch.sin),
    "new_bias": lambda block: setattr(block.other, "bias", nn.Parameter(torch.rand(WIDTH))),
    "no_bias": lambda block: setattr(block.linear, "bias", None),
    "buffer": lambda block: setattr(block, "offset", torch.rand(1)),
    "hook": lambda block: block.other.register_forward_hook(lambda module, inputs, y: -y),
    "layout": repack,
    "shape": narrow,
    "type": retype,
    "strides": restride,
    "lost": lambda block: delattr(block, "other"),
    "tied": lambda block: setattr(block, "gain", block.linear.bias),
    "frozen": lambda block: block.gain.requires_grad_(False),
}
LEFT_TO_DYNAMO = ("list_item", "buffer")


@pytest.fixture
def checks(monkeypatch):
    """What each flat check answered. Small models get one too."""
    answers, check_like = [], guards._check_like

    def spied(walk, module):
        check = check_like(walk, module)
        return lambda other: answers.append(check(other)) or answers[-1]

    monkeypatch.setattr(guards, "_FEWEST", 1)
    monkeypatch.setattr(guards, "_check_like", spied)
    return answers


def compiled_pair():
    reference = fxlathe.compress(Net().eval())
    model = copy.deepcopy(reference)
    model.compile(backend="fxlathe")
    return model, reference


def test_every_change_fails_the_guards_and_no_other_instance_does(spy, checks):
    (model, reference), x = compiled_pair(), torch.randn(3, WIDTH)
    spy.call(model, x, linears=4)
    for name, change in CHANGES.items():
        model = copy.deepcopy(reference)
        model.compile(backend="fxlathe")
        with torch.compiler.set_stance("fail_on_recompile"):
            spy.call(model, x, linears=4)
            change(model.blocks[1])
            with pytest.raises(RuntimeError, match="fail_on_recompile"):
                model(x)
                pytest.fail(f"{name} was not seen")
        assert not checks[-1] or name in LEFT_TO_DYNAMO, name


def test_a_changed_model_is_compiled_again_and_the_first_graph_stays(spy, checks):
    (model, reference), x = compiled_pair(), torch.randn(3, WIDTH)
    for kind in ("add", "subtract", "add"):
        model.blocks[1].kind = reference.blocks[1].kind = kind
        torch.testing.assert_close(spy.call(model, x, linears=4), reference(x))
    assert len(spy.graphs) == 2 and {*checks} == {True, False}
    del model.blocks[1].other
    with pytest.raises(AttributeError, match="other"):
        model(x)


@pytest.mark.parametrize("setting", ["use_recursive_dict_tags_for_guards", "caching_precompile"])
def test_a_change_is_seen_under_dynamos_own_shortcuts(spy, checks, setting, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model, x = Scaled(), torch.randn(3, WIDTH)
    with torch._dynamo.config.patch({setting: True}):
        compiled = torch.compile(model, backend="fxlathe")
        for model.inner.factor in (2, 2, 3):
            torch.testing.assert_close(spy.call(compiled, x), model(x))


@pytest.mark.parametrize("pickled", [False, True])
def test_new_strides_are_seen_in_spite_of_dict_tags(spy, pickled, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model, x = Scaled(), torch.randn(3, WIDTH)
    model.inner.factor, weight = 2, model.inner.weight
    with torch._dynamo.config.patch(caching_precompile=pickled):
        compiled = torch.compile(model, backend="fxlathe")
        for _ in range(2):
            torch.testing.assert_close(spy.call(compiled, x), model(x))
            weight.data = weight.data.T
    assert len(spy.graphs) == 2


@torch._dynamo.config.patch(use_recursive_dict_tags_for_guards=True)
def test_a_new_class_is_seen_in_spite_of_dict_tags():
    inner = nn.Sequential(nn.Sequential(nn.ReLU()))
    compiled, x = torch.compile(lambda m, x: m(x), backend="fxlathe"), torch.randn(3, WIDTH)
    for inner[0][0].__class__ in (nn.ReLU, nn.ReLU, nn.ReLU, nn.Tanh):
        torch.testing.assert_close(compiled(inner, x), inner(x))


EVERY = nn.modules.module
HOOKS = {
    "forward": lambda module, inputs, y: 2 * y,
    "forward_pre": lambda module, inputs: 2 * inputs[0],
    "full_backward": lambda module, to_inputs, from_outputs: (2 * to_inputs[0],),
    "full_backward_pre": lambda module, from_outputs: (2 * from_outputs[0],),
}


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_hook_counts_from_when_it_is_added_until_it_is_removed(spy, everywhere):
    model, x = Scaled(), torch.randn(3, WIDTH, requires_grad=True)
    model.inner.factor = 1
    reference = copy.deepcopy(model)
    fxlathe.compile(model) if everywhere else model.compile(backend="fxlathe")

    @torch.enable_grad()
    def results(model):
        return (y := model(x)), torch.autograd.grad(y.sum(), x)

    def hook(model, kind):
        if everywhere:
            return getattr(EVERY, f"register_module_{kind}_hook")(HOOKS[kind])
        return getattr(model.inner, f"register_{kind}_hook")(HOOKS[kind])

    before = spy.call(results, model)
    for kind in HOOKS:
        with hook(reference, kind):
            expected = results(reference)
        with hook(model, kind):
            torch.testing.assert_close(results(model), expected, msg=kind)
        torch.testing.assert_close(spy.call(results, model), before, msg=kind)


def test_a_model_behind_a_decorator_gets_the_flat_check(spy, checks):
    class Decorated(Net):
        def forward(*args):
            return Net.forward(*args)

    model, x = Decorated().eval(), torch.randn(3, WIDTH)
    model.compile(backend="fxlathe")
    for model.blocks[1].kind in ("add", "subtract"):
        torch.testing.assert_close(spy.call(model, x), model.forward(x))
    assert {*checks} == {True, False}


def test_like_weights_share_the_graph_and_none_is_kept_alive(spy, checks):
    (model, reference), x = compiled_pair(), torch.randn(3, WIDTH)
    spy.call(model, x, linears=4)
    model.blocks[0].gain = reference.blocks[0].gain = nn.Parameter(torch.rand(WIDTH))
    model.blocks[0].unread = object()
    torch.testing.assert_close(spy.call(model, x, linears=4), reference(x))
    assert len(spy.graphs) == 1 and checks and all(checks)
    block, weight = weakref.ref(model.blocks[0]), weakref.ref(model.blocks[0].linear.weight_packed)
    del model
    gc.collect()
    assert block() is None and weight() is None


def test_a_weight_that_starts_to_need_gradients(spy, checks):
    model, x = fxlathe.compile(Block().requires_grad_(False)), torch.randn(3, WIDTH)
    with torch.enable_grad():
        assert not spy.call(model, x).requires_grad
        model.gain.requires_grad_()
        spy.call(model, x).sum().backward()
    assert False in checks and model.gain.grad is not None


def test_most_of_the_guards_on_modules_move(spy, checks, monkeypatch):
    """Fails if a new torch names its guards in another way, which would only cost time."""
    counts, flatten = [], guards.flatten_guards

    def is_built(guard):
        return "blocks" in guard.original.name

    def counted():
        frame = PendingFrame.current()
        counts.append(sum(map(is_built, frame.guards())))
        flatten()
        counts.append(sum(map(is_built, frame.guards())))

    monkeypatch.setattr(entry, "flatten_guards", counted)
    spy.call(compiled_pair()[0], torch.randn(3, WIDTH), linears=4)
    assert counts[1] < counts[0] / 3
