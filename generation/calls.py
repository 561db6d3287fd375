"""Programs as JSON values. Only the listed ops can be written or read."""

import importlib
import operator
from typing import Any

import torch

from fxlathe.backends.plan.segment import Segment
from fxlathe.backends.plan.steps import step_of
from fxlathe.kernels.torch_private import OpOverload
from fxlathe.passes.program import OpCall, Program, Ref

# With the pointwise ops, those with a step, and our own.
# All compute on tensors, and none touches anything else.
_ATEN = """
    __and__ __iand__ __ior__ __or__ __xor__ _assert_scalar _log_softmax _softmax _to_copy
    _unsafe_view add_ addmm alias all amax amin any arange argmax argmin argsort atleast_2d
    avg_pool1d avg_pool2d baddbmm batch_norm bincount bmm bucketize cat chunk clone concat
    constant_pad_nd contiguous conv1d conv2d conv3d copy_ cummax cumprod cumsum detach detach_ diff
    div_ dropout einsum embedding empty empty_like expand expand_as fill_ flatten flip floor_divide
    full full_like gather gelu glu group_norm histc index index_add index_add_ index_copy
    index_copy_ index_put index_put_ index_select layer_norm lift_fresh_copy linalg_vector_norm
    linear log_sigmoid log_softmax logsumexp masked_fill masked_fill_ matmul max mean min mm movedim
    mul_ narrow new_empty new_full new_ones new_zeros numpy_T one_hot ones ones_like outer pad
    permute polar repeat repeat_interleave reshape rms_norm roll rsub scalar_tensor
    scaled_dot_product_attention scatter scatter_ scatter_add scatter_add_ searchsorted select slice
    softmax softplus sort split split_with_sizes squeeze stack std sub_ sum swapaxes sym_numel
    sym_size sym_stride t take_along_dim tensor_split to topk transpose tril triu type_as unbind
    unflatten unfold unsqueeze var view view_as view_as_complex view_as_real where zero_ zeros
    zeros_like _grouped_mm item nonzero_numpy
"""
_ATEN_NAMES = frozenset(_ATEN.split())
_GROUPED_MM = "transformers.grouped_mm_fallback.default"  # Of a mixture that is not packed.
_ON_GPU = "fxlathe_gpu"
_ARITHMETIC = "add sub mul floordiv truediv mod neg pow eq ne lt le gt ge and_ or_ getitem"
_FUNCTIONS = {
    **{name: getattr(operator, name) for name in _ARITHMETIC.split()},
    **{name: getattr(torch, name) for name in ("sym_max", "sym_min", "sym_float", "tensor")},
}
_ENUMS = (torch.dtype, torch.layout, torch.memory_format)


class UnstorableError(ValueError):
    """A call or an argument that a stored plan may not hold."""


def _allowed(op: Any) -> Any:
    if isinstance(op, OpOverload) and (
        op.namespace in ("fxlathe", _ON_GPU)
        or str(op) == _GROUPED_MM
        or (
            op.namespace == "aten"
            and (
                op.overloadpacket.__name__ in _ATEN_NAMES
                or torch.Tag.pointwise in op.tags
                or step_of(op)
            )
        )
    ):
        return op
    raise UnstorableError(f"{op} is not among the ops that a stored plan may call")


def encode(value: Any) -> Any:
    """Plain values and lists stay as they are; all else is `{kind: content}`."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, OpCall):
        return {"call": encode(list(value))}
    if isinstance(value, list | tuple):
        items = [encode(item) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, dict):
        return {"dict": {key: encode(item) for key, item in value.items()}}
    if isinstance(value, slice):
        return {"slice": encode([value.start, value.stop, value.step])}
    if value is Ellipsis:
        return {"ellipsis": None}
    if isinstance(value, Ref):
        return {"ref": value.index}
    if isinstance(value, Segment):
        return {"segment": value.data}
    if isinstance(value, Program):
        return {"program": encode([value.inputs, value.calls, value.result])}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, _ENUMS):
        return {"enum": str(value).removeprefix("torch.")}
    name = next((name for name, function in _FUNCTIONS.items() if function is value), None)
    return {"function": name} if name else {"op": str(_allowed(value))}


def _op(name: str) -> Any:
    namespace, op, overload = name.split(".")
    if name == _GROUPED_MM:
        importlib.import_module("transformers.integrations.moe")  # Which registers it.
    elif namespace == _ON_GPU:
        importlib.import_module("fxlathe.backends.gpu.ops")
    elif namespace not in ("aten", "fxlathe"):
        raise UnstorableError(f"{name} is not among the ops that a stored plan may call")
    return _allowed(getattr(getattr(getattr(torch.ops, namespace), op), overload))


def _enum(name: str) -> Any:
    if not isinstance(value := vars(torch).get(name), _ENUMS):
        raise UnstorableError(f"torch.{name} is not a dtype, a layout or a memory format")
    return value


_DECODERS: dict[str, Any] = {
    "call": lambda content: OpCall(*decode(content)),
    "tuple": lambda content: tuple(decode(content)),
    "dict": lambda content: {key: decode(item) for key, item in content.items()},
    "slice": lambda content: slice(*decode(content)),
    "ellipsis": lambda content: Ellipsis,
    "ref": Ref,
    "segment": Segment,
    "program": lambda content: Program(*decode(content)),
    "device": torch.device,
    "enum": _enum,
    "function": _FUNCTIONS.__getitem__,
    "op": _op,
}


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return [decode(item) for item in data]
    if isinstance(data, dict):
        [(kind, content)] = data.items()
        return _DECODERS[kind](content)
    return data
