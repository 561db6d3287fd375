"""What every request passes before it reaches a route, and what ends it when its client leaves."""

import asyncio
import contextlib
import dataclasses
import ipaddress
import secrets
import time
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fxlathe.serving.errors import RefusalError, as_refusal, log
from fxlathe.serving.metrics import Metrics

LARGEST_BODY = 32 << 20
# Parsing takes time and memory for each value, and holds up all other requests.
_MOST_COMMAS, _MOST_BRACKETS = 500_000, 100_000
_SECONDS_FOR_A_BODY = 120
_GONE = 499
_ADVICE = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Policy:
    places: int
    """For requests that run or wait."""
    key: str | None = None
    origins: tuple[str, ...] = ()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"


async def on_a_thread(work: Callable[[], Result]) -> Result:
    """A request keeps its place until its work has ended, even if its client has left."""
    task = asyncio.ensure_future(run_in_threadpool(work))
    try:
        return await asyncio.shield(task)
    finally:
        if not task.done():
            await asyncio.gather(task, return_exceptions=True)


class Guard:
    """`request.state` has when it `arrived`, a `cleanup` stack, and a `note` for the log."""

    def __init__(self, app: ASGIApp, policy: Policy, metrics: Metrics) -> None:
        self._app, self._policy, self._metrics, self._taken = app, policy, metrics, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, status = Request(scope, receive), 0
        request.state.arrived, request.state.note = time.monotonic(), ""

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            with contextlib.ExitStack() as request.state.cleanup:
                self._check(request)
                body = await self._body(request) if request.method == "POST" else b""
                await self._while_connected(scope, body, receive, noting)
        except ClientDisconnect:
            status = _GONE
        except Exception as error:
            refusal = as_refusal(error)
            if not status:
                await refusal.response(_ADVICE.get(refusal.status))(scope, receive, noting)
        self._record(request, status)

    def _check(self, request: Request) -> None:
        policy, headers = self._policy, request.headers
        if (origin := headers.get("origin")) is not None and not {origin, "*"} & {*policy.origins}:
            message = f"a page of {origin} may not call this server. See --allow-origin."
            raise RefusalError(message, status=403)
        # A page's own name may resolve to this machine, and the page is then of the same origin.
        if policy.key is None and not is_loopback(_host_name(headers.get("host", "localhost"))):
            message = "without FXLATHE_API_KEY, the server answers only to localhost."
            raise RefusalError(message, status=403)
        if policy.key is not None and request.scope["path"] != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(key.strip().encode("latin-1"), policy.key.encode())
            if scheme.lower() != "bearer" or not is_right:
                message = "send the server's API key, as Authorization: Bearer KEY."
                raise RefusalError(message, status=401, code="invalid_api_key")

    async def _body(self, request: Request) -> bytes:
        """It takes a place first, so that the queue also bounds the bodies in memory."""
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if kind != "application/json":
            raise RefusalError("send JSON, with Content-Type: application/json.", status=415)
        if self._taken >= self._policy.places:
            message = f"the server has {self._taken} requests already. Try again soon."
            raise RefusalError(message, status=429, code="rate_limit_exceeded")
        self._taken += 1
        request.state.cleanup.callback(self._leave)
        limits = f"{LARGEST_BODY >> 20} MiB, {_MOST_COMMAS} commas and {_MOST_BRACKETS} of [ and {{"
        too_large = RefusalError(f"a body may have at most {limits}.", status=413)
        if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(_SECONDS_FOR_A_BODY):
                async for piece in request.stream():
                    body += piece
                    if len(body) > LARGEST_BODY:
                        raise too_large
        except TimeoutError:
            raise RefusalError(f"the body took over {_SECONDS_FOR_A_BODY} s.", status=408) from None
        if body.count(b",") > _MOST_COMMAS or body.count(b"[") + body.count(b"{") > _MOST_BRACKETS:
            raise too_large
        return bytes(body)

    def _leave(self) -> None:
        self._taken -= 1

    async def _while_connected(
        self, scope: Scope, body: bytes, receive: Receive, send: Send
    ) -> None:
        """A route that only waits for tokens would not notice that its client has gone."""
        messages, is_answered = asyncio.Queue[Message](), False
        messages.put_nowait({"type": "http.request", "body": body})

        async def sending(message: Message) -> None:
            nonlocal is_answered
            is_answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            if not is_answered:
                raise ClientDisconnect

        try:
            async with asyncio.TaskGroup() as tasks:
                watcher = tasks.create_task(watch())
                await self._app(scope, messages.get, sending)
                watcher.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    def _record(self, request: Request, status: int) -> None:
        """By the route, since a path or a query may hold anything."""
        route = getattr(request.scope.get("route"), "path", "other")
        seconds = time.monotonic() - request.state.arrived
        self._metrics.requests.labels(route, status).inc()
        self._metrics.duration.labels(route).observe(seconds)
        if request.method == "POST" or status != 200:
            log.info("%s %d in %.2f s%s", route, status, seconds, request.state.note)


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""
