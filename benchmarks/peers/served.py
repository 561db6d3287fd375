"""What `fxlathe serve` costs beside `fxlathe.generate`, and how it holds up.

    python benchmarks/peers/served.py CHECKPOINT --cases single turn schema soak

single  One client streams 128 greedy tokens. Both sides draft, as they do by default.
turn    A first turn of 2,000 tokens, and three more. Those are set against `generate`'s times for a
        decode step there, and for reading their new tokens.
schema  200 sampled answers from 8 clients under a schema, and in turns as many free ones, each as
        long as its twin. jsonschema-rs checks them.
soak    2,000 requests of 60 kinds from 16 clients, in 1 GB. A third are dropped midway. Each is
        compared, log-probabilities and all, with its answer from a server with no other client.
"""

import argparse
import contextlib
import json
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from typing import Any

import httpx
import jsonschema_rs
import torch
from prompts import CHAT
from servers import ours, started
from workers import print_table, spread

import fxlathe
from fxlathe.checkpoints.opening import load_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "legs": {"type": "integer", "minimum": 0, "maximum": 100},
        "diet": {"enum": ["plants", "meat", "both"]},
        "colours": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 3},
    },
    "required": ["name", "legs", "diet", "colours"],
    "additionalProperties": False,
}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
ANIMALS = ("fox", "owl", "crab", "goat", "wasp", "seal", "toad", "mole", "swan", "newt")
CHATS = "/v1/chat/completions"


def user(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def events(client: httpx.Client, route: str, body: Any, **options: Any) -> Iterator[Any]:
    with client.stream("POST", route, json=body | {"stream": True}, **options) as reply:
        reply.raise_for_status()
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                yield json.loads(line.removeprefix("data: "))


def timed(client: httpx.Client, messages: Any, count: int) -> tuple[float, float, str, Any]:
    """The seconds to the first token and to the last, the text, and the usage."""
    body = {"messages": messages, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    start, first, text = time.perf_counter(), 0.0, ""
    for chunk in events(client, CHATS, body | {"stream_options": {"include_usage": True}}):
        first = first or time.perf_counter() - start
        text += "".join(each["delta"].get("content", "") for each in chunk["choices"])
    return first, time.perf_counter() - start, text, chunk["usage"]


class Direct:
    """The same model in this process."""

    def __init__(self, path: str) -> None:
        self.model, self.tokenizer = fxlathe.load(path), load_tokenizer(path)
        self.seconds(self.ids(user("Hello")), 4)

    def ids(self, messages: Any) -> torch.Tensor:
        options = {"add_generation_prompt": True, "return_tensors": "pt"}
        return self.tokenizer.apply_chat_template(messages, **options)["input_ids"]

    def seconds(self, ids: torch.Tensor, count: int, **settings: Any) -> float:
        settings |= {"attention_mask": torch.ones_like(ids), "tokenizer": self.tokenizer}
        start = time.perf_counter()
        fxlathe.generate(self.model, ids, count, do_sample=False, eos_token_id=[], **settings)
        return time.perf_counter() - start


def single(client: httpx.Client, direct: Direct, rounds: int) -> None:
    rates: dict[str, list[float]] = {"serve": [], "generate": []}
    for at in range(2 * rounds):
        # Its own system message, so that the server has next to nothing cached.
        system = {"role": "system", "content": f"{at}. Answer well."}
        messages = [system, *user(CHAT[at % len(CHAT)])]
        for name in sorted(rates, reverse=at % 2 == 1):
            is_ours, ids = name == "serve", direct.ids(messages)
            rates[name].append(
                128 / (timed(client, messages, 128)[1] if is_ours else direct.seconds(ids, 128))
            )
    print_table("One client, tokens/s", rates, is_rate=True)


def turns(client: httpx.Client, direct: Direct, rounds: int) -> None:
    tokenizer, rates, figures = direct.tokenizer, {"serve": [], "generate": []}, []
    for at in range(rounds):
        text = tokenizer.decode(
            tokenizer.encode(topics["specialnames"], verbose=False)[2000 * at :][:1970]
        )
        messages, cache = user(f"{at}. {text}"), fxlathe.KVCache()
        ids = direct.ids(messages)
        rates["generate"].append(ids.numel() / direct.seconds(ids, 1, cache=cache))
        first, _, answer, _ = timed(client, messages, 24)
        rates["serve"].append(ids.numel() / first)
        for question in CHAT[:3]:
            messages += [{"role": "assistant", "content": answer}, *user(question)]
            first, _, answer, usage = timed(client, messages, 24)
            new = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
            whole = direct.ids(messages)
            direct.seconds(whole[:, :-new], 1, cache=cache)
            prefill = direct.seconds(whole, 1, cache=cache)
            step = direct.seconds(whole, 8, cache=cache, speculate=False) / 8
            figures.append((first, step, prefill, new, first / (3 * step + prefill)))
    print_table("A first turn of 2,000 tokens, tokens/s", rates, is_rate=True)
    names = "first token, s", "decode step, s", "prefill, s", "new tokens", "of 3 steps and prefill"
    for name, values in zip(names, zip(*figures, strict=True), strict=True):
        print(f"Later turn: {name}: {spread(values, 2)}")


def schema(client: httpx.Client, count: int) -> None:
    def ask(seed: int, options: Any) -> Any:
        question = f"Describe the {ANIMALS[seed % 10]} as JSON: name, legs, diet and colours."
        body = {"messages": user(question), "seed": seed, "max_tokens": 100, **options}
        return client.post(CHATS, json=body).raise_for_status().json()

    def rate(seeds: range, options: Any) -> tuple[float, list[Any]]:
        start = time.perf_counter()
        with ThreadPoolExecutor(8) as pool:
            answers = list(pool.map(ask, seeds, options))
        tokens = sum(each["usage"]["completion_tokens"] for each in answers)
        return tokens / (time.perf_counter() - start), answers

    rates, valid, cut = {"schema": [], "free": []}, 0, 0
    rate(range(10), [{"max_tokens": 1}] * 10)  # Both sides then find the prompts cached.
    for seeds in (range(start, min(start + 40, count)) for start in range(0, count, 40)):
        bound, answers = rate(seeds, [FORMAT] * len(seeds))
        lengths = [each["usage"]["completion_tokens"] for each in answers]
        rates["schema"].append(bound)
        rates["free"].append(
            rate(seeds, [{"max_tokens": n, "ignore_eos": True} for n in lengths])[0]
        )
        for [choice] in (each["choices"] for each in answers):
            if choice["finish_reason"] == "stop":
                valid += jsonschema_rs.is_valid(SCHEMA, json.loads(choice["message"]["content"]))
            else:
                cut += 1
    print_table("Eight clients, new tokens/s", rates, is_rate=True)
    print(f"Of {count} answers, {valid} are valid and {cut} reached their limit.")


def _mixed(at: int) -> tuple[str, dict[str, Any]]:
    question, body = f"Tell me of the {ANIMALS[at // 6 % 10]}.", {"seed": at}
    chat = body | {"messages": user(question), "max_tokens": 6 + at % 7, "logprobs": True}
    tool = {"type": "function", "function": {"name": "file", "parameters": {}}}
    return [
        (CHATS, chat),
        (CHATS, chat | {"temperature": 0, "stop": ","}),
        (CHATS, chat | FORMAT),
        (CHATS, chat | ({"n": 2} if at // 6 else {"tools": [tool], "tool_choice": "required"})),
        (
            "/v1/completions",
            body | {"prompt": question, "max_tokens": 8, "echo": True, "logprobs": 1},
        ),
        ("/v1/responses", body | {"input": question, "max_output_tokens": 8, "top_logprobs": 1}),
    ][at % 6]


def _pieces(stream: Iterator[Any], most: int | None = None) -> dict[int, list[Any]]:
    """For each choice, what its events say, without their ids."""
    found: dict[int, list[Any]] = {}
    with contextlib.closing(stream), contextlib.suppress(httpx.ReadTimeout):
        for event in stream:
            for choice in event.get("choices", ()):
                for call in choice.get("delta", {}).get("tool_calls", ()):
                    del call["id"]
                found.setdefault(choice["index"], []).append(choice)
            if "choices" not in event:
                found.setdefault(0, []).append(
                    [event[x] for x in ("type", "delta", "logprobs") if x in event]
                )
            if most is not None and sum(map(len, found.values())) >= most:
                break
    return found


def soak(connect: Callable[..., Any], count: int) -> None:
    kinds = list(map(_mixed, range(60)))
    with connect("--no-speculation") as client:
        alone = [_pieces(events(client, *each)) for each in kinds]

    def is_right(at: int) -> bool:
        chance = random.Random(at)
        kind, drops = chance.randrange(len(kinds)), at % 3 == 0
        # After some events, or after a silence, as while it waits or its prompt is read.
        most, silence = chance.choice([(2, 600), (5, 600), (5, 0.2)]) if drops else (None, 600)
        found = _pieces(events(client, *kinds[kind], timeout=silence), most)
        if drops:
            return all(each == alone[kind][i][: len(each)] for i, each in found.items())
        return found == alone[kind]

    def metric(name: str) -> float:
        lines = client.get("/metrics").text.splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(f"{name} "))

    wrong, memory = 0, []
    with connect("--memory", "1") as client, ThreadPoolExecutor(16) as pool:
        for at, right in enumerate(pool.map(is_right, range(count)), 1):
            wrong += not right
            if at % (count // 10) == 0:
                memory.append(round(metric("process_resident_memory_bytes") / 1e6))
        time.sleep(5)
        left = metric("fxlathe_running") + metric("fxlathe_waiting")
    print(f"\n{wrong} of {count} answers differ, and {left:g} were left running.")
    print("Resident MB after each tenth:", *memory)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    cases = ("single", "turn", "schema", "soak")
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--rounds", type=int, default=3, help="of single and turn")
    parser.add_argument("--answers", type=int, default=200, help="of schema")
    parser.add_argument("--requests", type=int, default=2000, help="of soak")
    arguments = parser.parse_args()

    @contextlib.contextmanager
    def connect(*flags: str) -> Iterator[httpx.Client]:
        with (
            started(ours(arguments.model, *flags)) as url,
            httpx.Client(base_url=url, timeout=3600, trust_env=False) as client,
        ):
            yield client

    for case in arguments.cases:
        if case == "soak":
            soak(connect, arguments.requests)
            continue
        with connect() as client:
            timed(client, user("Hello"), 4)
            if case == "schema":
                schema(client, arguments.answers)
            else:
                compare = single if case == "single" else turns
                compare(client, Direct(arguments.model), arguments.rounds)


if __name__ == "__main__":
    main()
