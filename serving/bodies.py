"""What requests have in common. A field that no body declares is refused by its name."""

import itertools
from typing import Annotated, Any, ClassVar, Literal

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, model_validator

from fxlathe.serving.errors import RefusalError

MOST_CHOICES, MOST_TOP_LOGPROBS = 128, 20
_MOST_FIELDS = 64

Count = Annotated[int, Field(ge=0, lt=2**31)]
TopCount = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Stop = Annotated[str, Field(max_length=256)]
_Biases = Annotated[dict[Count, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)]


def some(least: int = 0, most: int | None = None) -> Any:
    """For a list. Past its first bad item, a long one would cost an error for each."""
    return Field(min_length=least, max_length=most, fail_fast=True)


class Part(BaseModel):
    """An object in a body. As with OpenAI, null stands for a field that is left out."""

    model_config = ConfigDict(extra="forbid")
    harmless: ClassVar[tuple[str, ...]] = ()
    """Fields that cannot change an answer."""

    @model_validator(mode="before")
    @classmethod
    def _present(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {name: x for name, x in given.items() if x is not None and name not in cls.harmless}
        # So many have an unknown one among them, and each would cost an error.
        return dict(itertools.islice(kept.items(), _MOST_FIELDS))


class Body(Part):
    harmless = (
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("client_metadata", "max_tool_calls"),  # That counts only built-in tools.
    )
    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_json(cls, given: Any) -> Any:
        """Python's parser lets more through than tokenizers, templates and grammars take."""
        try:
            pydantic_core.from_json(pydantic_core.to_json(given), allow_inf_nan=False)
        except ValueError:
            raise ValueError(
                "it holds NaN, infinity or half of a surrogate pair, or is nested over 200 deep"
            ) from None
        return given


class StreamOptions(Part):
    harmless = ("include_obfuscation",)
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Sampling(Body):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: _Share | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] | None = None
    logit_bias: _Biases = {}
    stop: _Stop | Annotated[list[_Stop], some(most=32)] = []
    min_tokens: Count = 0
    ignore_eos: bool = False

    def check_can_end(self) -> None:
        """A grammar's last token has to be able to end the answer."""
        for name in (name for name in ("ignore_eos", "min_tokens") if getattr(self, name)):
            raise RefusalError(f"{name} cannot go with a schema or with tools.", name)


class Schema(Part):
    harmless = ("name", "description", "strict")
    schema_: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self

    @property
    def enforced(self) -> dict[str, Any] | None:
        return None if self.type == "text" else (self.json_schema or Schema()).schema_
