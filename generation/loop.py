"""The one loop of generation: feed a request's text to the engine, choose a token, and again."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from fxlathe.generation import hosting
from fxlathe.generation.engine import Engine
from fxlathe.generation.errors import CacheOverflowError, too_long_past
from fxlathe.generation.planning import engine_of
from fxlathe.generation.request import Request
from fxlathe.generation.runner import Feed, Runner
from fxlathe.generation.sequence import KVCache, Sequence
from fxlathe.generation.speculation.verifier import Verifier

REWRITTEN = 8
"""How many of a prompt's last tokens a chat template may write otherwise in the next turn."""


def decode(
    engine: Engine | str,
    model: Callable[[], nn.Module],
    request: Request,
    cache: KVCache | None = None,
    streams: bool = True,
    kv_dtype: torch.dtype | None = None,
) -> Iterator[Tensor]:
    """Runs a request on the engine for as long as that is right, and from there in `hosting`.

    `engine` may be why there is none. `model` is called only if the engine does not last. Every
    token is yielded only if it `streams`.
    """
    held = KVCache() if cache is None else cache
    while not isinstance(engine, str):
        try:
            yield from _on_engine(engine, request, held, held is cache, streams)
            break
        except CacheOverflowError:
            engine = engine_of(model(), kv_dtype := torch.float32)
    del held
    if request.left:
        yield from hosting.finish(model(), request, cache, kv_dtype, streams)


def _resume(runner: Runner, cache: KVCache, request: Request, every: int) -> Sequence:
    """Takes the cache over, cut back to what it shares with one in `every` of these prompts."""
    held, cache._sequence = cache._sequence, None
    ids, mask = request.ids[::every], request.mask[::every]
    sequence = runner.new_sequence(len(ids))
    if held and every > 1 and len(held.ids) == len(request.ids):
        held = held.select(range(0, len(held.ids), every))
    longest = max(len(held or ()), request.ids.shape[1])
    fits = held is not None and held.owner == runner.owner and not runner.plan.is_whole(longest)
    if held and fits and (shared := held.shared_with(ids, mask)):
        sequence = held.cut_back(shared)
    del held  # Before the new state is made.
    with runner.naming_lack_of_memory():
        sequence.reserve(request.ids.shape[1], min(request.left, 256))
    cache._sequence = sequence
    return sequence


def _on_engine(
    engine: Engine, request: Request, cache: KVCache, kept: bool, streams: bool
) -> Iterator[Tensor]:
    """It may leave the request unfinished. The user holds a `kept` cache."""
    plan = engine.runner.plan
    # Where keys depend on later tokens, a text is another without a cache.
    uncached = (
        plan.is_whole(request.ids.shape[1] + request.left - 1) and not request.settings.use_cache
    )
    if not request.left or plan.one_token or uncached:
        return
    prompt = request.prompt.shape[1]
    every = request.copies if request.ids.shape[1] == prompt else 1  # A prompt is read once.
    sequence = _resume(engine.runner, cache, request, every)
    chunk, resumed = plan.chunk(len(sequence.ids)), len(sequence)
    verifier = Verifier.of(request, engine.runner)

    def check_cache() -> None:
        if cache._sequence is not sequence:
            raise RuntimeError("another call has taken over this stream's cache. Use one each.")

    def next_feed() -> Feed | None:
        start, length = len(sequence), request.ids.shape[1]
        if not request.left or (plan.reach is not None and length > plan.reach):
            return None
        check_cache()
        stop = min(start + chunk, length)
        if plan.is_whole(length):  # In just the pieces that `model.generate` reads.
            piece = plan.reread if plan.reread and prompt < plan.reread <= length else prompt
            start, stop = (0, piece) if start < piece else (start, start + 1)
            if start < len(sequence):
                sequence.rewind(start)
        elif kept and start < prompt and plan.form.forgets:
            if start == resumed or length - start <= chunk:  # Few edit the middle of a long turn.
                sequence.snapshot()
            if start + REWRITTEN < length - REWRITTEN < stop:
                stop = length - REWRITTEN
        feed = Feed(sequence, start, request.ids[::every, :stop], request.mask[::every, :stop])
        return verifier.extended(feed) if verifier else feed

    def advance(logits: Tensor) -> Iterable[Tensor]:
        """Each position's tokens that a step gives, once all of the prompt has been read."""
        nonlocal sequence, every
        if verifier and verifier.has_drafted:
            return verifier.tokens(logits)
        if len(sequence) != request.ids.shape[1]:
            return ()
        if verifier:
            verifier.after_plain_step(logits)
        if every > 1:
            rows = torch.arange(len(logits)).repeat_interleave(every)
            sequence = cache._sequence = sequence.select(rows)
            logits, every = logits[rows], 1
        return [request.advance(logits)]

    def onward(logits: Tensor) -> Feed | None:
        for _ in advance(logits):
            pass
        return next_feed()

    # A reader sets the pace, and a user's processor belongs on the user's thread.
    attended = streams or request.has_processors or (verifier and verifier.attended)
    while feed := next_feed():
        try:
            logits = engine.step(feed, None if attended or every > 1 else onward)
        except torch.OutOfMemoryError:
            raise
        except (IndexError, RuntimeError) as error:
            if verifier and verifier.gives_up():
                continue
            reached = max(len(sequence) + chunk, feed.ids.shape[1])
            too_long_past(plan.context, min(reached, request.ids.shape[1]), error)
        for tokens in () if logits is None else advance(logits):
            yield tokens
            if request.left:
                check_cache()
