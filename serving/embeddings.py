"""`/v1/embeddings`, for a SentenceTransformer."""

import asyncio
import base64
import copy
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, field_validator

from fxlathe.serving.bodies import Body, some
from fxlathe.serving.errors import RefusalError, too_long
from fxlathe.serving.guard import on_a_thread
from fxlathe.serving.prompts import check_length

_MOST_INPUTS = 2048
_TOKENS_AT_ONCE = 2048  # Requests take turns at this size.
_Input = Annotated[str, Field(min_length=1)]


class Embedding(Body):
    input: _Input | Annotated[list[_Input], some(1, _MOST_INPUTS)]
    dimensions: Annotated[int, Field(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"

    @field_validator("input", mode="before")
    @classmethod
    def _is_text(cls, given: Any) -> Any:
        if isinstance(given, list) and given and isinstance(given[0], int | list):
            raise ValueError(
                "it takes text, since clients make token ids with another model's tokenizer. In "
                "LangChain, pass check_embedding_ctx_length=False"
            )
        return given


class Embedder:
    def __init__(self, model: Any) -> None:
        self._model, self._thread = model, ThreadPoolExecutor(1, "fxlathe-embeddings")
        model.tokenizer.split_special_tokens = True
        self._tokenizer = copy.deepcopy(model.tokenizer)  # The model's own pads and truncates.
        self._prefix = model.prompts.get(model.default_prompt_name) or ""
        self.context: int = model.max_seq_length
        for texts in (["a b c"], ["a b c d e", "a"]):  # Traces both forms of a batch.
            self._width = self._thread.submit(self._encode, texts).result().shape[1]

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _encode(self, texts: list[str]) -> Any:
        vectors = self._model.encode(texts, batch_size=len(texts), show_progress_bar=False)
        return vectors.astype(np.float32)

    def _length(self, text: str, param: str) -> int:
        check_length(len(text), self.context, param)
        length = len(self._tokenizer.encode(self._prefix + text, verbose=False))
        if length > self.context:
            raise too_long(self.context, f"{param} has {length}. Cut it into parts.", param)
        return length

    async def embed(self, body: Embedding, name: str) -> dict[str, Any]:
        if (body.dimensions or 0) > self._width:
            raise RefusalError(f"dimensions may be at most {self._width}.", "dimensions")
        texts, loop = (
            [body.input] if type(body.input) is str else body.input,
            asyncio.get_running_loop(),
        )
        lengths = await on_a_thread(
            lambda: [self._length(text, f"input[{at}]") for at, text in enumerate(texts)]
        )
        vectors = np.empty((len(texts), self._width), np.float32)
        left = sorted(range(len(texts)), key=lengths.__getitem__, reverse=True)
        while left:
            count = max(_TOKENS_AT_ONCE // max(lengths[left[0]], 1), 1)
            batch, left = left[:count], left[count:]
            chosen = [texts[at] for at in batch]
            vectors[batch] = await loop.run_in_executor(self._thread, self._encode, chosen)
        if not np.isfinite(vectors).all():
            raise FloatingPointError("the model's embeddings are not finite.")
        if body.dimensions not in (None, self._width):
            vectors = vectors[:, : body.dimensions]
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        data = [
            {"object": "embedding", "index": at, "embedding": _written(row, body.encoding_format)}
            for at, row in enumerate(vectors)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(lengths))
        return {"object": "list", "data": data, "model": name, "usage": usage}


def _written(vector: Any, format: str) -> Any:
    if format == "float":
        return vector.tolist()
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()
