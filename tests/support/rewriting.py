"""Models, ways to capture them, and comparisons with eager, for the tests of the passes."""

import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

import fxlathe
from fxlathe.passes.graphs import history


class Holder(nn.Module):
    """Runs `function(self, *inputs)`, with random parameters of the given shapes."""

    def __init__(self, function, **shapes):
        super().__init__()
        self.function = function
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.randn(shape)))

    def forward(self, x):
        return self.function(self, x)


class SwiGlu(nn.Module):
    def __init__(self, width=8, hidden=16, bias=False):
        super().__init__()
        self.a, self.b = nn.Linear(width, hidden, bias), nn.Linear(width, hidden, bias)
        self.c = nn.Linear(hidden, width, bias)

    def forward(self, x):
        return self.c(nn.functional.silu(self.a(x)) * self.b(x))


def randomised(model):
    """Biases of zero and norm weights of one would hide faults."""
    for parameter in model.parameters():
        if parameter.dim() == 1:
            nn.init.normal_(parameter, mean=parameter.mean().item(), std=0.3)
    return model.eval()


# `trace` is `torch.export` and then the conversion that every pass starts with.
CAPTURES = {
    "trace": fxlathe.trace,
    # Without a table of its own, make_fx on torch 2.14 lets gradients through a `detach`.
    "make_fx": lambda model, x: make_fx(model, decomposition_table={})(x),
    "symbolic_trace": lambda model, x: fx.symbolic_trace(model),
}


def calls(gm, op):
    return [node for node in gm.graph.nodes if node.target is op]


def declines(gm):
    return "".join(f"{decline}\n" for decline in history(gm).declines)


def _result_and_gradients(function, model, x):
    x = x.detach().requires_grad_()
    y = function(x)
    cotangent = torch.linspace(-1, 2, y.numel(), dtype=y.dtype).view(y.shape)
    leaves = [x, *model.parameters()]
    return y, torch.autograd.grad(y, leaves, cotangent, materialize_grads=True)


def assert_equals_eager(gm, model, x):
    """In the result, and in the gradients of the input and of the model's own parameters."""
    torch.testing.assert_close(
        _result_and_gradients(gm, model, x), _result_and_gradients(model, model, x)
    )


def assert_values_are_right(gm, *inputs):
    """Every tensor that the graph makes is as its node's `meta["val"]` says."""

    class Check(fx.Interpreter):
        def run_node(self, node):
            result = super().run_node(node)
            if isinstance(result, torch.Tensor) and node.op != "output":
                assert _form(node.meta["val"]) == _form(result), node.format_node()
            return result

    Check(gm).run(*inputs, enable_io_processing=False)


def _form(tensor):
    strides = [
        stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1
    ]
    return tensor.dtype, tensor.shape, strides


def sylvester(size):
    """The normalised matrix in float64, from the parity of `row & column`."""
    signs = [[1 - 2 * ((i & j).bit_count() & 1) for j in range(size)] for i in range(size)]
    return torch.tensor(signs, dtype=torch.float64) / size**0.5
