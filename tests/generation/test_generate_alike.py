"""`fxlathe.generate` gives `model.generate`'s answer or an error, and keeps nothing stale."""

import copy
import sys
import threading
import types
import warnings
from concurrent import futures

import peft
import pytest
import torch
import transformers
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import fxlathe
from fxlathe.generation import (
    fingerprint,
    plan_cache,
    rehearsal,
    sources,
    stand_ins,
    step_plan,
    stored,
    tracing,
)
from fxlathe.generation.errors import UntraceableError
from fxlathe.generation.planning import engine_of
from fxlathe.generation.sampling import Sampler
from fxlathe.generation.settings import Settings
from support.causal import causal, logits_of
from support.zoo import generation

pytestmark = pytest.mark.filterwarnings("ignore:.*coarse", "ignore:.*plain loop")

PROMPT = torch.tensor([[5, 6, 7, 21, 3, 11, 40]])


@pytest.fixture(scope="module")
def llama():
    return causal()


def ours(model, ids=PROMPT, count=8, **rest):
    return fxlathe.generate(model, ids, count, **{"kv_dtype": "f32"} | rest).tolist()


def planned(*arguments, **rest):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fxlathe")
        return ours(*arguments, **rest)


def stock(model, ids=PROMPT, count=8, **rest):
    return model.generate(input_ids=ids, max_new_tokens=count, **rest).tolist()


SAMPLE = {
    "Phi3ForCausalLM": ("plan", False),
    "LlavaForConditionalGeneration": ("plan", True),
    "XLNetLMHeadModel": ("plain", False),
    "XLMWithLMHeadModel": ("plain", False),
}


@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample_of_all_architectures(name):
    """`python benchmarks/generation.py` runs them all."""
    result = generation.compare(name)
    assert (result["route"], "picture" in result) == SAMPLE[name], result


_TASK = {"task_type": "CAUSAL_LM"}
_LORA = {"target_modules": ["v_proj"], "init_lora_weights": False, "lora_alpha": 64, **_TASK}
ADAPTERS = {
    "prompt": peft.PromptTuningConfig(num_virtual_tokens=4, **_TASK),
    "prefix": peft.PrefixTuningConfig(num_virtual_tokens=4, **_TASK),
    "alora": peft.LoraConfig(alora_invocation_tokens=[21, 3], **_LORA),
}


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.filterwarnings("ignore:Position ids")
def test_adapters_that_act_in_generate_stream_side_by_side(adapter):
    model = peft.get_peft_model(causal(), ADAPTERS[adapter]).eval()
    prompts = PROMPT, PROMPT.roll(2)
    pairs = zip(*(fxlathe.stream(model, ids, 8) for ids in prompts), strict=True)
    found = torch.tensor([[int(token) for token in pair] for pair in pairs]).T.tolist()
    assert found == [stock(model, ids)[0][-8:] for ids in prompts]


def test_a_plain_lora_stays_on_the_plan():
    model = peft.get_peft_model(causal(), peft.LoraConfig(**_LORA)).eval()
    assert planned(model) == stock(model) != stock(causal())


def test_dynamic_rope_in_turns_before_across_and_beyond_its_switch(monkeypatch):
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 10.0}
    model = causal(rope_parameters=rope, max_position_embeddings=9, num_hidden_layers=2)
    fresh, cache, ids = copy.deepcopy(model), fxlathe.KVCache(), PROMPT[:1, :3]
    stock(model, count=20)  # This leaves other frequencies in its buffer.
    monkeypatch.setattr(step_plan, "CHUNK", 2)
    for count in (3, 8, 4):
        options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": -1}
        expected = copy.deepcopy(fresh).generate(ids, max_new_tokens=count, **options)
        ids, logits = logits_of(model, ids, count, cache=cache, kv_dtype="f32")
        torch.testing.assert_close(logits, torch.stack(expected.logits, 1), atol=1e-4, rtol=0)
        assert len(cache) == ids.shape[1] - 1


def test_a_window_that_only_the_models_cache_keeps():
    model = causal(sliding_window=9)
    assert planned(model, count=12) == stock(model, count=12) != stock(causal(), count=12)


def test_further_inputs_reach_the_model_however_they_are_passed(llama):
    model, kinds = causal("gpt2"), torch.full_like(PROMPT, 9)
    found = planned(model, {"input_ids": PROMPT, "token_type_ids": kinds})
    assert found == planned(model, token_type_ids=kinds)
    with pytest.raises(ValueError, match="pixel_values"):
        ours(llama, pixel_values=torch.ones(1))
    assert found == stock(model, token_type_ids=kinds) != stock(model)
    assert planned(llama, {"input_ids": PROMPT, "token_type_ids": kinds}) == stock(llama)


def test_the_plain_loop_samples_as_the_plan_does_and_stops_with_its_reader(llama):
    model, calls = copy.deepcopy(llama), []
    model.register_forward_hook(lambda *_: calls.append(threading.current_thread()))
    settings = {"temperature": 2.0, "seed": 3, "repetition_penalty": 1.5, "eos_token_id": [9, 12]}
    ids = torch.cat([PROMPT, PROMPT.flip(1)])
    assert ours(model, ids, 20, **settings) == planned(llama, ids, 20, **settings)
    tokens = fxlathe.stream(model, PROMPT, 10**6)
    next(tokens)
    tokens.close()
    assert not calls[-1].is_alive()


def test_state_in_an_attribute_is_found():
    model = causal()

    def count(self, x):
        self.calls += 1
        return x * (1 if self.calls < 5 else -1)

    model.model.norm.calls, model.model.norm.forward = 0, types.MethodType(count, model.model.norm)
    assert "keeps state" in engine_of(model, "f32")
    assert model.model.norm.calls == 0


def test_a_branch_that_no_trace_takes_is_found_however_slight():
    model = causal()
    model.model.norm.forward = lambda x: x * 1.0001 if x.shape[1] == 1 else x
    assert "something else" in engine_of(model, "f32")


def test_weights_that_a_closure_reaches_are_read_live():
    def patched(factor):
        model = causal()
        head = model.lm_head
        head.weight.data *= factor
        head.forward = lambda x: x @ head.weight.T
        return model

    for model in map(patched, (1, -1)):
        assert planned(model) == stock(model)


def test_a_direct_call_during_a_trace_meets_real_weights(monkeypatch):
    model, seen, extend = fxlathe.compress(causal(rms_norm_eps=0.01)), [], stand_ins.extend_cache
    expected = model(PROMPT).logits

    def with_a_call(*arguments):
        if not seen and torch.compiler.is_exporting():
            caller = threading.Thread(target=lambda: seen.append(model(PROMPT).logits))
            caller.start()
            caller.join()
        return extend(*arguments)

    monkeypatch.setattr(stand_ins, "extend_cache", with_a_call)
    assert planned(model) == stock(model)
    assert type(seen[0]) is torch.Tensor
    torch.testing.assert_close(seen[0], expected, atol=1e-4, rtol=0)


def test_a_thread_that_has_to_compile_waits_for_a_trace(monkeypatch):
    """A compile that is still going when the export starts would fail."""
    double, calls, early = torch.compile(lambda x: x * 2, backend="eager"), [], []
    double(torch.ones(()))

    def trace(*_):
        calls.append(pool.submit(double, PROMPT))
        early.extend(futures.wait(calls, 1).done)
        raise UntraceableError

    monkeypatch.setattr(tracing, "_trace", trace)
    with futures.ThreadPoolExecutor(1) as pool:
        engine_of(causal(rms_norm_eps=0.03), "f32")
    assert torch.equal(calls[0].result(), PROMPT * 2) and not early


def test_what_a_library_wraps_is_described_as_it_is_now():
    model, factor = causal(), 1
    model.forward = torch.compile(model.forward, backend="fxlathe")
    model.model.norm.forward = torch.no_grad()(lambda x: x * factor)
    before = fingerprint.describe(model)
    assert fingerprint.describe(model) == before
    factor = 2
    assert fingerprint.describe(model) != before


def test_the_plain_loop_refuses_to_drop_a_wrappers_transform():
    options = {"hadamard": "prerotated"}
    with pytest.raises(ValueError, match=r"Use fxlathe\.compile"):
        ours(torch.compile(causal().double(), backend="fxlathe", options=options))


def test_a_pad_token_may_come_in_a_list():
    assert Settings(pad_token_id=[3], eos_token_id=2).pad == 3


def _nothing(*_):
    return None


PATCHES = {
    "function": (modeling_llama, "rotate_half"),
    "torch function": (torch.nn.functional, "silu"),
    "tensor method": (torch.Tensor, "pow"),
    "forward": (modeling_llama.LlamaMLP, "forward"),
    "new class attribute": (modeling_llama.LlamaAttention, "scaling"),
    "override": (modeling_llama.LlamaForCausalLM, "prepare_inputs_for_generation"),
    "helper": (transformers.GenerationMixin, "_prepare_position_ids_for_generation"),
}


def test_a_plan_notes_every_change_to_the_code_that_it_ran(llama, monkeypatch):
    noted = engine_of(llama, "f32").runner.plan.sources
    for name, place in PATCHES.items():
        with monkeypatch.context() as patch:
            patch.setattr(*place, _nothing, raising=False)
            assert not sources.unchanged(noted, {}), name
    with monkeypatch.context() as patch:
        patch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", _nothing)
        assert not sources.unchanged(noted, {})
    causal("gpt_neox").generate(PROMPT, max_new_tokens=1)
    assert sources.unchanged(noted, {})


def test_a_plan_notes_no_finaliser_of_unrelated_garbage():
    class Cycle:
        def __del__(self):
            pass

    recorder, garbage = sources.Recorder(), Cycle()
    garbage.own = garbage
    with recorder.recording():
        del garbage
        many = [[] for _ in range(100_000)]  # Enough for a collection.
    assert many
    assert not recorder.ran(Cycle.__del__)


def test_neither_a_stored_plan_nor_a_cache_survives_a_patch(monkeypatch):
    model, cache = causal(rms_norm_eps=0.02), fxlathe.KVCache()
    before = planned(model, cache=cache)
    monkeypatch.setattr(modeling_llama, "rotate_half", torch.zeros_like)
    monkeypatch.setattr(plan_cache, "_in_memory", {})
    assert planned(model, cache=cache) == stock(model) != before


def test_a_start_with_no_model_checks_files_imports_and_hooks(llama, tmp_path, monkeypatch):
    program, home = engine_of(llama, "f32").runner.plan, modeling_llama.__name__
    source = tmp_path / "modeling.py"
    source.write_text("")
    monkeypatch.setattr(modeling_llama, "__file__", str(source))
    checkpoint, key = types.SimpleNamespace(), "0" * 64
    checkpoint.tensors = llama.state_dict()
    checkpoint.entries = dict.fromkeys(checkpoint.tensors, types.SimpleNamespace(layout=None))
    stored.keep(key, program, llama, sys.modules.keys() - {home})
    assert stored.stored_engine(checkpoint, key) is None
    monkeypatch.delitem(sys.modules, home)
    assert stored.stored_engine(checkpoint, key)
    with torch.nn.modules.module.register_module_forward_hook(_nothing):
        assert stored.stored_engine(checkpoint, key) is None
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "silu", _nothing)
        assert stored.stored_engine(checkpoint, key) is None
    source.write_text("edited")
    assert stored.stored_engine(checkpoint, key) is None


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_cache_is_a_branch(llama, duplicate):
    cache = fxlathe.KVCache()
    first = torch.tensor(ours(llama, cache=cache))
    branch = duplicate(cache)
    assert len(branch) == len(cache) and branch._sequence.owner == cache._sequence.owner
    ours(llama, torch.cat([PROMPT[:, :1], PROMPT.flip(1)], 1), cache=cache)
    assert ours(llama, first, cache=branch) == stock(llama, first)


@pytest.mark.parametrize("query", [None, -1e-7])
def test_keys_beyond_float16_move_to_a_wider_cache(query):
    """With tiny queries an infinite key only loses its weight, and the logits stay finite."""
    model, seen = causal(), []
    attention, table = model.model.layers[0].self_attn, model.model.embed_tokens.weight.data
    table[:, 0], table[21, 0] = 0, 1
    attention.k_proj.weight.data[7, 0] = 1e6
    if query:
        attention.q_proj.weight.data *= query
    planned(model, count=1, kv_dtype=None, logits_processor=lambda _, x: seen.append(x) or x)
    torch.testing.assert_close(seen[0], model(PROMPT).logits[:, -1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("hooked", [False, True])
def test_logits_that_are_not_finite_are_an_error(llama, hooked):
    model = copy.deepcopy(llama)
    if hooked:
        model.register_forward_hook(_nothing)
    with pytest.raises(FloatingPointError, match="left no token"):
        ours(model, suppress_tokens=range(64))
    model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(FloatingPointError, match="logits are not finite"):
        list(fxlathe.stream(model, PROMPT, kv_dtype="f32"))


def test_padding_is_no_ngram():
    ids, mask = torch.tensor([[0, 0, 2, 0], [0, 2, 1, 0]]), torch.tensor([[0, 0, 1, 1], [1] * 4])
    sampler = Sampler(Settings(no_repeat_ngram_size=2), ids, mask)
    assert sampler(ids.numpy(), torch.tensor([[1.0, 0, 2, 0]] * 2))[0] == [2, 0]


def test_top_k_keeps_ties_as_transformers_does():
    logits = torch.tensor([[1.0, 2, 1, 0, 1], [1, 2, 1.5, 0, 1]]).repeat(300, 1)
    ids = torch.ones(600, 1, dtype=torch.long)
    drawn, _ = Sampler(Settings(do_sample=True, top_k=2, seed=0), ids, ids)(
        ids.numpy(), logits.clone()
    )
    kept = transformers.TopKLogitsWarper(2)(ids, logits).isfinite()
    for row in (0, 1):
        assert set(drawn[row::2]) == set(kept[row].nonzero().flatten().tolist())


MISTYPED = {"seed": "a", "eos_token_id": "</s>", "pad_token_id": 0.5, "suppress_tokens": ["a"]}
MISTYPED |= {"repetition_penalty": "2", "do_sample": "no", "logits_processor": 3, "top_k": 2.5}
MISTYPED |= {"attention_mask": "yes", "kv_dtype": 0, "temperature": torch.nan}


@pytest.mark.parametrize("name", MISTYPED)
def test_a_mistyped_argument_is_named(llama, name):
    with pytest.raises((TypeError, ValueError), match=name):
        fxlathe.stream(llama, PROMPT, **{name: MISTYPED[name]})


def test_a_config_may_hold_what_changes_no_token(llama):
    model, expected = copy.deepcopy(llama), stock(llama)
    harmless = {"chat_format": "chatml", "output_scores": True, "return_dict_in_generate": True}
    harmless |= {"num_assistant_tokens": 5, "prompt_lookup_num_tokens": 3, "typical_p": 0.5}
    vars(model.generation_config).update(harmless)
    assert ours(model) == expected
    model.register_forward_hook(_nothing)
    assert ours(model) == expected


def test_a_generate_that_edits_its_result_is_followed(llama):
    model = copy.deepcopy(llama)
    model.generate = types.MethodType(lambda m, **k: type(m).generate(m, **k)[:, 7:], model)
    with pytest.raises(UntraceableError, match="does more"):
        rehearsal.rehearse(model)
    assert planned(model) == [stock(llama)[0][7:]]
