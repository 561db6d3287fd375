"""Whatever is drafted, a call gives what it gives with no drafts, to the bit."""

import copy
import itertools
import threading

import numpy as np
import pytest
import torch

import fxlathe
from fxlathe.generation import engine as engines
from fxlathe.generation.planning import engine_of
from fxlathe.generation.request import Request
from fxlathe.generation.runner import Runner
from fxlathe.generation.sampling import Guesser, Sampler
from fxlathe.generation.settings import Settings
from support.causal import FAMILIES, causal
from support.habits import on_threads, torch_threads

pytestmark = pytest.mark.filterwarnings("error:fxlathe", "ignore:.*coarse")

DETAILS = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


class Oracle:
    """Knows the answer, and drafts it at every length with a mistake at every place."""

    attended = False

    def __init__(self, text, wrong=lambda tokens: (tokens + 1) % 64):
        self.text, self.wrong, self.notes = np.asarray(text), wrong, []
        self.forms = itertools.cycle([(15, 15), (3, 0), (0, 0), (7, 4), (1, 1), (9, 8), (2, 1)])

    def draft(self, ids, mask, most):
        (count, right), at = next(self.forms), ids.shape[1]
        draft = self.text[:, at : at + min(count, most)].copy()
        draft[-1, right : right + 1] = self.wrong(draft[-1, right : right + 1])
        return draft if draft.size else None

    def note(self, drafted, accepted, seconds):
        self.notes.append((drafted, accepted))

    @property
    def accepted(self):
        return sum(accepted for _, accepted in self.notes)


@pytest.fixture
def knowing(monkeypatch):
    """Makes an oracle the drafter of the calls that start its text."""
    oracles = []

    def drafter(request, runner):
        ids = request.ids
        fits = (x for x in oracles[::-1] if np.array_equal(x.text[:, : ids.shape[1]], ids))
        return next(fits) if request.settings.speculate else None

    monkeypatch.setattr(Request, "drafter", drafter)
    return lambda *given: oracles.append(Oracle(*given)) or oracles[-1]


@pytest.fixture(scope="module")
def models():
    made = {kind: causal(kind, **settings) for kind, settings in FAMILIES.items()}
    return {kind: fxlathe.compress(model, weights="bf16") for kind, model in made.items()}


def _text(length, rows=1, seed=0):
    return torch.randint(3, 64, (rows, length), generator=torch.Generator().manual_seed(seed))


def _assert_same(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)


def _both(model, knowing, ids, count, **settings):
    """Returns the oracle. The generator has to end in the same state too."""
    torch.manual_seed(1)
    plain = fxlathe.generate(model, ids, count, speculate=False, **DETAILS, **settings)
    oracle, after = knowing(plain.sequences), torch.get_rng_state()
    torch.manual_seed(1)
    _assert_same(fxlathe.generate(model, ids, count, **DETAILS, **settings), plain)
    assert torch.equal(torch.get_rng_state(), after)
    return oracle


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_sample_is_that_of_plain_steps(kind, models, knowing):
    """It is long enough for the window to move."""
    oracle = _both(models[kind], knowing, _text(70), 170, temperature=3.0, repetition_penalty=1.2)
    assert {(15, 15), (3, 0), (0, 0), (7, 4)} <= set(oracle.notes)
    assert oracle.accepted + len(oracle.notes) in (168, 169)  # The last token needs no draft.


@pytest.mark.parametrize("kind", FAMILIES)
def test_rows_with_padding_go_on_together_and_end_apart(kind, models, knowing):
    mask = (torch.arange(9) >= torch.tensor([[4], [0]])).long()
    settings = {"attention_mask": mask, "per_prompt": [{"max_new_tokens": 5}, {"seed": 3}]}
    oracle = _both(models[kind], knowing, _text(9, 2) * mask, 30, temperature=3.0, **settings)
    assert oracle.accepted > 15


def test_layers_that_run_only_for_the_last_tokens_run_for_all_of_a_draft(knowing):
    sizes = {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 16}
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "global_head_dim": 16}
    model = causal("gemma4_text", num_kv_shared_layers=1, **sizes, **layers)
    assert _both(model, knowing, _text(5), 20).accepted >= 15


def test_the_callers_functions_see_what_they_see_in_plain_steps(models, knowing):
    class Watcher(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

        def process(self, ids, logits):
            self.append((ids.tolist(), logits.tolist()))
            return logits.roll(len(self), 1)

        def stop(self, ids, scores):
            self.append(ids.tolist())
            return ids.shape[1] == 15

    def run(**settings):
        seen = Watcher()
        settings |= {"logits_processor": seen.process, "stopping_criteria": seen.stop}
        return fxlathe.generate(models["llama"], _text(5), 40, streamer=seen, **settings), seen

    text, plain = run(speculate=False)
    oracle = knowing(torch.cat([text, _text(30)], 1))
    assert run()[1] == plain and oracle.notes == [(15, 8)]


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_conversation_goes_on_and_back_from_a_stream_that_was_left_in_a_draft(
    kind, models, knowing
):
    def talk(speculate):
        cache, settings = fxlathe.KVCache(), {"speculate": speculate, "temperature": 3.0, "seed": 0}
        tokens = fxlathe.stream(models[kind], _text(20), 30, cache=cache, **settings)
        left = torch.cat([_text(20), *(next(tokens)[None] for _ in range(7))], 1)
        assert torch.equal(left, text[:, :27]) and len(cache) == 26
        settings |= DETAILS | {"speculate": False}
        branch = fxlathe.generate(models[kind], text[:, :33], 2, cache=copy.copy(cache), **settings)
        turns = [torch.cat([left, _text(12, seed=seed)], 1) for seed in (1, 2)]
        later = [fxlathe.generate(models[kind], x, 2, cache=cache, **settings) for x in turns]
        return branch, *later

    text = fxlathe.generate(models[kind], _text(20), 30, speculate=False, temperature=3.0, seed=0)
    knowing(text)
    for ours, theirs in zip(talk(True), talk(False), strict=True):
        _assert_same(ours, theirs)


def test_a_window_moves_at_the_positions_at_which_plain_steps_move_it(models, knowing):
    """What it still holds decides attention's blocks, and what a later turn has to read again."""

    def run(**settings):
        cache = fxlathe.KVCache()
        tokens = fxlathe.stream(models["mixtral"], _text(70), 300, cache=cache, **settings)
        return [(int(token), cache._sequence.state.recent.first) for token in tokens]

    plain = run(speculate=False)
    oracle = knowing(torch.cat([_text(70), torch.tensor(plain).T[:1]], 1))
    assert run() == plain and len({first for _, first in plain}) > 2 and oracle.accepted > 150


def test_threads_that_share_steps_each_check_their_own_drafts(models, knowing, monkeypatch):
    model, steps, step = models["qwen3_5_text"], [], Runner.step
    monkeypatch.setattr(engines, "_SHARE_OF_A_STEP", 1000)  # This model's steps take no time.
    monkeypatch.setattr(engines, "_SECONDS_FOR_EACH", 0.05)
    engine = engine_of(model)

    def run(seed, **settings):
        if seed == 3:  # Holds the first step back until all have asked for it.
            while len(engine._tickets) < 3:
                threading.Event().wait(0.001)
            return engine._lock.release()
        ids = _text(4 + seed, seed=seed)
        return fxlathe.generate(model, ids, 40, temperature=3.0, seed=seed, **settings).tolist()

    alone = [run(seed, speculate=False) for seed in range(3)]
    oracles = list(map(knowing, alone))
    monkeypatch.setattr(Runner, "step", lambda *x: steps.append(x[1]) or step(*x))
    engine._lock.acquire()
    assert on_threads(run, range(4))[:3] == alone
    assert all(oracle.accepted for oracle in oracles)
    assert [feed.drafted for feed in steps[1]] == [4, 4, 4]


@pytest.mark.parametrize(("value", "goes_on"), [(float("nan"), True), (1e30, False)])
def test_a_wrong_guess_that_is_not_finite_spoils_nothing(value, goes_on, knowing):
    """With no norm to tame it, the large one overflows the cache."""
    model = causal("opt", do_layer_norm_before=False, tie_word_embeddings=False)
    with torch.no_grad():
        model.get_input_embeddings().weight[2] = value
    settings = {"suppress_tokens": [2], "temperature": 3.0, "seed": 0, **DETAILS}
    plain = fxlathe.generate(model, _text(5), 25, speculate=False, **settings)
    oracle = knowing(plain.sequences, lambda tokens: 2)
    _assert_same(fxlathe.generate(model, _text(5), 25, **settings), plain)
    assert oracle.notes[:2] == [(15, 15), (3, 0)][: 1 + goes_on]


def test_no_draft_reaches_a_length_that_changes_the_keys_before_it(knowing):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    model = causal(rope_parameters=rope, max_position_embeddings=24)
    assert _both(model, knowing, _text(12), 20).notes == [(11, 11)]


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("llama", {"hidden_size": 576, "intermediate_size": 576}, "torch runs its linear"),
        ("mpt", {"max_seq_len": 32}, "back from the text's end"),
    ],
)
def test_a_plan_that_cannot_promise_the_same_bits_is_given_no_draft(
    kind, settings, reason, knowing
):
    model = causal(kind, **settings)
    assert reason in engine_of(model).runner.plan.undrafted
    assert not _both(model, knowing, _text(5), 6).notes


def test_a_trial_finds_a_model_whose_logits_depend_on_the_step():
    model = causal()
    norm = model.model.norm.forward
    model.model.norm.forward = lambda x: norm(x) * x.shape[1]
    assert "depend on the tokens after it" in engine_of(model).runner.plan.undrafted


@pytest.mark.parametrize("chosen", [{"seed": 5}, {"top_k": 0}, {"typical_p": 0.9}])
def test_a_guesser_foresees_the_draws_and_changes_none(chosen):
    settings, ids = Settings(do_sample=True, **chosen), _text(4, 2)
    sampler, guesser = (kind(settings, ids, torch.ones_like(ids)) for kind in (Sampler, Guesser))
    steps = torch.randn(6, 2, 99)
    guesser.follow(sampler)
    guesses = [guesser.guess(ids.numpy(), logits.clone())[0] for logits in steps]
    assert guesses == [sampler(ids.numpy(), logits)[0] for logits in steps]


def test_tokens_are_picked_on_the_callers_thread(models):
    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if args and isinstance(args[0], torch.Tensor) and args[0].shape == (1, 64):
                counts[function.__name__] = torch.get_num_threads()
            return function(*args, **kwargs or {})

    model, counts = models["llama"], {}
    engine_of(model)
    with torch_threads(2):
        with Counting():
            fxlathe.generate(model, _text(5), 2, top_p=0.9, repetition_penalty=2.0, logprobs=True)
        assert torch.get_num_threads() == 2
    assert [counts[name] for name in ("clone", "scatter_", "topk", "log_softmax")] == [1] * 4
