"""Sequences that share a step get what they get alone, and never each other's errors."""

import itertools
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fxlathe
from fxlathe.generation import engine as engines
from fxlathe.generation import planning
from fxlathe.generation.planning import engine_of
from fxlathe.generation.runner import Feed, Runner
from support.causal import causal, logits_of
from support.habits import on_threads, torch_threads

pytestmark = pytest.mark.filterwarnings("error:fxlathe", "ignore:.*coarse")

FORMATS = {"*q_proj*": "nuq", "*o_proj*": "sfp", "*gate_proj*": "int4", "*up_proj*": "int4"}


@pytest.fixture(scope="module")
def llama():
    return fxlathe.compress(causal(), overrides=FORMATS)


MODELS = {
    "a mixture": lambda: fxlathe.compress(causal("mixtral", num_local_experts=4)),
    "dense, with rows that align to nothing": lambda: causal(
        hidden_size=42, intermediate_size=267, num_attention_heads=3, head_dim=14
    ),
}


def _feed(sequence, ids, count):
    ids = ids[:, : len(sequence) + count]
    return Feed(sequence, len(sequence), ids, np.ones_like(ids))


@pytest.mark.parametrize("kind", ["one native call", *MODELS])
def test_any_mix_of_prompts_and_tokens_gives_each_its_own_logits_to_the_bit(kind, llama):
    runner = engine_of(MODELS[kind]() if kind in MODELS else llama).runner
    random = np.random.default_rng(0)
    texts = [random.integers(1, 64, (rows, 120)) for rows in (1, 1, 2, 1, 1, 3, 1, 1, 1, 1)]
    shared, alone = ([runner.new_sequence(len(ids)) for ids in texts] for _ in range(2))

    for _ in range(12):
        chosen = random.permutation(len(texts))[: random.integers(2, len(texts) + 1)]
        counts = random.choice([1, 1, 1, 2, 5, 9], len(texts))
        together = runner.step([_feed(shared[i], texts[i], counts[i]) for i in chosen])
        for i, logits in zip(chosen, together, strict=True):
            assert torch.equal(logits, runner.step([_feed(alone[i], texts[i], counts[i])])[0])


def test_a_neighbour_that_starts_more_threads_changes_no_bit():
    """Alone, this step is too small for a second thread, which would take half of the keys."""
    runner = engine_of(fxlathe.compress(causal(), weights="bf16")).runner
    ids = np.random.default_rng(0).integers(1, 64, (1, 1301))
    long, other = runner.new_sequence(1), runner.new_sequence(1)
    with torch_threads(2):
        runner.step([_feed(long, ids, 1300)])
        last = _feed(long, ids, 1)
        assert torch.equal(runner.step([last])[0], runner.step([last, _feed(other, ids, 64)])[0])


@pytest.fixture
def sizes(monkeypatch, no_drafts):
    """The number of feeds in each step."""
    seen, step = [], Runner.step

    def counted(runner, feeds):
        seen.append(len(feeds))
        return step(runner, feeds)

    monkeypatch.setattr(Runner, "step", counted)
    return seen


def _all_in_one_step(engine, feeds):
    """What each of the threads gets, or its error."""
    everyone = threading.Barrier(len(feeds) + 1)

    def run(index):
        if index == len(feeds):  # Stands for a step that is running while the others arrive.
            with engine._lock:
                everyone.wait()
                while len(engine._tickets) < len(feeds):
                    threading.Event().wait(0.001)
            return None
        everyone.wait()
        try:
            with torch.inference_mode(index % 2 == 0):
                return engine.step(feeds[index])
        except IndexError as error:
            return error

    return on_threads(run, range(len(feeds) + 1))[:-1]


@pytest.mark.parametrize("bad", [None, 0, 2])
def test_threads_share_a_step_and_no_error(llama, sizes, bad):
    engine = engine_of(llama)
    assert engine_of(llama) is engine
    texts = [np.array([[5, 64 if i == bad else 6 + i]]) for i in range(4)]

    def feeds():
        return [Feed(engine.runner.new_sequence(1), 0, ids, np.ones_like(ids)) for ids in texts]

    found = _all_in_one_step(engine, feeds())
    assert sizes == ([4] if bad is None else [4, 1, 1, 1, 1])
    for index, feed in enumerate(feeds()):
        if index == bad:
            assert "embedding of 64 rows" in str(found[index])
        else:
            assert index % 2 == 0 or not found[index].is_inference()
            assert torch.equal(found[index], engine.step(feed))


def test_calls_join_and_leave_with_the_samples_that_they_draw_alone(llama, sizes, monkeypatch):
    monkeypatch.setattr(engines, "_SHARE_OF_A_STEP", 1000)  # This model's steps take no time.
    monkeypatch.setattr(engines, "_SECONDS_FOR_EACH", 0.05)
    started = threading.Barrier(6)

    def run(index, meet=started.wait):
        ids, seen = torch.arange(1, 3 + 4 * index)[None] + index, []

        def record(ids, logits):
            if not seen:
                meet()
            seen.append(logits.clone())
            return logits

        settings = {"temperature": 2.0, "seed": index, "logits_processor": record}
        return fxlathe.generate(llama, ids, 20 + 3 * index, **settings).tolist(), torch.cat(seen)

    together = on_threads(run, range(6))
    assert max(sizes) > 1
    for index, (ids, logits) in enumerate(together):
        expected = run(index, lambda: None)
        assert ids == expected[0] and torch.equal(logits, expected[1])


def test_calls_that_another_thread_carries_on_keep_their_tokens_and_errors(llama, sizes):
    engine = engine_of(llama)

    def run(index):
        if index == 5:  # Holds the first step back until all have asked for it.
            while len(engine._tickets) < 5:
                threading.Event().wait(0.001)
            return engine._lock.release()
        settings = {"temperature": 2.0, "seed": index, "suppress_tokens": range(64 * (index == 3))}
        try:
            return fxlathe.generate(llama, [5, 6 + index], 4 + 3 * index, **settings).tolist()
        except FloatingPointError as error:
            return str(error)

    alone = list(map(run, range(5)))
    sizes.clear()
    engine._lock.acquire()
    assert on_threads(run, range(6))[:5] == alone
    assert "left no token" in alone[3]
    assert sizes == [5, *[4] * 3, *[3] * 3, *[2] * 3, *[1] * 6]


def test_a_call_that_is_done_leaves_while_the_leader_stays_busy(llama):
    engine = engines.Engine(engine_of(llama).runner)
    feed = _feed(engine.runner.new_sequence(1), np.array([[5, 6]]), 2)
    with ThreadPoolExecutor(1) as pool, engine._lock:
        engine._tickets[engine._leader] = engines._Ticket(feed, None, served=True)
        call = pool.submit(engine.step, feed)
        while not (waiting := engine._waiting()):
            threading.Event().wait(0.001)
        engine._serve(waiting)
        assert call.result(60).shape == (1, 64)


def test_one_look_at_a_model_serves_only_those_who_had_asked_before_it(llama, monkeypatch):
    engine, looks, asked = engine_of(llama), [], itertools.count(1)
    look = planning._engine
    monkeypatch.setattr(planning, "_engine", lambda *given: looks.append(1) or look(*given))
    assert engine_of(llama) is engine and len(looks) == 1
    all_asked = threading.Barrier(4)

    def clock(ticks=planning._clock):
        tick = next(ticks)
        if next(asked) <= 4:
            all_asked.wait()
        return tick

    monkeypatch.setattr(planning, "_clock", iter(clock, None))
    assert on_threads(engine_of, [llama] * 4) == [engine] * 4 and len(looks) == 2


def test_a_stream_that_nobody_reads_holds_no_other_call_up(llama):
    idle = fxlathe.stream(llama, [5, 6], 9)
    [first] = on_threads(lambda _: next(idle), [0])
    expected = logits_of(llama, [5, 6], 9)[0]
    assert torch.cat([first, *idle]).tolist() == expected[0, 2:].tolist()


def test_an_interrupt_at_any_call_leaves_the_engine_working(llama):
    engine = engine_of(llama)
    feed = _feed(engine.runner.new_sequence(1), np.array([[5, 6]]), 2)
    expected = engine.step(feed)
    for skipped in itertools.count():
        events = itertools.count()

        def interrupt(frame, event, _, skipped=skipped, events=events):
            # Python runs a signal's handler as a function starts, and after a builtin returns.
            inside = frame.f_code.co_filename == engines.__file__
            if inside and event in ("call", "c_return") and next(events) == skipped:
                raise KeyboardInterrupt

        engine._awaited = {0}  # As after a shared step.
        sys.setprofile(interrupt)
        try:
            engine.step(feed)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert torch.equal(on_threads(engine.step, [feed])[0], expected)
    assert skipped > 10


def test_a_stream_goes_on_in_a_worker_that_was_forked_during_a_step(llama):
    tokens, expected = fxlathe.stream(llama, [5, 6], 3), fxlathe.generate(llama, [5, 6], 3)[0, 2:]
    first, stepping = next(tokens), threading.Barrier(2)

    def hold():
        with engine_of(llama)._lock:
            stepping.wait()
            stepping.wait()

    def finish():
        assert torch.equal(torch.cat([first, *tokens]), expected)

    threading.Thread(target=hold).start()
    stepping.wait()
    worker = multiprocessing.get_context("fork").Process(target=finish)
    worker.start()
    stepping.wait()
    worker.join(60)
    worker.kill()
    assert worker.exitcode == 0
