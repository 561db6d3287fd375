"""`fxlathe.generate` against transformers' own loop and against the model with no cache."""

import argparse
import dataclasses
import enum
import functools
import json
import subprocess
import sys
import types

import numpy as np
import peft
import pytest
import torch
import transformers

import fxlathe
from fxlathe._cli import bench, main
from fxlathe.backends.plan.segment import Segment
from fxlathe.generation import calls, fingerprint, plan_cache, step_plan, tracing
from fxlathe.generation.errors import TooLongError
from fxlathe.generation.planning import engine_of
from fxlathe.generation.runner import Runner
from fxlathe.generation.sequence import Sequence
from support.causal import causal, logits_of
from support.checkpoints import word_tokenizer

pytestmark = pytest.mark.filterwarnings("error:fxlathe", "ignore:.*coarse")

IDS = torch.tensor([[0, 0, 9, 4, 17, 30, 8], [5, 6, 7, 21, 3, 11, 40]])
MASK = IDS.ne(0).long()
PROMPT = IDS[1:]


@pytest.fixture(scope="module")
def llama():
    return fxlathe.compress(causal(), weights="bf16")


@pytest.fixture
def traces(monkeypatch, tmp_path):
    monkeypatch.setenv("FXLATHE_CACHE", str(tmp_path / "plans"))
    monkeypatch.setattr(plan_cache, "_in_memory", {})
    seen, trace_step = [], tracing.trace_step
    monkeypatch.setattr(tracing, "trace_step", lambda *a: seen.append(1) or trace_step(*a))
    return seen


FAMILIES = {
    "llama": {},
    "gpt2": {},
    "gemma2": {"num_hidden_layers": 2, "sliding_window": 4, "attn_implementation": "eager"},
    "qwen3": {},
    "phi3": {"sliding_window": 5},
    "gpt_neox": {},
    "mpt": {"max_seq_len": 32},
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_padded_batch_decodes_as_one_native_call_and_as_the_model_does(kind):
    model = fxlathe.compress(causal(kind, **FAMILIES[kind]), weights="bf16")
    ids, logits = logits_of(model, IDS, 9, attention_mask=MASK, kv_dtype="f32")
    assert torch.equal(ids, model.generate(IDS, attention_mask=MASK, max_new_tokens=9))
    with torch.no_grad():
        torch.testing.assert_close(logits[0], model(ids[:1, 2:-1]).logits[0, 4:], atol=1e-3, rtol=0)
    functions = [function for function, *_ in engine_of(model, "f32").runner.plan.program.calls]
    assert sum(isinstance(function, Segment) for function in functions) == 1


COMPILED = {
    "torch's compile": lambda m: m.compile(backend="fxlathe", options={"weights": "int4"}),
    "ours": lambda m: fxlathe.compile(m, weights="int4"),
    "ours, dynamic": lambda m: fxlathe.compile(m, weights="int4", dynamic=True),
}


@pytest.mark.parametrize("compile", COMPILED.values(), ids=COMPILED)
def test_a_compiled_models_logits_are_those_of_transformers_loop_bit_for_bit(compile):
    """Nothing less keeps a real model's texts together: rounding to int8 magnifies a last bit."""
    torch.compiler.reset()
    model, asked = causal(), {"output_logits": True, "return_dict_in_generate": True}

    def stock():
        return torch.stack(model.generate(PROMPT, max_new_tokens=2, **asked).logits, 1)

    dense = stock()
    compile(model)
    logits = logits_of(model, PROMPT, 2, kv_dtype=torch.float32)[1]
    assert torch.equal(logits, stock())
    assert (logits - dense).norm() > 0.01 * dense.norm()


@pytest.mark.parametrize(("kv_dtype", "step"), [(None, 2**-11), ("int8", 2**-7)])
def test_narrow_caches_stay_close(llama, kv_dtype, step):
    exact, narrow = (logits_of(llama, PROMPT, kv_dtype=each)[1] for each in ("f32", kv_dtype))
    assert 0 < (narrow - exact).norm() < 8 * step * exact.norm()


def test_chunks_and_a_growing_cache_change_nothing(llama, monkeypatch, traces):
    whole = logits_of(llama, IDS, 30, attention_mask=MASK, kv_dtype="f32")
    traces.clear()
    monkeypatch.setattr(step_plan, "CHUNK", 4)
    monkeypatch.setattr(Sequence, "reserve", lambda s, n, *_, old=Sequence.reserve: old(s, n, 1))
    chunked = logits_of(llama, IDS, 30, attention_mask=MASK, kv_dtype="f32")
    torch.testing.assert_close(chunked, whole, atol=1e-3, rtol=0)
    assert fxlathe.generate(llama, [7], 2, kv_dtype="f32").shape == (1, 3)
    assert not traces


def test_a_cache_reads_only_what_is_new(llama, monkeypatch, no_drafts):
    cache, read = fxlathe.KVCache(), []
    first = fxlathe.generate(llama, PROMPT, 5, cache=cache, kv_dtype="f32")
    assert len(cache) == 11

    def counted(runner, feeds, step=Runner.step):
        read.extend(feed.ids.shape[1] - feed.start for feed in feeds)
        return step(runner, feeds)

    monkeypatch.setattr(Runner, "step", counted)
    edited = torch.cat([first[:, :4], PROMPT[:, :2]], 1)
    for ids, new in ((torch.cat([first, PROMPT], 1), 8), (edited, 2), (edited, 1)):
        read.clear()
        carried = fxlathe.generate(llama, ids, 4, cache=cache, kv_dtype="f32")
        assert read == [new, 1, 1, 1]
        assert torch.equal(carried, llama.generate(ids, max_new_tokens=4))


def test_nothing_stale_survives_a_change_of_weights_or_settings(traces):
    model, cache = causal(), fxlathe.KVCache()
    layer = model.model.layers[0]
    changes = [
        lambda: None,
        lambda: layer.self_attn.v_proj.weight.neg_(),
        lambda: model.model.rotary_emb.inv_freq.mul_(3),
        lambda: setattr(layer.self_attn, "scaling", 2.0),
    ]
    for change in changes:
        with torch.no_grad():
            change()
            logits = logits_of(model, PROMPT, cache=cache, kv_dtype="f32")[1]
            torch.testing.assert_close(logits, model(PROMPT).logits[:, -1:], atol=1e-4, rtol=0)
    assert len(traces) == 2


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.7},
        {"no_repeat_ngram_size": 1, "suppress_tokens": [1, 2, 3]},
        {"eos_token_id": list(range(20, 45)), "pad_token_id": 2},
        {"eos_token_id": list(range(10, 60)), "min_new_tokens": 4},
    ],
)
def test_settings_mean_what_they_do_in_transformers(llama, monkeypatch, settings):
    ids, config = IDS.clamp(min=2), transformers.GenerationConfig(max_new_tokens=12, **settings)
    monkeypatch.setattr(llama, "generation_config", config)
    expected = llama.generate(ids)  # With no mask, both take a pad token for padding.
    assert torch.equal(fxlathe.generate(llama, ids, kv_dtype="f32"), expected)


@pytest.mark.parametrize(
    ("settings", "warper"),
    [
        ({"top_k": 3}, transformers.TopKLogitsWarper(3)),
        ({"top_k": 0, "top_p": 0.6}, transformers.TopPLogitsWarper(0.6)),
        ({"top_k": 0, "min_p": 0.3}, transformers.MinPLogitsWarper(0.3)),
    ],
)
def test_samples_follow_transformers_distribution(llama, settings, warper):
    ids, settings = (
        PROMPT[:, :1].expand(2000, -1),
        {"temperature": 1.5, "kv_dtype": "f32", **settings},
    )
    drawn, logits = logits_of(llama, ids, seed=1, **settings)
    expected = warper(ids[:1], logits[0] / 1.5).softmax(1)[0]
    found = drawn[:, -1].bincount(minlength=64) / len(ids)
    assert ((found - expected).abs() <= 4 * (expected / len(ids)).sqrt()).all()
    assert torch.equal(drawn, fxlathe.generate(llama, ids, 1, seed=1, **settings))
    assert not torch.equal(drawn, fxlathe.generate(llama, ids, 1, seed=2, **settings))


def test_streams_interleave_and_leave_torchs_modes_alone(llama):
    prompts = (PROMPT, {"input_ids": IDS, "attention_mask": MASK})
    pairs = []
    for pair in zip(*(fxlathe.stream(llama, p, 5, kv_dtype="f32") for p in prompts), strict=True):
        assert torch.is_grad_enabled() and not pair[0].is_inference()
        pairs.append(pair)
    assert [int(one) for one, _ in pairs] == [int(two[1]) for _, two in pairs]


def test_bad_calls_name_the_cause(llama):
    for arguments, error, words in [
        ({"attention_mask": MASK.flip(1)}, ValueError, "padding_side"),
        ({"num_beams": 3}, ValueError, "num_beams=3"),
        ({"temprature": 1}, TypeError, "temperature"),
        ({"max_length": 7}, ValueError, "max_new_tokens"),
        ({"top_p": 2}, ValueError, "top_p"),
        ({"kv_dtype": "int4"}, ValueError, "int8"),
        ({"cache": {}}, TypeError, "KVCache"),
    ]:
        with pytest.raises(error, match=words):
            fxlathe.stream(llama, IDS, **arguments)
    with pytest.raises(IndexError, match="embedding of 64 rows"):
        fxlathe.generate(llama, [64], kv_dtype="f32")
    with pytest.raises(ValueError, match="not a Hugging Face model"):
        fxlathe.generate(torch.nn.Linear(2, 2), IDS)


@pytest.mark.parametrize("case", ["hook", "global hook"])
def test_the_plain_loop_is_announced_and_right(case, request):
    model = causal()
    if case == "hook":
        model.model.norm.register_forward_hook(lambda module, inputs, y: -y)
    if case == "global hook":
        flip = lambda module, inputs, y: -y if module is model.model.norm else y  # noqa: E731
        request.addfinalizer(torch.nn.modules.module.register_module_forward_hook(flip).remove)
    with pytest.warns(UserWarning, match="plain loop"):
        ids = fxlathe.generate(model, IDS, 6, attention_mask=MASK)
    assert torch.equal(ids, model.generate(IDS, attention_mask=MASK, max_new_tokens=6))


@dataclasses.dataclass
class Strength:
    value: float


PATCHES = {
    "closure": lambda k: lambda x: x * k,
    "default": lambda k: lambda x, k=k: x * k,
    "global": lambda k: types.FunctionType((lambda x: x * IDS).__code__, {"IDS": k}),
    "tensor": lambda k: functools.partial(torch.mul, other=torch.nn.Parameter(torch.tensor(k))),
    "object": lambda k: functools.partial(lambda s, x: x * s.value, Strength(k)),
    "namespace": lambda k: functools.partial(lambda s, x: x * s.k, argparse.Namespace(k=k)),
    "class attribute": lambda k: type("Scale", (), {"k": k, "__call__": lambda s, x: x * s.k})(),
    "adapter config": lambda k: functools.partial(min, peft.LoraConfig(lora_alpha=k)),
    "numpy": lambda k: functools.partial(lambda s, x: x * s.item(), np.array(k)),
    "enum": lambda k: functools.partial(lambda s, x: x * s.value, enum.Enum("K", {"k": k}).k),
    "module": lambda k: torch.nn.LeakyReLU(k).forward,
}


@pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)
def test_a_plans_key_sees_whatever_a_patched_forward_holds(patch):
    model = torch.nn.Sequential(torch.nn.Identity())

    def key(strength):
        model[0].forward = patch(strength)
        return fingerprint.digest(fingerprint.describe(model))

    assert key(2.0) == key(2.0) != key(3.0)


def test_stored_plans_are_reused_and_rebuilt_when_damaged(tmp_path, monkeypatch, traces):
    monkeypatch.setenv("FXLATHE_CACHE", str(tmp_path / "plans"))
    monkeypatch.setattr(plan_cache, "_in_memory", {})
    model = fxlathe.compile(causal(), weights="int8")

    def in_a_new_process():
        plan_cache._in_memory.clear()
        return fxlathe.generate(model, PROMPT, 5)

    expected = in_a_new_process()
    assert torch.equal(in_a_new_process(), expected) and len(traces) == 1
    [path] = (tmp_path / "plans").iterdir()
    whole = path.read_bytes()
    for damaged in (whole[: len(whole) // 2], whole.replace(b"[-2,32]", b"[-2,64]"), b""):
        assert damaged != whole
        path.write_bytes(damaged)
        assert plan_cache._read(path.stem, tracing.StepPlan) is None
    assert torch.equal(in_a_new_process(), expected) and len(traces) == 2
    program = plan_cache._read(path.stem, tracing.StepPlan)
    monkeypatch.setenv("FXLATHE_CACHE", str(path / "not a folder"))
    with pytest.warns(UserWarning, match="cannot store its plan"):
        plan_cache.keep(path.stem, program)
    monkeypatch.setenv("FXLATHE_CACHE", str(tmp_path))
    with pytest.warns(UserWarning, match="cannot store its plan"):
        plan_cache.keep(path.stem, dataclasses.replace(program, constants={"t": torch.eye(2, 3).T}))


@pytest.mark.parametrize("data", [{"op": "aten.from_file.default"}, {"enum": "load"}])
def test_a_stored_plan_can_name_only_listed_ops(data):
    with pytest.raises(calls.UnstorableError):
        calls.decode(data)


def test_the_commands_chat_and_start_again_without_a_model_class(
    llama, tmp_path, capsys, monkeypatch
):
    tokenizer = word_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}a {{ m.content }} {% endfor %}b"
    fxlathe.save(llama, tmp_path, tokenizer=tokenizer)
    command = ["generate", str(tmp_path), "--json", "--max-new-tokens", "4", "--kv-dtype", "f32"]
    # The exit status says whether the model's class was imported. Calibration never is.
    script = (
        "import gc, os, sys; gc.disable(); from fxlathe._cli import main; "
        "assert not main(sys.argv[1:]); sys.stdout.flush(); "
        "built = any(m.endswith('modeling_llama') for m in sys.modules); "
        "assert 'fxlathe.compression.calibration' not in sys.modules; "
        "assert built or 'networkx' not in sys.modules; "
        "os._exit(10 + built)"
    )

    def chat(text):
        words = [sys.executable, "-W", "error:fxlathe", "-c", script, *command]
        done = subprocess.run(words, input=text, capture_output=True)
        assert done.returncode in (10, 11), done.stderr
        return done.returncode == 11, [*map(json.loads, done.stdout.splitlines())]

    assert main([*command, "--prompt", "c d"]) == 0
    answer = json.loads(capsys.readouterr().out)
    ids = llama.generate(tokenizer("a c d b", return_tensors="pt").input_ids, max_new_tokens=4)
    assert answer["text"] == tokenizer.decode(ids[0, 4:], skip_special_tokens=True)

    assert chat(b"")[0], "this process, which may have patched the class, vouched for it"
    built, (first, second) = chat(b"c d\r\n\ne\n")
    assert not built
    assert first["text"] == answer["text"] and second["prompt_tokens"] > first["prompt_tokens"]

    def with_twenty_positions(runner, feeds, step=Runner.step):
        if feeds[0].ids.shape[1] > 20:
            raise TooLongError(20, feeds[0].ids.shape[1])
        return step(runner, feeds)

    def opened_first(arguments, open_model=bench.open_model):
        opened = open_model(arguments)  # A plan is traced again once its code is patched.
        monkeypatch.setattr(Runner, "step", with_twenty_positions)
        return opened

    monkeypatch.setattr(bench, "open_model", opened_first)
    monkeypatch.setattr(bench, "Bandwidth", lambda real=bench.Bandwidth: real(1 << 22))
    small = ["--prefill=8", "--decode=3", "--depth", "0", "30", "5", "--rounds=1", "--json"]
    assert main(["bench", str(tmp_path), "--kv-dtype", "f32", *small]) == 0
    printed = capsys.readouterr()
    assert "depth 30 is left out: the model takes at most 20" in printed.err
    cases = json.loads(printed.out)["cases"]
    assert [(c["batch"], c["depth"]) for c in cases[1:]] == [(1, 0), (8, 0), (1, 5), (8, 5)]


def test_a_model_whose_parameters_are_all_packed(tmp_path):
    model = causal("olmo", tie_word_embeddings=True)  # Its norms have no weights.
    expected = model.bfloat16().float().generate(PROMPT, max_new_tokens=4)
    fxlathe.save(fxlathe.compress(model, weights="bf16"), tmp_path / "olmo")
    for each in (model, fxlathe.load(tmp_path / "olmo")):
        assert not [*each.parameters()] and each.device.type == "cpu"
        assert torch.equal(each.generate(PROMPT, max_new_tokens=4), expected)
        assert torch.equal(fxlathe.generate(each, PROMPT, 4, kv_dtype="f32"), expected)
        assert each.dtype == torch.float32 and each.half().dtype == torch.float16
