"""At least one call of every op that has a sharding rule. Sizes are odd, so shards are uneven."""

import torch
import torch.nn.functional as F

from fxlathe.formats.linear import packed_embedding, packed_linear, unpack
from fxlathe.formats.pack import pack
from fxlathe.kernels.attention import attention, to_int8
from fxlathe.kernels.cache import extend_cache
from fxlathe.kernels.hadamard import hadamard
from fxlathe.kernels.windows import windows

aten = torch.ops.aten
_generator = torch.Generator().manual_seed(0)


def r(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=_generator)


def ids(limit, *shape):
    return torch.randint(limit, shape, generator=_generator)


def shown(*shape):
    return (r(*shape) > -0.5).index_fill(-1, torch.tensor(0), True)


def weight(layout):
    rows, cols = map(int, layout.split(":")[1].split("x"))
    return pack(r(rows, cols).float(), layout)


def call(op, *rest, **named):
    return lambda *tensors: op(*tensors, *rest, **named)


MATRIX = {
    "mm": (aten.mm.default, r(3, 5), r(5, 4)),
    "mm, K = 0": (aten.mm.default, r(3, 0), r(0, 4)),
    "mm, sizes of 1": (aten.mm.default, r(1, 2), r(2, 1)),
    "bmm": (aten.bmm.default, r(3, 2, 5), r(3, 5, 4)),
    "t": (aten.t.default, r(3, 5)),
    "addmm": (call(aten.addmm.default, beta=0.5, alpha=-2), r(4), r(3, 5), r(5, 4)),
    "addmm, a column": (aten.addmm.default, r(3, 1), r(3, 2), r(2, 4)),
    "addmm, K = 0": (call(aten.addmm.default, beta=3), r(3, 4), r(3, 0), r(0, 4)),
    "addmm, beta = 0": (call(aten.addmm.default, beta=0), r(), r(3, 5), r(5, 2)),
    "baddbmm": (call(aten.baddbmm.default, beta=2, alpha=0.5), r(3, 1, 4), r(3, 2, 5), r(3, 5, 4)),
}

_INT8 = (*to_int8(r(1, 3, 5, 4), rotate=True), *to_int8(r(1, 3, 5, 4), rotate=False))

OTHERS = {
    "t of a vector": (aten.t.default, r(5)),
    "mv": (aten.mv.default, r(3, 5), r(5)),
    "dot": (aten.dot.default, r(5), r(5)),
    "linear": (aten.linear.default, r(2, 3, 5), r(4, 5), r(4)),
    "linear, no bias": (aten.linear.default, r(5), r(3, 5)),
    "linear, a vector": (aten.linear.default, r(3, 5), r(5)),
    "matmul, broadcast": (aten.matmul.default, r(3, 1, 2, 5), r(2, 5, 3)),
    "matmul, left vector": (aten.matmul.default, r(5), r(2, 5, 3)),
    "matmul, right vector": (aten.matmul.default, r(2, 3, 5), r(5)),
    "einsum": (lambda *x: torch.einsum("bij,bjk,k->bi", *x), r(2, 3, 5), r(2, 5, 3), r(3)),
    "einsum, implicit": (lambda *x: torch.einsum("...ij,jj", *x), r(2, 3, 5), r(5, 5)),
    "hadamard": (call(hadamard, 4, True), r(3, 12)),
    "hadamard, overlapping": (call(hadamard, 4), r(3, 10)),
    "packed_linear": (
        call(packed_linear, "sfp:40x100"),
        r(3, 100).float(),
        weight("sfp:40x100"),
        r(40).float(),
    ),
    "packed_linear, nuq": (
        call(packed_linear, None, "nuq:32x64"),
        r(3, 64).float(),
        weight("nuq:32x64"),
    ),
    "unpack, nuq": (call(unpack, "nuq:20x760", torch.float64), weight("nuq:20x760")),
    "unpack": (call(unpack, "int4:40x160:g32:h64", torch.float64), weight("int4:40x160:g32:h64")),
    "packed_embedding": (
        call(packed_embedding, "int8:40x96:h32", torch.float32),
        ids(40, 3, 5),
        weight("int8:40x96:h32"),
    ),
    "embedding": (call(aten.embedding.default, 4), r(5, 3), ids(5, 2, 7)),
    "index_select": (lambda x, at: x.index_select(1, at), r(3, 4, 2), ids(4, 5)),
    "add": (call(aten.add.Tensor, alpha=2), r(3, 1, 5), r(2, 5)),
    "add, alike": (aten.add.Tensor, r(3, 5), r(3, 5)),
    "add, a number": (call(aten.add.Tensor, 1), r(3, 5)),
    "sub": (aten.sub.Tensor, r(3, 5), r(3, 5)),
    "mul": (aten.mul.Tensor, r(3, 5), r(5)),
    "mul, by itself": (lambda x: x * x, r(3, 5)),
    "mul, a number": (call(aten.mul.Scalar, 3), r(3, 5)),
    "div": (aten.div.Tensor, r(3, 5), r(3, 1).exp()),
    "div, a number": (call(aten.div.Scalar, 3), r(3, 5)),
    "to": (call(aten.to.dtype, torch.float32), r(3, 5)),
    "to, integers": (call(aten.to.dtype, torch.int64), r(3, 5) * 4),
    "to, layout": (call(aten.to.dtype_layout, dtype=torch.float32), r(3, 5)),
    "to, device": (call(aten.to.device, torch.device("cpu"), torch.float32), r(3, 5)),
    "_to_copy": (call(aten._to_copy.default, dtype=torch.float32), r(3, 5)),
    "type_as": (aten.type_as.default, r(3, 5), r(2).float()),
    "to, other": (aten.to.other, r(3, 5), r(2).float()),
    "dropout": (call(aten.dropout.default, 0.5, False), r(3, 5)),
    "where": (aten.where.self, shown(3, 1), r(3, 5), r(5)),
    "where, numbers": (call(aten.where.Scalar, 1.0, 2.0), shown(3, 5)),
    "masked_fill": (call(aten.masked_fill.Scalar, 2.0), r(3, 5), shown(5)),
    "masked_fill_": (call(aten.masked_fill_.Scalar, 2.0), r(3, 5), shown(5)),
    "add_": (aten.add_.Tensor, r(3, 5), r(5)),
    "copy_": (aten.copy_.default, r(3, 5), r(5)),
    "copy": (aten.copy.default, r(3, 5), r(5)),
    "full_like": (call(aten.full_like.default, 2), r(3, 5)),
    "fill_": (call(aten.fill_.Scalar, 2), r(3, 5)),
    "sum": (call(aten.sum.dim_IntList, [0, -1]), r(3, 2, 5)),
    "sum, all": (aten.sum.default, r(3, 2)),
    "sum, of bools": (call(aten.sum.dim_IntList, [1], True), shown(3, 5)),
    "mean": (call(aten.mean.dim, [0, 2], True), r(3, 2, 5)),
    "mean, all": (aten.mean.default, r(2, 5)),
    "amax": (call(aten.amax.default, [1]), -r(3, 2).abs()),
    "amin": (call(aten.amin.default, [0, 1]), ids(9, 3, 2) + 1),
    "var_mean": (call(aten.var_mean.correction, [1], keepdim=True), r(3, 5)),
    "linalg_vector_norm": (call(aten.linalg_vector_norm.default, 2, [1]), r(3, 5)),
    "topk": (call(aten.topk.default, 2), r(3, 5)),
    "glu": (aten.glu.default, r(3, 6)),
    "_softmax": (call(aten._softmax.default, 0, False), r(3, 5)),
    "_log_softmax": (call(aten._log_softmax.default, 0, False), r(3, 5)),
    "roll": (call(aten.roll.default, [1], [1]), r(3, 5)),
    "roll, flat": (call(aten.roll.default, [1]), r(3, 5)),
    "pad": (call(aten.pad.default, [1, 2], "constant", 1.0), r(3, 5)),
    "constant_pad_nd": (call(aten.constant_pad_nd.default, [1, 0]), r(3, 5)),
    "view, heads": (call(aten.view.default, [2, -1, 2]), r(2, 10)),
    "view, across": (call(aten.view.default, [6, 4]), r(4, 6)),
    "view, coprime": (call(aten.view.default, [5, 3]), r(3, 5)),
    "view, empty": (call(aten.view.default, [0, 6]), r(3, 0, 2)),
    "reshape": (call(aten.reshape.default, [15, 1, 2]), r(1, 3, 5, 2)),
    "_unsafe_view": (call(aten._unsafe_view.default, [3, 10]), r(3, 5, 2)),
    "flatten": (call(aten.flatten.using_ints, 1), r(2, 3, 2)),
    "unflatten": (call(aten.unflatten.int, 0, [3, 2]), r(6, 2)),
    "squeeze": (aten.squeeze.default, r(3, 1, 2)),
    "squeeze, a dim": (call(aten.squeeze.dim, 0), r(2, 1, 3)),
    "squeeze, dims": (call(aten.squeeze.dims, [0, 1]), r(2, 1, 3)),
    "view_as": (aten.view_as.default, r(3, 4), r(12)),
    "reshape_as": (aten.reshape_as.default, r(3, 4), r(12)),
    "expand": (call(aten.expand.default, [2, -1, 5]), r(3, 1)),
    "expand_as": (aten.expand_as.default, r(3, 1), r(3, 5)),
    "broadcast_to": (call(aten.broadcast_to.default, [3, 5]), r(5)),
    "repeat": (call(aten.repeat.default, [2, 1, 2]), r(3, 5)),
    "repeat_interleave": (call(aten.repeat_interleave.self_int, 2, 0), r(3, 5)),
    "repeat_interleave, one": (call(aten.repeat_interleave.self_int, 4, 0), r(1, 5)),
    "permute": (call(aten.permute.default, [2, 0, -2]), r(2, 3, 5)),
    "transpose": (call(aten.transpose.int, 0, -1), r(2, 3, 5)),
    "swapdims": (call(aten.swapdims.default, 0, 1), r(3, 5)),
    "movedim": (call(aten.movedim.int, 0, 2), r(2, 3, 5)),
    "movedim, several": (call(aten.movedim.intlist, [0, 2], [1, 0]), r(2, 3, 5)),
    "slice": (call(aten.slice.Tensor, 1, 1, 4), r(3, 5)),
    "slice, all": (call(aten.slice.Tensor, 1, 0, 5), r(3, 5)),
    "slice, stepped": (call(aten.slice.Tensor, 1, 0, 9, 2), r(3, 5)),
    "slice_scatter": (call(aten.slice_scatter.default, 1, 1, 3), r(3, 5), r(3, 2)),
    "narrow": (call(aten.narrow.default, 0, 1, 2), r(3, 5)),
    "split": (call(aten.split.Tensor, 2, -1), r(3, 5)),
    "split, sizes": (call(aten.split.sizes, [1, 2]), r(3, 5)),
    "split_with_sizes": (call(aten.split_with_sizes.default, [1, 2]), r(3, 5)),
    "chunk": (call(aten.chunk.default, 2, 1), r(3, 5)),
    "select": (call(aten.select.int, -2, 1), r(2, 3, 5)),
    "stack": (lambda *x: aten.stack.default(x, -1), r(3, 5), r(3, 5)),
    "cat": (lambda *x: aten.cat.default(x, -2), r(3, 2, 5), r(3, 1, 5)),
    "cat, to nothing": (lambda *x: aten.concat.default(x, 1), r(0), r(3, 5)),
    "new_full": (call(aten.new_full.default, [2, 3], 4), r(3, 5)),
    "new_empty": (call(aten.new_empty.default, [2, 0]), r(3, 5)),
    "layer_norm": (lambda x, w, b: aten.layer_norm.default(x, [5], w, b), r(2, 3, 5), r(5), r(5)),
    "native_layer_norm": (
        call(aten.native_layer_norm.default, [3, 5], None, None, 1e-5),
        r(3, 3, 5),
    ),
    "rms_norm": (lambda x, w: aten.rms_norm.default(x, [5], w), r(2, 3, 5), r(5)),
    "group_norm": (call(aten.group_norm.default, 2), r(3, 4, 2)),
    "batch_norm": (lambda x, mean, var: F.batch_norm(x, mean, var), r(3, 2), r(2), r(2).exp()),
    "conv1d": (aten.conv1d.default, r(3, 2, 5), r(2, 2, 3), r(2)),
    "conv2d": (aten.conv2d.default, r(3, 2, 3, 3), r(2, 2, 2, 2)),
    "windows": (call(windows, [3], [2], [1], [1, 1]), r(3, 2, 5)),
    "sdpa": (
        F.scaled_dot_product_attention,
        r(2, 3, 5, 4),
        r(2, 3, 3, 4),
        r(2, 3, 3, 4),
        shown(2, 1, 5, 3),
    ),
    "sdpa, grouped and causal": (
        call(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True),
        r(2, 9, 3, 4),
        r(2, 3, 3, 4),
        r(2, 3, 3, 4),
    ),
    "attention": (
        lambda q, k, v, mask, bias, sinks: attention(q, k, v, 0.5, mask, bias, 1, sinks=sinks),
        r(2, 9, 3, 4),
        r(2, 3, 5, 4),
        r(2, 3, 5, 2),
        shown(3, 5),
        r(9, 1, 5),
        r(9, 1, 1),
    ),
    "attention, 2 KV heads": (call(attention, 0.5), r(1, 8, 1, 4), r(1, 2, 5, 4), r(1, 2, 5, 4)),
    "attention, 1 KV head": (call(attention, 0.5), r(1, 5, 2, 4), r(1, 1, 5, 4), r(1, 1, 5, 4)),
    "attention, int8": (
        lambda q, k, ks, v, vs: attention(q, k, v, 0.5, k_scales=ks, v_scales=vs),
        r(1, 6, 1, 4).float(),
        *_INT8,
    ),
    "extend_cache": (
        lambda cache, new: extend_cache(cache, None, new, 4, True),
        r(2, 3, 5, 4),
        r(2, 3, 2, 4),
    ),
    "extend_cache, int8": (call(extend_cache, 4, True), *_INT8[:2], r(1, 3, 2, 4).float()),
    "index_copy": (
        lambda x, at, new: x.index_copy(2, at, new),
        r(2, 3, 5),
        torch.tensor([3, 1]),
        r(2, 3, 2),
    ),
    "index_copy_": (
        lambda x, at, new: x.index_copy_(2, at, new),
        r(2, 3, 5),
        torch.tensor([3, 1]),
        r(2, 3, 2),
    ),
    "index_put": (
        lambda x, at, new: aten.index_put.default(x, [None, at], new),
        r(3, 5, 2),
        torch.tensor([3, 1]),
        r(2, 2),
    ),
    "index_put_": (
        lambda x, at, new: aten.index_put_.default(x, [None, None, at], new),
        r(2, 3, 5),
        torch.tensor([3, 1]),
        r(2, 3, 2),
    ),
}


def _simple(names, *rest, inputs=None):
    for name in names.split():
        packet, _, overload = name.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        OTHERS[name] = (call(op, *rest), *(inputs or [r(3, 5)]))


_simple("neg clone detach detach_ alias lift_fresh_copy exp gelu gelu_ silu silu_ relu6 relu6_")
_simple("hardswish hardswish_ hardtanh_ leaky_relu leaky_relu_ elu_ log_sigmoid softplus zero_")
_simple("zeros_like ones_like tril triu sort numpy_T mT unbind.int prod argmin std")
_simple("contiguous", inputs=(r(5, 3).T,))
_simple("softmax.int log_softmax.int _safe_softmax cumsum argmax max.dim min.dim unsqueeze", 1)
_simple("logsumexp var.dim flip new_zeros new_ones", [1])
_simple("any.dim all.dim", 1, inputs=(shown(3, 5),))
_simple("rsub.Tensor floor_divide max.other min.other", inputs=(r(3, 5), r(5)))
_simple("__and__.Tensor __or__.Tensor __xor__.Tensor", inputs=(shown(3, 5), shown(5)))

CASES = MATRIX | OTHERS
