"""Tools and reasoning, on a model with a response template of its own and on one without."""

import json

import jsonschema_rs
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from support.serving import Script, opened, running, save_byte_model

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Bonn"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}},
    {"type": "function", "function": {"name": "time"}},
]
NAMED = {"type": "function", "function": {"name": "weather"}}
USER = [{"role": "user", "content": "Hi"}]


def own(name, arguments="{}"):
    return f"<call>{name}{arguments}</call>"


def plain(name, arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    save_byte_model(folder := tmp_path_factory.mktemp("native") / "model", native=True)
    with running(opened(folder)) as server:
        yield server


@pytest.fixture
def think(thinker, monkeypatch):
    return Script(thinker.served.model, monkeypatch)


@pytest.fixture(params=["own form", "plain"])
def either(request):
    """A server, its script, and how its model writes a call."""
    names = ("thinker", "think") if request.param == "own form" else ("server", "say")
    return *map(request.getfixturevalue, names), own if request.param == "own form" else plain


def answer(server, **options):
    """Its reasoning, text, calls and end, as the client puts them together from a stream."""
    state = ChatCompletionStreamState()
    for chunk in server.chat(stream=True, **options):
        state.handle_chunk(chunk)
    [choice] = state.current_completion_snapshot.choices
    message = choice.message
    calls = [(x.function.name, json.loads(x.function.arguments)) for x in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning_content", "")
    return reasoning, message.content or "", calls, choice.finish_reason


def test_the_model_may_answer_or_call(either):
    server, say, call = either
    say("It is late.", "\n".join(["Wait.", call("weather", '{"city": "Oslo"}'), call("time")]))
    assert answer(server, tools=TOOLS) == ("", "It is late.", [], "stop")
    calls = [("weather", {"city": "Oslo"}), ("time", {})]
    assert answer(server, tools=TOOLS) == ("", "Wait.", calls, "tool_calls")
    assert '"enum": ["Oslo", "Bonn"]' in say.prompt
    say(call("time") * 2, call("time"))
    assert answer(server, tools=TOOLS, parallel_tool_calls=False)[2] == [("time", {})]
    assert answer(server, tools=TOOLS, tool_choice="none") == ("", call("time"), [], "stop")
    assert "weather" not in say.prompt


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("weather", '{"city": "Rome"}'), ("weather", '{"city": '), ("other", "{}"), ("time", "[NaN]")],
)
def test_a_bad_call_is_written_again_under_a_grammar(either, name, arguments):
    server, say, call = either
    say(f"So: {call('time')}{call(name, arguments)}", plain("weather", '{"city": "Bonn"}'))
    calls = [("time", {}), ("weather", {"city": "Bonn"})]
    assert answer(server, tools=TOOLS) == ("", "So:", calls, "tool_calls")
    assert say.prompt.endswith(f"assistant:So: {call('time')}")


def test_a_call_that_is_cut_short_is_left_out(either):
    server, say, call = either
    say(f"So: {call('time', '{       }')}")
    assert answer(server, tools=TOOLS, max_tokens=17) == ("", "So:", [], "length")


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"weather", "time"}),
        (NAMED, {"weather"}),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}},
            {"weather"},
        ),
    ],
)
def test_a_random_model_has_to_call(server, choice, names):
    options = {"n": 12, "seed": 0, "temperature": 2, "parallel_tool_calls": False}
    choices = server.chat(tools=TOOLS, tool_choice=choice, **options).choices
    assert {(x.finish_reason, x.message.content) for x in choices} == {("tool_calls", None)}
    calls = [call.function for each in choices for call in each.message.tool_calls]
    assert len(calls) == 12 and {call.name for call in calls} == names
    for call in calls:
        schema = CITY if call.name == "weather" else {"maxProperties": 0}
        jsonschema_rs.validate(schema, json.loads(call.arguments))


def test_with_a_schema_the_model_may_still_call(either):
    server, say, _ = either
    options = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    quoted = json.dumps({"a": plain("time"), "b": "<tool_call>{"})
    say(plain("time"), quoted)
    assert answer(server, **options) == ("", "", [("time", {})], "tool_calls")
    assert answer(server, **options) == ("", quoted, [], "stop")


def test_an_argument_may_quote_the_marks_of_a_call(server, say):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    say(plain("f", json.dumps(arguments := {"a": "{{}}</tool_call>"})))
    assert answer(server, tools=tools, tool_choice="required")[2] == [("f", arguments)]


def test_a_required_call_that_is_no_json_is_not_passed_on(server, say):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    say(plain("f", '{"a": 1e999}'), plain("f", '{"a": 1}'), *[plain("f", '{"a": 1e999}')] * 2)
    assert answer(server, tools=tools, tool_choice="required")[2] == [("f", {"a": 1})]
    error = server.refusal("chat/completions", messages=USER, tools=tools, tool_choice="required")
    assert "twice" in error.message


def test_an_argument_is_cast_by_the_type_that_its_schema_refers_to(thinker, think):
    schema = {"properties": {"a": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    think(own("f", '{"a": "7"}'))
    assert answer(thinker, tools=tools)[2] == [("f", {"a": 7})]


def test_without_a_response_template_a_mark_may_be_a_token_or_spelt(tmp_path, monkeypatch):
    save_byte_model(tmp_path / "model", special=["<tool_call>", "</tool_call>"])
    with running(opened(tmp_path / "model")) as server:
        model = server.served.model
        spelt = [id for letter in plain("time") for id in model.tokenizer.encode(letter)]
        Script(model, monkeypatch)(spelt, plain("time"), plain("time"))
        for choice in ("auto", "auto", "required"):
            assert answer(server, tools=TOOLS, tool_choice=choice)[2] == [("time", {})]


def test_calls_and_their_results_go_back_into_the_prompt(either):
    server, say, call = either
    say(call("time") + call("time"), "Noon.")
    message = server.chat(tools=TOOLS).choices[0].message
    results = [
        {"role": "tool", "tool_call_id": x.id, "content": "12:00"} for x in message.tool_calls
    ]
    assert (
        server.chat([*USER, message, *results], tools=TOOLS).choices[0].message.content == "Noon."
    )
    assert say.prompt.count(call("time")) == say.prompt.count("12:00") == 2


def test_reasoning_comes_apart_from_the_answer(thinker, think):
    think(*["<think>\nHm. Stop?\n</think>\n\nYes. Stop here."] * 2)
    assert answer(thinker, stop="Stop") == ("Hm. Stop?", "Yes. ", [], "stop")
    whole = thinker.chat(logprobs=True)
    assert whole.usage.completion_tokens_details.reasoning_tokens == 13
    assert "".join(x.token for x in whole.choices[0].logprobs.content) == "\n\nYes. Stop here."
    think("Hm.</think>\n  Yes.", "Yes.")
    eager = {"chat_template_kwargs": {"eager": True}}
    assert answer(thinker, extra_body=eager) == ("Hm.", "  Yes.", [], "stop")
    assert answer(thinker, reasoning_effort="none") == ("", "Yes.", [], "stop")
    assert think.prompt.endswith("<think></think>")
    assert thinker.refusal("chat/completions", messages=USER, reasoning_effort="high").param


@pytest.mark.parametrize(("start", "variables"), [("<think>", {}), ("", {"eager": True})])
def test_a_grammar_leaves_room_for_reasoning(thinker, think, start, variables):
    options = {"extra_body": {"chat_template_kwargs": variables}}
    think(f'{start}No {{JSON}}.</think>\n\n{{"a": 1}}', f"{start}Hm.</think>{plain('time')}")
    found = answer(thinker, response_format={"type": "json_object"}, **options)
    assert found == ("No {JSON}.", '{"a": 1}', [], "stop")
    found = answer(thinker, tools=TOOLS, tool_choice="required", **options)
    assert found == ("Hm.", "", [("time", {})], "tool_calls")


def test_marks_that_the_model_only_spells_stay_text(thinker, think):
    text = f"<think>a</think>{own('time')}"
    think([id for letter in text for id in thinker.served.model.tokenizer.encode(letter)])
    assert answer(thinker, tools=TOOLS) == ("", text, [], "stop")


FLAT = [{"type": "function", **tool["function"]} for tool in TOOLS]


def test_a_response_has_items_that_can_be_sent_back(thinker, think):
    think(*[f"<think>Hm.</think>Wait. {own('time')}"] * 2, "Noon.")
    options = {"model": "m", "instructions": "Be brief.", "tools": FLAT}
    whole = thinker.client.responses.create(input="Hi", **options)
    assert "<|start|>system\nBe brief.<|end|><|start|>user\nHi" in think.prompt
    events = list(thinker.client.responses.create(input="Hi", stream=True, **options))
    assert [each.sequence_number for each in events] == list(range(len(events)))
    for response in (whole, events[-1].response):
        reasoning, _, call = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Hm.", "Wait.")
        assert (call.name, call.arguments, response.status) == ("time", "{}", "completed")
        assert response.usage.output_tokens_details.reasoning_tokens == 5
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "12:00"}
    with thinker.client.responses.stream(input=[*USER, *whole.output, result], **options) as stream:
        deltas = [each.delta for each in stream if each.type == "response.output_text.delta"]
        assert "".join(deltas) == stream.get_final_response().output_text == "Noon."
    assert f"assistant\nWait.{own('time')}<|end|><|start|>tool\n12:00" in think.prompt


def test_a_response_obeys_its_format_choice_and_limit(server):
    def respond(**options):
        return server.client.responses.create(model="m", input="Hi", **options)

    format = {"type": "json_schema", "name": "x", "schema": CITY | {"additionalProperties": False}}
    jsonschema_rs.validate(CITY, json.loads(respond(text={"format": format}).output_text))
    [call] = respond(tools=FLAT, tool_choice={"type": "function", "name": "time"}).output
    assert call.name == "time"
    cut = respond(text={"format": format}, max_output_tokens=4, top_logprobs=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (
        [x.token for x in cut.output[0].content[0].logprobs] == list(cut.output_text) == [*'{"ci']
    )
