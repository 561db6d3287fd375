"""A float-typed tensor that stands in for a weight and reports how the model's code uses it.

Transposes, row ranges and picks from a stack stay lazy, so every spelling of a linear layer or a
lookup reaches the `Source` as one call. Any other op gets the dense values, to read.
"""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from fxlathe.compression.readonly import SET_DATA, ReadOnly
from fxlathe.compression.stacks import batched_product, grouped_product
from fxlathe.kernels.torch_private import autocasts

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class View:
    """A part of a weight: one matrix of a stack, a range of its rows, perhaps transposed."""

    index: int | None = None
    rows: range | None = None
    transposed: bool = False
    repeated: bool = False
    """Whether a matrix is broadcast over leading axes, as matmul does. Sources ignore it."""
    picks: tuple[int, ...] | None = None
    """The matrices that a stack was gathered from, before one of them is its `index`."""


class Source(Protocol):
    """What answers for a weight: a matrix, or a stack of them."""

    @property
    def name(self) -> str: ...

    def linear(self, x: Tensor, view: View, bias: Tensor | None) -> Tensor:
        """`F.linear(x, take(weight, view), bias)`."""

    def lookup(self, ids: Tensor, view: View, dtype: torch.dtype) -> Tensor:
        """`F.embedding(ids, take(weight, view))`."""

    def dense(self, view: View, dtype: torch.dtype) -> Tensor:
        """`take(weight, view)`."""


def take(weight: Tensor, view: View) -> Tensor:
    if view.index is not None:
        weight = weight[view.index]
    elif view.picks is not None:
        weight = weight[list(view.picks)]
    if view.rows is not None:
        weight = weight[..., view.rows.start : view.rows.stop, :]
    return weight.mT if view.transposed else weight


class WeightProxy(ReadOnly):
    source: Source
    part: View
    _is_param = True  # Makes it an instance of nn.Parameter, which `get_parameter` insists on.

    @staticmethod
    def __new__(
        cls,
        source: Source,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        part: View | None = None,
    ) -> "WeightProxy":
        proxy: WeightProxy = cls.blank(source.name, shape, dtype, device)
        proxy.source, proxy.part = source, part or View()
        return proxy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<packed {self.source.name}: {list(self.shape)}, {self.dtype}>"

    def values(self) -> Tensor:
        return self.source.dense(self.part, self.dtype).expand(self.shape)

    def viewed(self, shape: tuple[int, ...] | None = None, **changes: Any) -> "WeightProxy":
        part = dataclasses.replace(self.part, **changes)
        return WeightProxy(self.source, shape or self.shape, self.dtype, self.device, part)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Having this method also keeps nn.MultiheadAttention off its fused, dense path.
        if func == SET_DATA and _is_cast(*args):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args)
        if func is F.multi_head_attention_forward:
            return torch.overrides.redispatch_function(func, types, args, kwargs or {})
        known = func in _PRODUCTS and len(args) > 1 and _KEYWORDS.issuperset(kwargs or ())
        known = known and not autocasts()  # It casts lazily, and the product is met below it.
        if known and (result := _PRODUCTS[func](*args, **(kwargs or {}))) is not None:
            return result
        return super().__torch_function__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _LAZY and (result := _LAZY[func](*args, **(kwargs or {}))) is not None:
            return result
        return super().__torch_dispatch__(func, types, args, kwargs)


def _is_matrix(value: object) -> TypeGuard[WeightProxy]:
    return isinstance(value, WeightProxy) and value.dim() == 2


def _is_cast(weight: object, value: object) -> bool:
    """`weight.data = weight.to(dtype)`, as in `Module.to`, which a model's forward may call."""
    if not (isinstance(weight, WeightProxy) and isinstance(value, WeightProxy)):
        return False
    return value.source is weight.source and value.part == weight.part


def _einsum(equation: object, *operands: Any) -> Tensor | None:
    if not isinstance(equation, str) or "->" not in equation or len(operands) != 2:
        return None
    inputs, out = equation.replace(" ", "").split("->")
    pairs = sorted(
        zip(inputs.split(","), operands, strict=True), key=lambda p: isinstance(p[1], WeightProxy)
    )
    (given, x), (axes, weight) = pairs
    if isinstance(x, WeightProxy) or not len(set(axes)) == len(axes) == weight.dim():
        return None
    if len(axes) == 3 and axes[0] in out and "." not in equation and given.count(axes[0]) < 2:
        rest = f"{given},{axes}->{out}".replace(axes[0], "")
        xs = x.unbind(given.index(axes[0])) if axes[0] in given else [x] * len(weight)
        if len(xs) != len(weight):
            return None
        parts = [torch.einsum(rest, part, weight[at]) for at, part in enumerate(xs)]
        return torch.stack(parts, out.index(axes[0]))
    if len(axes) != 2:
        return None
    for row, col, matrix in ((axes[0], axes[1], weight), (axes[1], axes[0], weight.t())):
        if row in out and row not in given and col not in out and given.count(col) == 1:
            lead = given.replace(col, "")
            y = F.linear(torch.einsum(f"{given}->{lead}{col}", x), matrix)
            return torch.einsum(f"{lead}{row}->{out}", y)
    return None


def _expand(weight: WeightProxy, shape: list[int], **_: Any) -> Tensor | None:
    if tuple(shape) == weight.shape:
        return weight.viewed()
    if not _is_matrix(weight) or tuple(shape[-2:]) != weight.shape:
        return None
    return weight.viewed(tuple(shape), repeated=True)


def _view(weight: WeightProxy, shape: list[int]) -> Tensor:
    same_matrix = weight.part.repeated and tuple(shape[-2:]) == weight.shape[-2:]
    if tuple(shape) == weight.shape or (same_matrix and min(shape) > 0):
        return weight.viewed(tuple(shape))
    return ReadOnly(weight.weight_name, weight.values().reshape(shape))


def _transpose(weight: WeightProxy, first: int = 0, second: int = 1) -> Tensor | None:
    rank = weight.dim()
    if {first % rank, second % rank} != {rank - 2, rank - 1}:
        return None
    *stack, rows, cols = weight.shape
    return weight.viewed((*stack, cols, rows), transposed=not weight.part.transposed)


def _permute(weight: WeightProxy, order: list[int]) -> Tensor | None:
    swapped = [axis for axis, source in enumerate(order) if source % len(order) != axis]
    if not swapped:
        return weight.viewed()
    return _transpose(weight, *swapped) if len(swapped) == 2 else None


def _select(weight: WeightProxy, dim: int, index: int) -> Tensor | None:
    if weight.dim() != 3 or dim % 3:
        return None
    if weight.part.repeated:
        return weight.viewed(weight.shape[1:], repeated=False)
    return weight.viewed(weight.shape[1:], index=_matrices(weight)[index], picks=None)


def _matrices(stack: WeightProxy) -> Sequence[int]:
    return stack.part.picks or range(len(stack))


def _slice(
    weight: WeightProxy, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor | None:
    dim %= weight.dim()
    if len(range(weight.shape[dim])[start:end:step]) == weight.shape[dim]:
        return weight.viewed()
    rows = (weight.part.rows or range(weight.shape[dim]))[start:end]
    if step != 1 or not rows or dim != weight.dim() - (1 if weight.part.transposed else 2):
        return None
    return weight.viewed((*weight.shape[:dim], len(rows), *weight.shape[dim + 1 :]), rows=rows)


def _split_with_sizes(weight: WeightProxy, sizes: list[int], dim: int = 0) -> list[Tensor]:
    return [weight.narrow(dim, sum(sizes[:at]), size) for at, size in enumerate(sizes)]


def _split(weight: WeightProxy, size: int, dim: int = 0) -> list[Tensor]:
    whole, rest = divmod(weight.shape[dim], size)
    return _split_with_sizes(weight, [size] * whole + [rest] * bool(rest), dim)


def _cast(weight: WeightProxy, dtype: torch.dtype | None = None, **others: Any) -> Tensor | None:
    dtype = dtype or weight.dtype
    if not dtype.is_floating_point or others.get("device") not in (None, weight.device):
        return None
    return WeightProxy(weight.source, weight.shape, dtype, weight.device, weight.part)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not _is_matrix(weight) or isinstance(x, WeightProxy) or x.shape[-1:] != weight.shape[1:]:
        return None
    return weight.source.linear(x, weight.part, bias)


def _mm(left: Tensor, right: Tensor) -> Tensor:
    if isinstance(right, WeightProxy):
        x = left.values() if isinstance(left, WeightProxy) else left
        flipped = dataclasses.replace(right.part, transposed=not right.part.transposed)
        return right.source.linear(x, flipped, None)
    assert isinstance(left, WeightProxy)
    return left.source.linear(right.mT, left.part, None).mT.contiguous()


def _matmul(left: Tensor, right: Tensor) -> Tensor | None:
    if _is_matrix(right) or (_is_matrix(left) and right.dim() > 1):
        return _mm(left, right)
    return _bmm(left, right) if left.dim() == right.dim() == 3 and len(left) == len(right) else None


def _bmm(left: Tensor, right: Tensor) -> Tensor:
    if not isinstance(right, WeightProxy):
        return _bmm(right.mT, left.mT).mT.contiguous()
    x = left.values() if isinstance(left, WeightProxy) else left
    if not right.part.repeated:
        return batched_product(x, right)
    return _mm(x, right.viewed(right.shape[1:], repeated=False))


def _addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Tensor | None:
    """Or `baddbmm`."""
    if isinstance(bias, WeightProxy) or any(factor != 1 for factor in factors.values()):
        return None
    return (_bmm if left.dim() == 3 else _mm)(left, right) + bias


def _grouped_mm(
    x: Tensor, weight: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Tensor | None:
    if offs is None or bias is not None or (x.dim(), weight.dim()) != (2, 3):
        return None
    if not isinstance(weight, WeightProxy) or weight.part.repeated:
        return None
    return grouped_product(x, weight, offs).to(out_dtype or x.dtype)


def _embedding(weight: WeightProxy, ids: Tensor, *_for_training: Any) -> Tensor | None:
    return weight.source.lookup(ids, weight.part, weight.dtype) if _is_matrix(weight) else None


def _functional_embedding(ids: Tensor, weight: WeightProxy, **options: Any) -> Tensor | None:
    return _embedding(weight, ids) if options.get("max_norm") is None else None


def _index(weight: Tensor, indices: list[Tensor | None]) -> Tensor | None:
    ids = indices[0]
    if not isinstance(weight, WeightProxy) or len(indices) > 1 or ids is None:
        return None
    if ids.dtype not in (torch.int32, torch.int64):
        return None
    if weight.dim() == 3:
        if ids.dim() == 0:
            return _select(weight, 0, int(ids))
        if ids.dim() > 1 or not len(ids) or weight.part.repeated:
            return None
        picks = tuple(map(_matrices(weight).__getitem__, ids.tolist()))
        return weight.viewed((len(picks), *weight.shape[1:]), picks=picks)
    return _embedding(weight, torch.where(ids < 0, ids + len(weight), ids))


# Above autograd, so that a source's own gradient applies. What passes these is met again below it.
_PRODUCTS: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    F.embedding: _functional_embedding,
    torch.addmm: _addmm,
    torch.baddbmm: _addmm,
    torch.einsum: _einsum,
    torch._grouped_mm: _grouped_mm,
    **dict.fromkeys((torch.matmul, torch.mm, torch.bmm), _matmul),
    **dict.fromkeys((Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm), _matmul),
}
_KEYWORDS = {"bias", "offs", "out_dtype", *inspect.signature(F.embedding).parameters}

_LAZY: dict[Any, Callable[..., Any]] = {
    aten.detach.default: WeightProxy.viewed,
    aten.alias.default: WeightProxy.viewed,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split_with_sizes,
    aten.expand.default: _expand,
    aten.view.default: _view,
    aten._to_copy.default: _cast,
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    aten.baddbmm.default: _addmm,
    aten.bmm.default: _bmm,
    aten._grouped_mm.default: _grouped_mm,
    aten.embedding.default: _embedding,
    aten.index.Tensor: _index,
}
