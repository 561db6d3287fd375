"""`fxlathe generate`."""

import functools
import json
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from fxlathe._cli import ranks
from fxlathe._cli.decoding import open_model
from fxlathe._text_stream import end_tokens, pieces_of_text
from fxlathe.checkpoints.opening import load_tokenizer
from fxlathe.generation.sequence import KVCache
from fxlathe.generation.settings import Settings

_SETTINGS = ("max_new_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "seed")


def _turns() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _encode(tokenizer: Any, messages: list[dict[str, str]], raw: bool) -> Any:
    if raw:
        ids = tokenizer("".join(message["content"] for message in messages), return_tensors="pt")
    else:
        try:
            ids = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
            )
        except Exception as error:  # Templates raise jinja's errors, as for a system message.
            raise ValueError(f"the model's chat template refuses this: {error}") from error
    if ids["input_ids"].numel() == 0:
        raise ValueError("the prompt is empty. Give --prompt some text.")
    return ids["input_ids"]


def _answer(tokens: Iterator[Any], tokenizer: Any, before: list[int], echo: bool) -> dict[str, Any]:
    text, times = "", [time.perf_counter()]

    def timed() -> Iterator[int]:
        for token in tokens:
            times.append(time.perf_counter())
            yield int(token)

    for piece in pieces_of_text(tokenizer, timed(), before):
        text += piece
        if echo:
            print(piece, end="", flush=True)
    if echo:
        print(flush=True)
    count = len(times) - 1
    return {
        "text": text,
        "new_tokens": count,
        "first_token_seconds": times[1] - times[0],
        "tokens_per_second": (count - 1) / (times[-1] - times[1]) if count > 1 else None,
    }


def run(arguments: Namespace) -> None:
    with ranks.joined() as mesh:
        _converse(arguments, mesh)


def _converse(arguments: Namespace, mesh: Any) -> None:
    settings = {name: getattr(arguments, name) for name in _SETTINGS}
    Settings.of({}, settings)  # Refuse a bad value before the slow part.
    read_tokenizer = functools.cache(lambda: load_tokenizer(arguments.model))
    model = open_model(arguments, mesh, read_tokenizer)
    tokenizer, cache = read_tokenizer(), KVCache()
    settings |= {"eos_token_id": end_tokens(model.config, tokenizer), "tokenizer": tokenizer}
    raw = arguments.raw or not tokenizer.chat_template
    if raw and not arguments.raw:
        print("This model has no chat template, so it goes on from the text.", file=sys.stderr)
    messages = [{"role": "system", "content": arguments.system}] if arguments.system else []
    turns = ranks.from_first(mesh, _turns()) if arguments.prompt is None else [arguments.prompt]
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        ids = _encode(tokenizer, messages, raw)
        before = ids[0].tolist() if raw else []  # An answer in a chat is a text of its own.
        tokens = model.stream(ids, cache, **settings)
        answer = _answer(tokens, tokenizer, before, not arguments.json)
        messages.append({"role": "assistant", "content": answer["text"]})
        if arguments.json:
            print(json.dumps({"prompt_tokens": ids.shape[1], **answer}), flush=True)
        elif (rate := answer["tokens_per_second"]) and ranks.is_first(mesh):
            speed = f"{rate:.1f} tokens/s, {rate * model.nbytes / 1e9:.1f} GB/s"
            print(f"[{answer['new_tokens']} tokens, {speed}]", file=sys.stderr)
