"""Servers on the loopback address, for tiny models that can be made to say anything."""

import contextlib
import json
import subprocess
import sys
import threading
import time

import httpx
import openai
import tokenizers
import transformers
from prometheus_client.parser import text_string_to_metric_families

import fxlathe
from fxlathe._cli import serve
from fxlathe._cli.arguments import make_parser
from fxlathe.serving.guard import Policy
from fxlathe.serving.server import listen, server_for, url_of
from support.causal import causal

PLAIN = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}"
    "{% endif %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}<|start|>assistant:"
)
# Its calls are in a form that no grammar writes.
NATIVE = (
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}"
    "<|start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}<call>{{ c.function.name }}"
    "{{ c.function.arguments | tojson }}</call>{% endfor %}<|end|>{% endfor %}<|start|>assistant:"
    "{% if enable_thinking is false %}<think></think>{% elif eager %}<think>{% endif %}"
)
RESPONSE_TEMPLATE = {
    "start_anchor": "<|start|>assistant:",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": {
            "open_pattern": r"\s*<call>(?P<name>\w+)",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|end|>"},
    },
}


def save_byte_model(folder, native=False, special=()):
    """Each byte is a token, and the model has a few more than its tokenizer."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: i for i, x in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", extra_special_tokens=["<|start|>", *special]
    )
    tokenizer.chat_template = NATIVE if native else PLAIN
    if native:
        tokenizer.add_tokens(["<think>", "</think>", "<call>", "</call>"])
        tokenizer.response_template = RESPONSE_TEMPLATE
    model = causal(vocab_size=270, max_position_embeddings=2048, pad_token_id=None)
    fxlathe.save(fxlathe.compress(model, weights="bf16"), folder, tokenizer=tokenizer)


class Server:
    def __init__(self, url, served=None, key=None):
        self.url, self.served = url, served
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key=key or "none",
            max_retries=0,
            _strict_response_validation=True,
        )

    def chat(self, messages="Hi", **rest):
        messages = [{"role": "user", "content": messages}] if type(messages) is str else messages
        return self.client.chat.completions.create(model="m", messages=messages, **rest)

    def refusal(self, route, status=400, **body):
        """The error, which has to be in OpenAI's shape."""
        headers = {"content-type": "application/json"}
        reply = self.http.post(f"/v1/{route}", content=json.dumps(body), headers=headers)
        assert reply.status_code == status, reply.text
        return openai.types.ErrorObject.model_validate(reply.json()["error"])

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (x for family in families for x in family.samples if x.name == f"fxlathe_{name}")
        return sum(x.value for x in samples if labels.items() <= x.labels.items())

    def until(self, name, value, **labels):
        deadline = time.monotonic() + 60
        while self.metric(name, **labels) != value:
            assert time.monotonic() < deadline, f"{name} did not become {value}"
            time.sleep(0.01)


def opened(folder, *flags, open=serve.open_writer):
    return open(make_parser().parse_args(["serve", str(folder), *flags]))


@contextlib.contextmanager
def running(served, places=80, **policy):
    policy = Policy(places, **policy)
    with listen("127.0.0.1", 0, policy) as listener, server_for(served, ["m"], policy) as server:
        ours = Server(url_of(listener), served, policy.key)
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield ours
        finally:
            ours.http.close(), ours.client.close()
            server.should_exit = server.force_exit = True
            thread.join()


@contextlib.contextmanager
def command(folder, *flags, launcher=()):
    """The process, and its server."""
    words = [*launcher, "-m", "fxlathe", "serve", str(folder), "--port", "0", "--name", "m"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *words, "--json", *flags], **pipes) as process:
        try:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            yield process, Server(json.loads(line)["url"].removesuffix("/v1"))
        finally:
            process.terminate()


class Script:
    """Makes a model say each of some texts in turn, as far as a grammar lets it, and then end."""

    def __init__(self, model, monkeypatch):
        self.texts, self.prompts, job = [], [], model.job

        def scripted(order, hear):
            made = job(order, hear)
            self.prompts.append(order.prompt)
            if self.texts:
                text = self.texts.pop(0)
                ids = text if type(text) is list else model.tokenizer.encode(text)
                wanted = iter([*ids, *model.ends * 2048])
                made.request.sampler._drawers[0].processors.insert(0, _favouring(wanted))
            return made

        monkeypatch.setattr(model, "job", scripted)
        self._tokenizer = model.tokenizer

    def __call__(self, *texts):
        self.texts[:] = texts

    @property
    def prompt(self):
        return self._tokenizer.decode(self.prompts[-1])


def _favouring(tokens):
    def process(ids, scores):
        scores[0, next(tokens)] += 1000
        return scores

    return process
