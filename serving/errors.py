"""Errors in OpenAI's shape."""

import logging
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi.responses import JSONResponse

log = logging.getLogger("fxlathe.serving")

_KINDS = {401: "authentication_error", 429: "rate_limit_error"}
_LONGEST_MESSAGE = 600  # It may quote a part of the request.


class RefusalError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(_printable(message))
        self.param, self.status, self.code = param and _printable(param), status, code

    @property
    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _KINDS.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self, headers: Mapping[str, str] | None = None) -> JSONResponse:
        return JSONResponse(self.body, self.status, headers)


def _printable(text: str) -> str:
    return text[:_LONGEST_MESSAGE].encode(errors="replace").decode()


def too_long(context: int, cause: str, param: str) -> RefusalError:
    """Clients know this error by its code, and some by its first words."""
    message = f"This model's maximum context length is {context} tokens, and {cause}"
    return RefusalError(message, param, code="context_length_exceeded")


def as_refusal(error: Exception) -> RefusalError:
    """Logs a fault of ours without its message, which may quote a prompt."""
    if isinstance(error, RefusalError):
        return error
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("A request failed with %s:\n%s", type(error).__name__, frames.rstrip())
    return RefusalError(f"{type(error).__name__}: {error}", status=500)


def invalid_body(errors: Sequence[Mapping[str, Any]], body: Any) -> RefusalError:
    """From pydantic's errors. Of a union's members, the one that got furthest says the most."""
    if errors[0]["type"] == "json_invalid":
        return RefusalError(f"the body is not JSON: {errors[0]['ctx']['error']}.")
    path, error = max(((_path(x, body), x) for x in errors[:64]), key=lambda pair: len(pair[0]))
    name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)[1:]
    if error["type"] == "extra_forbidden":
        message = f"{name} is not supported. Leave it out."
        return RefusalError(message, name, code="unsupported_parameter")
    cause = error["msg"].removeprefix("Value error, ").rstrip(".")
    return RefusalError(f"{name or 'the body'}: {cause}.", name or None)


def _path(error: Mapping[str, Any], body: Any) -> list[Any]:
    """Its place in the body, without the names that pydantic gives the members of a union."""
    path = []
    for key in error["loc"][1:]:
        is_index = isinstance(body, list) and isinstance(key, int)
        if is_index or (isinstance(body, dict) and key in body):
            path.append(key)
            body = body[key]
    return [*path, error["loc"][-1]] if error["type"] == "missing" and body is not None else path
