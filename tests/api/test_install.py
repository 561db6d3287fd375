"""What a new user meets first: no `hf` extra, no network, `--help` and `--version`.

tests/install/check.sh builds and installs the packages themselves.
"""

import logging.handlers
import re
import socket
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants

from fxlathe._cli import main
from fxlathe._cli.arguments import COMMANDS
from fxlathe.checkpoints.opening import load_model, load_tokenizer
from fxlathe.kernels import native
from support.hub import aim_at
from support.stand_ins import save_chat_model

JOBS = Path(__file__).parents[1] / "install"
EXTRAS = ("transformers", "tokenizers", "huggingface_hub", "sentencepiece", "google", "peft")
NAME = "nobody/nothing"
LOADING = [
    ["serve", NAME, "--port", "0"],
    ["generate", NAME, "--prompt", "a"],
    ["eval", NAME, "--text", "eval.txt"],
    ["bench", NAME],
    ["explain", NAME],
    ["compress", NAME, "-o", "out"],
]


def python(folder, program):
    # Collecting garbage, on the way and at the exit, would take a quarter of the time.
    program = f"import gc, os; gc.disable()\n{program}\nprint(end='', flush=True); os._exit(0)"
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_without_the_extras_the_library_works_and_commands_say_what_to_install(tmp_path):
    program = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({EXTRAS}))
runpy.run_path({str(JOBS / "without_extras.py")!r})
"""
    assert "all is well" in python(tmp_path, program).stdout


@pytest.fixture(params=["refusing", "offline mode"])
def hub_out_of_reach(request, tmp_path, monkeypatch):
    """Gives what the hub's client logs, as it does each time that it tries again."""
    logged, logger = logging.handlers.BufferingHandler(100), logging.getLogger("huggingface_hub")
    monkeypatch.setattr(logger, "handlers", [logged])
    with socket.socket() as hub:
        hub.bind(("127.0.0.1", 0))  # It never listens, so every connection is refused.
        aim_at(f"http://127.0.0.1:{hub.getsockname()[1]}", tmp_path / "cache", monkeypatch)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", request.param == "offline mode")
        yield logged.buffer
        huggingface_hub.close_session()


def test_offline_a_missing_model_is_one_line_and_a_cached_one_loads(
    hub_out_of_reach, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    cached, commit = tmp_path / "cache/models--nobody--cached", "0" * 40
    save_chat_model(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    assert {command for command, *_ in LOADING} == {*COMMANDS} - {"compress-weights"}
    capsys.readouterr()
    for command in LOADING:
        assert main(command) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert NAME in line and "cannot be reached" in line
    assert load_tokenizer("nobody/cached").chat_template
    assert load_model("nobody/cached").can_generate()
    assert main(["compress", "nobody/cached", "-o", "out", "--calibration", "none"]) == 0
    assert not hub_out_of_reach


def test_help_imports_nothing_slow(tmp_path):
    program = "import sys, fxlathe._cli as cli; cli.make_parser().print_help(); print(*sys.modules)"
    output = python(tmp_path, program).stdout
    assert all(command in output for command in COMMANDS)
    assert not {"torch", "numpy", "transformers", "sympy"} & {*output.splitlines()[-1].split()}


def test_version(capsys):
    assert main(["--version"]) == 0
    facts = re.escape(f"torch {torch.__version__}, instruction set {native.isa()}")
    threads = native.threads()
    assert re.fullmatch(rf"fxlathe \S+ \({facts}, threads {threads}\)\n", capsys.readouterr().out)
