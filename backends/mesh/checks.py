"""Keeps ranks in step: they compare what has to be equal, and hear what the first one decides."""

import datetime
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, fx

from fxlathe.backends import store
from fxlathe.kernels.mapped import private_mappings, reading
from fxlathe.kernels.memory import memory_of
from fxlathe.kernels.torch_private import address_of
from fxlathe.passes.effects import is_number
from fxlathe.sharding_prop.collectives import DIRECT, all_gather, all_reduce
from fxlathe.sharding_prop.groups import GROUPS, NOTE, out_of_step
from fxlathe.sharding_prop.placements import ShardingError
from fxlathe.sharding_prop.solution import Solution

_WORD = 8
_MOST_FACTS = 7
_DIFFERS = bytes(_WORD)
_END_BYTES = 1 << 12
# Ranks with different instruction sets compute the same tensor with different last bits. An input
# may have come through many layers, and a buffer comes from a formula.
_TOLERANCES = {"the inputs' values": 1e-2, "the buffers' values": 1e-4}
_ROUGHLY_ULPS = 8
_PACKED, _MAPPED = "the packed weights", "which weights are mapped"


def _words(group: str, purpose: bytes, words: list[bytes], limit: Any = None) -> list[list[bytes]]:
    """Each rank's words. All messages are as long, so a rank that is elsewhere can be told."""
    message = bytearray(NOTE + b"".join((purpose, *words)).ljust(_WORD * (1 + _MOST_FACTS), b"\0"))
    mine, ranks = torch.frombuffer(message, dtype=torch.uint8), GROUPS[group]
    swapped = ranks.swap(mine, (mine.shape,) * ranks.size, limit, is_note=True)
    messages = [each.numpy().tobytes()[len(NOTE) :] for each in ranks.by_position(swapped)]
    if not all(each.startswith(purpose) for each in messages):
        raise out_of_step()
    starts = range(_WORD, _WORD * (1 + len(words)), _WORD)
    return [[each[start : start + _WORD] for start in starts] for each in messages]


def broadcast(groups: Sequence[str], message: bytes, *, patient: bool = False) -> bytes:
    """The first rank's message. If `patient`, the others wait for as long as that rank lives."""
    limit = datetime.timedelta(days=365) if patient else None
    for group in groups:
        lengths = _words(group, b"a length", [len(message).to_bytes(_WORD)], limit)
        sizes = [int.from_bytes(each) for [each] in lengths]
        mine = torch.from_numpy(np.frombuffer(message, np.uint8).copy())
        message = DIRECT[all_gather](mine, 0, sizes, group)[: sizes[0]].numpy().tobytes()
    return message


def differing(groups: Sequence[str], facts: Mapping[str, object]) -> list[str]:
    """The names of the facts that are not equal on all ranks. Every rank gets the same answer."""
    assert len(facts) <= _MOST_FACTS
    texts = (fact if type(fact) is bytes else repr(fact).encode() for fact in facts.values())
    words = [hashlib.sha256(text).digest()[:_WORD] for text in texts]
    for group in groups:
        by_fact = zip(*_words(group, b"compare ", words), strict=True)
        words = [each[0] if len(set(each)) == 1 else _DIFFERS for each in by_fact]
    return [name for name, word in zip(facts, words, strict=True) if word == _DIFFERS]


def _disagreement(what: str) -> ShardingError:
    return ShardingError(
        f"the ranks disagree on {what}. Every rank has to make the same calls, with the "
        "same model, options and inputs, and the same version of fxlathe."
    )


def agree(groups: Sequence[str], facts: Mapping[str, object]) -> None:
    """Raises on every rank unless all have the same `facts`."""
    if names := differing(groups, facts):
        raise _disagreement(names[0])


def _nearly_equal(groups: Sequence[str], x: Tensor, tolerance: float) -> bool:
    """Whether every element of a float tensor of one shape differs between ranks by rounding only.

    That is measured against its own magnitude plus the median one. Every rank gets the same answer.
    """
    tolerance = max(tolerance, _ROUGHLY_ULPS * torch.finfo(x.dtype).eps)
    x = x.detach().resolve_conj().cpu()
    values = (torch.view_as_real(x) if x.is_complex() else x).flatten().double()
    finite = values.nan_to_num(0, 0, 0)
    kinds = (values.isposinf().double() + 2 * values.isneginf()) + 3 * values.isnan()
    extremes = torch.stack((finite, kinds, -finite, -kinds))
    for group in groups:
        extremes = DIRECT[all_reduce](extremes, "max", group)
    spread, other_kinds = extremes[:2] + extremes[2:]
    magnitude = torch.maximum(extremes[0], extremes[2])
    typical = magnitude[magnitude > 0].median().nan_to_num(0)
    return not (other_kinds.any() or (spread > tolerance * magnitude + tolerance * typical).any())


def _digest(tensors: Iterable[Tensor]) -> bytes:
    total = xxhash.xxh3_128()
    for x in (x for x in tensors if x.numel()):
        plain = x.detach().resolve_conj().resolve_neg().cpu().contiguous()
        total.update(memory_of(plain))
    return total.digest()


def plan_digest(solution: Solution) -> str:
    """Equal on two ranks if they shard the same graph in the same way."""
    numbers = {node: at for at, node in enumerate(solution.problem.gm.graph.nodes)}

    def plain(leaf: Any) -> Any:
        """A number that a call was given is a constant of its graph. Devices may differ by rank."""
        if isinstance(leaf, fx.Node):
            return f"%{numbers[leaf]}"
        return leaf if isinstance(leaf, (int, float, complex, str)) else None

    parts: list[object] = [solution.problem.mesh, *solution.transitions.values()]
    for op, (operands, results, *_) in solution.strategies.items():
        parts += getattr(op.node.target, "__name__", op.node.op), operands, results
        if not op.is_source and (op.results or is_number(op.node) or op.node.op == "output"):
            for node in sorted(op.mixture.nodes) if op.mixture else [op.node]:
                parts.append(fx.node.map_aggregate((node.args, node.kwargs), plain))
        for x in op.results:
            sizes = [symbolic or size for symbolic, size in zip(x.symbolic, x.shape, strict=True)]
            parts.append((x.fake.dtype, x.units, x.layout, sizes))
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _ends(data: Tensor) -> Tensor:
    """A packed weight's first codes and last scales."""
    flat = data.reshape(-1)
    with reading(flat, ends := [flat[:_END_BYTES], flat[-_END_BYTES:]]):
        return torch.cat(ends)


def _is_float(x: object) -> bool:
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())


def _held_facts(weights: Sequence[Tensor], buffers: Sequence[Tensor]) -> dict[str, object]:
    """Of every byte, unless packed weights are mapped so that a rank reads only its share."""
    packed = [x for x in weights if x.dtype == torch.uint8]
    files = private_mappings() if packed else []
    mapped = any(address_of(x) in span for x in packed for span in files)
    exact = [x for x in weights if x.dtype != torch.uint8] + [
        x for x in buffers if not _is_float(x)
    ]
    return {
        "the weights": _digest([*exact, *map(_ends, packed)]),
        _PACKED: None if mapped else _digest(packed),
        _MAPPED: mapped,
        "the buffers' values": _digest(filter(_is_float, buffers)),
    }


def check_alike(
    groups: Sequence[str],
    plan: str,
    weights: Sequence[Tensor],
    buffers: Sequence[Tensor],
    inputs: Sequence[Any] = (),
) -> None:
    """Raises on every rank, unless all that differs between them is rounding in floats."""
    # One graph serves every instance of a class, so this goes by the tensors themselves.
    held: Mapping[str, object] = store.bindings.get(
        ("ranks", len(weights)), [*weights, *buffers], lambda: _held_facts(weights, buffers)
    )
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    forms = [x.shape if isinstance(x, Tensor) else x for x in (*inputs, *buffers)]
    given = {
        "the inputs": (forms, _digest(x for x in tensors if not _is_float(x))),
        "the inputs' values": _digest(filter(_is_float, tensors)),
    }
    names = differing(groups, {"the plan": plan, **held, **given})
    if _MAPPED in names:
        names = [name for name in names if name not in (_PACKED, _MAPPED)]
    for name in sorted(names, key=_TOLERANCES.__contains__):
        floats = filter(_is_float, tensors if name in given else buffers)
        tolerance = _TOLERANCES.get(name)
        if tolerance is None or not all(_nearly_equal(groups, x, tolerance) for x in floats):
            raise _disagreement(name)
