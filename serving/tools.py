"""The tools of a chat request: which may be called, and how a model learns of them."""

import contextlib
import copy
import functools
import itertools
import json
import operator
from collections.abc import Callable, Iterator
from typing import Any

from fxlathe.serving.errors import RefusalError
from fxlathe.serving.grammar import (
    CLOSE_CALL,
    LONGEST_SCHEMA,
    OPEN_CALL,
    Grammars,
    objects_in,
    too_large,
)
from fxlathe.serving.messages import AllowedTools, Chat, Function, NamedTool
from fxlathe.serving.readers import Call, Reader

Turn = dict[str, Any]
"""A message as a processor's chat template takes it: its content is a list of parts."""

_OFFER = f"""You can call these functions:
%s

To call one, write:
{OPEN_CALL}
{{"name": "the function's name", "arguments": {{"an argument": "its value"}}}}
{CLOSE_CALL}"""


class Toolbox:
    def __init__(self, body: Chat, grammars: Grammars, reader: Callable[[], Reader]) -> None:
        """`reader` makes one for calls in the form that grammars give them."""
        self._grammars, self._reader = grammars, reader
        choice, offered = body.tool_choice, {x.function.name: x.function for x in body.tools}
        if len(offered) < len(body.tools):
            raise RefusalError("two of the tools have one name.", "tools")
        names, self.is_required, self.several = list(offered), False, body.parallel_tool_calls
        if isinstance(choice, NamedTool):
            names, self.is_required, self.several = [choice.function.name], True, False
        elif isinstance(choice, AllowedTools):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            choice = choice.allowed_tools.mode
        self.is_required |= choice == "required"
        if unknown := [name for name in names if name not in offered]:
            raise RefusalError(f"tool_choice names {unknown[0]}, which is no tool.", "tool_choice")
        self.offered = [x.model_dump(exclude_defaults=True) for x in body.tools]
        """As chat templates take them."""
        if len(json.dumps(self.offered)) > 4 * LONGEST_SCHEMA:
            raise RefusalError(f"tools takes over {4 * LONGEST_SCHEMA} bytes.", "tools")
        self._allowed = {name: offered[name] for name in names}
        self._tools, self._validators = body.tools, dict[str, Any]()

    def check_strict(self) -> None:
        for at, function in enumerate(tool.function for tool in self._tools):
            if function.strict:
                checked = self._grammars.checked(_schema_of(function), f"tools[{at}]")
                self._validators[function.name] = checked

    def schemas(self) -> dict[str, dict[str, Any]]:
        """Of the tools that may be called. One that is not strict is followed where it can be."""
        grammars, schemas = self._grammars, {}
        for name, function in self._allowed.items():
            schema = _schema_of(function)
            is_beyond = too_large(schema) or grammars.fault(grammars.of(schema))
            schemas[name] = {"type": "object"} if is_beyond else schema
        return schemas

    def allows(self, call: Call) -> bool:
        function = self._allowed.get(call.name) if isinstance(call.name, str) else None
        if function is None or not isinstance(call.arguments, dict):
            return False
        try:
            json.dumps(call.arguments, ensure_ascii=False, allow_nan=False).encode()
        except ValueError:
            return False
        return not function.strict or self._validators[call.name].is_valid(call.arguments)

    def for_one_call(self) -> tuple[str, Reader]:
        return self._grammars.of(None, self.schemas()), self._reader()


def _schema_of(function: Function) -> dict[str, Any]:
    """A function takes no arguments besides those that it lists, unless its schema says so."""
    schema = {"properties": {}} if not function.parameters else function.parameters
    closed = {"additionalProperties": False} if "properties" in schema else {}
    return closed | schema | {"type": "object"}


def with_types(offered: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For the response parser, which casts an argument by its type, and follows no `$ref`."""
    tools = copy.deepcopy(offered)
    for schema in (tool["function"].get("parameters", {}) for tool in tools):
        for each in [x for x in objects_in(schema) if isinstance(x.get("$ref"), str)]:
            with contextlib.suppress(LookupError, TypeError):
                target = functools.reduce(operator.getitem, each["$ref"].split("/")[1:], schema)
                each["type"] = target["type"]
    return tools


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def in_words(turns: list[Turn], offered: list[dict[str, Any]]) -> list[Turn]:
    """For a chat template that knows no tools: the same chat, in plain turns."""
    turns = list(_without_tools(turns))
    if offered:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in offered)
        first, offer = turns[0], text_part(_OFFER % listed)
        is_system = first["role"] == "system"
        parts = [*first["content"], offer] if is_system else [offer, *first["content"]]
        turns[0] = first | {"content": parts}
    return turns


def _without_tools(turns: list[Turn]) -> Iterator[Turn]:
    # One turn for the results of several calls, since many templates want the roles to alternate.
    for is_result, group in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
        if is_result:
            marks = text_part("<tool_response>"), text_part("</tool_response>")
            parts = [part for turn in group for part in (marks[0], *turn["content"], marks[1])]
            yield {"role": "user", "content": parts}
            continue
        for turn in group:
            calls = (
                json.dumps(x["function"], ensure_ascii=False) for x in turn.get("tool_calls", ())
            )
            written = [text_part(f"{OPEN_CALL}\n{call}\n{CLOSE_CALL}") for call in calls]
            yield turn | {"content": [*turn["content"], *written], "tool_calls": None}
