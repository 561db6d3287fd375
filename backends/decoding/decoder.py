"""Feeds tokens to a model and gives the next token's logits: on a native plan, or else plainly."""

import contextlib
import functools
import inspect
import threading
import warnings
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from fxlathe.backends import store
from fxlathe.backends.decoding import fingerprint, shelf
from fxlathe.backends.decoding.cache import Array, Past, allocate
from fxlathe.backends.decoding.program import Program
from fxlathe.backends.dynamo import backend, backend_options, compile_graph
from fxlathe.compression.checkpoint.manifest import MANIFEST
from fxlathe.compression.checkpoint.reading import Checkpoint
from fxlathe.compression.language_models import STATE_NAMES, context_of
from fxlathe.compression.options import Options
from fxlathe.kernels import native, torch_private

_SPARE_SLOTS = 256
_AS_IS = contextlib.nullcontext()
_untraceable: dict[str, str] = {}

model_lock = threading.RLock()
"""To be held while a model is looked at: a trace swaps its tensors for fake ones for a while."""


class TooLongError(ValueError, IndexError):
    """An IndexError too, which is what a model raises past the end of its table of positions."""

    def __str__(self) -> str:
        return (
            f"this model takes at most {self.args[0]} positions, and the text has reached "
            f"{self.args[1]}. Shorten the prompt, or ask for fewer new tokens."
        )


class Decoder(Protocol):
    owner: Any
    """Equal for two decoders if one can go on from the other's state."""
    chunk: int
    """The most tokens, over the batch, to read at once."""
    context: int | None
    """The positions that the model was made for. One without a table of them may take more."""

    def rewind(self, past: Past, keep: int, length: int) -> int:
        """Readies `past` to go on after its first `keep` positions, up to at least `length`.

        Returns how many it did keep.
        """

    def step(self, past: Past, ids: Array, positions: Array, mask: Array) -> Tensor:
        """float32 [batch, vocabulary]. `ids` are all so far, and `positions` those of the new."""


def _tensor(array: Array) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array))


class PlannedDecoder:
    chunk = 1024

    def __init__(self, program: Program, tensors: Mapping[str, Tensor], owner: Any) -> None:
        self.program, self.owner, self._weights = program, owner, program.weights(tensors)
        self.context = program.facts["context"]
        self._bound: tuple[Any, Any, int] = None, None, 0
        self._sample = next(iter(tensors.values()))
        self._peers, self._bind = None, program.bind
        if "groups" in program.facts:
            from fxlathe.backends.decoding.peers import Peers, without_dispatch  # Slow to import.

            self._peers = Peers(program.facts, tensors)
            self._bind = without_dispatch(program).bind
            self._peers.probe(self._bind(self._weights))

    def rewind(self, past: Past, keep: int, length: int) -> int:
        if past.state is None or past.state[0].shape[2] < length:
            capacity = length + max(length // 4, _SPARE_SLOTS)
            facts = self.program.facts
            layers = allocate(facts["slots"], len(past.ids), capacity, facts["kv_dtype"])
            larger = [tensor for layer in layers for side in layer for tensor in side]
            for index, tensor in enumerate(larger if keep else ()):
                tensor[:, :, :keep] = past.state[index][:, :, :keep]
            past.state = larger
        return keep

    def step(self, past: Past, ids: Array, positions: Array, mask: Array) -> Tensor:
        length, limit = ids.shape[1], self.program.facts["limit"]
        start = length - positions.shape[1]
        if limit is not None and length > limit:
            raise TooLongError(limit, length)
        if self._peers is not None:
            self._peers.check(ids, positions, mask)
        self.rewind(past, start, length)
        # A bound program holds addresses, and `model.share_memory()` moves every tensor.
        address = self._sample.data_ptr()
        if self._bound[0] is not past.state or self._bound[2] != address:
            self._bound = past.state, self._bind([*past.state, *self._weights]), address
        run, inputs = self._bound[1], map(_tensor, (ids[:, start:], positions, mask))
        # The program was traced without autocast, and holds every cast that it needs.
        with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else _AS_IS:
            logits: Tensor = run(*inputs)
        return logits


def forward(
    model: nn.Module, ids: Tensor, positions: Tensor, mask: Tensor | None, state: Any
) -> tuple[Tensor, Any]:
    """The last position's logits and the new state. The model is given only what it takes."""
    takes = _parameters_of(type(getattr(model, "get_base_model", lambda: model)()).forward)
    state_name = next((name for name in STATE_NAMES if name in takes), None)
    optional = {"position_ids": positions, "logits_to_keep": 1, state_name: state}
    arguments = {name: value for name, value in optional.items() if name in takes}
    output = model(
        input_ids=ids, attention_mask=mask, use_cache=True, return_dict=True, **arguments
    )
    return output.logits[:, -1].float(), output.get(state_name) if state_name else None


@functools.cache
def _parameters_of(function: Any) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


class PlainDecoder:
    """Calls the model itself, with whatever state it hands back."""

    chunk = 2**62  # A recurrent model takes its prompt whole, and after it one token at a time.

    def __init__(self, model: nn.Module, owner: Any) -> None:
        self._model, self.owner, self.context = model, owner, context_of(model)

    def rewind(self, past: Past, keep: int, length: int) -> int:
        # A state cannot be taken back, and only a cache of keys can take several tokens more.
        if not (all(_layers_hold_keys(past.state)) and keep == past.ids.shape[1]):
            past.state, keep = None, 0
        return keep

    def step(self, past: Past, ids: Array, positions: Array, mask: Array) -> Tensor:
        state, past.state = past.state, None  # A step that fails leaves it half written.
        if state is None:
            positions = (mask.cumsum(1) - 1).clip(min=0)
        device = next(self._model.parameters()).device
        arrays = (ids[:, -positions.shape[1] :], positions, mask)
        new, places, shown = (_tensor(array).to(device) for array in arrays)
        # A recurrent state has left the padding behind.
        masked = state is None or any(_layers_hold_keys(state))
        with torch.no_grad():
            logits, past.state = forward(self._model, new, places, shown if masked else None, state)
        return logits


def _layers_hold_keys(state: Any) -> list[bool]:
    layers = getattr(state, "layers", None) or [None]
    return [getattr(layer, "keys", None) is not None for layer in layers]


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


def _obstacle(model: nn.Module, tensors: Mapping[str, Tensor]) -> str | None:
    if any(tensor.device.type != "cpu" for tensor in tensors.values()):
        return "it is not on the CPU"
    if any(t.is_floating_point() and t.dtype not in native.DTYPES for t in tensors.values()):
        return "it has tensors of a float type that the kernels do not take"
    if torch_private.has_global_forward_hooks():
        return "a forward hook is set for all modules, which a plan would not call"
    for name, module in model.named_modules():
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
            if not str(getattr(hook, "__module__", "")).startswith("transformers."):
                return f"{name or 'the model'} has a forward hook, which a plan would not call"
    return None


def _rank(mesh: Any) -> Any:
    """Each place in a mesh has a program of its own."""
    if mesh is None:
        return None
    from fxlathe.backends.sharding import rank_in  # Slow to import.

    return mesh.shape, rank_in(mesh)


def seed_on(mesh: Any, seed: int | None) -> int | None:
    if mesh is None:
        return seed
    from fxlathe.backends.decoding.peers import common_seed

    return common_seed(mesh, seed)


def _program(key: str, model: nn.Module, options: Options, kv_dtype: torch.dtype) -> Program | None:
    program = shelf.find(key)
    if program is None and key not in _untraceable:
        from fxlathe.backends.decoding import tracing  # Slow to import.

        try:
            program = tracing.trace_step(model, options, kv_dtype)
        except tracing.UntraceableError as error:
            _untraceable[key] = str(error)
        else:
            shelf.keep(key, program)
    return program


def decoder_for(model: nn.Module, options: Options, kv_dtype: torch.dtype) -> Decoder:
    """The caller holds `model_lock`."""
    tensors = {
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }
    offloaded = hasattr(model, "hf_device_map")  # Such weights are fetched as they are needed.
    if not offloaded and (empty := next((n for n, t in tensors.items() if t.is_meta), None)):
        raise ValueError(f"{empty} is on the meta device. Load the model's weights first.")
    key = fingerprint.digest(fingerprint.describe(model), options, kv_dtype, _rank(options.mesh))
    # The same object for as long as the weights are alive and unchanged.
    owner = key, store.bindings.get("decoder", list(tensors.values()), object)
    obstacle = _obstacle(model, tensors)
    program = None if obstacle else _program(key, model, options, kv_dtype)
    if program is not None:
        return PlannedDecoder(program, tensors, owner)
    warnings.warn(
        f"fxlathe generates with a slower, plain loop and the model's own cache, because "
        f"{obstacle or _untraceable[key]}.",
        stacklevel=4,
    )
    return PlainDecoder(model, (owner, "plain"))


def checkpoint_key(checkpoint: Checkpoint, kv_dtype: torch.dtype | None, mesh: Any = None) -> str:
    files = (checkpoint.folder / name for name in (MANIFEST, "config.json"))
    return fingerprint.digest(
        [path.read_bytes() for path in files if path.exists()], kv_dtype, _rank(mesh)
    )


def stored_decoder(checkpoint: Checkpoint, key: str) -> PlannedDecoder | None:
    """A checkpoint's decoder with no model built, if a plan is kept under its key."""
    program = shelf.find(key)
    if program is None:
        return None
    tensors = {
        f"{name}_packed" if checkpoint.entries[name].layout else name: tensor
        for name, tensor in checkpoint.tensors.items()
    }
    return PlannedDecoder(program, tensors, object())
