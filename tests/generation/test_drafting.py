"""What is drafted, and how much. Steps here cost what a table says, so no test reads a clock."""

import copy
import json
import math
import re
import types

import numpy as np
import pytest
import torch

import fxlathe
from fxlathe._cli import main
from fxlathe.generation import request as requests
from fxlathe.generation.planning import engine_of
from fxlathe.generation.runner import Runner
from fxlathe.generation.sampling import Sampler
from fxlathe.generation.settings import Settings
from fxlathe.generation.speculation import assistant as assistants
from fxlathe.generation.speculation import drafting
from fxlathe.generation.speculation.assistant import Assistant, draft_model
from fxlathe.generation.speculation.costs import Costs, Timing
from fxlathe.generation.speculation.drafting import Drafting, Sources, Tally
from fxlathe.generation.speculation.lookup import Lookup
from fxlathe.generation.speculation.opinions import Opinions
from fxlathe.generation.speculation.spelling import respelt
from support.causal import causal
from support.checkpoints import word_tokenizer

pytestmark = pytest.mark.filterwarnings("error:fxlathe", "error:the draft", "ignore:.*coarse")

IDS = torch.tensor([[0, 0, 9, 4, 17, 30, 8], [5, 6, 7, 21, 3, 11, 40]])


def words(count, vocabulary=5000, seed=0):
    return np.random.default_rng(seed).integers(vocabulary, size=count).tolist()


def cheap(drafted):
    return 1 + 0.05 * drafted


class Scripted:
    """A draft model that takes `cost` steps, and is sure of the right token where `knows` says."""

    was_read, samples = 1, False

    def __init__(self, text, cost, knows):
        self.text, self.cost, self.knows, self.spent = text, cost, knows, 0.0

    def guess(self, ids, mask, settled):
        at, self.spent = ids.shape[1], self.spent + self.cost
        return ([self.text[at]], [0.9]) if self.knows(at) else ([0], [0.1])


def speed_up(text, start, cost=cheap, assistant=None, limits=(math.inf, math.inf), costs=None):
    """Over plain decoding, on `text` past `start`. Also the length of each draft."""
    drafter = Drafting(costs or Costs(), Sources(*limits, assistant), (), Tally())
    ids, at, lengths = np.array([text]), start, []
    while at < len(text) - 1:
        draft = drafter.draft(ids[:, :at], np.ones((1, at)), min(15, len(text) - at - 1))
        draft = [] if draft is None else draft[0]
        right = int(np.cumprod(draft == ids[0, at : at + len(draft)]).sum())
        drafter.note(len(draft), right, cost(len(draft)))
        at, lengths = at + right + 1, [*lengths, len(draft)]
    return (at - start) / (sum(map(cost, lengths)) + getattr(assistant, "spent", 0)), lengths


def test_a_copy_is_taken_up_again_right_after_an_edit():
    """Its next token also comes later in the text, where the latest match would lead."""
    source = words(60)
    lookup = Lookup([*source, source[33], 1, source[33], 2])
    lookup.read([*source[:30], 7001, 7002, source[33]])
    assert lookup.lead.token == source[34]


def test_a_word_is_followed_when_it_is_quoted_without_its_space():
    pieces = ["\n", " in", " Ber", "gen", " harbour", '"', "B", "erg", "en", "in", "harbour"]

    class Tokenizer:
        def encode(self, text, **_):
            return [pieces.index(x) for x in re.findall("\n|B|erg|en|in|harbour", text)]

        def decode(self, ids, **_):
            return "".join(pieces[each] for each in ids)

    prompt = [0, 1, 2, 3, 4, 5]
    lookup = Lookup(prompt, respelt(Tokenizer(), prompt))
    for token, following in ((6, 7), (7, 8), (8, 4)):
        lookup.read([token])
        assert lookup.lead.token == following


def test_confidence_follows_a_matchs_length_and_record():
    source, chances = words(40), []
    lookup = Lookup(source)
    for token in source[:8]:
        lookup.read([token])
        chances.append(lookup.lead.chance)
    assert chances == sorted(chances) and chances[-1] > 0.8
    lookup.read(words(300, 40, seed=1))  # Many matches, and all by chance.
    lookup.read(source[20:21])
    assert lookup.lead.token == source[21] and lookup.lead.chance < chances[0]


def test_a_drafts_length_follows_its_chances_and_its_cost():
    source = words(300)
    gain, lengths = speed_up(source * 2, 300)
    assert gain > 6 and max(lengths) == 15
    assert max(speed_up(source * 2, 300, limits=(3, 0))[1]) == 3
    lengths = speed_up(source * 4, 300, lambda n: cheap(n) if n < 8 else 1 + n)[1]
    assert set(lengths[-20:-1]) == {7}
    assert speed_up(words(900, 100), 300)[0] > 0.98
    assert speed_up(words(900, 4), 300, lambda n: 1 + 2 * n)[0] > 0.96


def test_quick_steps_look_at_a_text_less_often_until_it_repeats(monkeypatch):
    looks, read, source = [], Lookup.read, words(400)
    monkeypatch.setattr(Lookup, "read", lambda *given: looks.append(1) or read(*given))
    lengths = speed_up(source + source[:100], 100, lambda n: 0.003 * cheap(n))[1]
    assert len(looks) < 80 and len(lengths) < 325


def test_costs_outlast_pauses_and_a_change_of_load_and_are_tried_again():
    random, costs, before = np.random.default_rng(0), Costs(), None
    for at, drafted in enumerate(random.choice([0, 3, 7], 400).tolist()):
        noise = random.lognormal(0, 0.05) * (10 if random.random() < 0.05 else 1)
        step = Timing(drafted, (1 + 0.3 * drafted) * noise * (3 if at > 380 else 1))
        costs.note(before, before := step)
    assert costs.checking[3:8] == pytest.approx([1 + 0.3 * n for n in range(3, 8)], rel=0.1)
    for _ in range(1100):
        costs.note(before, before := Timing(0, 1.0))
    assert costs.checking == Costs().checking


def test_a_draft_model_is_asked_only_as_far_as_it_pays(monkeypatch):
    def with_model(text, cost, knows, costs=None):
        model = Scripted(text, cost, knows)
        clock = types.SimpleNamespace(perf_counter=lambda: model.spent)
        monkeypatch.setattr(drafting, "time", clock)
        return *speed_up(text, 100, assistant=model, costs=costs), model.spent / cost

    gain, _, asked = with_model(words(700), 0.1, lambda at: at % 4)
    assert gain > 2.3 and asked < 640, "it goes on past a token that it is unsure of"
    assert with_model(words(700), 0.1, lambda _: False)[0] > 0.97
    assert with_model(words(700), 1.5, lambda _: True)[0] > 0.97
    assert with_model(words(1300), 0.1, lambda at: at > 300)[0] > 1.7, "it gets no second chance"
    with_model(words(120), 0.9, lambda _: False, costs := Costs())  # As on a busy machine.
    gains = [with_model(words(400), 0.1, lambda _: True, costs)[0] for _ in range(4)]
    assert gains[0] < 1.1 and gains[-1] > 3
    gain, _, asked = with_model(words(100) * 7, 0.1, lambda _: True)
    assert gain > 7 and asked < 40, "it is asked for what the text tells"


@pytest.fixture(scope="module")
def llama():
    return fxlathe.compress(causal(), weights="bf16")


@pytest.fixture
def tally(monkeypatch):
    """Of all calls, whose drafts cost little whatever the clock says, and come from a twin."""
    costs = Costs()
    costs.assistant, costs.checking = 0.03, [1 + 0.02 * drafted for drafted in range(16)]
    monkeypatch.setattr(assistants, "_SHARPER", 1)
    monkeypatch.setattr(Costs, "note", lambda *_: None)
    monkeypatch.setattr(Costs, "note_assistant", lambda *_: None)
    monkeypatch.setattr(requests, "costs_of", lambda *_: costs)
    monkeypatch.setattr(requests, "Tally", lambda shared=Tally(): shared)  # noqa: B008
    return requests.Tally()


@pytest.mark.parametrize("settings", [{}, {"temperature": 2.0, "repetition_penalty": 1.2}])
def test_a_twin_drafts_the_very_tokens_that_are_drawn(llama, tally, settings):
    settings = {"max_new_tokens": 40, "seed": 3, "prompt_lookup_num_tokens": 0, **settings}
    twin = copy.deepcopy(llama)
    plain = fxlathe.generate(llama, IDS, assistant_model=twin, speculate=False, **settings)
    assert not tally.drafted
    assert torch.equal(fxlathe.generate(llama, IDS, assistant_model=twin, **settings), plain)
    assert tally.accepted >= max(20, 0.8 * tally.drafted)


def test_a_draft_model_skips_the_draws_of_positions_that_it_is_not_asked_for(llama, tally):
    settings, prompt = Settings(do_sample=True, temperature=9.0, seed=1), IDS[1:]
    text = fxlathe.generate(llama, prompt, 9, temperature=9, seed=1).numpy()
    made = settings, prompt, torch.ones_like(prompt)
    model = draft_model(engine_of(llama), None)
    assistant = Assistant(model, Sampler(*made), *made)
    for at in (9, 10, 14, 15):
        assert assistant.guess(text[:, :at], np.ones((1, at), int), 7)[0] == [text[0, at]]


@pytest.mark.parametrize("width", [63, 65])
def test_a_draft_models_logits_take_the_models_width(llama, width):
    others = [[token] for token in range(width) if token != 62]
    made = Settings(bad_words_ids=others), IDS[1:], IDS[1:] > 0
    assistant = Assistant(draft_model(engine_of(llama), None), Sampler(*made), *made)
    assistant.vocabulary = width
    assert assistant.guess(IDS[1:].numpy(), np.ones((1, 7), int), 7) == ([62], [1.0])


def test_an_unsure_model_still_beats_no_guess_at_all():
    opinions = Opinions(samples=True)
    assert opinions.best(opinions.of(5, 0.001, Lookup([1, 2]).lead)).token == 5


def test_a_recurrent_draft_model_takes_back_wrong_guesses():
    model = causal("lfm2", num_hidden_layers=2, layer_types=["conv", "full_attention"])
    text, made = fxlathe.generate(model, IDS[1:], 12).numpy(), (Settings(), IDS[1:], IDS[1:] > 0)
    assistant = Assistant(draft_model(engine_of(model), None), Sampler(*made), *made)
    for at in range(7, 18, 2):
        ones = np.ones((1, at + 2), int)
        assert assistant.guess(text[:, :at], ones[:, :at], at)[0] == [text[0, at]]
        assert at == 7 or assistant.was_read == 2
        assistant.guess(np.append(text[:, :at], 63 - text[:, at : at + 2], 1), ones, at)


def test_a_draft_model_reads_a_conversation_once(llama, tally, monkeypatch):
    twin, cache, starts = copy.deepcopy(llama), fxlathe.KVCache(), []
    first = fxlathe.generate(llama, IDS[1:], 8, cache=cache, assistant_model=twin)

    def step(runner, feeds, step=Runner.step):
        starts.append((id(feeds[0].sequence), feeds[0].start))
        return step(runner, feeds)

    monkeypatch.setattr(Runner, "step", step)
    fxlathe.generate(llama, first, 8, cache=cache, assistant_model=twin)
    assert len(dict(starts)) == 2 and min(start for _, start in starts) > 7


def test_a_draft_model_that_does_not_fit_is_named(llama, tally):
    with pytest.raises(ValueError, match="another tokenizer: it has 80 tokens"):
        fxlathe.stream(llama, IDS, assistant_model=causal(vocab_size=80))
    with pytest.raises(TypeError, match="assistant_model must be a causal language model"):
        fxlathe.stream(llama, IDS, assistant_model="small")
    hooked, broken = copy.deepcopy(llama), copy.deepcopy(llama)
    hooked.register_forward_hook(lambda *_: None)
    broken.model.norm.weight.data.fill_(torch.nan)
    plain = fxlathe.generate(llama, IDS[1:], 8, speculate=False)
    for model, why in ((hooked, "hook"), (broken, "not finite")):
        with pytest.warns(UserWarning, match=f"draft model is not used, because .*{why}"):
            assert torch.equal(fxlathe.generate(llama, IDS[1:], 8, assistant_model=model), plain)


def test_the_command_drafts_and_counts(llama, tally, tmp_path, capsys):
    same, other = str(tmp_path / "same"), str(tmp_path / "other")
    fxlathe.save(llama, same, tokenizer=word_tokenizer())
    fxlathe.save(llama, other, tokenizer=word_tokenizer("dcba"))
    command = ["generate", same, "--raw", "--prompt", "a b c", "--max-new-tokens", "24"]
    assert main([*command, "--no-speculation", "--json"]) == 0
    plain = json.loads(capsys.readouterr().out)
    assert plain["drafted_tokens"] == 0
    assert main([*command, "--draft", same]) == 0
    printed = capsys.readouterr()
    assert printed.out == plain["text"] + "\n" and tally.accepted > 12
    assert f"{tally.accepted} of {tally.drafted} drafted tokens right]" in printed.err
    assert main([*command, "--draft", other]) == 1
    assert "another tokenizer" in capsys.readouterr().err
