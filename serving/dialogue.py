"""Prepares a chat: its prompt, any grammar, and how the model's answer is to be read."""

import functools
import re
from types import SimpleNamespace
from typing import Any

from transformers.utils.chat_parsing.token_ids import MARKER

from fxlathe.serving.errors import RefusalError
from fxlathe.serving.exchange import Rules
from fxlathe.serving.grammar import CLOSE_CALL, OPEN_CALL, Thinking
from fxlathe.serving.language_model import LanguageModel, Order
from fxlathe.serving.messages import Chat
from fxlathe.serving.prompts import Prompts
from fxlathe.serving.readers import REASONING_FIELDS, ParsedReader, PlainReader, Reader
from fxlathe.serving.tools import Toolbox, with_types

_TAIL = 64  # Of a prompt's tokens. They hold all that a template writes to start an answer.

# A prompt spells these marks out, even where they are tokens, and the model may do so too.
_CALLS: dict[str, Any] = {"content": "json", "repeats": True}
_CALLS |= {side: [x, MARKER.join(x)] for side, x in (("open", OPEN_CALL), ("close", CLOSE_CALL))}
# A grammar writes the line breaks. No JSON string holds one, so none can be taken for a mark.
_BOUND_CALLS = _CALLS | {"open": f"{OPEN_CALL}\n", "close": f"\n{CLOSE_CALL}"}


def response_template(tokenizer: Any, model_type: str | None) -> dict[str, Any] | None:
    """The tokenizer's own, or the one that transformers keeps for such models."""
    from transformers.cli.serving.utils import get_response_template

    config: Any = SimpleNamespace(model_type=model_type)
    return get_response_template(tokenizer, config) if tokenizer.is_fast else None


class Dialogue:
    def __init__(self, model: LanguageModel, prompts: Prompts, native: Any) -> None:
        """`native` is the model's response template, if it has one."""
        self._model, self._prompts = model, prompts
        self._native: Any = native if prompts.template else None
        fields = self._native["fields"] if self._native else {}
        self._knows_tools = "tool_calls" in fields and prompts.reads("tools")
        thinks = next((fields[name] for name in REASONING_FIELDS if name in fields), None)
        if thinks is None and "</think>" in prompts.template and model.tokenizer.is_fast:
            thinks = {"open": "<think>", "close": "</think>"}
        self._thinks = thinks is not None
        marks = [thinks.get(side) for side in ("open", "close")] if thinks else [None]
        self._marks: Any = marks if all(isinstance(mark, str) for mark in marks) else None

    def prepare(self, body: Chat) -> tuple[Order, Rules]:
        model, schema, tools = self._model, body.response_format.enforced, self._toolbox(body)
        if body.top_logprobs and not body.logprobs:
            raise RefusalError("top_logprobs needs logprobs to be true.", "top_logprobs")
        is_bound = schema is not None or bool(tools and tools.is_required)
        if is_bound or tools:
            body.check_can_end()
        offered = tools.offered if tools else []
        ids, extras = self._prompts.of_chat(body, offered, self._knows_tools, self._variables(body))
        if not (extras or model.takes_text):
            raise RefusalError("this model takes a picture or a sound, not text.", "messages")
        wanted = min(filter(None, (body.max_tokens, body.max_completion_tokens)), default=None)
        settings = model.settings(body, body.top_logprobs if body.logprobs else None)
        settings["max_new_tokens"] = model.room(len(ids), wanted, "messages", bool(extras))
        thinking, format = self._thinking(ids), None
        if schema is not None:
            format = model.grammars("response_format").checked(schema, "response_format")
        if tools:
            tools.check_strict()
        grammar = self._grammar(schema, tools, thinking) if is_bound else None
        is_native = self._native and not is_bound and (self._knows_tools or not tools)
        typed = with_types(offered) if is_native else []

        def reader(_: Order) -> Reader:
            if is_native:
                return self._native_reader(ids, typed)
            return self._own_reader(thinking, tools and (_BOUND_CALLS if is_bound else _CALLS))

        return Order(ids, settings, grammar, extras=extras), Rules(reader, tools, format)

    def _grammar(self, schema: Any, tools: Toolbox | None, thinking: Thinking | None) -> str:
        grammars = self._model.grammars("tools")
        if tools is None:
            return grammars.of(schema, thinking=thinking)
        value = None if tools.is_required else schema
        grammar = grammars.of(value, tools.schemas(), tools.several, thinking)
        if fault := grammars.fault(grammar):
            raise RefusalError(f"these schemas cannot be enforced together: {fault}", "tools")
        return grammar

    def _toolbox(self, body: Chat) -> Toolbox | None:
        if not body.tools and body.tool_choice not in ("none", "auto"):
            raise RefusalError(
                "tool_choice asks for a call, and there are no tools.", "tool_choice"
            )
        if not body.tools or body.tool_choice == "none":
            return None
        if not self._prompts.template or self._model.crosses:
            raise RefusalError("tools needs a causal model with a chat template.", "tools")
        reader = functools.partial(self._own_reader, None, _BOUND_CALLS)
        return Toolbox(body, self._model.grammars("tools"), reader)

    def _variables(self, body: Chat) -> dict[str, Any]:
        given, effort = dict(body.chat_template_kwargs), self._effort(body.reasoning_effort)
        never_thinks = not (self._thinks or self._prompts.reads("enable_thinking"))
        if never_thinks and given.get("enable_thinking") is False:
            del given["enable_thinking"]
        if given | effort != effort | given:
            message = "reasoning_effort and chat_template_kwargs contradict each other."
            raise RefusalError(message, "reasoning_effort")
        return given | effort

    def _effort(self, effort: str | None) -> dict[str, Any]:
        """The chat template's variables for it."""
        reads = self._prompts.reads
        if effort is None or (effort == "none" and not self._thinks):
            return {}
        if effort in ("none", "medium") and reads("enable_thinking"):
            return {"enable_thinking": effort != "none"}
        if effort != "none" and reads("reasoning_effort"):
            return {"reasoning_effort": effort}
        known = "only none and medium" if reads("enable_thinking") else "no such setting"
        message = f"reasoning_effort cannot be {effort}: this model has {known}."
        raise RefusalError(message, "reasoning_effort", code="unsupported_value")

    def _thinking(self, ids: list[int]) -> Thinking | None:
        """None if the answer cannot start with reasoning."""
        if not self._marks:
            return None
        (opening, closing), tail = self._marks, self._model.tokenizer.decode(ids[-_TAIL:]).rstrip()
        is_over = tail.endswith(closing.strip())
        return None if is_over else Thinking(opening, closing, tail.endswith(opening.strip()))

    def _native_reader(self, ids: list[int], tools: list[Any]) -> Reader:
        fields = {n: x for n, x in self._native["fields"].items() if tools or n != "tool_calls"}
        template = self._native | {"fields": fields}
        return ParsedReader(self._model.tokenizer, template, ids[-_TAIL:], tools)

    def _own_reader(self, thinking: Thinking | None, calls: Any) -> Reader:
        """For what grammars let a model write, and for models with no response template."""
        if not (thinking or calls):
            return PlainReader(self._model.tokenizer)
        fields: dict[str, Any] = {"content": {}} | ({"tool_calls": calls} if calls else {})
        if thinking:
            at_the_start = rf"\A\s*{re.escape(thinking.open.strip())}"
            fields["reasoning_content"] = {"open_pattern": at_the_start, "close": thinking.close}
        before = thinking.open if thinking and thinking.has_begun else ""
        template = {"start_anchor_pattern": r"\A", "fields": fields}
        return ParsedReader(self._model.tokenizer, template, before, None)
