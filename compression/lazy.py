"""Weights that stay in their files until a value is needed, and are not kept then.

A loader renames, stacks, joins and transposes them. All that only moves whole rows, so a lazy
weight is the number of a stored row for each of its own.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.formats.grids import Grid, joined
from fxlathe.kernels.torch_private import (
    buffers_of,
    new_wrapper,
    parameters_of,
    tree_leaves,
    tree_map_only,
    written_by,
)

aten = torch.ops.aten
_COPIES = {aten.detach, aten.alias, aten.clone, aten._to_copy}
_RESHAPES = {aten.view, aten._unsafe_view}
_MOVES = {aten.cat, aten.stack, aten.split, aten.split_with_sizes, aten.unbind, aten.select}
_MOVES |= {aten.slice, aten.index, aten.t, aten.transpose, aten.permute, aten.unsqueeze}
_ROW_BITS = 32
_WEIGHTS_AT_ONCE = 1 << 22
_serials = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """A matrix in a file."""

    rows: int
    cols: int
    read: Callable[[int, int], Tensor | Grid]
    """Gives the rows from a first up to a last."""
    kind: str | None = None
    """The name of its quantiser's format, if it has one."""
    bits: float = 16
    is_exact: bool = True
    """Whether a grid that it gives has the very values of the file."""


@functools.lru_cache(1)
def decoded_once(decode: Callable[[], Tensor | Grid]) -> Tensor | Grid:
    """For a matrix that decodes only as a whole, while its rows are read in pieces."""
    return decode()


class LazyWriteError(RuntimeError):
    """A model that changes its own weights needs them in memory."""


class LazyWeight(Tensor):
    """An op that needs values reads them, onto the weight's device. None may write to it."""

    ids: Tensor
    """Of the weight's shape, but with 1 along `axis`: a matrix's serial, and a row in it."""
    axis: int
    sources: Mapping[int, Stored]
    _casts: tuple[torch.dtype, ...]

    def __new__(
        cls,
        ids: Tensor,
        axis: int,
        sources: Mapping[int, Stored],
        casts: tuple[torch.dtype, ...],
        device: torch.device | str = "cpu",
    ) -> "LazyWeight":
        shape = [*ids.shape[:axis], next(iter(sources.values())).cols, *ids.shape[axis + 1 :]]
        self: LazyWeight = new_wrapper(cls, shape, dtype=casts[-1], device=device)
        self.ids, self.axis, self.sources, self._casts = ids, axis, sources, casts
        return self

    @classmethod
    def of(cls, stored: Stored, dtype: torch.dtype, rows: Sequence[int] = (-1,)) -> "LazyWeight":
        serial = next(_serials)
        ids = torch.arange(stored.rows, device="cpu") + (serial << _ROW_BITS)
        return cls(ids.view(*rows, 1), len(rows), {serial: stored}, (dtype,))

    @property
    def casts(self) -> tuple[torch.dtype, ...]:
        """The types that its values pass through. `Module.to` changes the last in place."""
        return self._casts + (self.dtype,) * (self.dtype != self._casts[-1])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight({tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, packet, first = kwargs or {}, func.overloadpacket, args[0]
        if any(isinstance(each, cls) for each in written_by(func, args, kwargs)):
            raise LazyWriteError(f"{func} would write to a weight that is still in its file.")
        if packet in _COPIES and (device := kwargs.get("device") or first.device).type != "meta":
            dtype = kwargs.get("dtype") or first.dtype
            casts = first.casts if dtype == first.dtype else (*first.casts, dtype)
            return cls(first.ids, first.axis, first.sources, casts, device)
        if packet is aten.new_empty:
            return func(torch.empty(0, dtype=first.dtype, device=first.device), *args[1:], **kwargs)
        if packet in _RESHAPES and func is not aten.view.dtype and first.axis == first.dim() - 1:
            *rows, cols = torch.empty(first.shape, device="meta").view(args[1]).shape
            if cols == first.shape[-1]:
                ids = first.ids.reshape(*rows, 1)
                return cls(ids, len(rows), first.sources, first.casts, first.device)
        if packet is aten.embedding and isinstance(first, cls) and first.axis == 1:
            ids = aten.embedding(first.ids, args[1].cpu())
            return cls(ids, ids.dim() - 1, first.sources, first.casts, first.device).read()
        if packet in _MOVES:
            with contextlib.suppress(RuntimeError, IndexError, ValueError):
                return _moved(func, args, kwargs)
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs))
        return func(*args, **kwargs)

    def _parts(self, ids: Tensor) -> Iterator[tuple[Tensor, Tensor | Grid]]:
        """For each matrix that has some of these rows: their places among them, and the rows."""
        serials, rows = ids >> _ROW_BITS, ids & (1 << _ROW_BITS) - 1
        for serial in serials.unique().tolist():
            wanted = rows[places := (serials == serial).nonzero()[:, 0]]
            start, stop = int(wanted.min()), int(wanted.max()) + 1
            part = self.sources[serial].read(start, stop)
            if not torch.equal(wanted, torch.arange(start, stop)):
                part = part.rows(wanted - start) if isinstance(part, Grid) else part[wanted - start]
            yield places, part

    def pieces(self) -> Iterator[tuple[Tensor, Tensor]]:
        """A few rows at a time, on the CPU, with their places in `ids`."""
        ids, step = self.ids.flatten(), max(_WEIGHTS_AT_ONCE // self.shape[self.axis], 1)
        order = ids.argsort()
        # No read spans more than a piece, however a lookup's rows are spread over the table.
        breaks = (ids[order] // step).diff().nonzero()[:, 0] + 1
        for some in order.tensor_split(breaks):
            for places, part in self._parts(ids[some]):
                rows = part.values() if isinstance(part, Grid) else part
                yield some[places], functools.reduce(Tensor.to, self.casts, rows)

    @functools.cached_property
    def _run(self) -> tuple[Stored, int] | None:
        """The matrix and the first row, if its rows are consecutive ones of a plain matrix."""
        ids = self.ids.flatten()
        if not len(ids) or not bool((ids.diff() == 1).all()):
            return None
        serial, start = divmod(int(ids[0]), 1 << _ROW_BITS)
        return None if self.sources[serial].kind else (self.sources[serial], start)

    def read(self) -> Tensor:
        shape = *self.ids.squeeze(self.axis).shape, self.shape[self.axis]
        if self._run and len(self.casts) == 1:  # No copy: a spilled weight is read at every step.
            stored, start = self._run
            part = stored.read(start, start + self.ids.numel())
            values = (part.values() if isinstance(part, Grid) else part).to(self.dtype)
        else:
            with torch.device("cpu"):
                values = torch.empty(self.ids.numel(), shape[-1], dtype=self.dtype)
                for places, piece in self.pieces():
                    values[places] = piece
        return values.to(self.device).reshape(shape).movedim(-1, self.axis).contiguous()

    def grids(self) -> list[Grid] | None:
        """One for each matrix, if all are on one. Their rows are along the other of its axes."""
        if self.dim() not in (2, 3) or self.axis < self.dim() - 2:
            return None
        if not isinstance(next(self._parts(self.ids.flatten()[:1]))[1], Grid):
            return None  # Before a whole matrix is decoded for nothing.
        grids = []
        for ids in self.ids.squeeze(self.axis).reshape(self.shape[:-2].numel(), -1):
            places, parts = zip(*self._parts(ids), strict=True)
            if not all(isinstance(part, Grid) for part in parts) or not (grid := joined(parts)):
                return None
            grids.append(grid.rows(torch.cat(places).argsort()) if len(parts) > 1 else grid)
        return grids


def _moved(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs the op on rows of two values that identify them. Raises unless those stay together."""
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    weights = [each for each in tensors if isinstance(each, LazyWeight)]
    kinds = {(weight.shape[weight.axis], weight.casts, weight.device) for weight in weights}
    [(cols, casts, device)], sources = kinds, {k: v for w in weights for k, v in w.sources.items()}
    if len(weights) < len(tensors) and func.overloadpacket is not aten.index:
        raise ValueError("some operands have values of their own")

    def run(stand_in: Callable[[LazyWeight], Tensor]) -> Any:
        own_args, own_kwargs = tree_map_only(LazyWeight, stand_in, (args, kwargs))
        return func(*own_args, **own_kwargs)

    def rebuilt(pairs: Tensor, shape: torch.Size) -> LazyWeight:
        [axis] = (
            axis
            for axis, size in enumerate(pairs.shape)
            if size == 2 and shape == (*pairs.shape[:axis], cols, *pairs.shape[axis + 1 :])
            if torch.equal(pairs.select(axis, 0), ~pairs.select(axis, 1))
            if pairs.select(axis, 0).min() >= 0
        )
        return LazyWeight(pairs.narrow(axis, 0, 1).clone(), axis, sources, casts, device)

    pairs = run(lambda weight: torch.cat([weight.ids, ~weight.ids], weight.axis))
    shapes = run(lambda weight: torch.empty(weight.shape, device="meta"))
    if isinstance(pairs, Tensor):
        return rebuilt(pairs, shapes.shape)
    return [rebuilt(each, like.shape) for each, like in zip(pairs, shapes, strict=True)]


def loaded(tensor: Tensor) -> Tensor:
    """Its values. Those of a tensor that is not lazy are not copied."""
    return tensor.read() if isinstance(tensor, LazyWeight) else tensor


def rows_of(matrix: Tensor, weights: int = _WEIGHTS_AT_ONCE) -> Iterator[Tensor]:
    """The values of a matrix, lazy or not, in bands of about so many weights."""
    return map(loaded, matrix.split(max(weights // max(matrix.shape[1], 1), 1)))


def read_all(model: nn.Module, *, parameters: bool = True) -> None:
    """Gives each lazy buffer and parameter its values. Tied ones stay tied."""
    _replace_all(model, loaded, parameters=parameters)
    decoded_once.cache_clear()


def move_to(model: nn.Module, device: torch.device | str) -> None:
    """`model.to(device)`, after which lazy weights are read onto that device. Ties stay."""
    with torch.no_grad():
        _replace_all(model, lambda held: held.to(device), parameters=True)


def _replace_all(model: nn.Module, change: Callable[[Tensor], Tensor], *, parameters: bool) -> None:
    changed: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for table in (buffers_of(module), parameters_of(module) if parameters else {}):
            for name, held in table.items():
                if held is not None and held not in changed and (new := change(held)) is not held:
                    learns = isinstance(held, nn.Parameter)
                    changed[held] = nn.Parameter(new, held.requires_grad) if learns else new
                table[name] = changed.get(held, held)
