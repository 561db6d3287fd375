"""Every architecture that generates, on the GPU against the CPU. Only with FXLATHE_EXHAUSTIVE=1."""

import copy
import os

import pytest
import torch

import fxlathe
from support.causal import logits_of
from support.zoo.architectures import ZOO

pytestmark = [
    pytest.mark.skipif(not os.environ.get("FXLATHE_EXHAUSTIVE"), reason="set FXLATHE_EXHAUSTIVE=1"),
    pytest.mark.usefixtures("quick_products"),
]


@pytest.mark.filterwarnings("ignore:fxlathe.*(one by one|plain loop)")
@pytest.mark.parametrize("name", [name for name in ZOO if name != "timm_vit"])
def test_it_generates_what_it_does_on_the_cpu(device, name):
    model, inputs = ZOO[name].build()
    if not hasattr(model, "generate"):
        pytest.skip("it does not generate")
    fxlathe.compress(model, example_inputs=inputs, weights="bf16")
    inputs = {name: x for name, x in inputs.items() if not name.startswith("decoder_")}
    given = {"kv_dtype": "f32", "eos_token_id": [], "speculate": False}
    expected = logits_of(model, inputs, 4, **given)[1]
    moved = {name: x.to(device) for name, x in inputs.items()}
    logits = logits_of(copy.deepcopy(model).to(device), moved, 4, **given)[1]
    torch.testing.assert_close(logits.cpu(), expected, rtol=1e-3, atol=1e-3)
