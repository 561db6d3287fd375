"""Fuses a lowered graph, and gives each fused node a call that a GPU can run."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxlathe.backends.gpu import ops
from fxlathe.kernels import native
from fxlathe.kernels.attention import attention
from fxlathe.kernels.gpu_attention import WIDEST_HEAD
from fxlathe.kernels.torch_private import schema_of
from fxlathe.passes.driver import remove_dead_code
from fxlathe.passes.fusion import cache, experts, fuse, linears, rowwise
from fxlathe.passes.fusion.nodes import require, shape
from fxlathe.passes.sizes import Sizes
from fxlathe.passes.values import UnknownValueError, Values, argument, tensor_of

aten = torch.ops.aten


def for_gpu(gm: fx.GraphModule) -> fx.GraphModule:
    """A graph with the same inputs and results, for use where no gradients are needed."""
    try:
        return _lowered(fuse(gm, _check))
    except UnknownValueError:  # No node has a size of some fused result.
        return gm


def _lowered(fused: fx.GraphModule) -> fx.GraphModule:
    fused.meta["fused"] = linears.fusions(fused.graph)
    for node in reversed(fused.graph.nodes):  # Attention first, which has to see its caches.
        if lower := _LOWERINGS.get(node.target):
            with fused.graph.inserting_before(node):
                if (result := lower(node)) is not None:
                    node.replace_all_uses_with(result)
                    fused.graph.erase_node(node)
    remove_dead_code(fused.graph)
    fused.recompile()
    return fused


def _results(node: fx.Node) -> list[Tensor]:
    value = node.meta["val"]
    return value if isinstance(value, list) else [value]


def _order(value: Tensor) -> list[int] | None:
    """The axes of a dense tensor as they lie in memory, the outermost first."""
    axes, order, stride = [*range(value.dim())], list[int](), 1
    while axes:
        fits = (
            a
            for a in reversed(axes)
            if statically_known_true((value.stride(a) == stride) | (value.shape[a] == 1))
        )
        if (axis := next(fits, None)) is None:
            return None
        axes.remove(axis)
        order.insert(0, axis)
        stride *= value.shape[axis]
    return order


def _check(node: fx.Node) -> None:
    operands = [x for x in map(tensor_of, node.all_input_nodes) if x is not None]
    tensors = [*_results(node), *operands]
    require(len({x.device for x in tensors}) == 1, "its tensors are on several devices")
    is_known = (
        x.dtype in native.DTYPES or not (x.is_floating_point() or x.is_complex()) for x in tensors
    )
    require(all(is_known), "the kernels take float32, bfloat16 and float16")
    require(all(x.dtype in native.DTYPES for x in _results(node)), "its result is not of floats")
    if node.target in (attention, cache.append_to_cache):
        widths = [shape(x)[-1] for x in node.args[: 3 if node.target is attention else 1]]
        require(
            all(type(x) is int and 0 < x <= WIDEST_HEAD for x in widths), "its heads are too wide"
        )
        return
    orders = [*map(_order, _results(node))]
    if node.target in (rowwise.norm, rowwise.rotary, rowwise.activate):
        require(
            orders[0] and orders[0][-1] == len(orders[0]) - 1, "its result's rows are not dense"
        )
        require(type(shape(node)[-1]) is int, "the width of its rows is not fixed")
        require(node.target is not rowwise.rotary or len(shape(node)) == 4, "it has no 4 axes")
        return
    require(all(x is not None and x == sorted(x) for x in orders), "its result is not contiguous")
    require(len({x.dtype for x in _results(node)}) == 1, "the layers' results differ in type")
    if node.target in (linears.linear, linears.siblings):
        types = {getattr(tensor_of(bias), "dtype", None) for bias in argument(node, "biases")}
        require(len(types) == 1, "the layers' biases are not alike")


def _call(like: fx.Node, op: Any, *args: Any, **named: Any) -> fx.Node:
    node = like.graph.call_function(op, args, named)
    node.meta["val"] = Values.of(like.graph).infer(node)
    return node


def _arguments(node: fx.Node) -> list[Any]:
    return [argument(node, each.name) for each in schema_of(node.target).arguments]


def _shaped(node: fx.Node, result: fx.Node, like: Tensor) -> fx.Node:
    """A fused op stands for a result of any shape that has its elements in the same order."""
    traced = result.meta["val"]
    pairs = zip(traced.shape, like.shape, strict=False)
    if traced.dim() == like.dim() and all(statically_known_true(a == b) for a, b in pairs):
        return result
    return _call(node, aten.view.default, result, _sizes(node, like))


def _sizes(node: fx.Node, like: Tensor) -> list[Any]:
    known, nearby = Sizes(node.graph), node.all_input_nodes
    for each in node.graph.find_nodes(op="placeholder"):
        known.note(each)
    return [size if type(size) is int else known.node_for(size, nearby) for size in like.shape]


def _linears(node: fx.Node) -> fx.Node:
    arguments, results = _arguments(node), _results(node)
    call = _call(node, ops.linears, *arguments[:4], results[0].dtype, *arguments[4:])
    parts = [
        _shaped(node, _call(node, operator.getitem, call, i), y) for i, y in enumerate(results)
    ]
    for user in [*node.users] if node.target is linears.siblings else ():
        user.replace_all_uses_with(parts[user.args[1]])  # type: ignore[index]
        node.graph.erase_node(user)
    return parts[0]


def _experts(node: fx.Node) -> fx.Node:
    x, data, *rest = _arguments(node)
    data, [y] = data if isinstance(data, list) else [data], _results(node)
    return _call(node, ops.experts, x, _sizes(node, y), y.dtype, data, *rest)


def _norm(node: fx.Node) -> fx.Node:
    (x, *rest), [y] = _arguments(node), _results(node)
    order = _order(y) or []
    if order == sorted(order):
        return _call(node, ops.norm, x, *rest, y.dtype)
    result = _call(node, ops.norm, _call(node, aten.permute.default, x, order), *rest, y.dtype)
    return _call(node, aten.permute.default, result, [*map(order.index, range(y.dim()))])


def _rotary(node: fx.Node) -> fx.Node:
    [y] = _results(node)
    return _call(node, ops.rotary, *_arguments(node), y.dtype, _order(y))


def _activate(node: fx.Node) -> fx.Node:
    (x, kind), [y] = _arguments(node), _results(node)
    x = x if x.meta["val"].dtype == y.dtype else _call(node, aten.to.dtype, x, y.dtype)
    if kind == "silu":
        return _call(node, aten.silu.default, x)
    return _call(node, aten.gelu.default, x, approximate="tanh")


def _attention(node: fx.Node) -> fx.Node | None:
    q, k, v, *options, _, _, sinks = _arguments(node)
    if k.target is not cache.append_to_cache:
        return None
    (keys, k_scales, _, length), (values, v_scales) = k.args[:4], v.args[:2]
    return _call(node, ops.attend, q, keys, values, *options, k_scales, v_scales, sinks, length)


def _store(node: fx.Node) -> fx.Node:
    return _call(node, ops.store, *_arguments(node))


_LOWERINGS: dict[Any, Callable[[fx.Node], fx.Node | None]] = {
    **dict.fromkeys((linears.linear, linears.siblings), _linears),
    **dict.fromkeys((experts.experts, experts.listed_experts), _experts),
    rowwise.norm: _norm,
    rowwise.rotary: _rotary,
    rowwise.activate: _activate,
    attention: _attention,
    cache.append_to_cache: _store,
}
