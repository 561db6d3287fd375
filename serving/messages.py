"""The body of a chat request."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool, model_validator

from fxlathe.serving.bodies import (
    MOST_CHOICES,
    Part,
    ResponseFormat,
    Sampling,
    TopCount,
    some,
)

MOST_MESSAGES, MOST_PARTS, MOST_TOOLS = 8192, 1024, 256

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
# Clients of llama.cpp's server send -1 for none.
Limit = Annotated[
    Annotated[int, Field(ge=1, lt=2**31)] | None, BeforeValidator(lambda x: None if x == -1 else x)
]
Detail = Literal["auto", "low", "high", "original"]
_Variable = StrictBool | int | Annotated[str, Field(max_length=4096)]
Variables = Annotated[dict[Name, _Variable], Field(max_length=16)]


class TextPart(Part):
    harmless = ("cache_control",)
    type: Literal["text"]
    text: str


class ImageUrl(Part):
    url: str
    detail: Detail = "auto"


class ImagePart(Part):
    type: Literal["image_url"]
    image_url: ImageUrl


class Audio(Part):
    data: str
    format: Literal["wav", "mp3"]


class AudioPart(Part):
    type: Literal["input_audio"]
    input_audio: Audio


Content = Annotated[TextPart | ImagePart | AudioPart, Field(discriminator="type")]


class Called(Part):
    harmless = ("parsed_arguments",)
    name: Name
    arguments: str


class ToolCall(Part):
    harmless = ("index",)
    id: str = ""
    type: Literal["function"] = "function"
    function: Called


class Message(Part):
    # Clients send an answer back as they got it.
    harmless = ("annotations", "parsed", "provider_specific_fields", "id", "type", "cache_control")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[Content], some(most=MOST_PARTS)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Annotated[list[ToolCall], some(most=MOST_TOOLS)] = []
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _only_the_assistant_calls(self) -> "Message":
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only a message of the assistant has tool_calls")
        return self


class Function(Part):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Part):
    type: Literal["function"]
    function: Function


class Named(Part):
    name: Name


class NamedTool(Part):
    type: Literal["function"]
    function: Named


class Allowed(Part):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], some(1, MOST_TOOLS)]


class AllowedTools(Part):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class Conversing(Sampling):
    """The fields that a chat and a response spell alike."""

    top_logprobs: TopCount = 0
    parallel_tool_calls: bool = True
    chat_template_kwargs: Variables = {}


class Chat(Conversing):
    messages: Annotated[list[Message], some(1, MOST_MESSAGES)]
    max_tokens: Limit = None
    max_completion_tokens: Limit = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    logprobs: bool = False
    response_format: ResponseFormat = ResponseFormat()
    tools: Annotated[list[Tool], some(most=MOST_TOOLS)] = []
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[NamedTool | AllowedTools, Field(discriminator="type")]
    ) = "auto"
    reasoning_effort: Name | None = None
    modalities: Annotated[list[Literal["text"]], some(1, 1)] = ["text"]
    verbosity: Literal["medium"] = "medium"
