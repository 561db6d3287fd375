"""Real gloo runs, over loopback. The cases are in support/rank_cases.py."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fxlathe
from fxlathe._cli import main
from fxlathe.sharding_prop import ShardingError, groups
from support.checkpoints import word_tokenizer
from support.rank_cases import CASES
from support.ranks import MESHES
from support.shards import llama

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked, and use lo")


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    chosen = [item for item in request.session.items if "outcomes" in item.fixturenames]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "FXLATHE_CACHE": str(folder), "OMP_NUM_THREADS": "1"}
    subprocess.run(
        [
            sys.executable,
            "-m",
            "support.ranks",
            folder,
            *(i.callspec.params["name"] for i in chosen),
        ],
        cwd=Path(__file__).parents[1],
        env=os.environ | settings | {"FXLATHE_TIMEOUT": "600"},
        check=True,
    )
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(4)]


@pytest.mark.parametrize("name", CASES)
def test_on_every_rank(name, outcomes):
    for rank in torch.tensor(MESHES[CASES[name][1]]).flatten().tolist():
        assert outcomes[rank][name] == "ok", f"rank {rank}: {outcomes[rank][name]}"


def test_torchrun_chats_as_one_process_does(tmp_path, capsys, monkeypatch):
    sizes = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = llama(num_hidden_layers=1, initializer_range=0.3, eos_token_id=None, **sizes)
    tokenizer = word_tokenizer()
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tokenizer.chat_template = "{% for m in messages %}a {{ m.content }} {% endfor %}b"
    fxlathe.save(fxlathe.compress(model, weights="bf16"), tmp_path, tokenizer=tokenizer)
    command = ["generate", str(tmp_path), "--json", "--max-new-tokens", "6", "--kv-dtype", "f32"]
    turns = "c d\ne\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO(turns))
    assert main(command) == 0
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    sharded = subprocess.run(
        [sys.executable, "-m", *torchrun, "--nproc-per-node", "2", "-m", "fxlathe", *command],
        input=turns,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "FXLATHE_TIMEOUT": "600"},
        capture_output=True,
        text=True,
    )
    assert sharded.returncode == 0, sharded.stderr
    expected, actual = (
        [json.loads(line)["text"] for line in out.splitlines()]
        for out in (capsys.readouterr().out, sharded.stdout)
    )
    assert actual == expected and len(actual) == 2 and all(actual)


def test_options_without_a_real_mesh_are_refused():
    with pytest.raises(TypeError, match="init_device_mesh"):
        fxlathe.compile(nn.Linear(2, 2), mesh=(2,))
    with pytest.raises(ValueError, match="needs the option mesh"):
        fxlathe.compile(nn.Linear(2, 2), placements="auto")


@pytest.mark.parametrize("text", ["soon", "0", "nan"])
def test_a_bad_timeout_is_refused(monkeypatch, text):
    monkeypatch.setenv("FXLATHE_TIMEOUT", text)
    with pytest.raises(ShardingError, match="positive number of seconds"):
        groups.timeout()
