"""`compress` and the backend pack the same weights, into the same bytes."""

import collections
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlathe
from fxlathe.compression.inputs import float_outputs
from fxlathe.compression.modules import packed_weights
from support.backend import compressed, error, stored
from support.zoo.architectures import ZOO


def contents(buffers):
    return {data.numpy().tobytes() for data in buffers}


def granite_experts():
    """Without the rest of the model, which Dynamo takes long to trace around the loop."""
    model, inputs = ZOO["granitemoe"].build()
    parts = {"embed": model.model.embed_tokens, "moe": model.model.layers[0].block_sparse_moe}
    return nn.Sequential(collections.OrderedDict(parts)), {"input": inputs["input_ids"]}


@pytest.mark.parametrize(("build", "count"), [(ZOO["xlnet"].build, 7), (granite_experts, 3)])
def test_on_projections_with_three_axes_and_on_a_loop_over_experts(build, count, spy):
    dense, inputs = build()
    packed = compressed(dense, example_inputs=inputs, weights="int4")
    model = fxlathe.compile(copy.deepcopy(dense), weights="int4")
    outputs = model(**inputs)
    # A table that is only looked up stays dense under the backend.
    layers = [w.data for key, w in packed_weights(packed).items() if "embed" not in key]
    assert len(layers) == count and spy.runs
    assert contents(stored(model)) == contents(layers)
    assert error(float_outputs(outputs)[0], float_outputs(packed(**inputs))[0]) < 0.05


class Loop(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.randn(3, 32, 32) / 6) for _ in range(2))

    def forward(self, x):
        y, picks = torch.zeros_like(x), x[:, :3].argmax(1)
        for expert in picks.unique():
            if expert >= 0:
                rows = picks == expert
                y[rows] = F.linear(x[rows], self.up[expert]).relu() @ self.down[expert]
        return y


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.experts = nn.Linear(32, 32), Loop()

    def forward(self, x):
        return self.experts(self.fc(x))


def test_a_loop_follows_the_weights_the_options_and_the_mode(spy):
    model, x = Block(), torch.randn(9, 32)
    dense, options = copy.deepcopy(model), {"weights": "int8", "overrides": {"*.up": "bf16"}}
    model.compile(backend="fxlathe", options=options)
    for _ in range(2):
        assert torch.equal(model(x), compressed(model, example_inputs=x, **options)(x))
        assert len(stored(model)) == 3
        model.experts.down.neg_()
    assert torch.equal(model.experts(x), dense.experts(x))  # Not through the compiled call.
    with torch.enable_grad(), pytest.warns(UserWarning, match="trainable"):
        assert torch.equal(model(x), dense(x))
    model.compile(backend="eager")
    assert torch.equal(model(x), dense(x))


def test_explain_shows_a_loop_packed_and_keeps_no_copy():
    model = Block()
    options = {"weights": "int8", "overrides": {"*.up": None}}
    layers = fxlathe.explain(model, torch.randn(9, 32), options=options).layers
    formats = {layer.name: layer.format for layer in layers if layer.on_kernels}
    assert formats == {"fc.weight": "int8", "experts.down": "int8"} and not stored(model)
