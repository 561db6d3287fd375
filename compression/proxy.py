"""A float-typed tensor that stands in for a weight and reports how the model's code uses it.

Transposes, row ranges and picks from a stack stay lazy, so every spelling of a linear layer or a
lookup reaches the `Source` as one call. Any other op gets the dense values, to read.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxlathe.compression.readonly import SET_DATA, ReadOnly
from fxlathe.compression.sources import Source, View
from fxlathe.kernels import torch_private
from fxlathe.kernels.windows import windows
from fxlathe.passes.convolutions import CONVOLUTIONS, read_convolution
from fxlathe.passes.products import Contraction, is_product, read_product

aten = torch.ops.aten

_VIEWS = {aten.detach, aten.alias, aten.t, aten.transpose, aten.permute, aten.select, aten.slice}
_VIEWS |= {aten.split, aten.split_with_sizes, aten.expand, aten.view, aten.unsqueeze, aten.squeeze}
# Products are met above autograd, so that a source's own gradient applies, and again below it.
_OPS: dict[Any, Any] = {
    getattr(holder, name): getattr(aten, name).default
    for holder in (torch, Tensor)
    for name in ("matmul", "mm", "bmm", "mv", "addmm", "baddbmm")
}
_OPS |= {Tensor.__matmul__: aten.matmul.default, torch_private.grouped_mm: aten._grouped_mm.default}
_OPS |= {F.linear: aten.linear.default}
_CONVOLUTIONS: dict[Any, Any] = {
    F.conv1d: aten.conv1d,
    F.conv2d: aten.conv2d,
    F.conv3d: aten.conv3d,
}


class WeightProxy(ReadOnly):
    source: Source
    whole: Tensor
    """The parameter, on the meta device."""
    part: Tensor
    """The same views of `whole` as the model took. Its strides tell which part this is."""
    picks: Tensor | None
    """The matrices that were gathered from a stack, to which `part` then refers."""
    view_of: View
    _is_param = True  # Makes it an instance of nn.Parameter, which `get_parameter` insists on.

    @staticmethod
    def __new__(cls, name: str, source: Source, shape: Any, dtype: Any, device: Any) -> Self:
        proxy = cls.blank(name, shape, dtype, device)
        proxy.source, proxy.picks, proxy.view_of = source, None, View()
        proxy.part = proxy.whole = torch.empty(shape, device="meta")
        return proxy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<packed {self.weight_name}: {list(self.shape)}, {self.dtype}>"

    def values(self) -> Tensor:
        values = self.source.dense(self.view_of, self.dtype)
        if values.dim() == 3:
            values = values[self.experts()]
        return values.expand(self.shape).contiguous()  # As it claims to be, which views rely on.

    def experts(self) -> Tensor:
        """The number in the stack of each matrix that it shows."""
        size, part = self.whole.stride(0), self.part
        numbers = self.picks
        if numbers is None:
            numbers = torch.arange(len(self.whole), device=self.device)
        steps = [stride // size for stride in part.stride()[:-2]]
        return numbers.as_strided(part.shape[:-2], steps, part.storage_offset() // size)

    def moved(self, part: Tensor, dtype: torch.dtype, **changes: Any) -> Self | None:
        """The stand-in for another view or type, if a source can answer for that."""
        new = self.blank(self.weight_name, part.shape, dtype, self.device)
        vars(new).update(vars(self), part=part, **changes)
        if (view := new.locate(part)) is None:
            return None
        new.view_of = view
        return new

    def locate(self, part: Tensor) -> View | None:
        """Reads the strides of a view of `whole`: of a matrix, or of several alike."""
        *stack, rows, cols = self.whole.shape
        size, count = rows * cols, self.whole.numel()
        if part.dim() < 2 or not part.numel():
            return None
        if len(stack) > 1:
            return self._locate_in_filters(part)
        leading = zip(part.shape[:-2], part.stride(), strict=False)
        if any(length > 1 and stride % size for length, stride in leading):
            return None
        if stack == [1] and part.numel() > count and self.picks is None:
            return None  # Repeated for each row of a batch, it is an input: a learnt query.
        index, offset = divmod(int(part.storage_offset()), size)
        start, rest = divmod(offset, cols)
        for transposed, order in ((False, 1), (True, -1)):
            (height, width), (step, inner) = part.shape[-2:][::order], part.stride()[-2:][::order]
            if (width > 1 and inner != 1) or (height > 1 and step != width):
                continue
            if width == cols and not rest and start + height <= rows:
                span = range(start, start + height) if height < rows else None
                if not stack or part.dim() > 2:
                    return View(None, span, transposed)
                index = index if self.picks is None else int(self.picks[index])
                return View(index, span, transposed)
            if stack and self.picks is None and height * width == count and width in (cols, size):
                return View(transposed=transposed, width=width)
        return None

    def _locate_in_filters(self, part: Tensor) -> View | None:
        """A weight of more than three axes is read whole, or as one matrix of its first axis."""
        matrix = self.whole.flatten(1)
        width = matrix.shape[1]
        known = (
            (self.whole, View()),
            (matrix, View(width=width)),
            (matrix.T, View(None, None, True, width)),
        )
        return next((view for like, view in known if _same_place(part, like)), None)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Having this method also keeps nn.MultiheadAttention off its fused, dense path.
        kwargs, result = kwargs or {}, None
        if func == SET_DATA and _is_cast(*args):
            with torch_private.without_torch_function():
                return func(*args)
        if func in (F.multi_head_attention_forward, torch.tensordot):
            return torch_private.redispatch(func, types, args, kwargs)
        if torch_private.autocasts():
            pass  # It casts lazily, and the product is met below it.
        elif func is F.embedding and kwargs.get("max_norm") is None:
            result = _lookup(args[1], args[0])
        elif func is torch.einsum and isinstance(args[0], str):
            operands = args[1] if isinstance(args[1], list | tuple) else args[1:]
            result = _product(aten.einsum.default, (args[0], operands), kwargs)
        elif getattr(func, "__name__", None) == "tensordot":  # The op inside the function.
            result = _product(aten.tensordot.default, args, kwargs)
        elif func in _OPS:
            result = _product(_OPS[func], args, kwargs)
        elif func in _CONVOLUTIONS:
            result = _convolution(_CONVOLUTIONS[func].default, args, kwargs)
        return super().__torch_function__(func, types, args, kwargs) if result is None else result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, result = kwargs or {}, None
        if func.overloadpacket in _VIEWS and func is not aten.view.dtype:
            result = _viewed(func, *args, **kwargs)
        elif is_product(func):
            result = _product(func, args, kwargs)
        elif func in CONVOLUTIONS:
            result = _convolution(func, args, kwargs)
        elif func in _OTHERS:
            result = _OTHERS[func](*args, **kwargs)
        return super().__torch_dispatch__(func, types, args, kwargs) if result is None else result


def _same_place(one: Tensor, other: Tensor) -> bool:
    return (one.shape, one.stride()) == (other.shape, other.stride())


def _is_cast(weight: object, value: object) -> bool:
    """`weight.data = weight.to(dtype)`, as in `Module.to`, which a model's forward may call."""
    if not (isinstance(weight, WeightProxy) and isinstance(value, WeightProxy)):
        return False
    return value.source is weight.source and value.part is weight.part


def _viewed(op: Any, weight: WeightProxy, *args: Any, **kwargs: Any) -> Any:
    try:
        result = op(weight.part, *args, **kwargs)
    except RuntimeError:  # Such as `view` after a transpose, for which the dense copy will do.
        return None
    if isinstance(result, Tensor):
        return weight.moved(result, weight.dtype)
    parts = [weight.moved(each, weight.dtype) for each in result]
    return None if any(part is None for part in parts) else parts


def _cast(weight: WeightProxy, dtype: torch.dtype | None = None, **others: Any) -> Tensor | None:
    dtype = dtype or weight.dtype
    if not dtype.is_floating_point or others.get("device") not in (None, weight.device):
        return None
    return weight.moved(weight.part, dtype)


def _lookup(weight: Tensor, ids: Tensor, *_for_training: Any) -> Tensor | None:
    if not isinstance(weight, WeightProxy) or weight.dim() != 2:
        return None
    return weight.source.lookup(ids, weight.view_of, weight.dtype)


def _index(weight: Tensor, indices: list[Tensor | None]) -> Tensor | None:
    ids = indices[0]
    if not isinstance(weight, WeightProxy) or len(indices) > 1 or ids is None:
        return None
    if ids.dtype not in (torch.int32, torch.int64):
        return None
    if weight.dim() == 2:
        return _lookup(weight, torch.where(ids < 0, ids + len(weight), ids))
    if weight.whole.dim() != 3 or weight.view_of.width:
        return None
    picks, size, part = weight.experts()[ids].contiguous(), weight.whole.stride(0), weight.part
    shape = (*picks.shape, *part.shape[-2:])
    strides = (*(size * stride for stride in picks.stride()), *part.stride()[-2:])
    stack = torch.empty(size * max(picks.numel(), 1), device="meta")
    part = stack.as_strided(shape, strides, part.storage_offset() % size)
    return weight.moved(part, weight.dtype, picks=picks.flatten())


_OTHERS: dict[Any, Callable[..., Tensor | None]] = {
    aten._to_copy.default: _cast,
    aten.embedding.default: _lookup,
    aten.index.Tensor: _index,
}


def _product(op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Hands a product to its weight's source. Of two stand-ins, the second is the weight."""
    if (product := read_product(op, args, kwargs)) is None:
        return None
    bias = None
    if isinstance(product.weight, WeightProxy):
        if op is aten.linear.default:
            bias, product = product.added, dataclasses.replace(product, added=None)
    elif not isinstance(product.x, WeightProxy):
        return None
    elif isinstance(torch_private.base_of(product.weight), nn.Parameter):
        return None  # The stand-in is this layer's input, such as a table of positions.
    else:
        product = product.swapped()
    weight, x = product.weight, product.x
    if weight.dim() == weight.whole.dim() > 3:
        return None
    x = x.values() if isinstance(x, WeightProxy) else x
    axes, others = product.x_axes, (*product.weight_axes, *product.out_axes)
    if pooled := [axis for axis in axes if axis not in others and axes.count(axis) == 1]:
        x, axes = x.sum([*map(axes.index, pooled)]), [axis for axis in axes if axis not in pooled]
    product = dataclasses.replace(product, x=x, x_axes=axes, weight=weight.part)
    y = None
    is_stack = weight.dim() > 2 and product.stack_is_transposed() is not None
    # A weight that could be either is a stack, unless the product sums over its matrices.
    if not (is_stack and (product.ends is not None or product.weight_axes[0] in product.out_axes)):
        y = _with_matrix(product, weight, bias)
    if y is None and is_stack:
        return _with_stack(product, weight).contiguous()
    return y if y is None or op is aten.einsum.default else y.contiguous()


def _convolution(op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    found = read_convolution(op, args, kwargs)
    if found is None or found.why_dense() or not isinstance(weight := found.weight, WeightProxy):
        return None
    x, bias = (t.values() if isinstance(t, WeightProxy) else t for t in (found.x, found.bias))
    whole = weight.whole
    if weight.picks is not None or not _same_place(weight.part, whole) or x.dtype != weight.dtype:
        return None
    view = View(width=whole.numel() // len(whole))
    found = dataclasses.replace(found, x=x)
    y = found.with_linear(lambda rows: weight.source.linear(rows, view, bias))
    # As torch lays it out, since the caller may take a view.
    if x.dim() == weight.dim() > 3 and x.stride(1) == 1 and not x.is_contiguous():
        return y
    if x.dim() != weight.dim() or y.is_contiguous():
        return y.contiguous()
    # Windows of one tap are a transposition, and quicker than torch's.
    rows: Tensor = windows(y.flatten(2).mT, [1], [1], [1], [0, 0])
    return rows.view(y.shape)


def _with_matrix(product: Contraction, weight: WeightProxy, bias: Tensor | None) -> Tensor | None:
    if product.why_no_linear():
        return None
    matrix = product.matrix()
    if not torch_private.shares_memory(matrix, weight.part) or not (view := weight.locate(matrix)):
        return None
    return product.with_linear(lambda x: weight.source.linear(x, view, bias))


def _with_stack(product: Contraction, weight: WeightProxy) -> Tensor:
    flipped, experts = bool(product.stack_is_transposed()), weight.experts()
    view = dataclasses.replace(weight.view_of, transposed=weight.view_of.transposed != flipped)
    if product.ends is not None:  # The rows after the last group belong to no expert.
        rows = torch.arange(len(product.x), dtype=product.ends.dtype, device=weight.device)
        groups = torch.searchsorted(product.ends, rows, right=True)
        experts = F.pad(experts, (0, 1), value=-1)[groups]

    def routed(x: Tensor, experts: Tensor) -> Tensor:
        if weight.whole.dim() == 3 and not view.width:
            return weight.source.routed(x, view, experts, weight.shape[flipped - 2])
        # One matrix, which matmul has repeated.
        x = x.expand(*torch.broadcast_shapes(x.shape[:-1], experts.shape), -1)
        return weight.source.linear(x, view, None)

    return product.with_experts(experts, routed)


torch_private.never_compiled(WeightProxy.__torch_function__)
torch_private.never_compiled(WeightProxy.__torch_dispatch__)
