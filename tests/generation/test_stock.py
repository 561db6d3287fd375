"""A compressed model's own `generate` runs on a plan, and means what it means in transformers."""

import copy
import gc
import pickle
import weakref

import pytest
import tokenizers
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import fxlathe
from fxlathe.generation.runner import Runner
from fxlathe.generation.state import State
from support.causal import causal
from support.checkpoints import tiny_hf
from support.rewriting import randomised

pytestmark = pytest.mark.filterwarnings("error:fxlathe")

IDS = torch.tensor([[0, 0, 7, 21, 3, 11, 40], [5, 6, 7, 9, 30, 12, 8]])
TEXT = {"input_ids": IDS, "attention_mask": IDS.ne(0).long()}
DETAILS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
NEAR = {"atol": 0.02, "rtol": 0.01}  # The plan keeps its keys and values in float16.


@pytest.fixture
def steps(monkeypatch, no_drafts):
    """Grows with each step of a plan."""
    seen, step = [], Runner.step
    monkeypatch.setattr(Runner, "step", lambda self, feeds: seen.append(1) or step(self, feeds))
    return seen


def packed(model):
    model.generation_config.disable_compile = None
    return fxlathe.compress(model, weights="bf16")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    fxlathe.save(packed(causal()), folder := tmp_path_factory.mktemp("llama"))
    return fxlathe.load(folder)


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


def both(model, steps, *args, planned=True, **settings):
    """The results of the plan and of transformers' loop, which have streamed and drawn alike."""
    results, traces = [], []
    for off in (False, True):
        torch.manual_seed(1)
        steps.clear()
        streamer = None if "num_beams" in settings else Streamer()
        given = {"max_new_tokens": 8, "streamer": streamer} | copy.deepcopy(settings)
        results.append(model.generate(*args, **given, disable_compile=off))
        assert bool(steps) == (planned and not off)
        traces.append((getattr(results[-1], "sequences", results[-1]).tolist(), streamer))
        traces[-1] += (torch.rand(()).item(), type(results[-1]))
    assert traces[0] == traces[1]
    return results


def assert_same_cache(ours, theirs):
    assert ours.get_seq_length() == theirs.get_seq_length()
    torch.testing.assert_close([x[:2] for x in ours], [x[:2] for x in theirs], **NEAR)


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "top_k": 9, "top_p": 0.9, "temperature": 3.0},  # First, as it traces.
        {"do_sample": True, "top_k": 0, "temperature": 2.0, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "eos_token_id": [*range(2, 64, 5)], "min_new_tokens": 2},
        {"stopping_criteria": [lambda ids, scores: ids[:, -1] % 2 * len(scores) > 3]},
        {"suppress_tokens": [*range(64)], "use_cache": False},
    ],
)
def test_tokens_scores_and_random_numbers_are_those_of_transformers(llama, steps, settings):
    ours, theirs = both(llama, steps, **TEXT, **settings, **DETAILS)
    assert ours.keys() == theirs.keys()
    torch.testing.assert_close((ours.scores, ours.logits), (theirs.scores, theirs.logits), **NEAR)


@pytest.mark.parametrize("window", [None, 5])
def test_a_cache_goes_in_and_comes_out(llama, steps, window):
    model = packed(causal("mistral", sliding_window=window)) if window else llama
    ours, theirs = both(model, steps, IDS[1:], **DETAILS)
    assert_same_cache(ours.cache, theirs.cache)
    # Other ids in front show that the cache is read, and not they.
    later = torch.cat([ours.sequences.flip(1).clamp(1), IDS[1:]], 1)
    first, second = both(model, steps, later, cache=ours.cache, **DETAILS)
    assert_same_cache(first.cache, second.cache)
    model.generate(later, max_new_tokens=8, cache=ours.cache)
    assert_same_cache(ours.cache, second.cache)
    both(model, steps, IDS[1:], cache=transformers.DynamicCache(), planned=not window)


def test_a_given_cache_outlasts_an_overflow(llama, steps, monkeypatch):
    def overflowed(state, start, stop):
        return state.form.kv_dtype == torch.float16 and stop > 9

    monkeypatch.setattr(State, "overflowed", overflowed)
    with torch.no_grad():
        cache = llama(IDS[1:, 4:]).cache
    ours, theirs = both(llama, steps, IDS[1:], cache=cache, **DETAILS)
    assert_same_cache(ours.cache, theirs.cache)


def test_beams_and_encoder_decoders_are_hosted(llama, steps):
    both(llama, steps, **TEXT, num_beams=2)
    t5 = packed(randomised(tiny_hf("t5", "AutoModelForSeq2SeqLM", num_decoder_layers=2)))
    both(t5, steps, IDS, do_sample=True, top_p=0.9)
    assert both(t5, steps, IDS, planned=False, **DETAILS)[0].cache.get_seq_length()


def test_what_no_plan_gives_is_left_to_transformers(llama, steps):
    def assert_left(model=llama, **settings):
        return both(model, steps, planned=False, **TEXT | settings)[0]

    assert assert_left(copy.deepcopy(llama), output_hidden_states=True, **DETAILS).hidden_states
    assert_left(position_ids=torch.arange(0, 14, 2).repeat(2, 1))
    assert_left(attention_mask=TEXT["attention_mask"].flip(1))
    with llama.model.norm.register_forward_hook(lambda *args: -args[2]):
        assert_left()
    for mode in (torch.autocast("cpu"), FlopCounterMode(display=False)):
        with mode:
            assert_left(max_new_tokens=1)
    assert_left(copy.deepcopy(llama).train())
    wrapped = copy.deepcopy(llama)
    wrapped.generate = lambda *args, inner=wrapped.generate, **rest: inner(*args, **rest)
    assert_left(wrapped)
    patched = copy.deepcopy(llama)
    patched.model.norm.forward = patched.model.norm.forward
    assert_left(patched)
    assert_left(cache=transformers.DynamicCache(), logits_processor=[lambda ids, scores: scores])
    compiled, graphs = copy.deepcopy(llama), []
    compiled.compile(backend=lambda gm, _: graphs.append(gm) or gm)
    assert_left(compiled, max_new_tokens=1)
    assert graphs


class Noise(torch.nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


def test_a_first_call_leaves_a_random_model_its_numbers(llama, steps):
    model = copy.deepcopy(llama)
    model.model.layers[0].mlp.act_fn = Noise().eval()
    both(model, steps, IDS, planned=False)
    both(model, steps, IDS, planned=False, num_beams=2)


def test_copies_and_changes_are_followed(llama, steps):
    [before, _] = both(llama, steps, IDS)
    for model in (copy.deepcopy(llama), pickle.loads(pickle.dumps(llama))):
        assert isinstance(model, transformers.LlamaForCausalLM)
        model.model.norm.weight.data.neg_()
        assert not torch.equal(both(model, steps, IDS)[0], before)
    gc.disable()
    try:
        reference = weakref.ref(model)
        del model
        assert reference() is None
    finally:
        gc.enable()


def test_a_pipeline(llama, steps):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(64)}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="w0", padding_side="left"
    )
    pipeline, texts = transformers.pipeline("text-generation", llama, tokenizer=tokenizer), []
    for off in (True, False):
        torch.manual_seed(0)
        settings = {"max_new_tokens": 6, "batch_size": 2, "disable_compile": off}
        texts.append(pipeline(["w5 w6 w7", "w9"], **settings))
        assert bool(steps) != off
    assert texts[0] == texts[1]
