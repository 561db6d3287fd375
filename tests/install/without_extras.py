"""Uses each part of the library, and each command, where transformers is not installed."""

import contextlib
import copy
import importlib.util
import io
import json
from pathlib import Path

import torch
from torch import nn

import fxlathe
from fxlathe._cli import main
from fxlathe.checkpoints.reading import Checkpoint

assert importlib.util.find_spec("transformers") is None
torch.manual_seed(0)
torch.set_grad_enabled(False)
dense, x = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True).eval(), torch.randn(4, 32, 64)


def check(model, bound):
    error = (model(x) - dense(x)).norm() / dense(x).norm()
    assert 0 < error < bound, error


check(torch.compile(copy.deepcopy(dense), backend="fxlathe", options={"weights": "int8"}), 0.01)
fxlathe.save(fxlathe.compress(copy.deepcopy(dense), [x], weights="int4"), "checkpoint")
loaded = fxlathe.load("checkpoint", copy.deepcopy(dense))
assert fxlathe.compare(dense, loaded, [x]).error < 0.05
check(fxlathe.compile(loaded), 0.05)
assert fxlathe.explain(loaded, x).to_dict()["weight_byte_share"] == 1
assert fxlathe.sharding_prop.plan(fxlathe.passes.fuse_attention(fxlathe.trace(dense, x)), 2)
# A stored plan starts from these alone.
assert "lm_head.weight" in Checkpoint(Path(__file__).parents[1] / "fixtures/llama-v1").tensors

sizes = {"family": "gemma", "L": 1, "V": 32, "D": 32, "F": 32, "H": 1, "K": 1, "Q": 32}
Path("sizes.json").write_text(json.dumps(sizes))
Path("raw.bin").write_bytes(bytes(4 * (8 * 32 * 32 + 3 * 32)))
flags = ["--weights=raw.bin", "--config=sizes.json", "--compressed_weights=sizes.sbs"]
assert main(["compress-weights", *flags]) == 0

Path("folder").mkdir()
Path("folder/config.json").write_text('{"model_type": "llama"}')
commands = (["generate"], ["eval", "--text=a"], ["bench"], ["explain"], ["compress", "-oout"])
for command in (*commands, ["serve", "--port=0"]):
    for source in ("nobody/nothing", "folder", "sizes.sbs"):
        if (command[0], source) != ("compress", "sizes.sbs"):
            with contextlib.redirect_stderr(io.StringIO()) as said:
                assert main([*command, source]) == 1
            (line,) = said.getvalue().splitlines()
            assert "pip install" in line and "transformers" in line, (command, source, line)
print("all is well")
