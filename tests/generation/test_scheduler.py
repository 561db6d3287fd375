"""However jobs meet in the scheduler, each gets to the bit what it gets alone."""

import dataclasses
import functools
import random
import threading
from unittest import mock

import pytest
import torch

import fxlathe
from fxlathe.generation.inputs import generation_config
from fxlathe.generation.opened import Opened
from fxlathe.generation.planning import engine_of
from fxlathe.generation.request import Request
from fxlathe.generation.runner import Runner
from fxlathe.generation.scheduling.footprint import Footprint
from fxlathe.generation.scheduling.job import Ended, Job, Scored, Token
from fxlathe.generation.scheduling.scheduler import Limits, Scheduler
from fxlathe.generation.settings import Settings
from support.causal import FAMILIES, causal

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("error:fxlathe", "ignore:.*coarse")]

KINDS = [*FAMILIES, "dense"]


@functools.cache
def opened(kind, kv_dtype=None):
    """A dense model's plan cannot check drafts, and has its prompts cut on a grid."""
    if kind == "dense":
        model = causal(max_position_embeddings=1024)
    else:
        model = causal(kind, **{"max_position_embeddings": 1024} | FAMILIES[kind])
        fxlathe.compress(model, weights="int8" if kind == "llama" else "bf16")
    return open_model(model, kv_dtype)


def open_model(model, kv_dtype=None):
    engine = engine_of(model, kv_dtype)
    return Opened(engine, lambda: model, generation_config(model), 0, None, kv_dtype)


class Bench:
    def __init__(self, model, parallel=8, positions=None):
        footprint, self.woken = Footprint.of(model.engine.runner.plan.form), threading.Event()
        memory = 1 << 30 if positions is None else footprint(positions)
        self.limits, self.model = Limits(parallel, memory, 700, footprint), model
        self.scheduler = Scheduler(model, self.limits, self.woken.set)

    def add(self, prompt, count=8, scores_prompt=False, **settings):
        usual = {"temperature": 3.0, "seed": len(prompt), "logprobs": True, "top_logprobs": 2}
        settings, events = usual | {"max_new_tokens": count} | settings, []
        inputs = {"input_ids": torch.tensor([prompt])}
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        request = Request(inputs, Settings.of(self.model.config, settings))
        job = Job(inputs, settings, request, events.append, scores_prompt)
        job.events = events
        self.scheduler.add(job)
        return job

    def step(self):
        self.woken.clear()
        if not self.scheduler.step() and self.scheduler.running:
            assert self.woken.wait(120)
        assert self.held() <= self.limits.memory

    def held(self):
        """What the tensors really take."""
        scheduler, storages = self.scheduler, {}
        for text in (*scheduler.prefixes._kept, *(each.text for each in scheduler._readings)):
            sequence = text.sequence
            old = (x for each in sequence.snapshots for x in (*each.recent.tensors, *each.carried))
            storages |= {x.data_ptr(): x.nbytes for x in (*sequence.state.tensors, *old)}
        for frame in scheduler._runner._frames.values():
            results = frame.values[len(scheduler._runner.plan.program.inputs) :]
            assert not any(map(torch.is_tensor, results))
        return sum(storages.values())

    def finish(self):
        while self.scheduler.running or self.scheduler.waiting:
            self.step()

    def run(self, *args, **kwargs):
        job = self.add(*args, **kwargs)
        self.finish()
        assert job.events[-1] == Ended()
        return job


def text(length, seed=0):
    return random.Random(seed).choices(range(3, 64), k=length)


def tokens(job):
    return [each.id for each in job.events if isinstance(each, Token)]


@pytest.fixture
def steps(monkeypatch):
    """For each step, how many tokens each of its feeds has, without drafts."""
    seen, step = [], Runner.step

    def noting(runner, feeds):
        seen.append([feed.ids.shape[1] - feed.start - feed.drafted for feed in feeds])
        return step(runner, feeds)

    opened("llama"), opened("qwen3_5_text")  # A plan is traced again once its code is patched.
    monkeypatch.setattr(Runner, "step", noting)
    return seen


@pytest.mark.parametrize("kind", KINDS)
def test_an_answer_depends_on_nothing_but_its_own_job(kind):
    """Prompts share parts, repeat, and go on from answers, in too little memory for all."""
    model, chance = opened(kind), random.Random(1)
    crowd, asked, dropped = Bench(model, parallel=4, positions=1500), [], set()
    for at in range(24):
        earlier = chance.choice(asked[-3:]) if asked else None
        whole = earlier[0] + tokens(earlier[-1]) if earlier else []
        kept = chance.choice([0, chance.randint(0, len(whole)), len(whole), len(whole)])
        prompt = (whole[:kept] + text(chance.choice([0, 1, 20, 90]) if kept else 150, at))[:380]
        options = {"count": chance.choice([1, 12, 40, 300]), "scores_prompt": at % 5 == 4}
        asked.append((prompt, options, job := crowd.add(prompt, **options)))
        for _ in range(chance.choice([0, 2, 30])):
            crowd.step()
        if at % 6 == 5:
            crowd.scheduler.drop(job)
            dropped.add(job)
    crowd.finish()
    assert sum(job.reused or 0 for *_, job in asked) > 500
    for prompt, options, job in asked:
        alone = Bench(model).run(prompt, speculate=False, **options)
        assert job.events == alone.events[: len(job.events) if job in dropped else None]


@pytest.mark.parametrize("kind", KINDS)
def test_the_answer_and_the_prompts_scores_are_the_eager_models(kind):
    model, prompt = opened(kind, torch.float32), text(150)
    job = Bench(model).run(prompt, 6, scores_prompt=True)
    scored, *new, _ = job.events
    assert isinstance(scored, Scored)
    ids = torch.tensor(prompt + tokens(job))
    with torch.no_grad():
        expected = model.model()(ids[None]).logits[0, :-1].log_softmax(1)
    heard = scored.tokens + new
    assert [each.id for each in heard] == ids[1:].tolist()
    # int8 magnifies differences in rounding.
    close = functools.partial(
        torch.testing.assert_close, rtol=0, atol=0.1 if kind == "llama" else 2e-3
    )
    close(torch.tensor([x.logprob for x in heard]), expected.gather(1, ids[1:, None])[:, 0])
    close(torch.tensor([[p for _, p in x.top] for x in heard]), expected.topk(2).values)


@pytest.mark.parametrize("kind", KINDS)
def test_a_job_that_loses_its_state_goes_on_as_if_it_had_not(kind):
    model = opened(kind)
    crowd = Bench(model)
    footprint = crowd.limits.footprint
    crowd.limits = dataclasses.replace(crowd.limits, memory=2 * footprint(300))
    crowd.scheduler = Scheduler(model, crowd.limits, crowd.woken.set)
    jobs = [crowd.add(text(20, seed), 400, scores_prompt=True) for seed in range(2)]
    crowd.finish()
    assert crowd.scheduler.preempted or not footprint.each_position
    for seed, job in enumerate(jobs):
        assert job.events == Bench(model).run(text(20, seed), 400, scores_prompt=True).events


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_an_earlier_turn_is_not_read_again(kind, steps):
    bench, prompt = Bench(opened(kind)), text(300)
    answer = tokens(bench.run(prompt, 20))
    steps.clear()
    second = bench.run(prompt + answer + text(9, 1), 1)
    assert sum(map(sum, steps)) == 10 and second.reused == 319
    # A template may write the end of the last prompt otherwise, and leave the answer out.
    assert bench.run(prompt[:-3] + text(30, 2), 1).reused >= 292


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_jobs_that_arrive_together_read_what_they_share_once(kind, steps):
    bench = Bench(opened(kind))
    bench.scheduler.prefixes.best = searches = mock.Mock(wraps=bench.scheduler.prefixes.best)
    jobs = [bench.add([*text(300), 3 + at, *text(9, at)], 1) for at in range(4)]
    bench.finish()
    assert sum(map(sum, steps)) == 300 + 4 * 10
    assert [job.reused for job in jobs] == [0, 300, 300, 300] and searches.call_count == 7


def test_scores_of_a_shared_prefix_are_reused():
    bench, context = Bench(opened("llama")), text(100)
    bench.run([*context, 4, 5], 1, scores_prompt=True)
    assert bench.run([*context, 6, 7], 1, scores_prompt=True).reused == 99


def test_a_long_prompt_holds_up_neither_an_answer_nor_a_short_prompt(steps):
    bench = Bench(opened("llama"))
    answer = bench.add(text(5), 100, speculate=False)
    bench.step()
    long, short = bench.add(text(600, 1)), bench.add(text(30, 2))
    for _ in range(4):
        bench.step()
    assert len(tokens(answer)) == 5 and tokens(short) and not tokens(long)
    assert max(map(sum, steps)) <= 2 + 2 * 64 and steps[-1] == [1, 1, 64]


def test_jobs_wait_for_a_place_or_for_memory_and_a_dropped_one_frees_both():
    for bench in (Bench(opened("llama"), parallel=1), Bench(opened("llama"), positions=400)):
        first, second = bench.add(text(10), 100), bench.add(text(10, 1), 100)
        bench.step()
        assert tokens(first) and not tokens(second)
        bench.scheduler.drop(first)
        bench.step()
        assert len(first.events) == len(tokens(second)) == 1


def test_a_group_of_many_jobs_takes_turns_with_others():
    bench = Bench(opened("llama"), parallel=2)
    many, other = [bench.add(text(5, at), 4 + 9 * at) for at in range(5)], bench.add(text(5, 9))
    other.group = 1
    bench.step()
    assert [bool(job.events) for job in (*many, other)] == [True, *[False] * 4, True]


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text", "dense"])
def test_a_job_that_fails_harms_no_other(kind):
    def failing(ids, scores):
        return scores if ids.shape[1] < 8 else 1 / 0

    bench = Bench(opened(kind))
    good = bench.add(text(100), 30)
    bad = [bench.add([*text(90, 1), 9999, 5]), bench.add(text(5), logits_processor=failing)]
    bench.finish()
    assert [type(job.events[-1].error) for job in bad] == [IndexError, ZeroDivisionError]
    assert good.events == Bench(opened(kind)).run(text(100), 30).events


def _greedy(model, prompt, count):
    return model.generate(torch.tensor([prompt]), max_new_tokens=count)[0, len(prompt) :].tolist()


def test_a_text_whose_keys_overflow_float16_goes_on_in_float32():
    model = causal()
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight *= 1e6
        model.model.layers[0].self_attn.o_proj.weight /= 1e6
    job = Bench(open_model(model)).run(text(9), 6, temperature=0)
    assert tokens(job) == _greedy(model, text(9), 6)


def test_a_text_goes_on_apart_once_its_keys_depend_on_later_tokens():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = causal(rope_parameters=rope, max_position_embeddings=12)
    job = Bench(open_model(model, torch.float32)).run(text(9), 12, temperature=0)
    assert tokens(job) == _greedy(model, text(9), 12)
