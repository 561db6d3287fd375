"""`nn.TransformerEncoder` reads masks in one way in inference, and in another otherwise."""

import copy
import itertools

import pytest
import torch
from torch import nn

import fxlathe

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested", "ignore:enable_nested")

DISTANCE = -0.3 * (torch.arange(4.0) - torch.arange(4.0)[:, None]).abs()
PADDING = torch.tensor([[0, 0, 0, 0], [0, 0, -1.0, -1.0]])
MASKS = [
    {"mask": DISTANCE, "is_causal": False},
    {"src_key_padding_mask": PADDING},
    {"src_key_padding_mask": PADDING.flip(1)},
]


def encoder(heads=2, nested=True, batch_first=True, **settings):
    layer = nn.TransformerEncoderLayer(24, heads, 32, 0.0, batch_first=batch_first, **settings)
    model = nn.TransformerEncoder(layer, 2, nn.LayerNorm(24), nested)
    nn.init.normal_(model.norm.bias)
    return model.bfloat16().float().eval()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"heads": 3},
        {"nested": False},
        {"bias": False},
        {"norm_first": True},
        {"batch_first": False},
        {"activation": torch.tanh},
    ],
    ids=lambda settings: "-".join(settings) or "default",
)
def test_a_compressed_encoder_reads_masks_as_the_dense_one_does(settings):
    dense = encoder(**settings)
    model = copy.deepcopy(fxlathe.compress(copy.deepcopy(dense), weights="bf16"))
    x = torch.randn(2, 4, 24) if settings.get("batch_first", True) else torch.randn(4, 2, 24)
    for masks, training, gradients in itertools.product(MASKS, (False, True), (False, True)):
        with torch.set_grad_enabled(gradients):
            actual, expected = (each.train(training)(x, **masks) for each in (model, dense))
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("nested", [True, False])
def test_a_compiled_encoder_reads_masks_as_eager_does(spy, nested):
    dense, x = encoder(nested=nested), torch.randn(2, 4, 24)
    model = fxlathe.compile(copy.deepcopy(dense))
    for masks in MASKS:
        torch.testing.assert_close(spy.call(model, x, **masks), dense(x, **masks))
