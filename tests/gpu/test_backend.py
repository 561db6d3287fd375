import copy

import pytest
import torch
from torch._dynamo.mutation_guard import GenerationTracker

import fxlathe
from fxlathe.backends.gpu import ops
from fxlathe.kernels.attention import attention
from support.causal import FAMILIES, causal

pytestmark = pytest.mark.usefixtures("quick_products")


@pytest.fixture
def inductor(device, monkeypatch):
    """What Inductor is given. On the simulated device, AOTAutograd runs in its place."""
    from torch._inductor import compile_fx

    calls, real = [], compile_fx.compile_fx

    def spied(gm, inputs, **settings):
        calls.append((gm, settings["config_patches"]))
        is_real = device.type == "cuda"
        return (
            real(gm, inputs, **settings)
            if is_real
            else torch._dynamo.lookup_backend("aot_eager")(gm, inputs)
        )

    monkeypatch.setattr(compile_fx, "compile_fx", spied)
    torch.compiler.reset()
    return calls


def targets(calls):
    return {node.target for gm, _ in calls for node in gm.graph.nodes}


@torch.no_grad()
@pytest.mark.parametrize("kind", ["gemma3_text", "mixtral"])
def test_one_line_fuses_our_kernels_and_leaves_the_rest_to_inductor(device, inductor, kind):
    model, ids = (
        causal(kind, use_cache=False, **FAMILIES.get(kind, {})),
        torch.randint(1, 64, (2, 3)),
    )
    ours = fxlathe.compile(copy.deepcopy(model).to(device), weights="bf16", dynamic=True)
    expected = fxlathe.compress(model, weights="bf16")(ids).logits
    torch.testing.assert_close(
        ours(ids.to(device)).logits.cpu(), expected, atol=0.02 * expected.abs().max().item(), rtol=0
    )
    wanted = {ops.linears, ops.rotary, ops.experts if kind == "mixtral" else ops.norm}
    assert {*wanted, torch.ops.aten.scaled_dot_product_attention.default} <= targets(inductor)


class Broken(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)

    def forward(self, x):
        y = self.first(x.flatten(0, 1)).view(x.shape).relu()
        torch._dynamo.graph_break()
        return self.second(x) + y


@torch.no_grad()
def test_cuda_graphs_keep_weights_in_place_and_results_across_a_break(device, inductor):
    model, x = fxlathe.compress(Broken()), torch.randn(2, 3, 32)
    ours = torch.compile(
        copy.deepcopy(model).to(device), backend="fxlathe", mode="reduce-overhead", dynamic=True
    )
    for _ in range(3):  # Inductor warms up, captures and replays.
        step, y = GenerationTracker.generation, ours(x.to(device)).cpu()
        torch.testing.assert_close(y, model(x), atol=1e-3, rtol=0)
    assert GenerationTracker.generation == step + 1
    assert [patches["triton.cudagraphs"] for _, patches in inductor] == [True, True]
    assert ours.first.weight_packed._dynamo_static_input_type


class Attending(Broken):
    def forward(self, x):
        q = self.first(x)[:, None]
        return self.second((q @ q.mT / 32).softmax(-1) @ q)


def test_gradients_pass_through_packed_layers(device, inductor):
    model, x = (
        fxlathe.compress(Attending(), weights="bf16"),
        torch.randn(2, 3, 32, requires_grad=True),
    )
    ours, moved = (
        fxlathe.compile(copy.deepcopy(model).to(device)),
        x.detach().to(device).requires_grad_(),
    )
    ours(moved).square().sum().backward()
    model(x).square().sum().backward()
    torch.testing.assert_close(moved.grad.cpu(), x.grad, atol=1e-4, rtol=0)
    assert targets(inductor) & {ops.linears, attention} == {attention}


@torch.no_grad()
def test_a_weight_is_packed_on_its_device_and_again_after_a_change(device, inductor):
    layer, x = torch.nn.Linear(64, 16).to(device), torch.randn(4, 64).to(device)
    dense = torch.nn.Linear.forward
    fxlathe.compile(layer, weights="int4")
    for _ in range(2):
        assert 0.01 < (layer(x) - dense(layer, x)).norm() / dense(layer, x).norm() < 0.15
        layer.weight.data.neg_()
