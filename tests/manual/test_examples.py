"""Runs every example with real weights. Each checks itself against the dense model."""

import ast
import importlib
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

from fxlathe.compression.modules import packed_weights
from support.stand_ins import save_chat_model

EXAMPLES = Path(__file__).parents[2] / "examples"

WITHOUT_DYNAMO = {"flan_t5", "gpt2", "lora", "whisper_tiny"}
WITH_OWN_TEST = {"custom_pass", "demo"}
PUBLIC_MODULES = {"fxlathe", "fxlathe.nn", "fxlathe.passes", "fxlathe.sharding_prop"}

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


def private_names(source):
    """The names of fxlathe in a program that are not in the `__all__` of a public module."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute) and "(" not in (name := ast.unparse(node)):
            names.append(name)
    public = {
        f"{module}.{name}"
        for module in PUBLIC_MODULES
        for name in importlib.import_module(module).__all__
    }
    return {name for name in names if name.startswith("fxlathe.")} - public - PUBLIC_MODULES


def test_the_examples_use_public_names_only():
    for path in EXAMPLES.glob("*.py"):
        assert not private_names(path.read_text()), path.name


@pytest.mark.parametrize(
    "source",
    ["import fxlathe._cli", "from fxlathe.passes import driver", "fxlathe.kernels.native.isa()"],
)
def test_a_private_name_is_found(source):
    assert private_names(source)
