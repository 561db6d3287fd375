"""Valid calls of every `torch.ops.fxlathe` op, and ways to spoil an argument."""

import functools
import importlib
import math
import pkgutil

import torch

import fxlathe
from fxlathe.formats.layout import Layout
from fxlathe.formats.pack import pack
from fxlathe.formats.table import FORMATS
from fxlathe.kernels.attention import to_int8

ROWS, COLS = 19, 40


@functools.cache
def module_names():
    """Each module that needs no Triton. `kernels` has no `__init__.py`, so the walk skips it."""
    kernels = importlib.import_module("fxlathe.kernels")
    walks = (pkgutil.walk_packages(p.__path__, f"{p.__name__}.") for p in (fxlathe, kernels))
    names = {found.name for walk in walks for found in walk} - {"fxlathe.__main__"}
    return sorted(name for name in names if not name.startswith("fxlathe.kernels.triton"))


def registered_ops():
    for name in module_names():
        importlib.import_module(name)
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    return sorted(op for space, _, op in names if space == "fxlathe")


def _weights(formats=FORMATS, stacked=False):
    for format in formats:
        layout = str(Layout.choose(format, ROWS, COLS))
        parts = [pack(torch.randn(ROWS, COLS), layout) for _ in range(3 if stacked else 1)]
        yield torch.stack(parts) if stacked else parts[0], layout


def _trainable(*shape):
    return torch.randn(shape, requires_grad=True)


def _attention(group):
    for queries in (1, 19):
        q, k, v = _trainable(2, 4, queries, 8), _trainable(2, 2, 5, 8), _trainable(2, 2, 5, 6)
        mask, bias = torch.rand(queries, 5) < 0.5, _trainable(4, 1, 5)
        yield q, k, v, 0.25, mask, bias, 2, 5.0, -1e4, False, None, None
    (k, k_scales), (v, v_scales) = (
        to_int8(k.detach(), rotate=True),
        to_int8(v.detach(), rotate=False),
    )
    yield q.detach(), k, v, 0.25, None, None, None, 0.0, None, False, k_scales, v_scales


def _extend_cache(group):
    cache, new = torch.randn(2, 3, 7, 8), torch.randn(2, 3, 2, 8)
    yield cache, None, new, 5, False
    yield *to_int8(cache, rotate=True), new, 5, True


def _scan(group):
    """Two rows of three tokens, and four heads."""
    state, per_head, per_row = (
        torch.randn(2, 4, 5, 3),
        torch.rand(6, 4, 1, 1),
        torch.rand(6, 2, 5, 1),
    )
    operands = per_head, per_row, torch.randn(6, 4, 1, 3), per_row + 1
    yield state, *operands, per_head + 1, per_head + 2, per_row - 1, per_head - 1, None, 3, False
    yield state.mT.contiguous(), *operands, *[None] * 4, -torch.rand(4, 3, 5), 3, True


_KINDS = ("int4", "sfp", "nuq")  # One for each kernel.
SAMPLES = {
    "attention": _attention,
    "extend_cache": _extend_cache,
    "carry_in": lambda _: [(torch.randn(2, 3), 1)],
    "carry_out": lambda _: [(torch.randn(2, 3), torch.randn(2, 3), 1)],
    "delayed": lambda _: [(torch.randn(2, 5, 3), torch.randn(6, 5), 3)],
    "short_conv": lambda _: [
        (torch.randn(2, 5, 4), torch.randn(6, 5), torch.randn(5, 3), torch.randn(5), 3, 2, "silu")
    ],
    "running": lambda _: [(torch.randn(2, 5), torch.randn(1, 5), torch.randn(6, 5), 3, False)],
    "scan": _scan,
    "hadamard": lambda _: [(_trainable(3, 12), 8, True, False)],
    "windows": lambda _: [(_trainable(2, 3, 19), [3], [2], [1], [1, 2])],
    "pack": lambda _: [(torch.randn(ROWS, COLS), layout) for _, layout in _weights(_KINDS)],
    "unpack": lambda _: [(*weight, torch.bfloat16) for weight in _weights(_KINDS)],
    "cut_packed": lambda _: [
        (*weight, top, ROWS, 0, COLS) for weight in _weights(["int4"]) for top in (3, 16)
    ],
    "packed_embedding": lambda _: [
        (torch.tensor([[3, 18], [0, 3]]), *weight, torch.float32) for weight in _weights(_KINDS)
    ],
    "packed_linear": lambda _: [
        (_trainable(2, COLS), data, _trainable(ROWS), layout) for data, layout in _weights(_KINDS)
    ],
    "unpack_stack": lambda _: [(*stack, torch.float32) for stack in _weights(["int4"], True)],
    "packed_experts": lambda _: [
        (_trainable(4, 1, COLS), data, torch.randint(3, (4, 2)), layout)
        for data, layout in _weights(_KINDS, True)
    ],
    "all_reduce": lambda group: [(torch.randn(2, 3), "sum", group)],
    "all_gather": lambda group: [(torch.randn(2, 3), 1, [3], group)],
    "reduce_scatter": lambda group: [(torch.randn(2, 3), "max", 1, [3], 0, group)],
    "all_to_all": lambda group: [(torch.randn(2, 3), 0, [2], 1, [3], 0, group)],
}
"""For each op, a function of a process group's name that gives tuples of arguments."""


def strided(x):
    """The same values with a gap after each."""
    return torch.stack((x, x), -1)[..., 0]


def column_major(x):
    axes = list(reversed(range(x.dim())))
    return x.permute(axes).contiguous().permute(axes)


def misaligned(x):
    """The same values, one element into their storage."""
    return torch.cat((x.new_zeros(1), x.flatten()))[1:].view(x.shape)


LAYOUTS = (strided, column_major, misaligned)

_DTYPES = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn),
    *(torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool, torch.complex64),
)
_FAKES = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)
_INTEGERS = (0, 1, -1, 3, 16, 64, 2**31, 2**63 - 1, -(2**63))
_REALS = (0.0, -1.0, 1e30, math.inf, -math.inf, math.nan)
_TEXTS = ("", "int4", "int4:0x40:g64", "int8:19x40:h3", f"bf16:{10**11}x{10**11}", "int8:1x1:h2048")


def _spoilt_tensors(x):
    x = x.detach()
    yield from (x.to(dtype) for dtype in _DTYPES if dtype != x.dtype)
    yield from (x[None], x[0], x.flatten()[0], x.flatten(), x[:1].expand_as(x))
    for axis, size in enumerate(x.shape):
        yield from (x.narrow(axis, 0, kept).clone() for kept in (0, 1, size - 1))
        yield torch.cat((x, x), axis)
    yield from (x.to("meta"), x.to_sparse(), _FAKES.from_tensor(x))
    yield torch.randint(256, (x.nbytes,), dtype=torch.uint8).view(x.dtype).view(x.shape)
    if x.dtype != torch.bool:
        limits = (torch.finfo if x.is_floating_point() else torch.iinfo)(x.dtype)
        yield from (torch.full_like(x, value) for value in (limits.min, limits.max, ROWS))


def spoilt(value):
    """Other arguments of the same kind, most of which no call can take."""
    if isinstance(value, torch.Tensor):
        return list(_spoilt_tensors(value))
    if isinstance(value, list):
        return [[], value * 2, *([each] for each in _INTEGERS)]
    if isinstance(value, str):
        return [*_TEXTS, *(str(Layout.choose(format, ROWS, COLS)) for format in FORMATS)]
    kinds = {bool: [not value], int: _INTEGERS, float: _REALS, torch.dtype: _DTYPES}
    return kinds.get(type(value), [torch.ones(2, 2), 3])
