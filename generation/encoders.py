"""Finds a model's encoders, runs them on plans, and remembers what they gave.

A conversation passes all its pictures each turn. They lie along the first axis of an encoder's
inputs, so those that were there before are cut off, and their results put in front of the new ones.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from fxlathe.backends import store
from fxlathe.backends.dynamo.entry import compiled_options
from fxlathe.generation import fingerprint, sources
from fxlathe.generation.block_plan import Call, is_plain, tensors_in, with_tensors
from fxlathe.generation.blocks import Blocks, is_stack, replace_forward
from fxlathe.kernels.torch_private import autocasts, original_module, tree_map_only

_ROUNDING = 0.01
"""The most, of its norm, by which a result may differ with other pictures beside it."""


class _Piece(NamedTuple):
    """Some rows of each input, and the encoder's result for them."""

    form: str
    rows: list[int]
    digests: list[bytes]
    result: Any


class _Memory(NamedTuple):
    stamp: Any
    sources: list[sources.Sources]
    pieces: list[_Piece]
    separate: bool | None


def encoder_paths(model: Any) -> list[str]:
    """Of the largest modules that hold a stack of blocks, but not the decoder's."""
    modules = dict(model.named_modules())
    stacks = [f"{path}." for path, module in modules.items() if is_stack(module)]
    inside = set(getattr(model, "get_decoder", lambda: model)().modules())
    depths = {path: path.count(".") for path in stacks if modules[path[:-1]] in inside}
    decoders = tuple(path for path in depths if depths[path] == min(depths.values()))

    def search(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in module.named_children():
            path = f"{prefix}{name}."
            if path in decoders or not any(stack.startswith(path) for stack in stacks):
                continue
            if any(stack.startswith(path) for stack in decoders):
                yield from search(child, path)
            else:
                yield path[:-1]

    return list(search(model, ""))


def plan_encoders(model: nn.Module, twin: nn.Module, memory: dict[str, Any] | None = None) -> None:
    """Has `twin`, which serves one call, run the encoders of `model` on plans.

    `memory` keeps their results for a later call. Without it only an encoder's last one is kept.
    """
    root = original_module(model)
    blocks = Blocks(root, compiled_options(model))
    if blocks.options.hadamard == "prerotated":  # What ran eagerly would miss its transform.
        return
    for path in encoder_paths(twin):
        blocks.install(encoder := twin.get_submodule(path))
        replace_forward(encoder, _Encoder(encoder, root.get_submodule(path), blocks, memory, path))


def _digest(x: Tensor) -> bytes:
    return xxhash.xxh3_128_digest(x.flatten().contiguous().view(torch.uint8).numpy(force=True).data)


def _form(nest: Any) -> str:
    """All but the tensors' rows."""
    return repr(tree_map_only(Tensor, lambda x: (x.dtype, x.shape[1:]), nest))


def _is_rows(nest: Any) -> bool:
    return is_plain(nest) and all(x.dim() for x in tensors_in(nest))


def _joined(results: list[Any]) -> Any:
    """A copy, even of one: models write to what their encoders give."""
    columns = zip(*map(tensors_in, results), strict=True)
    return with_tensors(results[0], [torch.cat(column) for column in columns])


class _Encoder:
    def __init__(
        self, twin: nn.Module, original: nn.Module, blocks: Blocks, memory: Any, path: str
    ) -> None:
        self._twin, self._original, self._blocks = twin, original, blocks
        self._memory, self._path = memory, path
        self._used: list[_Piece] = []

    @functools.cached_property
    def _earlier(self) -> _Memory:
        """What an earlier call has left, unless the weights or the code have changed since."""
        if self._memory is None:
            return _Memory(None, [], [], None)
        tensors = list(fingerprint.tensors_of(self._original).values())
        settings = fingerprint.digest(fingerprint.describe(self._original), self._blocks.options)
        stamp = settings, store.identities.get(None, tensors, object)
        held: _Memory | None = self._memory.get(self._path)
        if held and held.stamp == stamp and all(sources.unchanged(x, {}) for x in held.sources):
            return held
        return _Memory(stamp, [], [], None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = args, dict(sorted(kwargs.items()))
        if self._twin.training or autocasts() or not _is_rows(call):
            return self._run(call)
        pieces = self._pieces(call)
        if not _is_rows(pieces[0].result):
            return pieces[0].result
        if self._memory is None:
            self._used = pieces
        else:
            self._used += pieces
            ran = [plan.sources for plan in self._blocks.plans.values()]
            ran += [each for each in self._earlier.sources if each not in ran]
            self._memory[self._path] = self._earlier._replace(sources=ran, pieces=self._used)
        return _joined([piece.result for piece in pieces])

    def _run(self, call: Call, tensors: list[Tensor] | None = None) -> Any:
        args, kwargs = call if tensors is None else with_tensors(call, tensors)
        return self._twin.forward(*args, **kwargs)

    def _encode(self, call: Call, tensors: list[Tensor]) -> _Piece:
        digests = list(map(_digest, tensors))
        return _Piece(_form(call), list(map(len, tensors)), digests, self._run(call, tensors))

    def _pieces(self, call: Call) -> list[_Piece]:
        """Those that make up the call: remembered ones, and at the end at most one that is new."""
        form, tensors = _form(call), tensors_in(call)
        known = [each for each in (*self._used, *self._earlier.pieces) if each.form == form]
        found, parts, rest = list[_Piece](), list[list[Tensor]](), tensors
        while rest and all(map(len, rest)):
            for piece in known:
                heads = [x[:count] for x, count in zip(rest, piece.rows, strict=True)]
                if list(map(_digest, heads)) == piece.digests:
                    break
            else:
                break
            found.append(piece)
            parts.append(heads)
            rest = [x[count:] for x, count in zip(rest, piece.rows, strict=True)]
        parts += [rest] if (is_more := any(map(len, rest))) else []
        if not found or (len(parts) > 1 and not self._is_separate(call, parts)):
            return [self._encode(call, tensors)]
        found += [self._encode(call, rest)] if is_more else []
        is_alike = len({_form(piece.result) for piece in found}) == 1
        return found if is_alike else [self._encode(call, tensors)]

    def _is_separate(self, call: Call, parts: list[list[Tensor]]) -> bool:
        """Whether the parts give alone what they give together, with one block of each kind."""

        def sample(tensors: list[Tensor] | None) -> Any:
            self._blocks.sample = {}
            try:
                return self._run(call, tensors)
            finally:
                self._blocks.sample = None

        if not all(len(x) for x in parts[-1]):
            return False
        if self._earlier.separate is None:
            try:
                pairs = zip(
                    *map(tensors_in, (sample(None), _joined(list(map(sample, parts))))), strict=True
                )
                separate = all(x.shape == y.shape and _is_close(x, y) for x, y in pairs)
            except Exception:  # Whatever the model raises for inputs that cannot be cut so.
                separate = False
            self._earlier = self._earlier._replace(separate=separate)
        return bool(self._earlier.separate)


def _is_close(x: Tensor, y: Tensor) -> bool:
    return bool((x.double() - y.double()).norm() <= _ROUNDING * x.double().norm())
