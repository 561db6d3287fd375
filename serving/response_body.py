"""The body of `/v1/responses`, and the chat that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from fxlathe.serving.bodies import Part, some
from fxlathe.serving.messages import (
    MOST_MESSAGES,
    MOST_PARTS,
    MOST_TOOLS,
    Chat,
    Conversing,
    Detail,
    Function,
    Limit,
    Name,
    Named,
)

LOGPROBS = "message.output_text.logprobs"


class _Text(Part):
    harmless = ("annotations", "logprobs", "parsed")
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class _Image(Part):
    type: Literal["input_image"]
    image_url: str
    detail: Detail = "auto"


_Content = (
    str
    | Annotated[list[Annotated[_Text | _Image, Field(discriminator="type")]], some(most=MOST_PARTS)]
)


class _Item(Part):
    harmless = ("id", "status", "phase", "parsed_arguments")


class _Message(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Call(_Item):
    type: Literal["function_call"]
    call_id: str
    name: Name
    arguments: str


class _Result(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: _Content


class _Reasoning(_Item):
    type: Literal["reasoning"]
    summary: Annotated[list[_Text], some()] = []
    content: Annotated[list[_Text], some()] = []


def _type_of(item: Any) -> str:
    return str(item.get("type") or "message") if isinstance(item, dict) else "message"


_AnyItem = Annotated[
    Annotated[_Message, Tag("message")]
    | Annotated[_Call, Tag("function_call")]
    | Annotated[_Result, Tag("function_call_output")]
    | Annotated[_Reasoning, Tag("reasoning")],
    Discriminator(_type_of),
]


class _Tool(Function):
    type: Literal["function"]


class _NamedTool(Named):
    type: Literal["function"]


class _AllowedTools(Part):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[_NamedTool], some(1, MOST_TOOLS)]


class _PlainFormat(Part):
    type: Literal["text", "json_object"]


class _SchemaFormat(Part):
    type: Literal["json_schema"]
    name: str = "answer"
    description: str | None = None
    strict: bool | None = None
    schema_: dict[str, Any] = Field(alias="schema")


class _TextOptions(Part):
    format: Annotated[_PlainFormat | _SchemaFormat, Field(discriminator="type")] = _PlainFormat(
        type="text"
    )
    verbosity: Literal["medium"] = "medium"


class _Effort(Part):
    harmless = ("summary", "generate_summary")  # All of the reasoning is returned.
    effort: Name | None = None


class ResponseBody(Conversing):
    input: str | Annotated[list[_AnyItem], some(1, MOST_MESSAGES - 1)]
    instructions: str | None = None
    max_output_tokens: Limit = None
    include: Annotated[
        list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]], some()
    ] = []
    text: _TextOptions = _TextOptions()
    tools: Annotated[list[_Tool], some(most=MOST_TOOLS)] = []
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[_NamedTool | _AllowedTools, Field(discriminator="type")]
    ) = "auto"
    reasoning: _Effort = _Effort()
    background: Literal[False] = False
    truncation: Literal["disabled", "auto"] = "disabled"  # A prompt that needs it is refused.

    def as_chat(self) -> Chat:
        shared = self.model_dump(include=set(Conversing.model_fields))
        format: dict[str, Any] = {"type": self.text.format.type}
        if isinstance(self.text.format, _SchemaFormat):
            format["json_schema"] = {"schema": self.text.format.schema_}
        choice: Any = self.tool_choice
        if isinstance(choice, _AllowedTools):
            allowed = {"mode": choice.mode, "tools": list(map(_nested, choice.tools))}
            choice = {"type": choice.type, "allowed_tools": allowed}
        own = {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "logprobs": LOGPROBS in self.include or self.top_logprobs > 0,
            "response_format": format,
            "tools": list(map(_nested, self.tools)),
            "tool_choice": _nested(choice) if isinstance(choice, _NamedTool) else choice,
            "reasoning_effort": self.reasoning.effort,
        }
        return Chat.model_validate(shared | own)

    def _messages(self) -> list[dict[str, Any]]:
        """The assistant's reasoning, text and calls are items in turn, and one message."""
        messages: list[dict[str, Any]] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        for item in self.input:
            if isinstance(item, _Result):
                result = {"role": "tool", "tool_call_id": item.call_id}
                messages.append(result | {"content": _parts(item.output)})
            elif isinstance(item, _Message) and item.role != "assistant":
                messages.append({"role": item.role, "content": _parts(item.content)})
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": [], "tool_calls": []})
                _add_to_answer(messages[-1], item)
        return messages


def _nested(tool: _Tool | _NamedTool) -> dict[str, Any]:
    return {"type": "function", "function": tool.model_dump(exclude={"type"})}


def _parts(content: Any) -> list[dict[str, Any]]:
    return [
        {"type": "image_url", "image_url": {"url": part.image_url, "detail": part.detail}}
        if isinstance(part, _Image)
        else {"type": "text", "text": part if isinstance(part, str) else part.text}
        for part in ([content] if isinstance(content, str) else content)
    ]


def _add_to_answer(message: dict[str, Any], item: _Message | _Call | _Reasoning) -> None:
    if isinstance(item, _Message):
        message["content"] += _parts(item.content)
    elif isinstance(item, _Call):
        function = {"name": item.name, "arguments": item.arguments}
        message["tool_calls"].append({"id": item.call_id, "function": function})
    else:
        message["reasoning_content"] = "\n".join(x.text for x in item.content or item.summary)
