"""A fixed dozen of the zoo. `python benchmarks/zoo.py` runs every check on all of it."""

import pytest

from support.zoo.architectures import ZOO
from support.zoo.checks import CHECKS

# FFNs, stacks of experts, attentions, and the loop of `fxlathe.generate`.
DOZEN = {
    "llama": (1, 0, 1, "plan"),
    "gemma2": (2, 0, 2, "plan"),
    "bloom": (1, 0, 1, "plan"),
    "gpt_neox": (1, 0, 1, "plan"),
    "mixtral": (0, 2, 1, "plan"),
    "mamba": (0, 0, 0, "plan"),
    "bert": (1, 0, 1, None),
    "t5": (2, 0, 3, None),
    "vit": (1, 0, 1, None),
    "whisper": (2, 0, 3, None),
    "nn.Transformer": (2, 0, 3, None),
    "plain_gpt": (1, 0, 1, None),
}

# Each check but `compress` traces the model anew. So every model gets `lowered`, which is within
# int8's error, and one check that holds its native plans to float rounding. The other checks go to
# one model of each kind.
MODELS = {
    "lowered": list(DOZEN),
    "compress": list(DOZEN),
    "lean": [name for name, (*_, loop) in DOZEN.items() if loop],
    "planned": ["mamba", "bert", "t5", "vit", "nn.Transformer", "plain_gpt"],
    "stock": ["gemma2", "whisper"],
    "lossless": ["bloom", "vit", "nn.Transformer", "plain_gpt"],
    "int8": ["plain_gpt"],
}


@pytest.mark.parametrize(("name", "check"), [(n, check) for check in CHECKS for n in MODELS[check]])
def test_architecture(name, check):
    ffns, stacks, attentions, loop = DOZEN[name]
    expected = {
        "lowered": {"share": 1, "ffns": ffns, "stacks": stacks, "attentions": [attentions] * 2},
        "compress": {"share": 1},
        "stock": {"generates": True},
        "lean": {"loop": loop},
    }.get(check, {})
    result = CHECKS[check](*ZOO[name].build())
    assert {key: result.get(key) for key in expected} == expected
