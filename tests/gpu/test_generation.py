"""The engine on a GPU, against the same model on the CPU."""

import copy

import numpy as np
import pytest
import torch

import fxlathe
from fxlathe.generation import plan_cache
from fxlathe.generation.gpu import replay, runner
from fxlathe.generation.planning import engine_of
from fxlathe.generation.runner import Feed
from support.causal import FAMILIES, causal, logits_of

PROMPTS = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}


def pair(device, kind="llama", weights="bf16", **settings):
    """In bf16 no activation is rounded, so that the two may be compared closely."""
    model = fxlathe.compress(causal(kind, **SMALL | FAMILIES.get(kind, {}) | settings), weights=weights)
    return model, copy.deepcopy(model).to(device)


def assert_alike(ours, theirs, tolerance=1e-4):
    assert ours.shape == theirs.shape
    assert (ours.cpu() - theirs).abs().max() <= tolerance * theirs.abs().max()


@pytest.fixture(autouse=True)
def replayed(monkeypatch):
    """The rows of each step that ran as a graph."""
    rows, call = [], replay.Replay.__call__

    def counted(self, feeds):
        rows.append(sum(len(feed.ids) for feed in feeds))
        return call(self, feeds)

    monkeypatch.setattr(replay.Replay, "__call__", counted)
    monkeypatch.setattr(runner, "_SHORTEST", 16)
    return rows


@pytest.fixture(scope="module")
def llama(device):
    return pair(device)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_5_text"])
def test_windows_experts_and_recurrences_decode_as_one_graph(device, replayed, kind):
    model, ours = pair(device, kind, **({"sliding_window": 3} if kind == "mixtral" else {}))
    ids, logits = logits_of(ours, PROMPTS, 3, kv_dtype="f32")
    expected = logits_of(model, PROMPTS, 3, kv_dtype="f32")
    assert ids.device == device and torch.equal(ids.cpu(), expected[0]) and replayed == [2, 2]
    assert_alike(logits, expected[1])


def test_sequences_of_any_length_and_age_share_a_graph(llama, replayed):
    def steps(model):
        run = engine_of(model, "f32").runner
        texts = [np.arange(3, 3 + rows * n).reshape(rows, n) for rows, n in ((1, 4), (2, 7), (1, 3))]
        sequences = [run.new_sequence(len(text)) for text in texts]

        def feed(at, stop):
            ids = texts[at][:, :stop]
            return Feed(sequences[at], len(sequences[at]), ids, np.ones_like(ids))

        logits = run.step([feed(0, 2), feed(1, 5)]) + run.step([feed(0, 3), feed(2, 2), feed(1, 6)])
        sequences[1].resize(9)
        return torch.cat(logits + run.step([feed(2, 3), feed(1, 7), feed(0, 4)])), run

    logits, run = steps(llama[1])
    assert_alike(logits, steps(llama[0])[0])
    assert replayed == [3, 4] and [*run._replays] == [(4, 16)]
