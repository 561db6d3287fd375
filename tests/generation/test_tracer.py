"""The tracer against eager code, at sizes other than the example's."""

import pytest
import torch
from torch import nn

from fxlathe.generation import tracer
from fxlathe.generation.symbols import NarrowedError, Symbols

WIDTH = 4


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def traced(module, symbols=None):
    """A module or its forward, for any number of rows."""
    module = module if isinstance(module, nn.Module) else Step(module)
    with torch.no_grad():
        return tracer.trace(module, (torch.ones(5, WIDTH),), [{0: "rows"}], symbols or Symbols())


def assert_alike(module):
    module = module if isinstance(module, nn.Module) else Step(module)
    gm = traced(module)
    for x in (torch.randn(2, WIDTH), torch.randn(9, WIDTH)):
        assert torch.equal(gm(x)[0], module(x))
    return gm


class Layer(nn.Linear):
    def __init__(self, index=0, shared=None):
        super().__init__(WIDTH, WIDTH)
        self.index, self.shared, self.window = index, shared, None

    def forward(self, x):
        y = super().forward(x) / (self.index + 1)
        if self.shared is not None:
            self.shared["first"] = y if self.index == 0 else self.shared["first"]
            y = y + self.shared["first"]
        return y + y[-self.window :].sum(0) if self.window else y


def test_equal_layers_are_worked_out_once(monkeypatch):
    runs, run = [], tracer._Tracer._run
    monkeypatch.setattr(tracer._Tracer, "_run", lambda *args: runs.append(args[1]) or run(*args))
    assert_alike(nn.Sequential(*(Layer() for _ in range(12))))
    assert runs == [torch.ops.aten.linear.default, torch.ops.aten.div.Tensor]


def test_whatever_sets_a_layer_apart_is_traced():
    shared = {}
    layers = nn.Sequential(*(Layer(index, shared) for index in range(5)))
    layers[2].window = 2
    layers[3].register_forward_hook(lambda module, _, y: y.flip(1))
    layers[4].weight = layers[1].weight
    assert_alike(layers)


def test_repeated_writes_and_reshapes_in_place():
    def function(_, x):
        for _ in range(2):
            y, count = x * 2, torch.tensor(1)
            y[:, 1].add_(1)
            count += 1
            x = y.unsqueeze_(1).sum(y.dim() - 2) * int(count)
        return x

    assert_alike(function)


def test_a_mask_that_was_written_to_has_another_count():
    def function(_, x):
        mask, counts = x[:, 0] > 0, []
        for _ in range(3):
            counts.append(mask.nonzero().shape[0])
            mask[:].logical_not_()
        return x * counts[1] + counts[2]

    assert_alike(function)


def test_arithmetic_on_sizes():
    assert_alike(lambda _, x: x * max(x.shape[0] - 3, 1) ** 2 / (x.shape[0] / 4) ** 0.5)


def test_what_is_assumed_of_data_is_checked_at_each_run():
    def function(_, x):
        kept = x[x[:, 0] > 0]
        torch._check(kept.shape[0] > 1)
        return kept

    gm = traced(function)
    assert gm(torch.ones(2, WIDTH))[0].shape == (2, WIDTH)
    with pytest.raises(RuntimeError, match="assumed"):
        gm(torch.zeros(2, WIDTH))


def test_a_trace_leaves_no_fake_tensor_and_freezes_no_weight():
    def function(self, x):
        self.last = x
        self.seen.append(x)
        return x * self.factor.tolist()[0]

    step = Step(function)
    step.seen, step.factor = [], nn.Buffer(torch.tensor([2]))
    gm = traced(step)
    assert not step.seen and not hasattr(step, "last") and type(step.factor) is torch.Tensor
    step.factor.fill_(3)
    assert gm(torch.ones(2, WIDTH))[0].unique().item() == 3


@pytest.mark.parametrize(
    ("condition", "last"),
    [(lambda n: n < 5000, 4999), (lambda n: n % 8, 7), (lambda n: n > 3, None)],
)
def test_a_branch_on_a_size_is_found(condition, last):
    symbols = Symbols()
    traced(lambda _, x: x + 1 if condition(x.shape[0]) else x, symbols)
    with pytest.raises(NarrowedError, match="rows"):
        symbols.check()
    symbols.check(but="rows")
    assert symbols.longest("rows", {}) == last


def test_a_size_that_is_fixed_is_refused():
    traced(lambda _, x: x * int(x.shape[0]), symbols := Symbols())
    with pytest.raises(NarrowedError, match="rows is 5"):
        symbols.check(but="rows")
