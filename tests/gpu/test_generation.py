"""The engine on a GPU, against the same model on the CPU."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch

import fxlathe
from fxlathe.generation import plan_cache, sequence, tracing
from fxlathe.generation.gpu import bounds, replay, runner
from fxlathe.generation.gpu.capture import Captured
from fxlathe.generation.planning import engine_of
from fxlathe.generation.runner import Feed
from fxlathe.kernels import gpu
from fxlathe.passes.driver import Declined
from fxlathe.passes.program import OpCall
from support.causal import FAMILIES, causal, logits_of

PROMPTS = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
SMALL = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def pair(device, kind="llama", weights="bf16", **settings):
    """In bf16 no activation is rounded, so that the two may be compared closely."""
    model = fxlathe.compress(
        causal(kind, **SMALL | FAMILIES.get(kind, {}) | settings), weights=weights
    )
    return model, copy.deepcopy(model).to(device)


def assert_alike(ours, theirs, tolerance=1e-4):
    assert ours.shape == theirs.shape
    assert (ours.cpu() - theirs).abs().max() <= tolerance * theirs.abs().max()


@pytest.fixture(autouse=True)
def replayed(monkeypatch, quick_products):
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
        texts = [
            np.arange(3, 3 + rows * n).reshape(rows, n) for rows, n in ((1, 4), (2, 7), (1, 3))
        ]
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


def test_a_text_outgrows_its_graph_and_its_state(llama, replayed, monkeypatch):
    monkeypatch.setattr(sequence, "capacity_for", lambda length, spare: length + 1)
    prompt = torch.arange(3, 18)[None]
    ours, theirs = (logits_of(each, prompt, 4, kv_dtype="f32")[1] for each in reversed(llama))
    assert_alike(ours, theirs)
    assert replayed == [1, 1, 1] and (1, 64) in engine_of(llama[1], "f32").runner._replays


def test_a_gap_in_the_mask_takes_plain_steps(llama, replayed):
    given = {"attention_mask": torch.tensor([[1, 0, 1, 1]]), "kv_dtype": "f32"}
    ours, theirs = (logits_of(each, PROMPTS[1:], 2, **given)[1] for each in reversed(llama))
    assert_alike(ours, theirs)
    assert not replayed


def test_sampling_and_a_conversation_stay_on_the_device(llama, device):
    cache, given = (
        fxlathe.KVCache(),
        {"kv_dtype": "f32", "temperature": 2.0, "top_p": 0.9, "seed": 1},
    )
    given |= {
        "repetition_penalty": 1.2,
        "top_logprobs": 2,
        "logprobs": True,
        "num_return_sequences": 2,
    }
    first, again = (
        fxlathe.generate(llama[1], PROMPTS[1:], 2, cache=cache, **given) for _ in range(2)
    )
    assert first.logprobs.device == device and torch.equal(first.sequences, again.sequences)
    logits = llama[0](first.sequences.cpu()).logits[:, -3:-1].log_softmax(-1)
    assert_alike(first.logprobs, logits.gather(2, first.sequences.cpu()[:, -2:, None])[..., 0])


def test_beams_take_their_steps_as_a_graph(llama, device, replayed):
    given = {"num_beams": 2, "max_new_tokens": 4}
    ours = fxlathe.generate(llama[1], PROMPTS[1:].to(device), kv_dtype="f32", **given)
    assert torch.equal(ours.cpu(), llama[0].generate(PROMPTS[1:], **given)) and replayed


def test_a_bfloat16_models_own_generate_runs_on_a_stored_plan(device, replayed, monkeypatch):
    model, ours = (each.bfloat16() for each in pair(device, attn_implementation="eager"))
    ours.generation_config.disable_compile = False
    engine_of(ours)
    monkeypatch.setattr(plan_cache, "_in_memory", {})
    monkeypatch.setattr(tracing, "trace_step", None)
    given = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    output = ours.generate(PROMPTS.to(device), do_sample=True, top_k=1, **given)
    assert replayed == [2] and output.cache.layers[0].keys.device == device
    assert_alike(
        output.logits[1],
        model(output.sequences.cpu()[:, :-1], attention_mask=output.sequences.cpu()[:, :-1] > 0)
        .logits[:, -1]
        .float(),
        2**-4,
    )


def test_a_step_that_counts_its_padding_is_not_captured(device, replayed):
    model = causal(**SMALL)

    class BySlot(type(model.model)):
        def forward(self, input_ids=None, attention_mask=None, position_ids=None, **rest):
            slots = torch.arange(attention_mask.shape[1], device=input_ids.device)
            positions = slots[None, -input_ids.shape[1] :]
            return super().forward(input_ids, attention_mask, positions, **rest)

    model.model.__class__ = BySlot
    with pytest.warns(UserWarning, match="one by one.*how far a text is padded"):
        ours = logits_of(copy.deepcopy(model).to(device), PROMPTS[1:], 2, kv_dtype="f32")[1]
    assert_alike(ours, logits_of(model, PROMPTS[1:], 2, kv_dtype="f32")[1])
    assert not replayed


@pytest.mark.parametrize(
    "needs_the_host",
    [
        lambda x: x * x.max().item(),
        lambda x: x[x > 0],
        lambda x: x + x.new_tensor([1.0]),
        torch.Tensor.cpu,
    ],
)
def test_what_needs_the_host_is_declined_before_a_capture(device, needs_the_host):
    x = torch.ones(2, device=device)
    with pytest.raises(Declined, match="needs the host"):
        Captured(lambda: needs_the_host(x), device, None)


def test_an_index_out_of_range_never_reaches_the_device(device):
    ours = causal("gpt2", n_positions=5).to(device)
    with pytest.raises(ValueError, match="at most 5 positions"):
        fxlathe.generate(ours, PROMPTS[1:], 4, kv_dtype="f32")
    with pytest.raises(IndexError, match="index 64 is out of range"):
        fxlathe.generate(ours, torch.tensor([[64]]), 1, kv_dtype="f32")
    table, ids = torch.ones(2, 3, device=device), torch.tensor([[3]], device=device)
    for op, args in (
        (torch.ops.aten.index.Tensor, [[None, ids]]),
        (torch.ops.aten.gather.default, [1, ids]),
    ):
        with pytest.raises(IndexError, match="index 3 is out of range"):
            bounds.checked(OpCall(op, (), {}), lambda: True).function(table, *args)


def test_only_a_kernel_that_it_needs_keeps_a_step_from_capture(device, monkeypatch):
    x, failing = torch.ones(2, device=device), lambda _: ([x], [-x.cpu()], 0)
    monkeypatch.setattr(gpu, "_verdicts", {})
    with pytest.warns(UserWarning, match="other results"), pytest.raises(Declined, match="trial"):
        Captured(lambda: x * gpu.passes("test", device, None, failing), device, None)
    assert Captured(lambda: x + 1, device, None)().tolist() == [2, 2]


def test_graphs_outlast_a_call_but_not_their_model(device):
    ours = pair(device)[1]
    engine = weakref.ref(engine_of(ours, "f32"))
    gc.collect()
    assert engine() is engine_of(ours, "f32")
    ours.cpu()
    gc.collect()
    assert engine() is None


def test_a_float16_cache_that_overflows_goes_on_in_float32(device):
    model = causal(**SMALL)
    model.model.layers[0].self_attn.v_proj.weight.data *= 1e6
    ours = logits_of(copy.deepcopy(model).to(device), PROMPTS[1:])[1]
    assert_alike(ours, logits_of(model, PROMPTS[1:], kv_dtype="f32")[1])
