"""Runs a call in the model's own `generate`, on a twin, with the steps on a plan where one fits."""

import contextlib
import queue
import threading
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.backends.dynamo.entry import compiled_options
from fxlathe.generation.inputs import as_tensors
from fxlathe.generation.own_class import own_class
from fxlathe.generation.planning import engine_of
from fxlathe.generation.probe import device_of
from fxlathe.generation.request import Request
from fxlathe.generation.sequence import KVCache
from fxlathe.generation.settings import all_given, needs_own_loop
from fxlathe.generation.steering import Steering
from fxlathe.generation.step_plan import StepPlan
from fxlathe.kernels.torch_private import original_module

Emit = Callable[[Tensor], None]

_OWN_WAYS = ("generate", "_sample", "_get_logits_processor", "_get_stopping_criteria")


def is_own(
    model: nn.Module, inputs: Mapping[str, Any], chosen: Mapping[str, Any], kv_dtype: Any
) -> bool:
    """Whether only the model's own `generate` can tell what the text starts with, or returns."""
    from transformers import GenerationMixin

    root: Any = original_module(model)
    config, extras = vars(root.generation_config), inputs.keys() - {"input_ids", "attention_mask"}
    if root.config.is_encoder_decoder or "input_ids" not in inputs or "inputs_embeds" in inputs:
        return True
    if needs_own_loop(config, chosen) or root.main_input_name != "input_ids":
        return True
    if extras and all_given(config, chosen).get("num_return_sequences", 1) != 1:
        return True
    inner = getattr(root, "get_base_model", lambda: root)()
    methods = [vars(inner).get(x) or getattr(own_class(inner), x, None) for x in _OWN_WAYS]
    usual = [getattr(GenerationMixin, name) for name in _OWN_WAYS]
    if [getattr(method, "__func__", method) for method in methods] == usual:
        return False
    return bool(extras) or isinstance(engine_of(model, kv_dtype), str)


def _warn(note: StepPlan | str) -> None:
    if isinstance(note, str):
        message = f"fxlathe generates with a slower, plain loop, the model's own, because {note}."
        warnings.warn(message, stacklevel=2)


def run(
    model: nn.Module,
    arguments: Mapping[str, Any],
    request_for: Callable[..., Request],
    cache: KVCache | None,
    kv_dtype: Any,
    emit: Emit | None = None,
    note: Callable[[StepPlan | str], None] = _warn,
    args: tuple[Any, ...] = (),
) -> Any:
    """`model.generate(*args, **arguments)`. Each loop goes by a request from `request_for`."""
    from fxlathe.generation.host import Host  # Slow to import.
    from fxlathe.generation.hosted_loop import Driver

    if original_module(model) is not model and compiled_options(model).hadamard == "prerotated":
        raise ValueError(
            "this needs the model's own generate. That skips torch.compile's wrapper, and so the "
            "transform of hadamard='prerotated'. Use fxlathe.compile(model)."
        )
    config = vars(original_module(model).generation_config)
    if "static" in all_given(config, arguments).get("cache_implementation", ""):
        arguments = {**arguments, "cache_implementation": "dynamic"}  # The plan has its own.
    host = Host(model, cache, kv_dtype, note)
    with host.lock, Driver(host, request_for, emit), host:
        return host.twin.generate(*args, **arguments)


def finish(
    model: nn.Module, request: Request, cache: KVCache | None, kv_dtype: Any, streams: bool
) -> Iterator[Tensor]:
    """Runs a request to its end. Its tokens are yielded only if it `streams`."""
    prompt, settings = request.prompt, request.settings

    def check(ids: Any, expected: Any) -> Request:
        if not (
            isinstance(ids, Tensor) and torch.equal(ids.cpu(), torch.as_tensor(expected).cpu())
        ):
            raise ValueError(
                f"{type(original_module(model)).__name__}.generate does more than add tokens to "
                "the prompt, which fxlathe cannot follow. Use model.generate."
            )
        return request

    def work(emit: Emit | None) -> None:
        mask = prompt.new_tensor(request.mask[:, : prompt.shape[1]])
        inputs = {"input_ids": prompt, "attention_mask": mask, **request.extras}
        arguments = inputs | settings.for_transformers()
        result = run(model, arguments, lambda ids, *_: check(ids, prompt), cache, kv_dtype, emit)
        ids = result["sequences"] if isinstance(result, Mapping) else result
        check(None if request.left else ids, request.ids)

    if streams:
        request.sampler.detach_from_torchs_generator()
        yield from _on_a_thread(work, prompt.device.type, request.mesh)
    else:
        work(None)


def generate(
    model: nn.Module,
    inputs: Mapping[str, Any],
    chosen: Mapping[str, Any],
    cache: KVCache | None,
    kv_dtype: Any,
) -> Any:
    """What `model.generate` returns."""
    inputs, steering = as_tensors(inputs), _steering(model, chosen)
    with steering.seeded(device_of(model)):
        result = run(model, inputs | steering.arguments, steering.request, cache, kv_dtype)
    return steering.result(result)


def stream(
    model: nn.Module,
    inputs: Mapping[str, Any],
    chosen: Mapping[str, Any],
    cache: KVCache | None,
    kv_dtype: Any,
) -> Iterator[Any]:
    """The tokens that `model.generate` chooses, in each of its loops in turn."""
    from fxlathe.generation.hosted_loop import NO_STREAM  # Slow to import.

    root: Any = original_module(model)
    merged = all_given(vars(root.generation_config), chosen)
    if merged.get("num_beams", 1) > 1:
        raise ValueError(f"num_beams={merged['num_beams']}: {NO_STREAM}")
    if isinstance(attempts := chosen.get("temperature"), tuple) and len(attempts) > 1:
        raise ValueError("an attempt at one temperature may be thrown away. Pass one, to stream.")
    inputs, steering = as_tensors(inputs), _steering(model, chosen)

    def work(emit: Emit) -> None:
        run(model, inputs | steering.arguments, steering.request, cache, kv_dtype, emit)

    def steps() -> Iterator[Tensor]:
        if not (yield from _on_a_thread(work, root.device.type, compiled_options(model).mesh)):
            raise ValueError(
                f"{type(root).__name__}.generate gave no tokens one by one. Use fxlathe.generate."
            )

    return steering.detailed(steps())


def _steering(model: nn.Module, chosen: Mapping[str, Any]) -> Steering:
    config = vars(original_module(model).generation_config)
    return Steering(config, chosen, compiled_options(model).mesh)


def _on_a_thread(
    work: Callable[[Emit], None], kind: str, mesh: Any
) -> Generator[Tensor, None, int]:
    """`generate` cannot pause, so a thread runs it, ahead of the reader. Returns the count."""
    tokens: queue.SimpleQueue[Tensor | None] = queue.SimpleQueue()
    closed, count = threading.Event(), 0
    modes: list[Any] = [
        torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)),
        torch.inference_mode(torch.is_inference_mode_enabled()),
    ]

    def emit(token: Tensor) -> None:
        if closed.is_set() and mesh is None:  # Ranks would stop at different tokens.
            raise CancelledError
        tokens.put(token)

    def in_the_callers_modes() -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(tokens.put, None)
            for mode in modes:
                stack.enter_context(mode)
            work(emit)

    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(in_the_callers_modes)
        try:
            while (token := tokens.get()) is not None:
                count += 1
                yield token
        finally:
            closed.set()
    outcome.result()
    return count
