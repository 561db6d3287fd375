"""Encoders on plans give what they give eagerly, and encode no picture twice."""

import copy

import pytest
import torch
import transformers
from torch import nn

import fxlathe
from fxlathe.compression.twin import twin_of
from fxlathe.generation import block_tracing, plan_cache
from fxlathe.generation.encoders import encoder_paths, plan_encoders

pytestmark = pytest.mark.heavy


class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.norm, self.layer = index, nn.LayerNorm(64), nn.Linear(64, 64)
        self.register_buffer("shift", torch.randn(64))

    def mixed(self, x):
        return x

    def forward(self, x):
        return x + self.mixed(self.layer(self.norm(x))) + self.shift


class Tower(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.blocks = nn.ModuleList(map(block, range(3)))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Model(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.tower, self.layers = Tower(block), nn.ModuleList(map(Block, range(2)))
        self.eval()


@pytest.fixture(autouse=True)
def traces(monkeypatch, tmp_path):
    """The plans that a test has traced."""
    made, trace = [], block_tracing.trace_block
    monkeypatch.setenv("FXLATHE_CACHE", str(tmp_path))
    monkeypatch.setattr(plan_cache, "_in_memory", {})
    monkeypatch.setattr(
        block_tracing, "trace_block", lambda *given: made.append(trace(*given)) or made[-1]
    )
    with torch.no_grad():
        yield made


def encode(model, *args, memory=None, path="tower", **kwargs):
    plan_encoders(model, twin := twin_of(model), memory)
    return twin.get_submodule(path)(*args, **kwargs)


def check(model, x, memory=None):
    torch.testing.assert_close(encode(model, x, memory=memory), model.tower(x))


def test_one_stored_trace_serves_all_blocks_sizes_and_weights(traces):
    assert encoder_paths(Model()) == ["tower"]
    check(Model(), torch.randn(2, 5, 64))
    plan_cache._in_memory.clear()
    check(Model(), torch.randn(7, 64, 3).mT)
    assert [plan.declined for plan in traces] == [None]


def test_the_options_of_a_compiled_model_apply():
    model, x = Model(), torch.randn(2, 5, 64)
    options = {"weights": "int8", "overrides": {"tower.blocks.1.*": None}}
    dense, expected = model.tower(x), fxlathe.compress(copy.deepcopy(model), **options).tower(x)
    actual = encode(fxlathe.compile(model, **options), x)
    assert (actual - expected).norm() < 0.1 * (dense - expected).norm()


@pytest.mark.parametrize(
    "mixed",
    [
        lambda self, x: x * (self.index == 1),
        lambda self, x: x * 2 if x.shape[1] % 2 else x,
        lambda self, x: x * 2 if x.shape[1] > 4 else x,
        lambda self, x: x * 2 if x.sum() > 0 else x,
        lambda self, x: x * 2 if len(x[x > 0]) > 9 else x,
        lambda self, x: x * self.shift.add_(1),
    ],
    ids=["its number", "an odd size", "a large size", "values", "a selection", "a buffer"],
)
def test_a_block_that_depends_on_more_than_a_trace_holds(mixed, capfd):
    model = Model(type("Odd", (Block,), {"mixed": mixed}))
    for x in (torch.randn(2, 5, 64), torch.randn(2, 4, 64)):
        torch.testing.assert_close(encode(model, x), model.tower(x))
    assert not capfd.readouterr().err


def test_a_hook_inside_a_block_runs():
    model = Model()
    model.tower.blocks[1].layer.register_forward_hook(lambda module, args, y: -y)
    check(model, torch.randn(2, 5, 64))


def test_only_new_pictures_are_encoded_until_something_changes(monkeypatch):
    model, memory, x, rows = Model(), {}, torch.randn(9, 5, 64), []
    check(model, x[:2], memory)
    check(model, x[:4], memory)  # Here it learns that they are separate.
    forward = Tower.forward
    with monkeypatch.context() as patch:
        patch.setattr(
            "fxlathe.generation.encoders._Encoder._run",
            lambda self, call, given: rows.append(len(given[0])) or forward(self._twin, *given),
        )
        encode(model, x[:4], memory=memory).zero_()
        check(model, x[:7], memory)
    assert rows == [3]
    model.tower.blocks[2].layer.weight.data.mul_(2)
    check(model, x[:7], memory)
    monkeypatch.setattr(Block, "mixed", lambda self, x: -x)
    check(model, x[:7], memory)


def test_pictures_that_see_each_other_are_encoded_together():
    model = Model(type("Joint", (Block,), {"mixed": lambda self, x: x.cumsum(0)}))
    memory, x = {}, torch.randn(4, 5, 64)
    check(model, x[:2], memory)
    check(model, x, memory)


def test_a_tower_of_packed_pictures_of_any_size(traces):
    narrow = {"hidden_size": 64, "intermediate_size": 64}
    text = {"num_hidden_layers": 2, "vocab_size": 64, "num_attention_heads": 2, "head_dim": 32}
    vision = {"depth": 2, "num_heads": 2, "patch_size": 2, "deepstack_visual_indexes": [0]}
    config = transformers.Qwen3VLConfig(
        text_config=narrow | text | {"num_key_value_heads": 2},
        vision_config=narrow | vision | {"out_hidden_size": 64},
    )
    model, memory = transformers.Qwen3VLForConditionalGeneration(config).eval(), {}
    patches, grids = torch.randn(40, 24), torch.tensor([[1, 4, 4], [1, 6, 4]])
    for given in ((patches[:16], grids[:1]), (patches, grids)):
        actual = encode(model, *given, memory=memory, path="model.visual")
        torch.testing.assert_close(dict(actual), dict(model.model.visual(*given)))
    assert [piece.rows for piece in memory["model.visual"].pieces] == [[16, 1], [24, 1]]
    assert any(plan.declined is None for plan in traces)
