"""Completions and chats through the `openai` client, which checks each shape against its types."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import jsonschema_rs
import pydantic
import pytest
import torch

import fxlathe
from fxlathe.serving.readers import StopFilter

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

USER = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def model(folder):
    return fxlathe.load(folder)


def complete(server, prompt, **rest):
    """Not through the client's types, which lack the null that OpenAI gives for a first token."""
    reply = server.http.post("/v1/completions", json={"prompt": prompt, **rest})
    assert reply.status_code == 200, reply.text
    return reply.json()


@pytest.mark.parametrize(
    ("given", "settings"),
    [
        ({"temperature": 0}, {}),
        ({}, {"temperature": 1.0}),
        ({"temperature": 2, "top_p": 0.7}, None),
        ({"temperature": 2, "top_k": 5, "min_p": 0.1}, None),
        ({"temperature": 0, "presence_penalty": 2, "frequency_penalty": 1}, None),
        ({"temperature": 0, "repetition_penalty": 5}, None),
        ({"temperature": 0, "logit_bias": {"70": 9}}, {"sequence_bias": {(70,): 9.0}}),
    ],
)
def test_an_answer_is_that_of_generate(server, model, given, settings):
    tokenizer, settings = server.served.model.tokenizer, given if settings is None else settings
    prompt = torch.tensor([tokenizer.encode("A lathe is")])
    draw = {"top_k": 0} | settings if settings.get("temperature") else settings
    ids = fxlathe.generate(model, prompt, 24, seed=3, eos_token_id=[], **draw)[0, prompt.numel() :]
    extra = given | {"ignore_eos": True}
    answer = server.client.completions.create(
        model="m", prompt="A lathe is", max_tokens=24, seed=3, logprobs=0, extra_body=extra
    )
    spelt = [tokenizer.decode([id]) for id in ids.tolist()]
    heard = answer.choices[0].logprobs.tokens
    assert ["\ufffd" if x.startswith("bytes:") else x for x in heard] == spelt
    assert answer.choices[0].text == tokenizer.decode(ids, skip_special_tokens=True).rstrip(
        "\ufffd"
    )
    assert (answer.choices[0].finish_reason, answer.usage.total_tokens) == ("length", 34)


def test_logprobs_are_the_eager_models(server, model):
    ids = server.served.model.tokenizer.encode("Grüße, all")
    [choice] = complete(server, ids, echo=True, logprobs=2, max_tokens=0)["choices"]
    with torch.no_grad():
        table = model(torch.tensor([ids])).logits[0, :-1].log_softmax(1)
    found = choice["logprobs"]
    assert choice["text"] == "Grüße, all" and found["tokens"][2:4] == ["bytes:\\xc3", "bytes:\\xbc"]
    assert found["text_offset"] == [0, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9]
    expected = [None, *table[range(len(table)), ids[1:]].tolist()]
    assert found["token_logprobs"] == pytest.approx(expected, abs=0.02)
    best = [max(each.values()) for each in found["top_logprobs"][1:]]
    assert best == pytest.approx(table.amax(1).tolist(), abs=0.02)


def test_a_stream_adds_up_to_the_whole_answers(server):
    options = {"n": 3, "seed": 5, "max_tokens": 40, "logprobs": True, "top_logprobs": 2}
    whole = server.chat(**options)
    with server.client.chat.completions.stream(
        model="m", messages=USER, stream_options={"include_usage": True}, **options
    ) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    for ours, theirs in zip(streamed.choices, whole.choices, strict=True):
        assert (ours.message.content, ours.message.role) == (theirs.message.content, "assistant")
        assert (ours.logprobs, ours.finish_reason) == (theirs.logprobs, theirs.finish_reason)
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    assert streamed.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1
    texts = [each.message.content for each in whole.choices]
    assert len(set(texts)) == 3
    assert server.chat(seed=5, max_tokens=40).choices[0].message.content == texts[0]
    assert server.chat(max_tokens=40).choices[0].message.content not in texts


def test_chat_logprobs_spell_the_answer(server, say):
    say("né")
    [choice] = server.chat(logprobs=True, top_logprobs=3).choices
    assert bytes(x for each in choice.logprobs.content for x in each.bytes).decode() == "né"
    assert [len(each.top_logprobs) for each in choice.logprobs.content] == [3, 3, 3]


def test_several_prompts_each_get_their_own_choices(server):
    options = {"n": 2, "seed": 1, "max_tokens": 9, "echo": True}
    together = complete(server, ["ab", "cde"], **options)
    apart = [x["text"] for p in ("ab", "cde") for x in complete(server, p, **options)["choices"]]
    assert [(x["index"], x["text"]) for x in together["choices"]] == list(enumerate(apart))
    assert together["usage"]["prompt_tokens"] == 5 and apart[2].startswith("cde")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "text", "reason", "count"),
    [
        ({}, "one, two… three", "stop", 18),
        ({"stop": ["… th", "never"]}, "one, two", "stop", 14),
        ({"stop": "three!"}, "one, two… three", "stop", 18),
        ({"stop": ", x", "max_tokens": 5}, "one, ", "length", 5),
        ({"max_completion_tokens": 9}, "one, two", "length", 9),
    ],
)
def test_an_answer_ends(server, say, stream, options, text, reason, count):
    say("one, two… three")
    if stream:
        *chunks, last = server.chat(stream=True, stream_options={"include_usage": True}, **options)
        found = "".join(each.choices[0].delta.content or "" for each in chunks)
        choice = chunks[-1].choices[0]
    else:
        [choice] = (last := server.chat(**options)).choices
        found = choice.message.content
    assert (found, choice.finish_reason, last.usage.completion_tokens) == (text, reason, count)


def test_a_stop_string_is_found_however_the_text_is_cut():
    chance = random.Random(0)
    for _ in range(500):
        text, *stops = ("".join(chance.choices("abc", k=k)) for k in (14, 3, 4, 5))
        ends = (n for n in range(15) if any(text[:n].endswith(stop) for stop in stops))
        end = next(ends, None)
        wanted = end and min((text[:end].removesuffix(stop) for stop in stops), key=len)
        filter, found, cuts = StopFilter(stops), "", sorted(chance.choices(range(15), k=4))
        for start, stop in zip([0, *cuts], [*cuts, 14], strict=True):
            found += "" if filter.has_stopped else filter.add(text[start:stop])
        assert found + filter.held == (text if end is None else wanted)


def test_min_tokens_and_the_context_bound_an_answer(server, say):
    say("a")
    assert server.chat(extra_body={"min_tokens": 6}).usage.completion_tokens == 7
    full = complete(server, [70] * 2040, max_tokens=5000, ignore_eos=True)
    assert (full["usage"]["total_tokens"], full["choices"][0]["finish_reason"]) == (2048, "length")


SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "size": {"type": "integer", "minimum": 3, "maximum": 90},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 3},
    },
    "required": ["name", "size"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["ü", None, 1.5]}},
}


def test_random_answers_keep_to_their_schema(server):
    format = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    choices = server.chat(response_format=format, n=32, seed=0, temperature=2).choices
    for choice in choices:
        jsonschema_rs.validate(SCHEMA, json.loads(choice.message.content))
    assert len({choice.message.content for choice in choices}) > 16
    [choice] = complete(server, "a", response_format=format, max_tokens=200)["choices"]
    jsonschema_rs.validate(SCHEMA, json.loads(choice["text"]))


def test_an_answer_that_slips_through_its_grammar_is_an_error(server, say):
    schema = {"patternProperties": {"a": {}}, "additionalProperties": False, "minProperties": 2}
    format = {"type": "json_schema", "json_schema": {"schema": schema}}
    say('{"a": 1, "a": 2}')
    error = server.refusal("chat/completions", messages=USER, response_format=format)
    assert "broke its schema" in error.message


def test_the_client_parses_into_a_model_of_its_own(server, say):
    class Tool(pydantic.BaseModel):
        name: str
        sharp: bool

    say('{"name": "gouge", "sharp": true} and more')
    answer = server.client.chat.completions.parse(model="m", messages=USER, response_format=Tool)
    assert answer.choices[0].message.parsed == Tool(name="gouge", sharp=True)
    say('{"any": [1]}')
    answer = server.chat(response_format={"type": "json_object"})
    assert answer.choices[0].message.content == '{"any": [1]}'


def test_mixed_requests_at_once_get_what_they_get_alone(server):
    """A third of them are dropped midway."""

    def ask(at, drops):
        messages = [
            {"role": "system", "content": "Be brief. " * (at % 3 * 9)},
            *USER * (1 + at % 4),
        ]
        options = {"seed": at, "max_tokens": 60, "logprobs": True}
        if at % 5 == 0:
            options["response_format"] = {"type": "json_object"}
        with server.chat(messages, stream=True, **options) as stream:
            chunks = [next(stream), next(stream)] if drops and at % 3 == 0 else list(stream)
        return [chunk.choices for chunk in chunks]

    with ThreadPoolExecutor(24) as pool:
        together = list(pool.map(ask, range(48), [True] * 48))
    for at, answer in enumerate(together):
        assert answer == ask(at, False)[: 2 if at % 3 == 0 else None]
    server.until("running", 0)
    assert server.metric("state_bytes") == 0 < server.metric("cached_bytes")
