"""Pictures, encoder-decoders and beams: the model's own `generate`, with its steps on a plan."""

import copy

import pytest
import torch
import transformers

import fxlathe
from fxlathe._explain.decoding import route_of
from fxlathe.generation.runner import Runner
from support.causal import causal
from support.checkpoints import tiny_hf
from support.rewriting import randomised

pytestmark = pytest.mark.filterwarnings("error:fxlathe", "ignore:.*coarse")

IDS = torch.tensor([[0, 0, 7, 21, 3, 11, 40], [5, 6, 7, 9, 30, 12, 8]])
TEXT = {"input_ids": IDS, "attention_mask": IDS.ne(0).long()}
IMAGE, START = 60, 61


@pytest.fixture
def fed(monkeypatch, no_drafts):
    """How many tokens each step of a plan has read."""
    counts, step = [], Runner.step

    def counted(self, feeds):
        counts.extend(feed.ids.shape[1] - feed.start for feed in feeds)
        return step(self, feeds)

    monkeypatch.setattr(Runner, "step", counted)
    return counts


def assert_alike(model, inputs, count=6, cache=None, kv_dtype="f32", tolerance=1e-4, **settings):
    settings |= {"max_new_tokens": count, "return_dict_in_generate": True, "output_logits": True}
    ours = fxlathe.generate(model, inputs, cache=cache, kv_dtype=kv_dtype, **settings)
    theirs = copy.deepcopy(model).generate(**inputs, **settings)
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=tolerance, rtol=tolerance)
    return ours.sequences


def built(kind, config):
    torch.manual_seed(0)
    return randomised(kind(config)).eval()


@pytest.fixture(scope="module")
def llama():
    return causal()


@pytest.fixture(scope="module")
def t5():
    torch.manual_seed(0)
    return randomised(
        tiny_hf("t5", "AutoModelForSeq2SeqLM", num_decoder_layers=2, eos_token_id=None)
    )


@pytest.fixture(scope="module")
def whisper():
    sizes = {"d_model": 32, "vocab_size": 64, "num_mel_bins": 8, "max_source_positions": 10}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}
    tokens = {"pad_token_id": 40, "eos_token_id": 40, "decoder_start_token_id": 41}
    config = transformers.WhisperConfig(
        **sizes, **tokens, bos_token_id=40, begin_suppress_tokens=None, init_std=0.3
    )
    model = built(transformers.WhisperForConditionalGeneration, config)
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        lang_to_id={"<|en|>": 42, "<|de|>": 43},
        task_to_id={"transcribe": 44, "translate": 45},
        is_multilingual=True,
        prev_sot_token_id=46,
        no_timestamps_token_id=52,
        suppress_tokens=[3, *range(41, 52)],
        begin_suppress_tokens=[40],
    )
    return model


@pytest.fixture(scope="module")
def qwen():
    """Its positions have several axes, and it keeps an offset for them on itself."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    sizes = {"hidden_size": 32, "intermediate_size": 64, "initializer_range": 0.3}
    text = {"vocab_size": 64, "num_hidden_layers": 1, "rope_parameters": rope, "head_dim": 16}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    vision = {"depth": 1, "num_heads": 2, "patch_size": 2, "out_hidden_size": 32}
    vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    config = transformers.Qwen3VLConfig(
        text_config=sizes | text,
        vision_config=sizes | vision,
        image_token_id=IMAGE,
        vision_start_token_id=START,
    )
    model = built(transformers.Qwen3VLForConditionalGeneration, config)
    model.generation_config = transformers.GenerationConfig(suppress_tokens=[IMAGE, START])
    return model


def pictured(ids, seed=0):
    pixels = torch.randn(24, 24, generator=torch.Generator().manual_seed(seed))
    inputs = {"input_ids": ids, "mm_token_type_ids": ids.eq(IMAGE).long(), "pixel_values": pixels}
    return inputs | {"image_grid_thw": torch.tensor([[1, 4, 6]])}


QUESTION = torch.tensor([[5, START, *[IMAGE] * 6, 7, 8, 9]])


def test_a_later_turn_reads_only_its_new_tokens_unless_the_picture_is_another(qwen, fed):
    cache = fxlathe.KVCache()
    first = assert_alike(qwen, pictured(QUESTION), cache=cache)
    assert fed == [1] * 5 and qwen.model.rope_deltas is None
    longer, edited = torch.cat([first, IDS[1:, :3]], 1), torch.cat([first[:, :9], IDS[1:]], 1)
    for ids, seed, read in (longer, 0, [4]), (edited, 0, [7]), (edited, 1, []):
        fed.clear()
        assert_alike(qwen, pictured(ids, seed), cache=cache)
        assert fed == read + [1] * 5


def test_a_picture_that_is_changed_in_place_is_another(qwen):
    cache, inputs = fxlathe.KVCache(), pictured(QUESTION)
    assert_alike(qwen, inputs, cache=cache)
    inputs["pixel_values"].neg_()
    assert_alike(qwen, inputs, cache=cache)


def test_a_cache_from_another_model_does_not_shape_the_plan(llama, fed):
    cache, inputs = fxlathe.KVCache(), {"input_ids": IDS[1:], "position_ids": torch.arange(7)[None]}
    for model in (llama, causal("mistral", sliding_window=4)):
        assert_alike(model, inputs, cache=cache)
    assert fed == [1] * 10


@torch.inference_mode()
def test_a_model_is_not_told_of_hooks_that_its_twin_has():
    model, asked = causal(), {"output_hidden_states": True}
    with pytest.warns(UserWarning, match="plain loop"):
        assert len(list(fxlathe.stream(model, TEXT, 2, do_sample=True, **asked))) == 2
    assert len(model(IDS, **asked).hidden_states) == 2


def test_beams_and_embeddings(llama, fed):
    assert_alike(llama, TEXT, num_beams=3, num_return_sequences=2, prefill_chunk_size=4)
    embedded = {"inputs_embeds": llama.model.embed_tokens(IDS).detach()}
    expected = assert_alike(llama, embedded | {"attention_mask": TEXT["attention_mask"]})
    assert fed == [1] * 10 and expected.shape == (2, 6)
    with pytest.raises(ValueError, match="num_beams=2"):
        fxlathe.stream(llama, TEXT, num_beams=2)


def test_beams_move_recurrent_state(fed):
    model = causal("lfm2", num_hidden_layers=2, layer_types=["conv", "full_attention"])
    assert_alike(model, {"input_ids": IDS[1:]}, num_beams=3)
    assert fed == [1] * 5


def test_an_encoder_decoder_has_one_plan_for_all_inputs(t5, fed, monkeypatch):
    ids = assert_alike(t5, TEXT, cache_implementation="static")
    monkeypatch.delattr("fxlathe.generation.tracing.trace_step")
    assert torch.equal(torch.stack([*fxlathe.stream(t5, TEXT, 6, kv_dtype="f32")], 1), ids[:, 1:])
    assert_alike(t5, {name: x[:1, 2:] for name, x in TEXT.items()}, num_beams=2)
    assert fed == [1] * 15


def test_whisper_detects_the_language_and_goes_on_from_segment_to_segment(whisper, fed):
    sound = torch.randn(2, 8, 50, generator=torch.Generator().manual_seed(0))
    assert_alike(whisper, {"input_features": sound[..., :20]}, kv_dtype=None, tolerance=0.01)
    settings = {"max_new_tokens": 6, "return_timestamps": True, "prompt_ids": torch.tensor([46, 9])}
    settings["attention_mask"] = torch.ones(2, 50)
    fed.clear()
    ours = fxlathe.generate(whisper, sound, **settings)
    assert torch.equal(ours, whisper.generate(sound, **settings)) and len(fed) > 6


CHANGES = {
    "mask": lambda x: {"attention_mask": x["attention_mask"].index_fill(1, torch.tensor(4), 0)},
    "differently": lambda x: {"position_ids": x["position_ids"] * 2},
    "layers": lambda x: x["cache"].layers[0].values.mul_(0.5) is None or {},
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("beams", [1, 3])
def test_a_call_that_is_not_the_plans_is_the_models(llama, change, beams, fed, monkeypatch):
    usual = type(llama).prepare_inputs_for_generation

    def prepare(self, ids, inputs_embeds=None, **kwargs):
        inputs = usual(self, ids, inputs_embeds=inputs_embeds, **kwargs)
        return inputs | (CHANGES[change](inputs) if ids.shape[1] > IDS.shape[1] + 2 else {})

    monkeypatch.setattr(type(llama), "prepare_inputs_for_generation", prepare)
    inputs = TEXT | {"inputs_embeds": llama.model.embed_tokens(IDS).detach()}
    with pytest.warns(UserWarning, match=f"plain loop.*{change}"):
        assert_alike(llama, inputs, num_beams=beams)
    assert fed == [1, 1]


def test_keys_beyond_float16_move_to_a_wider_cache(t5, fed):
    model = copy.deepcopy(t5)
    attention = model.decoder.block[0].layer[1].EncDecAttention
    attention.v.weight.data *= 1e6
    attention.o.weight.data /= 1e6
    assert_alike(model, TEXT, kv_dtype=None)
    assert fed == [1] * 4


def test_a_state_in_a_list_and_weights_that_are_rescaled_once(fed):
    model, cache = causal("rwkv", num_hidden_layers=2, rescale_every=1), fxlathe.KVCache()
    untouched, ids = copy.deepcopy(model), IDS[1:].repeat(1, 3)
    for steps in (3, 4):
        fed.clear()
        expected = untouched.generate(ids, max_new_tokens=4)
        ids = fxlathe.generate(model, ids, 4, cache=cache)
        assert torch.equal(ids, expected) and fed == [1] * steps


def test_explain_tells_the_route(llama):
    model, embedded = copy.deepcopy(llama), llama.model.embed_tokens(IDS).detach()
    assert "The model reads the prompt" in route_of(model, (), {"inputs_embeds": embedded})
    model.lm_head.register_forward_hook(lambda *_: None)
    assert "plain loop, because lm_head has a forward hook" in route_of(model, (IDS,), {})


def test_a_compiled_model_reads_its_prompt_with_its_options():
    model, seen = fxlathe.compile(causal(), weights="int4"), []
    inputs = {"inputs_embeds": model.model.embed_tokens(IDS).detach()}
    fxlathe.generate(model, inputs, 1, logits_processor=lambda _, x: seen.append(x.clone()) or x)
    with torch.no_grad():
        packed, dense = (call(**inputs).logits[:, -1] for call in (model, model.forward))
    assert (seen[0] - packed).norm() < 0.01 * (seen[0] - dense).norm()


def test_a_model_may_be_its_own_assistant():
    model, settings = causal(num_hidden_layers=2), {"max_new_tokens": 6, "assistant_early_exit": 1}
    with pytest.warns(UserWarning, match="plain loop"):
        ours = fxlathe.generate(model, IDS[1:], **settings)
    assert torch.equal(ours, model.generate(IDS[1:], **settings))
