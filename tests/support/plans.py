"""Makes small graphs to plan, looks into their plans, and runs those call by call."""

import operator
import struct

import torch

import fxlathe
from fxlathe.backends import pipeline
from fxlathe.backends.plan.segment import Segment
from fxlathe.compression.options import Options
from fxlathe.kernels import native


class Calls(torch.nn.Module):
    """Calls `function(*layers, *inputs)`."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *inputs):
        return self.function(*self.children(), *inputs)


@torch.no_grad()
def lowered(model, *inputs, dynamic=None):
    gm = fxlathe.trace(model, *inputs, dynamic_shapes=dynamic and (dynamic,))
    return pipeline.lower(gm, Options()).graph


def rms(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)


def rotary(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


def segments_of(gm):
    return [node.target for node in gm.graph.nodes if isinstance(node.target, Segment)]


def kernels_of(gm):
    """The kernels of each native call."""
    return [" ".join(step[0] for step in each.data["steps"]) for each in segments_of(gm)]


def _at_most(size, limit):
    assert size <= limit
    return size


_OPERATIONS = (operator.add, operator.mul, operator.floordiv, operator.mod, max, min, _at_most)


class CallByCall:
    """Stands in for the native `Plan`, so that the emulated instruction sets get the calls too."""

    def __init__(self, data):
        self.data = data

    def evaluate(self, symbols):
        numbers = []
        for op, a, b in self.data["terms"]:
            known = a if op == 0 else symbols[a] if op == 1 else None
            numbers.append(_OPERATIONS[op - 2](numbers[a], numbers[b]) if known is None else known)
        return numbers

    def run(self, runs):
        [(symbols, tensors)] = runs
        numbers, fault = self.evaluate(symbols), torch.zeros(1, dtype=torch.long)
        sizes = (numbers[size] for size in self.data["temporaries"])
        own = [*(torch.full((size,), 255, dtype=torch.uint8) for size in sizes), fault]
        bases = [*tensors, *own]

        def word(kind, base, value):
            if base >= 0:
                start = bases[base].storage_offset() * bases[base].element_size() + numbers[value]
                return torch.empty(0, dtype=torch.uint8).set_(bases[base].untyped_storage())[start:]
            if kind == "real":
                return struct.unpack("d", struct.pack("q", value))[0]
            if kind == "integer":
                return numbers[value] if base == native.Plan.NUMBER else value
            return None

        for kernel, *_, slots in self.data["steps"]:
            pairs = zip(native.signature(kernel).kinds, slots, strict=True)
            native.launch(kernel, [word(kind, *slot) for kind, slot in pairs])
        return int(fault)


def run_call_by_call(monkeypatch):
    monkeypatch.setattr(Segment, "native_plan", lambda segment: CallByCall(segment.data))
    monkeypatch.setattr("fxlathe.backends.plan.segment._address", lambda tensor: tensor)
