"""Turns texts and chats into a model's inputs. Special tokens in a message stay text."""

import inspect
import itertools
import json
import re
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from fxlathe.generation.media import Processor
from fxlathe.serving.errors import RefusalError, too_long
from fxlathe.serving.files import Files
from fxlathe.serving.grammar import objects_in
from fxlathe.serving.messages import Called, Chat, Message, TextPart
from fxlathe.serving.tools import Turn, in_words, text_part

_CHARACTERS_A_TOKEN = 16  # Several times what real text has. More is refused without tokenizing.


class Prompt(NamedTuple):
    ids: list[int]
    extras: dict[str, Any]


def check_length(characters: int, context: int, param: str) -> None:
    if characters > _CHARACTERS_A_TOKEN * context:
        raise too_long(context, f"{param} has {characters} characters. Shorten it.", param)


class Prompts:
    def __init__(
        self, tokenizer: Any, processor: Processor | str, context: int, takes_files: bool
    ) -> None:
        """`processor` may be why there is none."""
        self._for_files = processor if takes_files else "a mesh serves only text"
        self._tokenizer, self._processor, self._context = tokenizer, processor, context
        # To encode a special token as text, a tokenizer changes its own settings for a while.
        self._tokenizing, self._processing = threading.Lock(), threading.Lock()
        shown = None if isinstance(processor, str) else processor.chat_template
        template = shown or tokenizer.chat_template or ""
        self.template: str = "\n".join(template.values()) if type(template) is dict else template
        self._code = "\n".join(re.findall(r"\{[{%].*?[%}]\}", self.template, re.DOTALL))
        added = tokenizer.added_tokens_decoder.values()
        marks = [x.content for x in added if x.special or x.content.strip() in self.template]
        marks += tokenizer.chat_control_tokens or ()
        self._special = re.compile("|".join(map(re.escape, filter(str.strip, marks))) or "(?!)")
        options = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*options, *tokenizer.special_tokens_map, "messages", "processor_kwargs"}

    def reads(self, variable: str) -> bool:
        """Whether the chat template does."""
        return re.search(rf"\b{re.escape(variable)}\b", self._code) is not None

    def of_text(self, text: str) -> list[int]:
        """For a completion, whose caller writes any special tokens itself."""
        check_length(len(text), self._context, "prompt")
        with self._tokenizing:
            ids: list[int] = self._tokenizer.encode(text, verbose=False)
        return ids or [id for id in (self._tokenizer.bos_token_id,) if id is not None]

    def of_chat(
        self, body: Chat, tools: list[Any], knows_tools: bool, variables: dict[str, Any]
    ) -> Prompt:
        for name in variables:
            if name in self._reserved or not self.reads(name):
                message = f"the model's chat template has no setting {name}."
                raise RefusalError(message, "chat_template_kwargs")
        characters = sum(map(_characters, body.messages)) + len(to_json(tools))
        check_length(characters, self._context, "messages")
        files = Files(self._for_files, self._context)
        turns = [self._turn(x, f"messages[{at}]", files) for at, x in enumerate(body.messages)]
        turns = _with_one_system(turns)
        if not knows_tools:
            turns, tools = in_words(turns, tools), []
        for key in itertools.chain(*objects_in([tools, [x.get("tool_calls") for x in turns]])):
            self._refuse_special(key, "a key in a tool's schema or arguments", "tools")
        turns = [turn | {"content": list(_joined(turn["content"]))} for turn in turns]
        try:
            inputs = self._inputs(turns, files, variables | {"tools": tools or None})
        except RefusalError:
            raise
        except Exception as error:  # A template raises whatever its code runs into.
            raise RefusalError(f"the model refuses these messages: {error}", "messages") from None
        ids = inputs.pop("input_ids")[0].tolist() if "input_ids" in inputs else []
        if not (ids or files.count):
            raise RefusalError("messages holds no text.", "messages")
        return Prompt(ids, inputs if files.count else {})

    def _refuse_special(self, text: str, what: str, param: str) -> None:
        """For the places where transformers would not keep it as text."""
        if found := self._special.search(text):
            raise RefusalError(f"{what} holds the special token {found[0]}. Remove it.", param)

    def _turn(self, message: Message, param: str, files: Files) -> Turn:
        given = message.content
        parts = [
            text_part(x.text)
            if isinstance(x, TextPart)
            else files.read(x, f"{param}.content[{at}]")
            for at, x in enumerate(
                [TextPart(type="text", text=given)] if isinstance(given, str) else given
            )
        ]
        calls = [
            x.model_dump() | {"function": _called(x.function, param)} for x in message.tool_calls
        ]
        is_unknown = message.role == "developer" and "developer" not in self.template
        rest = message.model_dump(exclude={"content", "tool_calls"}, exclude_none=True)
        role = "system" if is_unknown else message.role
        return rest | {"role": role, "content": parts} | ({"tool_calls": calls} if calls else {})

    def _inputs(self, turns: list[Turn], files: Files, options: dict[str, Any]) -> dict[str, Any]:
        processor = self._processor
        if not self.template:
            return self._without_template(turns)
        if isinstance(processor, Processor) and processor.chat_template:
            return self._processed(processor, turns, options)
        if files.count:
            raise ValueError("its chat template has no place for a file.")
        texts = [turn | {"content": turn["content"][0]["text"]} for turn in turns]
        options |= {
            "sanitize_control_tokens": True,
            "add_generation_prompt": True,
            "tokenizer_kwargs": {"verbose": False},
        }
        with self._tokenizing:
            return dict(self._tokenizer.apply_chat_template(texts, return_tensors="pt", **options))

    def _processed(self, processor: Processor, turns: list[Turn], options: Any) -> dict[str, Any]:
        """Some processors fail if they are to keep special tokens as text, even with none there."""
        typed = json.dumps([turns, options], ensure_ascii=False, default=lambda file: None)
        holds_one = self._special.search(typed) is not None
        try:
            with self._processing:
                return dict(
                    processor.templated(turns, sanitize_control_tokens=holds_one, **options)
                )
        except OSError:
            self._refuse_special(typed, "a message", "messages")
            raise

    def _without_template(self, turns: list[Turn]) -> dict[str, Any]:
        """An encoder-decoder, or a model that describes or transcribes, takes one message."""
        parts = turns[0]["content"]
        text = "\n".join(part["text"] for part in parts if part["type"] == "text")
        files = [part for part in parts if part["type"] != "text"]
        if len(turns) > 1 or len(files) > 1 or turns[0]["role"] != "user":
            raise ValueError(
                "it has no chat template, so it takes one message of the user, with at most one "
                "file. For other text, use /v1/completions."
            )
        if not files:
            with self._tokenizing:
                return dict(self._tokenizer(text, split_special_tokens=True, return_tensors="pt"))
        processor = self._processor
        assert isinstance(processor, Processor)
        self._refuse_special(text, "the text beside a file", "messages")
        if processor.is_long(files[0]):
            raise ValueError(f"it hears {processor.window / processor.rate:g} s at a time.")
        with self._processing:
            return dict(processor.alone(files[0], text or None))


def _characters(message: Message) -> int:
    given = message.content
    texts = [given] if isinstance(given, str) else [x.text for x in given if type(x) is TextPart]
    texts += [call.id + call.function.arguments for call in message.tool_calls]
    others = message.name, message.reasoning, message.reasoning_content, message.tool_call_id
    return sum(len(text) + 1 for text in (*texts, *others) if text is not None)


def _called(function: Called, param: str) -> dict[str, Any]:
    name, arguments = function.name, function.arguments
    try:
        return {"name": name, "arguments": from_json(arguments or "{}", allow_inf_nan=False)}
    except ValueError as error:
        message = f"{param} calls {name} with arguments that are not JSON: {error}."
        raise RefusalError(message, param) from None


def _joined(parts: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Each run of texts as one. Side by side, two could spell a special token between them."""
    for is_text, group in itertools.groupby(parts or [text_part("")], lambda x: "text" in x):
        run = list(group)
        yield from [text_part("\n".join(x["text"] for x in run if x["text"]))] if is_text else run


def _with_one_system(turns: list[Turn]) -> list[Turn]:
    """Many templates take only one such turn, at the start."""
    leading = list(itertools.takewhile(lambda turn: turn["role"] == "system", turns))
    parts = [part for turn in leading for part in turn["content"]]
    return [turns[0] | {"content": parts}, *turns[len(leading) :]] if leading else turns
