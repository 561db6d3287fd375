"""Other people's programs, unchanged, against the server."""

import pydantic
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalChatCompletion, LocalCompletionsAPI
from schemathesis.checks import not_a_server_error

import fxlathe

pytestmark = pytest.mark.heavy


class Add(pydantic.BaseModel):
    """Adds two numbers."""

    a: int
    b: int


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(server, say, use_responses_api):
    options = {"base_url": f"{server.url}/v1", "api_key": "none", "model": "m", "max_retries": 0}
    chat = ChatOpenAI(use_responses_api=use_responses_api, stream_usage=True, **options)
    call = '<tool_call>\n{"name": "Add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
    say("Hello.", call, "Three.", '{"a": 3, "b": 4}')
    first, *rest = chat.stream("Hi")
    whole = sum(rest, first)
    assert (whole.text, whole.usage_metadata["output_tokens"]) == ("Hello.", 7)
    messages, agent = [HumanMessage("1 + 2?")], chat.bind_tools([Add])
    [made] = (asked := agent.invoke(messages)).tool_calls
    assert (made["name"], made["args"]) == ("Add", {"a": 1, "b": 2})
    assert (
        agent.invoke([*messages, asked, ToolMessage("3", tool_call_id=made["id"])]).text == "Three."
    )
    assert chat.with_structured_output(Add).invoke("Hi") == Add(a=3, b=4)


def test_lm_eval_scores_as_it_does_the_model_itself(server, folder, say):
    url, tokenizer = f"{server.url}/v1", server.served.model.tokenizer
    api = LocalCompletionsAPI(f"{url}/completions", model="m", tokenizer=str(folder), batch_size=2)
    direct = HFLM(fxlathe.load(folder), tokenizer=tokenizer)
    pairs = [("A lathe", " turns"), ("A lathe", " sings"), ("Wood", " is soft")]
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    ours, theirs = (each.loglikelihood(requests) for each in (api, direct))
    assert [x for x, _ in ours] == pytest.approx([x for x, _ in theirs], abs=0.05)
    assert [x for _, x in ours] == [x for _, x in theirs]
    say("four.\nNext", "five.\nNext")
    until = {"until": ["\n"], "max_gen_toks": 20}
    assert api.generate_until([Instance("generate_until", {}, ("2 + 2", until), 0)]) == ["four."]
    chat = LocalChatCompletion(f"{url}/chat/completions", model="m")
    asked = chat.apply_chat_template([{"role": "user", "content": "2 + 3"}])
    assert chat.generate_until([Instance("generate_until", {}, (asked, until), 0)]) == ["five."]


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
@pytest.mark.parametrize("route", ["chat/completions", "completions", "responses", "embeddings"])
def test_schemathesis_finds_no_server_error(server, monkeypatch, route, mode):
    """Short answers keep it quick."""
    room = server.served.model.room
    monkeypatch.setattr(server.served.model, "room", lambda *given: min(room(*given), 3))
    operation = schemathesis.openapi.from_url(f"{server.url}/openapi.json")[f"/v1/{route}"]["POST"]

    @settings(max_examples=25, suppress_health_check=list(HealthCheck))
    @given(operation.as_strategy(mode))
    def check(case):
        if isinstance(case.body, dict):
            case.body.pop("model", None)  # Any other name would end it early.
        case.call_and_validate(checks=[not_a_server_error])

    check()
