"""Declines a step whose logits for a token may depend on the tokens that are read with it.

The kernels' results for a row do not. That leaves uses of the text's length, and torch's own ops.
"""

from typing import Any

import torch
from torch import Tensor, fx

from fxlathe.kernels.torch_private import schema_of
from fxlathe.passes.effects import aliased_by, is_random, name_of, op_of, written_by
from fxlathe.passes.fusion.nodes import SAME_ORDER, require, shape
from fxlathe.passes.values import argument, expression, tensor_of

_ALONG_AN_AXIS = """
    sum mean var std norm linalg_vector_norm logsumexp softmax _softmax log_softmax _log_softmax
    cumsum cumprod amax amin max min argmax argmin topk sort argsort
"""
# These move values, or round each once. torch's `exp` differs between a vector and its tail, and
# its products and sums are cut up by their sizes.
_EXACT = """
    cat concat stack repeat repeat_interleave pad constant_pad_nd flip roll tril triu
    embedding index index_select gather take_along_dim scatter scatter_ index_put index_put_ copy_
    where masked_fill masked_fill_ fill_ zero_ full full_like new_full zeros zeros_like new_zeros
    ones ones_like new_ones empty empty_like new_empty scalar_tensor arange lift_fresh_copy
    add add_ sub sub_ rsub mul mul_ div div_ neg abs floor ceil round clamp relu maximum minimum
    amax amin max min topk sort
"""


def require_no_sums_over_the_text(graph: fx.Graph, rows: Any) -> None:
    """`rows` is the symbol of the batch. Any other size that is not fixed grows with the text."""
    names = _ALONG_AN_AXIS.split()
    for node in graph.nodes:
        if op_of(node) in names and _is_inexact(tensor_of(x := node.args[0])):
            formals = [each.name for each in schema_of(node.target).arguments]
            dim = argument(node, "dim") if "dim" in formals else None
            sizes = shape(x) if "other" not in formals else ()
            axes = [dim] if isinstance(dim, int) else dim or range(len(sizes))
            grows = sizes and any(_grows(sizes[axis], rows) for axis in axes)
            require(not grows, f"its {op_of(node)} runs along the text")


def require_positions_from_the_start(graph: fx.Graph, length: Any) -> None:
    """A table or a count that moves with the text has to end where the text does.

    A bias counted back from the last token gives the same softmax, but rounds otherwise.
    """

    def size(node: fx.Node, name: str) -> Any:
        given = argument(node, name)
        return expression(given.meta["val"]) if isinstance(given, fx.Node) else given

    for node in graph.nodes:
        is_count = node.target in (torch.ops.aten.arange.start, torch.ops.aten.arange.start_step)
        is_table = op_of(node) == "slice" and type(shape(node.args[0])[size(node, "dim")]) is int
        if (is_count or is_table) and length in getattr(size(node, "start"), "free_symbols", ()):
            is_fixed = ((size(node, "end") or 0) - length).is_Integer
            require(is_fixed, "it counts positions back from the text's end")


def require_exact_torch_ops(planned: fx.Graph, rows: Any) -> None:
    exact = {*_EXACT.split(), *SAME_ORDER}
    for node in planned.nodes:
        require(not is_random(node), "its steps draw random numbers")
        namespace = getattr(node.target, "namespace", "fxlathe")
        is_view = aliased_by(node) and not written_by(node) and op_of(node) != "einsum"
        if namespace == "fxlathe" or is_view:
            continue
        value = node.meta.get("val")
        for result in value if isinstance(value, list | tuple) else [value]:
            if _is_inexact(result) and any(_grows(size, rows) for size in result.shape):
                is_exact = op_of(node) in exact and not (result.is_complex() or _scales(node))
                require(is_exact, f"torch runs its {name_of(node)}, which rounds by the batch")


def _scales(node: fx.Node) -> bool:
    return bool(node.kwargs.get("alpha", 1) != 1)


def _is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _grows(size: Any, rows: Any) -> bool:
    return bool(getattr(expression(size), "free_symbols", set()) - {rows})
