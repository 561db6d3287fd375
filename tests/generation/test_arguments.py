"""The arguments of `model.generate`, against transformers itself."""

import copy
import itertools
import warnings

import pytest
import tokenizers
import torch
import transformers
from transformers import GenerationConfig, StoppingCriteriaList

import fxlathe
from fxlathe.generation.runner import Runner
from fxlathe.generation.settings import Settings
from fxlathe.generation.stopping import Ending
from support.causal import causal
from support.checkpoints import tiny_hf
from support.rewriting import randomised
from support.spelling import TEXT, byte_level, sentence_pieces

pytestmark = pytest.mark.filterwarnings("error:fxlathe")

IDS = torch.tensor([[0, 0, 9, 4, 17, 30, 8], [5, 6, 7, 21, 3, 11, 40]])
PROMPTS = {"input_ids": IDS, "attention_mask": IDS.ne(0).long()}
DETAILS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
ENDS = {"eos_token_id": list(range(20, 30)), "pad_token_id": 2}


@pytest.fixture(scope="module")
def llama():
    return causal()


@pytest.fixture(scope="module")
def letters():
    """A tokenizer with a word for each of the model's tokens."""
    words = {f"{a}{b}": at for at, (a, b) in enumerate(itertools.product("abcdefgh", repeat=2))}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "aa"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(".."), "isolated")
    backend.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def ours(model, inputs=PROMPTS, **rest):
    return fxlathe.generate(model, inputs, kv_dtype="f32", **rest)


def assert_alike(found, expected):
    assert torch.equal(found.sequences, expected.sequences)
    for name in ("scores", "logits"):
        torch.testing.assert_close(found[name], expected[name], atol=1e-3, rtol=1e-4)


def second_row_at_ten(ids, scores):
    assert len(scores) == ids.shape[1] - 7
    return torch.tensor([False, ids.shape[1] >= 10])


GREEDY = {
    "biases before penalties": {
        "sequence_bias": {(9,): 6.0, (8, 5): 9.0},
        "repetition_penalty": 1.5,
        "encoder_repetition_penalty": 1.2,
    },
    "bad words": {
        "bad_words_ids": [[3], [40, 12], [21]],
        "encoder_no_repeat_ngram_size": 1,
        **ENDS,
    },
    "prefixes": {"prefix_allowed_tokens_fn": lambda at, ids: [at + 3, int(ids[-2]), len(ids)]},
    "forced end": {"forced_eos_token_id": 7, "max_new_tokens": None, "max_length": 11},
    "late end": {"exponential_decay_length_penalty": (1, 3.0), "min_length": 10, **ENDS},
    "suppressed": {"begin_suppress_tokens": list(range(50)), "suppress_tokens": [60, 99]},
    "normalised": {"renormalize_logits": True, "remove_invalid_values": True},
    "watermark": {"watermarking_config": transformers.WatermarkingConfig(bias=3.0)},
    "no time": {"max_time": 0.0},
    "a criterion": {"stopping_criteria": StoppingCriteriaList([second_row_at_ten]), **ENDS},
    "no padding with no end token": {
        "stopping_criteria": StoppingCriteriaList([second_row_at_ten])
    },
    "classes replace settings": {
        "repetition_penalty": 3.0,
        "sequence_bias": [[[9], 6.0]],
        "logits_processor": [
            transformers.RepetitionPenaltyLogitsProcessor(1.2),
            transformers.SequenceBiasLogitsProcessor({(4,): 5.0}),
            transformers.SuppressTokensAtBeginLogitsProcessor([4], 8),
            transformers.MinNewTokensLengthLogitsProcessor(7, 2, [4, 5]),
        ],
        "stopping_criteria": [transformers.MaxLengthCriteria(16), transformers.EosTokenCriteria(1)],
    },
}


@pytest.mark.parametrize("case", GREEDY)
def test_tokens_and_scores_are_transformers(llama, case):
    settings = {"max_new_tokens": 6, **DETAILS, **GREEDY[case]}
    assert_alike(ours(llama, **settings), llama.generate(**PROMPTS, **settings))


def test_a_first_token_is_forced_before_any_is_suppressed(llama):
    settings = {"forced_bos_token_id": 0, "begin_suppress_tokens": [0, 1], "max_new_tokens": 3}
    config, ids = GenerationConfig(**settings, **DETAILS), IDS[1:, :1]
    assert_alike(ours(llama, ids, generation_config=config), llama.generate(ids, config))


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 9, "top_p": 0.8, "min_p": 0.05},
        {"top_k": 0},
        {"top_h": 0.9, "top_p": 0.9, "typical_p": 0.7},
        {"epsilon_cutoff": 0.01, "eta_cutoff": 0.2, "min_p": 0.01, "renormalize_logits": True},
    ],
)
def test_tokens_are_drawn_by_transformers_scores(llama, settings):
    settings = {"do_sample": True, "temperature": 1.5, "max_new_tokens": 1, **settings}
    found = ours(llama, seed=0, num_return_sequences=500, **settings, **DETAILS)
    expected = llama.generate(**PROMPTS, **settings, **DETAILS).scores[0]
    torch.testing.assert_close(found.scores[0][::500], expected, atol=1e-3, rtol=0)
    assert torch.equal(found.sequences[:, :-1], IDS.repeat_interleave(500, 0))
    for drawn, chances in zip(found.sequences[:, -1].view(2, -1), expected.softmax(1), strict=True):
        error = drawn.bincount(minlength=64) / 500 - chances
        assert (error.abs() <= 4 * (chances / 500).sqrt() + 0.002 * (chances > 0)).all()
    assert torch.equal(found.sequences, ours(llama, seed=0, num_return_sequences=500, **settings))


def test_a_repeated_prompt_is_read_once(llama, monkeypatch, no_drafts):
    cache, read, step = fxlathe.KVCache(), [], Runner.step
    settings = {"max_new_tokens": 3, "temperature": 2, "seed": 0}
    expected = ours(llama, IDS.repeat_interleave(3, 0), **settings)

    def counted(runner, feeds):
        read.extend(feed.ids[:, feed.start :].shape for feed in feeds)
        return step(runner, feeds)

    monkeypatch.setattr(Runner, "step", counted)
    for first in (7, 1):
        read.clear()
        assert torch.equal(ours(llama, num_return_sequences=3, cache=cache, **settings), expected)
        assert read == [(2, first), (6, 1), (6, 1)]


def openai(presence, frequency, start):
    def process(ids, scores):
        counts = torch.nn.functional.one_hot(ids[:, start:], 64).sum(1)
        return scores - counts * frequency - (counts > 0) * presence

    return process


def test_presence_and_frequency_count_the_new_tokens(llama):
    found = ours(llama, max_new_tokens=9, presence_penalty=0.5, frequency_penalty=-2, **DETAILS)
    stock = {"max_new_tokens": 9, "logits_processor": [openai(0.5, -2, 7)], **DETAILS}
    assert_alike(found, llama.generate(**PROMPTS, **stock))
    assert found.sequences[0, 7:].bincount().max() > 2


def test_log_probabilities_are_the_models_own(llama):
    settings = {"max_new_tokens": 9, "repetition_penalty": 2.0, "pad_token_id": 2}
    settings["eos_token_id"] = int(llama.generate(**PROMPTS, **settings)[0, 9])
    found = ours(llama, top_logprobs=3, output_logits=True, **settings)
    stock = llama.generate(**PROMPTS, **settings, **DETAILS)
    expected = llama.compute_transition_scores(found.sequences, found.logits, None, True)
    ends = stock.sequences[:, 7:].eq(settings["eos_token_id"]).long()
    padding = ends.cumsum(1) > ends
    assert padding.any()
    torch.testing.assert_close(found.logprobs, expected.masked_fill(padding, 0))
    top = torch.stack(stock.logits, 1).log_softmax(2).topk(3)
    torch.testing.assert_close(
        (found.top_logprobs, found.top_tokens), tuple(top), atol=1e-3, rtol=0
    )
    steps = list(fxlathe.stream(llama, PROMPTS, logprobs=True, kv_dtype="f32", **settings))
    assert torch.equal(torch.stack([step.logprobs for step in steps], 1), found.logprobs)
    assert torch.equal(torch.stack([step.tokens for step in steps], 1), stock.sequences[:, 7:])


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


@pytest.mark.parametrize("hooked", [False, True])
def test_stop_strings_and_a_streamer(llama, letters, hooked):
    warnings.filterwarnings("ignore" if hooked else "error", ".*plain loop")
    model = copy.deepcopy(llama)
    if hooked:
        model.register_forward_hook(lambda *_: None)
    texts = letters.batch_decode(llama.generate(**PROMPTS, max_new_tokens=9)[:, 7:])
    settings = {"stop_strings": [texts[0][3:7], texts[1][7:11]], "eos_token_id": 99}
    found, streamed, expected = Streamer(), Streamer(), Streamer()
    llama.generate(**PROMPTS, max_new_tokens=9, streamer=expected, tokenizer=letters, **settings)
    ours(model, streamer=found, tokenizer=letters, **settings)
    settings["kv_dtype"] = "f32"
    list(fxlathe.stream(model, PROMPTS, streamer=streamed, tokenizer=letters, **settings))
    assert found == streamed == expected and len(found) == 8
    assert "".join(fxlathe.stream_text(model, letters, IDS[1], **settings)) == texts[1][:12]


def test_a_streamer_is_ended_after_an_error(llama):
    with pytest.raises(FloatingPointError):
        ours(llama, streamer=(streamer := Streamer()), suppress_tokens=range(64))
    assert streamer == [IDS.tolist(), "end"]


@pytest.mark.parametrize("make", [sentence_pieces, byte_level])
def test_a_stop_string_ends_where_transformers_ends_it(make):
    tokenizer = make()
    ids = torch.tensor([tokenizer.encode(f"b{TEXT}🦀🦀🦀日🦀\n🦀", add_special_tokens=False)])
    for strings in ("\n", " a", "🦀", ("本\n", "b,"), "é a ", " "):
        stock = transformers.StopStringCriteria(tokenizer, strings)
        for length in range(2, ids.shape[1] + 1):
            text = ids[:, :length]
            ending = Ending(Settings(stop_strings=strings, tokenizer=tokenizer), text)
            ending.note(text.numpy(), [-1], None)
            assert bool(ending.finished) == bool(stock(text, None)), (strings, length)


def test_each_prompt_gets_the_tokens_that_it_gets_alone(llama, letters):
    ids = IDS.repeat(2, 1)
    word = letters.decode(llama.generate(IDS[1:], max_new_tokens=3)[0, -1])
    rows = [
        {"temperature": 1.5, "seed": 1, "max_length": 12, "forced_eos_token_id": 5},
        {"stop_strings": word, "max_new_tokens": 9},
        {"top_p": 0.9, "seed": 2, "max_new_tokens": 8, "frequency_penalty": 1, "min_length": 8},
        {"max_new_tokens": 0, "logits_processor": lambda *_: 1 / 0},
    ]
    rows[2]["eos_token_id"] = list(range(40))
    common = {"tokenizer": letters, "logits_processor": lambda ids, scores: scores * 2}
    penalties = [1.5, None, 2, 3]
    found = ours(llama, ids, per_prompt=rows, repetition_penalty=penalties, **common)
    lengths = []
    for prompt, text, row, penalty in zip(ids, found, rows, penalties, strict=True):
        prompt = prompt[prompt > 0]
        alone = ours(llama, prompt, repetition_penalty=penalty, **common | row)[0, len(prompt) :]
        assert text[7:].tolist() == [*alone.tolist(), *[0] * (len(text) - 7 - len(alone))]
        lengths.append(len(alone))
    assert lengths[:2] == [7, 3] and 3 < lengths[2] < 8 and found.shape[1] == 7 + max(lengths)


@pytest.fixture(scope="module")
def t5():
    torch.manual_seed(0)
    model = randomised(
        tiny_hf("t5", "AutoModelForSeq2SeqLM", num_decoder_layers=2, eos_token_id=None)
    )
    model.generation_config.update(repetition_penalty=3.0, max_length=7)
    return model


def test_an_encoder_decoder_takes_them_all(t5, letters):
    settings = {"sequence_bias": {(9,): -2}, "encoder_no_repeat_ngram_size": 1, "min_length": 3}
    settings |= {"tokenizer": letters, "eos_token_id": 63, **DETAILS}
    word = letters.decode(ours(t5, **settings).sequences[0, 3])
    found, expected = Streamer(), Streamer()
    output = ours(
        t5, streamer=found, stop_strings=word, frequency_penalty=1, logprobs=True, **settings
    )
    settings |= {"sequence_bias": {(9,): -2.0}}
    settings |= {"stop_strings": word, "logits_processor": [openai(0, 1, 1)]}
    assert_alike(output, t5.generate(**PROMPTS, streamer=expected, **settings))
    assert found == expected and output.sequences[0, 4] == 0
    logprobs = t5.compute_transition_scores(output.sequences, output.logits, None, True)
    torch.testing.assert_close(output.logprobs[1], logprobs[1])
    steps = fxlathe.stream(t5, PROMPTS, top_logprobs=2, kv_dtype="f32")
    top = ours(t5, top_logprobs=2).top_tokens
    assert torch.equal(torch.stack([step.top_tokens for step in steps], 1), top)


def test_an_encoder_decoders_prompts_get_the_tokens_that_they_get_alone(t5):
    rows = [{"top_p": 0.9, "seed": 1, "repetition_penalty": 1}, {"temperature": 3, "seed": 2}]
    rows[0] |= {"max_new_tokens": 3, "forced_eos_token_id": 5, "presence_penalty": 2}
    found = ours(t5, per_prompt=rows, num_return_sequences=2)
    for at, row in enumerate(rows):
        alone = ours(
            t5, {n: x[at, None] for n, x in PROMPTS.items()}, num_return_sequences=2, **row
        )
        assert alone.shape == (2, (4, 7)[at])
        assert torch.equal(found[2 * at : 2 * at + 2, : alone.shape[1]], alone)


def test_a_generate_that_brings_its_own_end_token(t5, letters, monkeypatch):
    usual, end = type(t5).generate, int(t5.generate(IDS[1:])[0, 3])
    monkeypatch.setattr(type(t5), "generate", lambda x, **rest: usual(x, eos_token_id=end, **rest))
    expected = t5.generate(input_ids=IDS[1:])
    assert torch.equal(ours(t5, IDS[1:], max_new_tokens=[6]), expected) and expected.shape[1] <= 4
    text = fxlathe.stream_text(t5, letters, IDS[1:], kv_dtype="f32")
    assert "".join(text) == letters.decode(expected[0, 1:])


def test_a_generate_gets_one_end_token_as_it_was_given(t5, monkeypatch):
    monkeypatch.setattr(type(t5), "generate", lambda _, eos_token_id, **rest: eos_token_id)
    assert ours(t5, eos_token_id=5) == 5 and ours(t5, eos_token_id=[5, 6]) == [5, 6]


def test_no_two_prompts_or_loops_of_a_call_draw_alike(t5, monkeypatch):
    steps = fxlathe.stream(t5, IDS[[1, 1]], temperature=[9, 9], kv_dtype="f32")
    assert not torch.equal(*torch.stack(list(steps), 1))
    usual = type(t5).generate
    monkeypatch.setattr(type(t5), "generate", lambda x, **rest: [usual(x, **rest) for _ in "ab"])
    first, again = (torch.stack(ours(t5, temperature=9, seed=0)) for _ in "ab")
    assert torch.equal(first, again) and not torch.equal(*first)


THEIR_GUESSES = {"prompt_lookup_num_tokens": 3, "output_hidden_states": True}


def test_penalties_count_all_new_tokens_when_guesses_are_taken_back(llama):
    warnings.filterwarnings("ignore", ".*plain loop")
    ids, settings = IDS[1:].repeat(1, 2), {"max_new_tokens": 12, "sequence_bias": {(6,): 9.0}}
    found = ours(llama, ids, frequency_penalty=3, **THEIR_GUESSES, **settings)
    assert torch.equal(found, llama.generate(ids, logits_processor=[openai(0, 3, 14)], **settings))


def test_what_needs_transformers_loop_gets_it(llama):
    warnings.filterwarnings("ignore", ".*plain loop")
    inputs, guess = {"input_ids": IDS[1:].repeat(1, 2)}, THEIR_GUESSES
    for settings in ({"guidance_scale": 2.0}, {"output_hidden_states": True}, guess):
        settings = {"max_new_tokens": 6, "sequence_bias": {(5,): 9.0}, **settings, **DETAILS}
        found, expected = ours(llama, inputs, **settings), llama.generate(**inputs, **settings)
        assert_alike(found, expected)
        torch.testing.assert_close(found.hidden_states, expected.hidden_states)
    with pytest.raises(ValueError, match="neither a seed"):
        ours(llama, inputs, temperature=2, seed=0, max_new_tokens=2, **guess)


def test_beams_take_penalties_and_give_log_probabilities(llama):
    settings = {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 5, **ENDS}
    found = ours(llama, frequency_penalty=-1, logprobs=True, **settings)
    stock = llama.generate(**PROMPTS, logits_processor=[openai(0, -1, 7)], **settings, **DETAILS)
    expected = llama.compute_transition_scores(
        stock.sequences, stock.logits, stock.beam_indices, True
    )
    assert torch.equal(found.sequences, stock.sequences) and found.logits is None
    torch.testing.assert_close(found.logprobs, expected, atol=1e-3, rtol=0)
    one, same, other = (ours(llama, temperature=3, seed=seed, **settings) for seed in (1, 1, 2))
    assert torch.equal(one, same) and not torch.equal(one, other)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"stop_strings": "a"}, "tokenizer=tokenizer"),
        ({"stop_strings": [["a"], ["b"]]}, "stop_strings must"),
        ({"bad_words_ids": [3]}, "bad_words_ids must"),
        ({"sequence_bias": {3: 1.0}}, "sequence_bias must"),
        ({"stopping_criteria": lambda *_: [True] * 3}, "one for each row"),
        ({"streamer": print}, "streamer must"),
        ({"generation_config": {}}, "must be a GenerationConfig"),
        ({"output_scores": True}, "return_dict_in_generate"),
        ({"logprobs": 5}, "logprobs must"),
        ({"num_return_sequences": 2}, "do_sample"),
        ({"temperature": [1, 2, 3]}, "settings for 3 prompts, but 2"),
        ({"temperature": [1, 2], "seed": [1]}, "temperature has 2 and seed has 1"),
        ({"per_prompt": [{}, {"pad_token_id": 1}]}, "cannot hold 'pad_token_id'"),
        ({"num_beams": 2, "top_k": [1, 2]}, "one call for each"),
        ({"num_beams": "2"}, "num_beams must"),
        ({"per_prompt": [{}, {"top_k": "1"}]}, "top_k must"),
    ],
)
def test_a_bad_argument_is_named(llama, settings, words):
    with pytest.raises((TypeError, ValueError), match=words):
        ours(llama, **settings)
