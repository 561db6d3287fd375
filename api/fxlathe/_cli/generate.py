"""`fxlathe generate`."""

import functools
import json
import logging
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from fxlathe._cli import ranks
from fxlathe._cli.arguments import device_from
from fxlathe._cli.decoding import open_model, with_draft
from fxlathe._cli.media import Media, check_takes_text, default_new_tokens
from fxlathe.checkpoints.opening import load_tokenizer
from fxlathe.generation.entry import generate, stream
from fxlathe.generation.media import in_type_of
from fxlathe.generation.opened import Opened
from fxlathe.generation.sequence import KVCache
from fxlathe.generation.settings import Settings
from fxlathe.generation.speculation.assistant import check_vocabularies
from fxlathe.generation.text_stream import end_tokens, pieces_of_text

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
    return {"input_ids": ids["input_ids"]}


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
        "drafted_tokens": 0,
        "accepted_tokens": 0,
    }


def _whole_answer(
    model: Any, inputs: Any, tokenizer: Any, echo: bool, **settings: Any
) -> dict[str, Any]:
    """For a model that may search with beams, or go back over its text as it transcribes."""
    start = time.perf_counter()
    logging.disable(logging.WARNING)  # transformers would lecture on our arguments, at each window.
    try:
        ids = generate(model, in_type_of(model, inputs), **settings)[0].tolist()
    finally:
        logging.disable(logging.NOTSET)
    seconds = time.perf_counter() - start
    if not model.config.is_encoder_decoder and "input_ids" in inputs:
        prompt = inputs["input_ids"][0].tolist()
        ids = ids[len(prompt) :] if ids[: len(prompt)] == prompt else ids
    text = tokenizer.decode(
        ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
    ).strip()
    if echo:
        print(text, flush=True)
    return {"text": text, "new_tokens": len(ids), "seconds": seconds}


def _report(answer: dict[str, Any], inputs: Any, opened: Opened, as_json: bool) -> None:
    count, rate = answer["new_tokens"], answer.get("tokens_per_second")
    if as_json:
        read = inputs["input_ids"].shape[1] if "input_ids" in inputs else 0
        print(json.dumps({"prompt_tokens": read, **answer}), flush=True)
    elif rate and ranks.is_first(opened.mesh):
        # Of a model with encoders, a step reads only a part.
        drafted, accepted = answer["drafted_tokens"], answer["accepted_tokens"]
        steps = rate * (1 - accepted / (count - 1))
        read_rate = "" if len(inputs) > 1 else f", {steps * opened.nbytes / 1e9:.1f} GB/s"
        drafts = f", {accepted} of {drafted} drafted tokens right" if drafted else ""
        print(f"[{count} tokens, {rate:.1f} tokens/s{read_rate}{drafts}]", file=sys.stderr)
    elif "seconds" in answer and ranks.is_first(opened.mesh):
        print(f"[{count} tokens in {answer['seconds']:.2f} s]", file=sys.stderr)


def run(arguments: Namespace) -> None:
    with ranks.joined(device_from(arguments)) as mesh:
        _run(arguments, mesh)


def _run(arguments: Namespace, mesh: Any) -> None:
    settings = {name: getattr(arguments, name) for name in _SETTINGS}
    Settings.of({}, settings)  # Refuse a bad value before the slow part.
    has_files = bool(arguments.image or arguments.audio)
    if arguments.language and not arguments.audio:
        raise ValueError("--language is that of the speech in a file. Give --audio too.")
    if arguments.draft and has_files:
        raise ValueError("--draft is for text alone. Leave it out, or --image and --audio.")
    settings |= {"language": arguments.language} if arguments.language else {}
    settings |= {"speculate": False} if arguments.no_speculation else {}

    @functools.cache
    def read() -> tuple[Any, Media | None]:
        media = Media(arguments, arguments.model) if has_files else None
        tokenizer = load_tokenizer(arguments.model)
        if arguments.draft:
            check_vocabularies(tokenizer.get_vocab(), load_tokenizer(arguments.draft).get_vocab())
        return tokenizer, media

    opened = open_model(arguments, mesh, read, text_only=not has_files)
    if arguments.draft:
        opened = with_draft(opened, arguments)
    (tokenizer, media), model = read(), opened.model() if opened.engine is None else None
    settings["max_new_tokens"] = arguments.max_new_tokens or default_new_tokens(model)
    if model is not None:
        settings["kv_dtype"] = opened.kv_dtype
    if media is None:
        check_takes_text(model, arguments.model)
    if media is None or (media.chats and not arguments.raw):
        return _converse(arguments, opened, tokenizer, media, settings)
    if arguments.system:
        raise ValueError("there is no chat template here to put it in. Leave out --system.")
    for inputs, needed in media.one_by_one(arguments.prompt):
        answer = _whole_answer(model, inputs, tokenizer, not arguments.json, **settings, **needed)
        _report(answer, inputs, opened, arguments.json)


def _converse(
    arguments: Namespace, opened: Opened, tokenizer: Any, media: Media | None, settings: Any
) -> None:
    cache, echo, prompt = KVCache(), not arguments.json, arguments.prompt
    translates = opened.engine is None and opened.model().config.is_encoder_decoder
    if not translates:
        settings |= {"eos_token_id": end_tokens(opened.config, tokenizer), "tokenizer": tokenizer}
    raw = media is None and (arguments.raw or not tokenizer.chat_template)
    if raw and not (arguments.raw or translates):
        print("This model has no chat template, so it goes on from the text.", file=sys.stderr)
    system = [{"role": "system", "content": arguments.system}] if arguments.system else []
    messages = system
    for turn in ranks.from_first(opened.mesh, _turns()) if prompt is None else [prompt]:
        # With no template to tell its turns apart, an encoder reads each by itself.
        earlier = system if translates and raw else messages
        messages = [*earlier, {"role": "user", "content": turn}]
        inputs = media.in_chat(messages) if media else _encode(tokenizer, messages, raw)
        if translates:
            answer = _whole_answer(opened.model(), inputs, tokenizer, echo, **settings)
        elif media:
            model = opened.model()
            tokens = stream(model, in_type_of(model, inputs), cache=cache, **settings)
            answer = _answer(tokens, tokenizer, [], echo)
        else:
            ids = inputs["input_ids"]
            before = ids[0].tolist() if raw else []  # An answer in a chat is a text of its own.
            request, tokens = opened.start(ids, cache, **settings)
            answer = _answer(tokens, tokenizer, before, echo)
            answer |= {
                "drafted_tokens": request.tally.drafted,
                "accepted_tokens": request.tally.accepted,
            }
        messages.append({"role": "assistant", "content": answer["text"]})
        _report(answer, inputs, opened, arguments.json)
