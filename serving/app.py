"""The routes."""

import dataclasses
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from fxlathe.serving.chats import ChatChoices
from fxlathe.serving.completions import Completion, Completions
from fxlathe.serving.dialogue import Dialogue
from fxlathe.serving.embeddings import Embedder, Embedding
from fxlathe.serving.errors import RefusalError, invalid_body
from fxlathe.serving.exchange import Exchange, Rules
from fxlathe.serving.guard import Guard, Policy, on_a_thread
from fxlathe.serving.language_model import LanguageModel, choices_of
from fxlathe.serving.messages import Chat
from fxlathe.serving.metrics import Metrics
from fxlathe.serving.prompts import Prompts
from fxlathe.serving.replies import reply
from fxlathe.serving.response_body import ResponseBody
from fxlathe.serving.responses import Responder
from fxlathe.serving.worker import Worker


@dataclasses.dataclass(frozen=True)
class Writer:
    """The parts that serve a language model."""

    model: LanguageModel
    prompts: Prompts
    dialogue: Dialogue
    worker: Worker

    @property
    def context(self) -> int:
        return self.model.limits.context


class _Routes:
    def __init__(self, served: Writer | Embedder, names: list[str]) -> None:
        self._served, self._names, self._started = served, names, int(time.time())
        self.metrics = Metrics()
        if isinstance(served, Writer):
            self.metrics.watch(served.worker.scheduler)

    def _name(self, asked: str | None) -> str:
        if asked and asked not in self._names:
            message = f"the model here is {self._names[0]}, not {asked}."
            raise RefusalError(message, "model", 404, "model_not_found")
        return asked or self._names[0]

    def _writer(self) -> Writer:
        if not isinstance(self._served, Writer):
            raise RefusalError("this model writes no text. Use /v1/embeddings.", "model")
        return self._served

    async def _start(self, request: Request, build: Callable[[], Exchange]) -> Exchange:
        exchange = await on_a_thread(build)
        exchange.start(request.state.arrived)
        request.state.cleanup.callback(self._end, request, exchange)
        return exchange

    def _end(self, request: Request, exchange: Exchange) -> None:
        exchange.close()
        prompt, cached, new, _ = exchange.usage
        self._count(request, prompt=prompt, cached=cached, new=new)

    def _count(self, request: Request, **tokens: int) -> None:
        for kind, count in tokens.items():
            self.metrics.tokens.labels(kind).inc(count)
        request.state.note = ", tokens: " + ", ".join(f"{n} {kind}" for kind, n in tokens.items())

    def _chat(self, body: Chat) -> Exchange:
        writer = self._writer()
        order, rules = writer.dialogue.prepare(body)
        orders = choices_of(order, body.n)
        return Exchange(writer.worker, self.metrics, body, orders, rules, body.n)

    async def chat(self, body: Chat, request: Request) -> Response:
        name, choices = self._name(body.model), ChatChoices(self._writer().model, body)
        exchange = await self._start(request, lambda: self._chat(body))
        return await reply(exchange, body, name, choices)

    async def complete(self, body: Completion, request: Request) -> Response:
        name, writer = self._name(body.model), self._writer()
        texts = await on_a_thread(lambda: Completions(writer.model, writer.prompts, body))
        parts = (
            writer.worker,
            self.metrics,
            body,
            texts.orders,
            Rules(texts.reader, format=texts.format),
        )
        exchange = await self._start(request, lambda: Exchange(*parts, copies=body.n))
        return await reply(exchange, body, name, texts)

    async def respond(self, body: ResponseBody, request: Request) -> Response:
        name = self._name(body.model)
        try:
            exchange = await self._start(request, lambda: self._chat(body.as_chat()))
        except ValidationError as error:
            raise RefusalError(f"input: {error.errors()[0]['msg']}.", "input") from None
        return await Responder(self._writer().model, body, name, exchange).reply()

    async def embed(self, body: Embedding, request: Request) -> Response:
        name = self._name(body.model)
        if not isinstance(self._served, Embedder):
            raise RefusalError(
                "this model has no embeddings. Serve a SentenceTransformer.", "model"
            )
        result = await self._served.embed(body, name)
        self._count(request, prompt=result["usage"]["prompt_tokens"])
        return JSONResponse(result)

    async def model(self, name: str) -> dict[str, Any]:
        context = self._served.context
        own = {"id": self._name(name), "created": self._started, "max_model_len": context}
        return {"object": "model", "owned_by": "fxlathe", **own}

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self.model(name) for name in self._names]}

    async def health(self) -> dict[str, str]:
        if isinstance(self._served, Writer) and self._served.worker.failure is not None:
            raise RefusalError("the model has failed.", status=503)
        return {"status": "ok"}

    async def show_metrics(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _invalid(_: Request, error: Any) -> Response:
    return invalid_body(error.errors(), error.body).response()


async def _no_route(_: Request, error: Any) -> Response:
    return RefusalError(f"{error.detail}.", status=error.status_code).response(error.headers)


def make_app(served: Writer | Embedder, names: list[str], policy: Policy) -> FastAPI:
    routes = _Routes(served, names)
    app = FastAPI(
        title="fxlathe",
        version=version("fxlathe"),
        docs_url=None,  # Its page would load scripts from elsewhere.
        redoc_url=None,
        telemetry={"logs": False},  # They would hold the values of a refused body.
        exception_handlers={RequestValidationError: _invalid, HTTPException: _no_route},
    )
    refused: Any = {"4XX": {"description": "An object with an `error`, as OpenAI's API gives it."}}
    app.post("/v1/chat/completions", responses=refused)(routes.chat)
    app.post("/v1/completions", responses=refused)(routes.complete)
    app.post("/v1/responses", responses=refused)(routes.respond)
    app.post("/v1/embeddings", responses=refused)(routes.embed)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}", responses=refused)(routes.model)
    app.get("/health")(routes.health)
    app.get("/metrics", response_class=Response)(routes.show_metrics)
    app.add_middleware(Guard, policy, routes.metrics)
    if policy.origins:
        allowed: Any = {"allow_methods": ("GET", "POST"), "allow_headers": ("*",)}
        app.add_middleware(CORSMiddleware, policy.origins, **allowed)
    return app
