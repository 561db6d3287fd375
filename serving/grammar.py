"""Holds an answer to a JSON schema, or to calls of some tools, with llguidance."""

import functools
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jsonschema_rs
import numpy as np
from jsonschema_rs import Validator
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor

from fxlathe.serving.errors import RefusalError

OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"
LONGEST_SCHEMA, _MOST_PROPERTIES = 1 << 18, 256

# With free white space, a small model can go on writing nothing else.
_SPELLING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = LLParserLimits(verbose_errors=False)


class Thinking(NamedTuple):
    """The marks around a model's reasoning."""

    open: str
    close: str
    has_begun: bool
    """Whether the prompt ends with `open`."""


def objects_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for each in value.values() if type(value) is dict else value if type(value) is list else ():
        yield from objects_in(each)


def too_large(schema: Mapping[str, Any]) -> str:
    """Why it is, or nothing. A grammar's cost grows with the square of an object's properties."""
    if len(json.dumps(schema)) > LONGEST_SCHEMA:
        return f"it takes over {LONGEST_SCHEMA} bytes."
    listed = (each.get("properties") for each in objects_in(schema))
    is_wide = any(isinstance(each, dict) and len(each) > _MOST_PROPERTIES for each in listed)
    return f"an object has over {_MOST_PROPERTIES} properties." if is_wide else ""


class Grammars:
    def __init__(self, tokenizer: Any, ends: list[int]) -> None:
        """Raises `ValueError` for a tokenizer whose tokens' bytes llguidance cannot tell."""
        if not ends:
            raise ValueError("it has no end token")
        self.tokenizer: LLTokenizer = from_tokenizer(tokenizer, eos_token=ends)
        self._compiled = functools.lru_cache(64)(self._compile)

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # Shows a schema that nothing satisfies.
        return matcher

    def fault(self, grammar: str) -> str:
        """Why it cannot be enforced, or nothing."""
        return self._compiled(grammar).get_error().partition("\n")[0]

    def checked(self, schema: Mapping[str, Any], param: str) -> Validator:
        """A judge of finished answers: a grammar has gaps, as at the ends of narrow ranges."""
        if fault := too_large(schema) or self.fault(self.of(schema)):
            raise RefusalError(f"{param} has a schema that cannot be enforced: {fault}", param)
        options: Any = {"offline": True, "pattern_options": jsonschema_rs.RegexOptions()}
        try:
            return jsonschema_rs.validator_for(dict(schema), validate_formats=False, **options)
        except ValueError as error:
            cause = str(error).partition("\n")[0]
            raise RefusalError(f"{param} has a schema that is not valid: {cause}", param) from None

    def of(
        self,
        schema: Mapping[str, Any] | None,
        tools: Mapping[str, Mapping[str, Any]] | None = None,
        several: bool = False,
        thinking: Thinking | None = None,
    ) -> str:
        """For any reasoning, and then a value of `schema` or calls with the schemas of `tools`."""
        schemas, rules = {"value": schema} if schema is not None else {}, ["GAP: /\\s{1,4}/"]
        answers = ["@value"] if schemas else []
        if tools:
            schemas |= {f"tool{at}": each for at, each in enumerate(tools.values())}
            heads = (json.dumps(f'\n{{"name": "{name}", "arguments": ') for name in tools)
            calls = " | ".join(f"{head} @tool{at}" for at, head in enumerate(heads))
            rules.append(
                f'call: {self._mark(OPEN_CALL)} ({calls}) "}}\\n" {self._mark(CLOSE_CALL)}'
            )
            answers.append('call ("\\n" call)*' if several else "call")
        before = ""
        if thinking:
            close = self._mark(thinking.close)
            rules.append(f"thought{'' if '<[' in close else '[lazy]'}: /(?s:.*)/ {close}")
            opened = f"({self._mark(thinking.open.strip())} thought GAP?)?"
            before = "thought GAP?" if thinking.has_begun else opened
        lark = "\n".join([f"start: {before} ({' | '.join(answers)})", *rules])
        named = [
            {"name": name, "json_schema": {**each, "x-guidance": _SPELLING}}
            for name, each in schemas.items()
        ]
        return json.dumps({"grammars": [{"lark_grammar": lark}, *named]})

    def _mark(self, text: str) -> str:
        """In Lark. No text matches a special token."""
        table, words = self.tokenizer, []
        tokens = table.tokenize_str(text, parse_special=True)
        if not any(map(table.is_special_token, tokens)):
            return json.dumps(text)
        for is_special, group in itertools.groupby(tokens, table.is_special_token):
            run = list(group)
            words += (
                [f"<[{x}]>" for x in run] if is_special else [json.dumps(table.decode_str(run))]
            )
        return " ".join(words)

    def constraint(self, grammar: str) -> "Constraint":
        return Constraint(self._compiled(grammar).deep_copy())


class Constraint:
    """A logits processor for one text."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher, self._read = matcher, -1

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        matcher, values = self._matcher, scores[0]
        if self._read >= 0:
            matcher.consume_tokens(ids.numpy(force=True)[0, self._read :].tolist())
        self._read, mask = ids.shape[1], np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            cause = matcher.get_error().partition("\n")[0]
            raise RefusalError(f"the schema could not be followed to its end: {cause}")
        allowed = np.unpackbits(mask, count=len(values), bitorder="little")
        if scores.is_cpu:
            np.copyto(values.numpy(), -np.inf, where=allowed == 0)
        else:
            values.masked_fill_(scores.new_tensor(allowed) == 0, -np.inf)
        return scores
