"""Runs every example with real weights. Each checks itself against the dense model."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

from fxlathe.compression.modules import packed_weights
from support.stand_ins import save_chat_model

EXAMPLES = Path(__file__).parents[2] / "examples"

WITHOUT_DYNAMO = {"gpt2", "lora", "whisper_tiny"}
WITH_OWN_TEST = {"custom_pass", "demo"}

pytestmark = pytest.mark.filterwarnings("error:fxlathe")


def run(name):
    with torch.enable_grad():
        return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


@pytest.mark.parametrize("name", sorted({p.stem for p in EXAMPLES.glob("*.py")} - WITH_OWN_TEST))
def test_the_example_agrees_with_the_dense_model(name, spy):
    if name == "whisper_tiny" and not shutil.which("espeak-ng"):
        pytest.skip("needs the program espeak-ng, which .ci/run installs")
    model = run(name).get("model")
    assert packed_weights(model) if name in WITHOUT_DYNAMO else spy.linears > 0


def test_custom_pass(capsys):
    run("custom_pass")
    assert "declined" in capsys.readouterr().out


def test_demo(spy, tmp_path, monkeypatch, capsys):
    save_chat_model(tmp_path)
    monkeypatch.setattr(sys, "argv", ["demo.py", f"--model={tmp_path}", "--max-new-tokens=4"])
    run("demo")
    assert spy.linears > 0
    assert "tokens/s" in capsys.readouterr().out
