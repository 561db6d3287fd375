"""What a new user meets first: no `hf` extra, no network, `--help` and `--version`.

tests/install/check.sh builds and installs the packages themselves.
"""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fxlathe._cli import _COMMANDS, main
from fxlathe.kernels import native
from support.stand_ins import save_chat_model

JOBS = Path(__file__).parents[1] / "install"
EXTRAS = ("transformers", "tokenizers", "huggingface_hub", "sentencepiece", "google", "peft")
NAME = "nobody/nothing"
LOADING = [
    ["generate", NAME, "--prompt", "a"],
    ["eval", NAME, "--text", "eval.txt"],
    ["bench", NAME],
    ["explain", NAME],
    ["compress", NAME, "-o", "out"],
]


def python(folder, program, *arguments, **environment):
    command, environment = [sys.executable, "-c", program, *arguments], os.environ | environment
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_without_the_extras_the_library_works_and_commands_say_what_to_install(tmp_path):
    program = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({EXTRAS}))
runpy.run_path({str(JOBS / "without_extras.py")!r})
"""
    assert "all is well" in python(tmp_path, program).stdout


@pytest.mark.parametrize("offline_mode", ["0", "1"])
def test_offline_a_missing_model_is_one_line_and_a_cached_one_loads(offline_mode, tmp_path):
    cached, commit = tmp_path / "cache/models--nobody--cached", "0" * 40
    save_chat_model(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    assert {command for command, *_ in LOADING} == {*_COMMANDS} - {"compress-weights"}
    program = """
import json, sys
from fxlathe._cli import main
from fxlathe.checkpoints import opening
for command in json.loads(sys.argv[1]):
    assert main(command) == 1
assert opening.load_tokenizer("nobody/cached").chat_template
assert opening.load_model("nobody/cached").can_generate()
assert main(["compress", "nobody/cached", "-o", "out", "--calibration", "none"]) == 0
"""
    with socket.socket() as hub:
        hub.bind(("127.0.0.1", 0))  # It never listens, so every connection is refused.
        done = python(
            tmp_path,
            program,
            json.dumps(LOADING),
            HF_ENDPOINT=f"http://127.0.0.1:{hub.getsockname()[1]}",
            HF_HUB_OFFLINE=offline_mode,
            HF_HUB_CACHE=str(tmp_path / "cache"),
            TQDM_DISABLE="1",
            no_proxy="*",
        )
    lines = done.stderr.splitlines()
    assert len(lines) == len(LOADING), done.stderr
    assert all(NAME in line and "cannot be reached" in line for line in lines), done.stderr


def test_help_imports_nothing_slow(tmp_path):
    program = "import sys, fxlathe._cli as cli; cli._parser().print_help(); print(*sys.modules)"
    output = python(tmp_path, program).stdout
    assert all(command in output for command in _COMMANDS)
    assert not {"torch", "numpy", "transformers", "sympy"} & {*output.splitlines()[-1].split()}


def test_version(capsys):
    assert main(["--version"]) == 0
    facts = re.escape(f"torch {torch.__version__}, instruction set {native.isa()}")
    threads = native.threads()
    assert re.fullmatch(rf"fxlathe \S+ \({facts}, threads {threads}\)\n", capsys.readouterr().out)
