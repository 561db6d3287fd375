"""Windows and recurrent state: what they hold, and how a conversation goes back in them."""

import copy

import numpy as np
import pytest
import torch
from transformers.cache_utils import Cache, DynamicSlidingWindowLayer

import fxlathe
from fxlathe.generation import sequence, step_plan
from fxlathe.generation.adoption import adopted
from fxlathe.generation.planning import engine_of
from fxlathe.generation.runner import Feed, Runner
from fxlathe.generation.state import Form
from support.causal import causal, logits_of

pytestmark = pytest.mark.filterwarnings("error:fxlathe")

WINDOW = 16
MAMBA2 = {"num_heads": 4, "head_dim": 16, "n_groups": 2, "state_size": 8, "chunk_size": 4}
FAMILIES = {
    "window": lambda: causal(
        "gemma2",
        num_hidden_layers=2,
        sliding_window=WINDOW,
        max_position_embeddings=1024,
        attn_implementation="eager",
    ),
    "cache": lambda: causal(
        "qwen3_5_text",
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16),
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    ),
    "attributes": lambda: causal(
        "recurrent_gemma",
        num_hidden_layers=2,
        block_types=["recurrent", "attention"],
        attention_window_size=WINDOW,
    ),
}


@pytest.fixture(scope="module", params=FAMILIES)
def model(request):
    return FAMILIES[request.param]()


@pytest.fixture
def read(monkeypatch, no_drafts):
    """The number of tokens in each step."""
    counts, step = [], Runner.step

    def counted(runner, feeds):
        counts.extend(feed.ids.shape[1] - feed.start for feed in feeds)
        return step(runner, feeds)

    monkeypatch.setattr(Runner, "step", counted)
    return counts


def _text(length, seed=0, rows=1):
    return torch.randint(3, 64, (rows, length), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def _assert_right(model, ids, count, **settings):
    """Returns the text with its answer."""
    text, ours = logits_of(model, ids, count, kv_dtype="f32", **settings)
    theirs = copy.deepcopy(model)(text[:, :-1], use_cache=False).logits[:, -count:]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * theirs.abs().max())
    return text


def test_a_padded_batch_in_chunks_gives_the_models_logits(model, monkeypatch):
    monkeypatch.setattr(step_plan, "CHUNK", 14)
    mask = (torch.arange(30) >= torch.tensor([[0], [11]])).long()
    mask[0, 24:27] = 0  # As between the turns of a batch of conversations.
    inputs = {"input_ids": _text(30, rows=2) * mask, "attention_mask": mask}
    settings = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    ours = fxlathe.generate(model, inputs, kv_dtype="f32", **settings).logits
    theirs = copy.deepcopy(model).generate(**inputs, **settings).logits
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * theirs[0].abs().max())


def test_a_conversation_goes_on_and_back_without_being_read_again(model, read):
    cache, text, turns = fxlathe.KVCache(), _text(0), []
    for turn in range(3):
        read.clear()
        turns.append(text := torch.cat([text, _text(120, turn)], 1))
        text = _assert_right(model, text, 4, cache=cache)
        assert sum(read) == 120 + 3 + bool(turn)
    again, edited = turns[1], torch.cat([turns[1][:, :-100], _text(5, 9)], 1)
    for text, most in ((again, 8), (edited, 26), (turns[0][:, :50], 50)):
        read.clear()
        _assert_right(model, text, 1, cache=copy.copy(cache))
        assert sum(read) <= most
    read.clear()
    _assert_right(model, turns[2], 1, cache=cache)  # Its branches have left it as it was.
    assert sum(read) <= 8


def test_a_window_holds_no_more_as_the_text_grows(monkeypatch):
    monkeypatch.setattr(step_plan, "CHUNK", 300)
    model, sizes = FAMILIES["window"](), []
    for length, count in ((20, 2), (700, 200)):
        _assert_right(model, _text(length), count, cache=(cache := fxlathe.KVCache()))
        sizes.append(cache._sequence.state.recent.capacity)
    assert max(sizes) <= WINDOW + 256


def _adopted(windows, length):
    cache = Cache([DynamicSlidingWindowLayer(window) for window in windows])
    for layer in cache.layers:
        layer.update(*torch.ones(2, 1, 1, length, 8))
    form = Form([[[1, 8]] * 2] * len(windows), torch.float32, windows, [], torch.device("cpu"))
    ones = np.ones((1, length), np.int64)
    return sequence.Sequence(ones, ones, adopted(form, cache, None, 1, length), None)


def test_a_window_far_longer_than_the_text_costs_no_more_than_the_text():
    held = _adopted([2**18], 600)
    held.snapshot()
    held.slide(601)
    assert held.state.recent.capacity < 800 and not held.snapshots
    assert len(held.cut_back(100)) == 100


def test_a_text_does_not_go_back_to_what_its_shortest_window_never_held():
    held = _adopted([8, 64], 30).select([0])
    assert [len(held.cut_back(length)) for length in (30, 20)] == [30, 0]


@pytest.mark.parametrize("snapshot", [False, True])
def test_a_step_that_failed_has_not_advanced_a_recurrence(snapshot, monkeypatch):
    runner, ids = engine_of(FAMILIES["cache"](), "f32").runner, _text(9).numpy()

    def feed(sequence, stop):
        return Feed(sequence, len(sequence), ids[:, :stop], np.ones((1, stop), np.int64))

    hit, spared = runner.new_sequence(1), runner.new_sequence(1)
    for each in (hit, spared):
        runner.step([feed(each, 4)])
        if snapshot:
            each.snapshot()
        runner.step([feed(each, 8)])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner, "_overflowed", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        runner.step([feed(hit, 9)])
    torch.testing.assert_close(*(runner.step([feed(each, 9)]) for each in (hit, spared)))


def test_snapshots_thin_out_with_their_distance(monkeypatch):
    monkeypatch.setattr(sequence, "_MOST_SNAPSHOTS", 6)
    model, cache = FAMILIES["cache"](), fxlathe.KVCache()
    for length in range(5, 200, 5):
        fxlathe.generate(model, _text(200)[:, :length], 1, cache=cache, kv_dtype="f32")
    at = [each.position for each in cache._sequence.snapshots]
    assert len(at) == 6 and at[0] == 5 and at[-1] - at[-2] <= 15 < at[1] - at[0]


def test_a_limit_that_only_the_prompts_path_has_is_kept():
    model = causal("mamba2", **MAMBA2, time_step_limit=(0.5, 1.0))
    assert "otherwise than token by token" in engine_of(model, "f32").runner.plan.one_token
    ours = fxlathe.generate(model, _text(9), 6, kv_dtype="f32")
    assert torch.equal(ours, model.generate(_text(9), max_new_tokens=6))
