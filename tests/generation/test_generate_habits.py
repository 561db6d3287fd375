"""What people do around `fxlathe.generate`."""

import copy
import threading

import pytest
import torch

import fxlathe
from fxlathe._cli import main
from fxlathe.generation import plan_cache, stand_ins, tracing
from support.backend import spy  # noqa: F401
from support.causal import causal
from support.checkpoints import word_tokenizer
from support.habits import assert_memory_is_flat, assert_survives_a_fork, on_threads
from support.op_samples import strided

pytestmark = pytest.mark.filterwarnings("error:fxlathe", "ignore:.*coarse")

PROMPT = torch.tensor([[5, 6, 7, 21, 3, 11, 40]])


@pytest.fixture(scope="module")
def llama():
    return fxlathe.compress(causal())


def test_modes_and_strides_change_no_token(llama):
    cache = fxlathe.KVCache()
    with torch.inference_mode(), torch.autocast("cpu"):  # Around the trace too.
        first = fxlathe.generate(llama, strided(PROMPT).int(), 4, cache=cache)
    assert torch.equal(
        fxlathe.generate(llama, first, 4, cache=cache), fxlathe.generate(llama, PROMPT, 8)
    )


def test_twenty_prompt_lengths_share_one_plan(llama, monkeypatch):
    fxlathe.generate(llama, PROMPT, 1)
    monkeypatch.delattr(tracing, "trace_step")
    for length in range(1, 21):
        ids = torch.randint(1, 64, (1 + length % 3, length))
        assert fxlathe.generate(llama, ids, 2).shape == (len(ids), length + 2)


def test_threads_that_arrive_during_the_trace(monkeypatch, tmp_path):
    monkeypatch.setenv("FXLATHE_CACHE", str(tmp_path))
    monkeypatch.setattr(plan_cache, "_in_memory", {})
    model, tracing_now = fxlathe.compile(causal(), weights="int4"), threading.Event()
    extend = stand_ins.extend_cache
    monkeypatch.setattr(stand_ins, "extend_cache", lambda *a: tracing_now.set() or extend(*a))

    def run(index):
        assert index == 0 or tracing_now.wait(300)
        return fxlathe.generate(model, PROMPT + index, 30)

    together = on_threads(run, range(8))
    assert all(torch.equal(ids, run(index)) for index, ids in enumerate(together))


def test_a_wrapper_from_torch_compile_runs_compiled_only_here(spy):  # noqa: F811
    model = causal()
    wrapper = torch.compile(model, backend="fxlathe", options={"weights": "int4"})
    dense = wrapper.generate(PROMPT, max_new_tokens=30)
    assert not spy.graphs, "torch has mended this trap: take it out of the docs"
    assert not torch.equal(fxlathe.generate(wrapper, PROMPT, 30, kv_dtype="f32"), dense)
    assert spy.kernels["round_groups"]


def test_a_worker_forked_after_the_first_call(llama):
    assert_survives_a_fork(lambda: fxlathe.generate(llama, PROMPT.repeat(1, 30), 3))


def test_a_stream_follows_its_weights_into_shared_memory(llama):
    model = copy.deepcopy(llama)
    tokens = fxlathe.stream(model, PROMPT, 9)
    first, tensors = next(tokens), [*model.parameters(), *model.buffers()]
    model.share_memory()
    _reused = [torch.full_like(tensor, 77) for tensor in tensors * 4]
    assert torch.equal(torch.cat([first, *tokens]), fxlathe.generate(llama, PROMPT, 9)[0, -9:])


def test_memory_is_flat_over_decode_steps(llama):
    cache = fxlathe.KVCache()
    assert_memory_is_flat(lambda: fxlathe.generate(llama, PROMPT, 100, cache=cache))
    assert len(cache) == 106


def test_the_meta_device_is_named(llama):
    for model, ids in ((copy.deepcopy(llama).to("meta"), PROMPT), (llama, PROMPT.to("meta"))):
        with pytest.raises(ValueError, match="is on the meta device"):
            fxlathe.generate(model, ids)


def test_only_a_table_of_positions_ends_a_text(llama, tmp_path, capsys):
    limit = llama.config.max_position_embeddings
    assert fxlathe.generate(llama, torch.ones(limit, dtype=torch.long), 2).shape[1] == limit + 2

    model, message = fxlathe.compress(causal("gpt2", n_positions=9)), "takes at most 9 positions"
    assert fxlathe.generate(model, PROMPT, 3).shape == (1, 10)
    with pytest.raises(ValueError, match=message):
        fxlathe.generate(model, PROMPT, 4)
    fxlathe.save(model, tmp_path, tokenizer=word_tokenizer())
    for _ in ("with the model", "with the stored plan alone"):
        assert main(["generate", str(tmp_path), "--prompt", "a b c"]) == 1
        assert message in capsys.readouterr().err.splitlines()[-1]
    with pytest.raises(ValueError, match=message), pytest.warns(UserWarning, match="plain loop"):
        fxlathe.generate(model.double(), PROMPT, 4)
