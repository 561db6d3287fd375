"""What people do with a model, tried on each way of running one."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

import fxlathe
from fxlathe.backends import devices
from support.backend import Mlp, compressed, error, tiny_llama
from support.habits import assert_memory_is_flat, assert_survives_a_fork, on_threads
from support.op_samples import column_major, module_names, strided


class Block(nn.Module):
    """With a `cache`, it attends to all its slots after it has written those at `places`."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.mlp = nn.LayerNorm(32), nn.Linear(32, 96), Mlp()

    def forward(self, x, cache=None, places=None):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        if cache is not None:
            k, v = cache[0].index_copy_(2, places, k), cache[1].index_copy_(2, places, v)
        return self.mlp(x + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


WAYS = {
    "lossless": fxlathe.compile,
    "int8": lambda model, **rest: fxlathe.compile(model, weights="int8", **rest),
    "compressed": lambda model, **_: fxlathe.compress(model),
    "compressed and compiled": lambda model, **rest: fxlathe.compile(compressed(model), **rest),
}


@pytest.fixture(params=WAYS)
def way(request):
    return request.param


@pytest.fixture
def prepared(way, spy):
    """Gives the model, and a call of it that is checked against the dense one in float64."""

    def prepare(dtype=torch.float32, **settings):
        dense = Block().to(dtype)
        model, exact = WAYS[way](copy.deepcopy(dense), **settings), dense.double()

        def check(x, rounding=1e-6):
            if way == "compressed":
                before, y = spy.kernels["int_linear"], model(x)
                assert spy.kernels["int_linear"] == before + 3
            else:
                y = spy.call(model, x, linears=0 if way == "lossless" else 3)
            assert error(y, exact(x.double())) < rounding + (way != "lossless") * 0.03
            return y

        return model, check

    return prepare


def test_modes_in_any_order(prepared):
    (_, check), x = prepared(), torch.randn(2, 5, 32)
    with torch.inference_mode():
        first = check(x.clone())
    with torch.autocast("cpu"):
        assert check(x, 0.02).dtype == torch.bfloat16
    assert first.is_inference() and torch.equal(check(x), first)


def test_any_shape_and_strides_in_one_whole_graph(prepared):
    _, check = prepared(dynamic=True, fullgraph=True)
    for x in (strided(torch.randn(2, 5, 32)), column_major(torch.randn(3, 7, 32))):
        check(x)


def test_float64(prepared):
    _, check = prepared(torch.float64)
    assert check(torch.randn(2, 5, 32).double(), 1e-14).dtype == torch.float64


def test_hooks_see_and_change_values(prepared):
    (model, check), seen = prepared(), []
    model.qkv.register_forward_pre_hook(lambda layer, inputs: inputs[0] * 4)
    model.qkv.register_forward_hook(lambda layer, inputs, y: (y - layer.bias) / 4 + layer.bias)
    model.mlp.down.register_forward_hook(lambda layer, inputs, y: seen.append(y))
    assert torch.equal(check(torch.randn(2, 5, 32)), *seen)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_gives_the_dense_models_tangents(spy, way):
    dense, (x, tangent) = Mlp(), torch.randn(2, 3, 32)
    dense.up.bias.fill_(9)  # Keeps ReLU clear of its kink.
    model, expected = WAYS[way](copy.deepcopy(dense)), torch.func.jvp(dense, (x,), (tangent,))[1]
    model(x)
    with forward_ad.dual_level():
        y = forward_ad.unpack_dual(model(forward_ad.make_dual(x, tangent)))
    assert error(y.tangent, expected) < 0.02
    assert error(torch.func.jvp(model, (x,), (tangent,))[1], expected) < 0.02


def test_meta_tensors_give_shapes_and_never_values(prepared):
    model, x = prepared()[0].to("meta"), torch.randn(2, 5, 32)
    y = model(x.to("meta"))
    assert y.is_meta and y.shape == x.shape
    with pytest.raises((ValueError, RuntimeError), match="meta"):
        model(x)


def test_eight_threads_while_one_of_them_recompiles(prepared, spy, way):
    (model, check), inputs = prepared(), [torch.randn(2, 30 if i else 3, 32) for i in range(8)]
    check(inputs[1])
    results = on_threads(torch.no_grad()(lambda x: [model(x) for _ in range(20)]), inputs)
    assert way == "compressed" or (spy.runs, len(spy.graphs)) == (161, 2)
    for x, ys in zip(inputs, results, strict=True):
        expected = check(x)
        assert all(error(y, expected) < 1e-6 for y in ys)


def test_a_worker_forked_after_the_first_call(prepared):
    (_, check), x = prepared(), torch.randn(2, 200, 32)
    assert_survives_a_fork(lambda: check(x))


@pytest.mark.parametrize("way", ["lossless", "int8"])
def test_memory_is_flat_over_thousands_of_decode_steps(prepared, spy):
    model, x = prepared()[0], torch.randn(1, 1, 32)
    cache = [torch.zeros(1, 2, 100, 16) for _ in range(2)]
    assert_memory_is_flat(lambda: [model(x, cache, torch.tensor([at])) for at in range(100)])
    assert spy.runs > 2000 and len(spy.graphs) == 1


def test_a_float16_plan_is_closer_to_float64_than_its_graph_run_op_by_op(spy, monkeypatch):
    """Its temporaries are float32. Under int8, any such difference also moves roundings."""
    from transformers import StaticCache

    model = compressed(tiny_llama(initializer_range=0.1).half(), weights="bf16")
    ids = torch.randint(96, (2, 9))

    def logits(model):
        return model(ids, None, None, StaticCache(config=model.config, max_cache_len=16)).logits

    exact = logits(copy.deepcopy(model).double())
    planned = spy.call(logits, fxlathe.compile(model), linears=8)
    monkeypatch.setattr(devices, "in_forward_mode", lambda: True)  # Which no plan serves.
    unplanned = spy.call(logits, model, linears=8)
    assert error(planned, exact) < error(unplanned, exact) < 4 * torch.finfo(torch.float16).eps


def test_the_backend_needs_no_import_and_nothing_changes_a_setting_of_torch(tmp_path):
    script = Path(__file__).parents[1] / "support/torch_settings.py"
    command = [sys.executable, script, *module_names()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
