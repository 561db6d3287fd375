"""Feeds tokens to a model's native plan, and finds or makes that plan."""

import contextlib
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxlathe.backends import store
from fxlathe.backends.dynamo.entry import backend, backend_options, compile_graph
from fxlathe.compression.options import Options
from fxlathe.generation import fingerprint, plan_cache, sources
from fxlathe.generation.cache import Array, Past, State
from fxlathe.generation.program import Program
from fxlathe.kernels import native, torch_private
from fxlathe.kernels.torch_private import address_of

_SPARE_SLOTS = 256
_AS_IS = contextlib.nullcontext()
_untraceable: dict[str, tuple[str, sources.Sources]] = {}

model_lock = threading.RLock()
"""Held while a plan is looked for or made: a trace patches `nn.Module` for a while."""


class UntraceableError(Exception):
    """Its message says, of the model, why no one graph serves all steps."""


class CacheOverflowError(ArithmeticError):
    """A key or a value is too large for a float16 cache."""


class TooLongError(ValueError, IndexError):
    """An IndexError too, which is what a model raises past the end of its table of positions."""

    def __str__(self) -> str:
        return (
            f"this model takes at most {self.args[0]} positions, and the text has reached "
            f"{self.args[1]}. Shorten the prompt, or ask for fewer new tokens."
        )


def _tensor(array: Array) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array))


class PlannedDecoder:
    chunk = 1024
    """The most tokens, over the batch, to read at once."""

    def __init__(
        self, program: Program, tensors: Mapping[str, Tensor], owner: Any, *models: nn.Module
    ) -> None:
        self.program, self._weights = program, program.weights(tensors, *models)
        self.owner = owner
        """Equal for two decoders if one can go on from the other's state."""
        self.context: int | None = program.facts["context"]
        """The positions that the model was made for. One without a table of them may take more."""
        self.reach: int | None = program.facts["reach"]
        """The longest text for which the plan does what `model.generate` does."""
        self.whole: bool = program.facts["whole"]
        """Whether a token's keys depend on the later ones that are read with it."""
        self._bound: tuple[Any, Any, int] = None, None, 0
        self._sample = next(iter(tensors.values()))
        self._ranks, self._bind = None, program.bind
        if "groups" in program.facts:
            from fxlathe.generation.ranks import Ranks, without_dispatch  # Slow to import.

            self._ranks = Ranks(program.facts, tensors)
            self._bind = without_dispatch(program).bind

    def rewind(self, past: Past, keep: int, length: int) -> State:
        """Readies `past` to go on after its first `keep` positions, up to at least `length`."""
        if past.state is None or past.state.capacity < length:
            capacity, facts = length + max(length // 4, _SPARE_SLOTS), self.program.facts
            past.state = (
                State(facts["slots"], len(past.ids), capacity, facts["kv_dtype"])
                if past.state is None
                else past.state.resized(keep, capacity)
            )
        return past.state

    def step(self, past: Past, ids: Array, positions: Array, mask: Array) -> Tensor:
        """float32 [batch, vocabulary]. `ids` are all so far, and `positions` those of the new."""
        length, limit = ids.shape[1], self.program.facts["limit"]
        start = length - positions.shape[1]
        if limit is not None and length > limit:
            raise TooLongError(limit, length)
        if self._ranks is not None:
            self._ranks.check(ids, positions, mask)
        state = self.rewind(past, start, length)
        # A bound program holds addresses, and `model.share_memory()` moves every tensor.
        address = address_of(self._sample)
        if self._bound[0] is not state or self._bound[2] != address:
            self._bound = state, self._bind([*state, *self._weights]), address
        run, inputs = self._bound[1], map(_tensor, (ids[:, start:], positions, mask))
        # The program was traced without autocast, and holds every cast that it needs.
        with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else _AS_IS:
            logits: Tensor = run(*inputs)
        if self._ranks is None:
            overflowed = state.overflowed(start, length)
        else:  # Ranks hold different heads and have to act alike. They do share the logits.
            overflowed = state[0].dtype == torch.float16 and np.isnan(logits.numpy().max())
        if overflowed:
            raise CacheOverflowError
        return logits


def compiled_options(model: nn.Module) -> Options:
    """The options that fxlathe compiled `model` with, if it did."""
    function, given = torch_private.compiled_backend(model)
    if getattr(function, "func", None) is compile_graph:
        options: Options = function.keywords["options"]
        return options
    return backend_options(given if function is backend else None)


def default_kv_dtype(dtype: torch.dtype) -> torch.dtype:
    """float16 is finer, but a bfloat16 model may need its own type's range."""
    return torch.bfloat16 if dtype == torch.bfloat16 else torch.float16


def check_hooks(model: nn.Module) -> None:
    if torch_private.has_global_forward_hooks():
        raise UntraceableError("a forward hook is set for all modules, which a plan would not call")
    for name, module in model.named_modules():
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
            if not str(getattr(hook, "__module__", "")).startswith("transformers."):
                raise UntraceableError(
                    f"{name or 'the model'} has a forward hook, which a plan would not call"
                )


def rank_of(mesh: Any) -> Any:
    """Each place in a mesh has a program of its own."""
    if mesh is None:
        return None
    from fxlathe.backends.mesh.shard import rank_in  # Slow to import.

    return mesh.shape, rank_in(mesh)


def seed_on(mesh: Any, seed: int | None) -> int | None:
    if mesh is None:
        return seed
    from fxlathe.generation.ranks import common_seed

    return common_seed(mesh, seed)


def _program(model: nn.Module, options: Options, kv_dtype: torch.dtype) -> tuple[str, Program]:
    parts = fingerprint.parts_of(model)
    described = fingerprint.describe(model, parts)
    key = fingerprint.digest(described, options, kv_dtype, rank_of(options.mesh))
    program = plan_cache.find(key)
    if program is not None and sources.unchanged(program.facts["sources"], parts):
        return key, program
    if key in _untraceable and sources.unchanged(_untraceable[key][1], parts):
        raise UntraceableError(_untraceable[key][0])
    recorder = sources.Recorder()
    from fxlathe.generation import tracing  # Slow to import.

    try:
        program = tracing.trace_step(model, options, kv_dtype, recorder)
    except UntraceableError as error:
        _untraceable[key] = str(error), recorder.sources(model)
        raise
    plan_cache.keep(key, program)
    return key, program


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return {
        f"{prefix}.{name}" if prefix else name: tensor
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None
    }


def decoder_for(model: nn.Module, options: Options, kv_dtype: torch.dtype) -> PlannedDecoder:
    """Raises `UntraceableError` if no plan can serve. The caller holds `model_lock`."""
    tensors = tensors_of(model)
    offloaded = hasattr(model, "hf_device_map")  # Such weights are fetched as they are needed.
    if not offloaded and (empty := next((n for n, t in tensors.items() if t.is_meta), None)):
        raise ValueError(f"{empty} is on the meta device. Load the model's weights first.")
    if any(tensor.device.type != "cpu" for tensor in tensors.values()):
        raise UntraceableError("it is not on the CPU")
    if any(t.is_floating_point() and t.dtype not in native.DTYPES for t in tensors.values()):
        raise UntraceableError("it has tensors of a float type that the kernels do not take")
    check_hooks(model)
    key, program = _program(model, options, kv_dtype)
    # The same object for as long as the weights are alive and unchanged.
    weights = store.identities.get(None, list(tensors.values()), object)
    owner = key, program.facts["sources"]["digests"], weights
    return PlannedDecoder(program, tensors, owner, model)
