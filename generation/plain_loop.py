"""The plain loop: the model's own `generate`, with fxlathe's choice of each token."""

import contextlib
import math
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.compression.language_models import context_of
from fxlathe.generation.errors import too_long_past
from fxlathe.generation.request import Request

# `generate` may keep state in a model, or put hooks on it, so each runs one at a time.
_locks: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def run(model: Any, request: Request, emit: Callable[[Tensor], None] = lambda _: None) -> None:
    """Finishes a request. Tokens that it has already are forced, to give the model's own state."""
    from transformers import LogitsProcessorList, StoppingCriteriaList

    device, length = request.prompt.device, request.prompt.shape[1]

    def check(ids: Any) -> None:
        text = torch.from_numpy(request.ids[:, :length])
        if not (isinstance(ids, Tensor) and torch.equal(ids.cpu(), text)):
            raise ValueError(
                f"{type(model).__name__}.generate does more than add tokens to the prompt, which "
                "fxlathe cannot follow. Use model.generate."
            )

    def choose(ids: Tensor, logits: Tensor) -> Tensor:
        nonlocal length
        check(ids)
        if length == request.ids.shape[1]:
            emit(request.advance(logits.to(device)))
        tokens, length = ids.new_tensor(request.ids[:, length, None]), length + 1
        # A finished row's pad token may lie outside the vocabulary. `generate` puts it in.
        tokens = tokens.clamp(0, logits.shape[1] - 1)
        return torch.full_like(logits, -math.inf).scatter_(1, tokens, 0)

    def is_done(ids: Tensor, scores: Any) -> bool:
        return not request.left and length == request.ids.shape[1]

    try:
        with _locks.setdefault(model, threading.RLock()):
            result = model.generate(
                input_ids=request.prompt,
                attention_mask=request.prompt.new_tensor(request.mask[:, :length]),
                logits_processor=LogitsProcessorList([choose]),
                stopping_criteria=StoppingCriteriaList([is_done]),
                **request.settings.for_transformers(),
                **request.extras,
            )
    except TypeError as error:
        if "multiple values" not in str(error):
            raise
        raise ValueError(
            f"{type(model).__name__}.generate fixes a setting itself ({error}). Use model.generate."
        ) from error
    except (IndexError, RuntimeError) as error:
        too_long_past(context_of(model), length, error)
    check(None if request.left else result)


def stream(model: nn.Module, request: Request) -> Iterator[Tensor]:
    """`generate` cannot pause, so a thread runs it, ahead of the reader."""
    tokens: queue.SimpleQueue[Tensor | None] = queue.SimpleQueue()
    closed, kind = threading.Event(), request.prompt.device.type
    modes: list[Any] = [
        torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)),
        torch.inference_mode(torch.is_inference_mode_enabled()),
    ]

    def emit(token: Tensor) -> None:
        if closed.is_set() and request.mesh is None:  # Ranks would stop at different tokens.
            raise CancelledError
        tokens.put(token)

    def work() -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(tokens.put, None)
            for mode in modes:
                stack.enter_context(mode)
            run(model, request, emit)

    request.sampler.detach_from_torchs_generator()
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(work)
        try:
            while (token := tokens.get()) is not None:
                yield token
        finally:
            closed.set()
    outcome.result()
