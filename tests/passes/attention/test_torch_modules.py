import copy

import pytest
import torch
from torch import nn

import fxlathe
from fxlathe.passes import fuse_attention
from fxlathe.passes.graphs import history
from support.attention import Fusing, assert_all_fused, assert_matches, calls

pytestmark = pytest.mark.filterwarnings("ignore:Converting mask without torch.bool")

PADDING = torch.tensor([[0, 0, 0, 0, 0], [0, 0, 0, 1, 1], [0, 1, 0, 0, 1]], dtype=torch.bool)
FUTURE = torch.ones(5, 5, dtype=torch.bool).triu(1)


def randomised(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    return module.eval().requires_grad_(False)


def check(module, call, *tensors, traced):
    """Fuses `call(module, *tensors)`, captured by export or by Dynamo, and returns the graph."""
    if traced:
        gm = run = fuse_attention(fxlathe.trace(lambda *args: call(module, *args), *tensors))
    else:
        backend = Fusing()
        run = torch.compile(lambda *args: call(module, *args), backend=backend, fullgraph=True)
    with torch.no_grad():
        expected = call(copy.deepcopy(module).double(), *(x.double() for x in tensors))
        assert_matches(run(*tensors), expected)
    return gm if traced else backend.graphs[0]


@pytest.mark.parametrize("traced", [True, False])
@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("masks", [{}, {"key_padding_mask": PADDING, "attn_mask": FUTURE}])
def test_multihead_attention(traced, need_weights, masks):
    module = randomised(nn.MultiheadAttention(16, 2, dropout=0.1, batch_first=True))

    def call(module, x):
        return module(x, x, x, need_weights=need_weights, **masks)[0]

    assert_all_fused(check(module, call, torch.randn(3, 5, 16), traced=traced), 1)


def test_weights_that_were_not_asked_for_are_none():
    module, backend = randomised(nn.MultiheadAttention(16, 2, batch_first=True)), Fusing()
    compiled = torch.compile(lambda x: module(x, x, x, need_weights=False), backend=backend)
    with torch.no_grad():
        assert compiled(torch.randn(3, 5, 16))[1] is None
    assert_all_fused(backend.graphs[0], 1)
    assert "_native_multi_head_attention" not in calls(backend.graphs[0])


def test_cross_attention_with_every_extra():
    options = {"kdim": 6, "vdim": 6, "add_bias_kv": True, "add_zero_attn": True}
    module = randomised(nn.MultiheadAttention(16, 4, **options))
    tensors = torch.randn(4, 3, 16), torch.randn(5, 3, 6)
    gm = check(module, lambda module, x, m: module(x, m, m, PADDING)[0], *tensors, traced=True)
    assert_all_fused(gm, 1)


def test_weights_that_are_read_keep_it_unfused():
    module = randomised(nn.MultiheadAttention(16, 2))

    def call(module, x):
        context, weights = module(x, x, x)
        return weights.square().sum() * context

    gm = check(module, call, torch.randn(5, 3, 16), traced=True)
    (decline,) = history(gm).declines
    assert "weights are used elsewhere" in decline.reason


@pytest.mark.parametrize(
    ("options", "masks"),
    [
        ({}, {}),
        ({"norm_first": True}, {"src_key_padding_mask": PADDING}),
        ({"activation": "gelu"}, {"src_mask": FUTURE}),
        ({}, {"src_mask": FUTURE, "src_key_padding_mask": PADDING}),
    ],
)
@pytest.mark.parametrize("traced", [True, False])
def test_encoder_layer(options, masks, traced):
    layer = randomised(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, **options))
    gm = check(layer, lambda layer, x: layer(x, **masks), torch.randn(3, 5, 16), traced=traced)
    assert_all_fused(gm, 1)
    # Only the fast path cuts one projection into three.
    assert calls(gm).count("slice") == (0 if traced else 3)
    assert calls(gm).count("linear") == 4


@pytest.mark.parametrize("average", [True, False])
@pytest.mark.parametrize("same_input", [True, False])
def test_native_op_with_both_results(average, same_input):
    module = randomised(nn.MultiheadAttention(16, 2))
    x, other = torch.randn(2, 3, 5, 16)

    def call(x, other, *weights):
        memory = x if same_input else other
        native = torch.ops.aten._native_multi_head_attention.default
        return native(x, memory, memory, 16, 2, *weights, PADDING, True, average, 1)

    backend = Fusing()
    tensors = (x, other, *module.parameters())
    actual = torch.compile(call, backend=backend, fullgraph=True)(*tensors)
    torch.testing.assert_close(actual, call(*tensors))
    assert "_native_multi_head_attention" not in calls(backend.graphs[0])
