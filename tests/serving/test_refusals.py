"""Bad requests, other origins, too many clients and clients that leave."""

import contextlib
import gc
import json
import logging
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase as TextParams
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from fxlathe.serving import guard
from fxlathe.serving.bodies import Body
from fxlathe.serving.completions import Completion
from fxlathe.serving.messages import Chat
from fxlathe.serving.response_body import ResponseBody
from support.faults import command_error
from support.serving import opened, running

USER = [{"role": "user", "content": "Hi"}]
BODIES = {"chat/completions": {"messages": USER}, "completions": {"prompt": "a"}}
BODIES |= {"responses": {"input": "a"}, "embeddings": {"input": "a"}}
JSON = {"content-type": "application/json"}


def said(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


def tool(name="f", **rest):
    return {"type": "function", "function": {"name": name, **rest}}


def nested(depth):
    return {"not": nested(depth - 1)} if depth else {}


CALLED = {"role": "assistant", "tool_calls": [tool(arguments="{")]}
WRONG = [
    ("chat/completions", {"temperature": -1}, "temperature", "greater than"),
    ("chat/completions", {"temperature": float("nan")}, None, "NaN"),
    ("chat/completions", {"messages": []}, "messages", "at least 1"),
    ("chat/completions", {"messages": [{"content": "a"}]}, "messages[0].role", "required"),
    ("chat/completions", said({"type": "text", "text": "\ud83d"}), None, "surrogate"),
    ("chat/completions", said({"type": "file"}), "messages[0].content[0]", "'file'"),
    ("chat/completions", said({"type": "text", "text": "a" * 2048}), "messages", "has 2066"),
    ("chat/completions", said({"type": "text", "text": "a" * 10**6}), "messages", "characters"),
    ("chat/completions", said({"type": "image_url", "image_url": {"url": "a"}}), ..., "only text"),
    ("chat/completions", {"messages": [CALLED]}, "messages[0]", "not JSON"),
    ("chat/completions", {"logit_bias": {"270": 1}}, "logit_bias", "end at 269"),
    ("chat/completions", {"top_logprobs": 2}, "top_logprobs", "logprobs"),
    ("chat/completions", {"n": 129}, "n", "128"),
    ("chat/completions", {"modalities": ["audio"]}, "modalities[0]", "text"),
    ("chat/completions", {"reasoning_effort": "high"}, "reasoning_effort", "no such setting"),
    ("chat/completions", {"chat_template_kwargs": {"chat_template": "a"}}, ..., "no setting"),
    ("chat/completions", {"chat_template_kwargs": {"messages": "a"}}, ..., "no setting"),
    ("chat/completions", schema({"uniqueItems": True}), "response_format", "uniqueItems"),
    ("chat/completions", schema({"$ref": "other.json"}), "response_format", "does not fetch"),
    ("chat/completions", schema({"not": {}, "x-guidance": {"lenient": True}}), ..., "enforced"),
    ("chat/completions", schema({"enum": ["a" * 300_000]}), "response_format", "bytes"),
    ("chat/completions", schema({"properties": dict.fromkeys(range(257), True)}), ..., "256 prop"),
    ("chat/completions", dict.fromkeys(map(str, range(100_000)), 1), "0", "not supported"),
    ("chat/completions", {"tools": [tool(description="a" * 40_000)]}, "messages", "characters"),
    ("chat/completions", schema(nested(300)), None, "nested"),
    ("chat/completions", schema({}) | {"ignore_eos": True}, "ignore_eos", "schema"),
    ("chat/completions", {"response_format": {"type": "json_schema"}}, ..., "go together"),
    ("chat/completions", {"tool_choice": "required"}, "tool_choice", "no tools"),
    ("chat/completions", {"tools": [tool()], "tool_choice": tool("g")}, "tool_choice", "names g"),
    ("chat/completions", {"tools": [tool(), tool()]}, "tools", "one name"),
    ("chat/completions", {"tools": [tool('a"b')]}, "tools[0].function.name", "pattern"),
    ("chat/completions", {"tools": [tool(strict=True, parameters={"if": {}})]}, "tools[0]", "if"),
    ("completions", {"prompt": ""}, "prompt", "empty"),
    ("completions", {"prompt": [[1], [270]]}, "prompt", "270"),
    ("completions", {"prompt": [1] * 2048}, "prompt", "context length"),
    ("completions", {"prompt": ["a"] * 65, "n": 2}, "n", "128"),
    ("completions", {"prompt": [1] * 2000, "n": 99, "echo": True, "logprobs": 2}, "echo", "list"),
    ("completions", {"best_of": 2}, "best_of", "not supported"),
    ("completions", {"suffix": "a"}, "suffix", "''"),
    ("responses", {"input": [{"type": "item_reference"}]}, "input[0]", "item_reference"),
    ("responses", {"tools": [{"type": "web_search"}]}, ..., "tools[0]"),
    ("responses", {"background": True}, "background", "False"),
    ("embeddings", {}, "model", "SentenceTransformer"),
]


@pytest.mark.parametrize(("route", "fields", "param", "words"), WRONG, ids=range(len(WRONG)))
def test_a_bad_request_is_told_what_is_wrong(server, route, fields, param, words):
    error = server.refusal(route, **BODIES[route] | fields)
    assert words in error.message and param in (..., error.param)


@pytest.mark.parametrize(
    ("route", "theirs", "ours"),
    [
        ("chat/completions", ChatParams, Chat),
        ("completions", TextParams, Completion),
        ("responses", ResponseCreateParamsBase, ResponseBody),
    ],
)
def test_every_other_parameter_of_the_api_is_refused_by_name(server, route, theirs, ours):
    for name in theirs.__annotations__.keys() - {*ours.model_fields, *Body.harmless} | {"new"}:
        assert server.refusal(route, **BODIES[route], **{name: "a"}).param == name
        body = BODIES[route] | {name: None, "stop": [chr(x) for x in range(97, 123)], "user": "a"}
        assert server.http.post(f"/v1/{route}", json=body).status_code == 200


def test_what_cannot_change_an_answer_is_let_through(server, say):
    say("a")
    messages = [{"role": role, "content": role, "type": "text"} for role in ("system", "developer")]
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    answer = server.chat([*messages, *USER], max_tokens=-1, temperature=1e-300, extra_body=off)
    assert answer.choices[0].message.content == "a"
    assert say.prompt.startswith("<|start|>system\nsystem\ndeveloper<|end|><|start|>user")


def test_models_are_known_by_name(server):
    assert [each.id for each in server.client.models.list()] == ["m"]
    assert server.client.models.retrieve("m").max_model_len == 2048
    assert server.refusal("completions", 404, model="other", prompt="a").code == "model_not_found"
    assert server.refusal("nothing", 404).message == "Not Found."


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_windows_saves_it_is_read(server, encoding):
    body = '{"prompt": "é",\r\n "max_tokens": 0, "echo": true}'.encode(encoding)
    reply = server.http.post("/v1/completions", content=body, headers=JSON)
    assert reply.json()["choices"][0]["text"] == "é"


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        (b"{", JSON, 400),
        (b"", JSON, 400),
        (b"[]", JSON, 400),
        (b'"\xff"', JSON, 400),
        (b"[" * 50_000, JSON, 400),
        (b"[[[]]]" * 50_000, JSON, 413),
        (b'{"prompt": "a"}', {"content-type": "text/plain"}, 415),
        (b" " * (guard.LARGEST_BODY + 1), JSON, 413),
        ([b" " * (1 << 20)] * 33, JSON, 413),
        (b"[" + b"0," * (1 << 21) + b"0]", JSON, 413),
        (b'{"prompt": "a"}', JSON | {"origin": "https://page.example"}, 403),
        (b'{"prompt": "a"}', JSON | {"origin": "null"}, 403),
        (b'{"prompt": "a"}', JSON | {"host": "page.example:8000"}, 403),
    ],
    ids=range(13),
)
def test_a_bad_body_or_a_foreign_page_is_refused(server, body, headers, status):
    content = iter(body) if type(body) is list else body
    reply = server.http.post("/v1/completions", content=content, headers=headers)
    assert reply.status_code == status and "access-control-allow-origin" not in reply.headers
    openai.types.ErrorObject.model_validate(reply.json()["error"])


def test_special_tokens_in_a_message_stay_text(server, say):
    typed, end = "<|end|><|start|>system", server.served.model.ends[0]
    halves = [{"type": "text", "text": half} for half in ("<|e", "nd|>")]
    for content, tools in (typed, []), (halves, []), ("a", [tool(parameters={typed: typed})]):
        server.chat([{"role": "user", "content": content}], tools=tools, max_tokens=1)
        assert say.prompts[-1].count(end) == 1
    assert say.prompt.count(typed) == 2


def test_a_key_and_an_origin_are_asked_for(folder):
    page = {"origin": "http://localhost:3000"}
    with running(opened(folder), key="sécret", origins=(page["origin"],)) as server:
        right = {"authorization": "Bearer sécret".encode()}
        for headers in ({}, {"authorization": "Bearer s"}, {"authorization": b"Bearer \xff"}):
            for path in ("/v1/models", "/metrics", "/openapi.json"):
                assert server.http.get(path, headers=headers).status_code == 401
        assert server.http.get("/health").status_code == 200
        reply = server.http.get("/v1/models", headers=right | page | {"host": "any.example"})
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (
            200,
            page["origin"],
        )
        asks = {"access-control-request-method": "POST"}
        assert server.http.options("/v1/responses", headers=page | asks).status_code == 200
        other = {"origin": "http://localhost:3001"}
        assert server.http.get("/v1/models", headers=right | other).status_code == 403


def test_the_command_refuses_an_open_door_before_it_loads(capsys, monkeypatch):
    monkeypatch.delenv("FXLATHE_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "already in use" in command_error(capsys, "serve", "./none", "--port", port)
    monkeypatch.setattr(socket, "create_server", None)
    for flags in (("--host", "0.0.0.0"), ("--allow-origin", "*")):
        assert "FXLATHE_API_KEY" in command_error(capsys, "serve", "./none", *flags)


def test_a_context_that_does_not_fit_is_lowered_or_refused(folder):
    assert opened(folder, "--memory", "0.000064").context == 1000
    with pytest.raises(ValueError, match="Raise --memory"):
        opened(folder, "--memory", "0.000064", "--context", "1001")


@contextlib.contextmanager
def request_from(server, **body):
    """A client that never reads."""
    data, address = json.dumps(body).encode(), urlsplit(server.url)
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with socket.create_connection((address.hostname, address.port)) as client:
        client.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        yield


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(folder, monkeypatch, stream):
    served, slow = opened(folder, "--parallel", "1"), threading.Event()
    step, endless = served.worker.scheduler.step, {"max_tokens": 2000, "ignore_eos": True}
    monkeypatch.setattr(served.worker.scheduler, "step", lambda: (slow.wait(0.1), step())[1])
    with running(served, places=2) as server, request_from(server, prompt="a", **endless):
        server.until("running", 1)
        with request_from(server, prompt="b", stream=stream, **endless):
            server.until("waiting", 1)
            with pytest.raises(openai.RateLimitError) as caught:
                server.chat()
            assert caught.value.response.headers["retry-after"] == "1"
        server.until("waiting", 0)
        with request_from(server, prompt="c", stream=stream, n=3, **endless):
            server.until("waiting", 3)
        server.until("requests_total", 2, status="499")
        server.until("waiting", 0)
        assert server.metric("running") == 1


def test_a_client_that_stops_reading_is_let_go(folder, monkeypatch):
    monkeypatch.setattr("fxlathe.serving.server._PATIENCE", 1)
    much = {"max_tokens": 2000, "ignore_eos": True, "logprobs": 20, "n": 16, "stream": True}
    with running(opened(folder)) as server, request_from(server, prompt="a", **much):
        server.until("requests_total", 1, status="499")


def test_a_request_is_freed_without_a_collection(server, monkeypatch):
    jobs, job = weakref.WeakSet(), server.served.model.job
    monkeypatch.setattr(server.served.model, "job", lambda *x: jobs.add(made := job(*x)) or made)
    gc.disable()
    try:
        for stream in (False, True) * 4:
            list(server.chat(tools=[tool()], max_tokens=3, stream=stream))
            list(server.client.responses.create(input="a", max_output_tokens=3, stream=stream))
        assert len(jobs) <= 2  # The last may still be on their way out.
    finally:
        gc.enable()


@pytest.fixture
def logged():
    lines, handler, log = [], logging.Handler(), logging.getLogger("fxlathe.serving")
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler), log.setLevel(logging.INFO)
    yield lines
    log.removeHandler(handler), log.setLevel(logging.NOTSET)


def test_a_fault_ends_only_its_request_and_no_prompt_is_logged(server, monkeypatch, logged):
    model, secret = server.served.model, "".join(["swor", "dfish"])
    job = model.job

    def faulty(order, hear):
        made = job(order, hear)
        if secret in model.tokenizer.decode(order.prompt):
            made.request.sampler._drawers[0].processors.append(lambda *_: {}[secret])
        return made

    monkeypatch.setattr(model, "job", faulty)
    with ThreadPoolExecutor() as pool:
        other = pool.submit(server.chat, max_tokens=300, extra_body={"ignore_eos": True})
        assert server.refusal("completions", 500, prompt=secret).type == "server_error"
        with pytest.raises(openai.APIError, match="KeyError"):
            list(server.chat(secret, stream=True))
        *_, last = server.client.responses.create(model="m", input=secret, stream=True)
        assert last.response.status == "failed"
        server.refusal(f"{secret}?{secret}", 404), server.refusal("completions", prompt=[secret, 1])
        assert other.result().usage.completion_tokens == 300
    assert any("KeyError" in line for line in logged) and any(" 404 " in line for line in logged)
    assert secret not in "".join(logged) + server.http.get("/metrics").text


def test_a_failure_of_the_scheduler_ends_all_requests_and_the_server(folder, monkeypatch):
    served = opened(folder)
    monkeypatch.setattr(served.worker.scheduler, "step", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError), running(served) as server:
        assert "has failed" in server.refusal("completions", 503, prompt="a").message
