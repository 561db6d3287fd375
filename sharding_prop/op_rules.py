"""The sharding rules that come with fxlathe. Their table is at the end.

An op has a `Rule`, or a function that writes one from the node's arguments and shapes.
"""

import dataclasses
import math
import operator
import string
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from fxlathe.formats.cut import column_step
from fxlathe.formats.layout import PANEL_ROWS, Layout
from fxlathe.formats.linear import packed_embedding, packed_linear, unpack
from fxlathe.kernels.attention import attention
from fxlathe.kernels.cache import extend_cache
from fxlathe.kernels.hadamard import hadamard
from fxlathe.kernels.torch_private import schema_of, tree_leaves
from fxlathe.kernels.windows import windows
from fxlathe.passes.effects import is_random, name_of
from fxlathe.passes.values import argument, shape_of, tensor_of
from fxlathe.sharding_prop.rule import RULES, LocalCall, Rule, operands_of

aten = torch.ops.aten

_LETTERS = string.ascii_letters
# The values of `linear` for an op that is linear in these operands.
_FIRST, _EITHER, _AFTER_BIAS = ((0,),), ((0,), (1,)), ((1,), (2,))


def rules_for(node: fx.Node) -> list[Rule]:
    """The ways to shard a call. There are none for an op that nothing is known about."""
    op: Any = node.target
    source = RULES.get(op, _pointwise if torch.Tag.pointwise in op.tags else None)
    found = source(node) if callable(source) else source
    return [found] if isinstance(found, Rule) else list(found or ())


def _shape(node: fx.Node, slot: int = 0) -> tuple[Any, ...]:
    return shape_of(operands_of(node)[slot].meta["val"])


def _ndim(node: fx.Node, slot: int = 0) -> int:
    return len(_shape(node, slot))


def _dims(node: fx.Node, ndim: int) -> list[int]:
    """The dimensions in the argument `dim` or `dims`. If there are none, it means all."""
    names = [each.name for each in schema_of(node.target).arguments if each.name in ("dim", "dims")]
    dims = argument(node, names[0]) if names else None
    dims = [dims] if isinstance(dims, int) else dims or range(ndim)
    return [dim % ndim for dim in dims if ndim]


def _term(ndim: int, dims: Sequence[int] = (), instead: str = "1") -> str:
    """One letter per dimension, and `instead` for those in `dims`."""
    chosen = {dim % ndim for dim in dims if ndim}
    return "".join(instead if dim in chosen else _LETTERS[dim] for dim in range(ndim))


def _shapes(node: fx.Node) -> tuple[list[Any], list[Any]]:
    """Those of the operands, with none for what is no tensor, and those of the results."""
    operands, results = map(tensor_of, operands_of(node)), tree_leaves(node.meta["val"])
    return [() if x is None else shape_of(x) for x in operands], list(map(shape_of, results))


def _alike(node: fx.Node, term: str, **more: Any) -> Rule:
    """One term for all operands and results."""
    sides = operands_of(node), tree_leaves(node.meta["val"])
    return Rule("->".join(",".join([term] * len(side)) for side in sides), **more)


def _across(node: fx.Node, dims: Sequence[int] | None = None, **more: Any) -> Rule:
    """An op that works across `dims`, or else its argument `dim`, and treats the others alike.

    A tensor with fewer dimensions lacks those, as the result of a sum or an operand of `stack`.
    They can be cut only if `reduction` says how the partial results combine.
    """
    operands, results = _shapes(node)
    ndim = max(map(len, operands + results))
    dims = _dims(node, ndim) if dims is None else dims
    summed = "".join(_LETTERS[dim] for dim in dims) if "reduction" in more else ""

    def term(shape: tuple[Any, ...]) -> str:
        # An empty vector may be joined to anything, as a cache is at first.
        return "1" if shape == (0,) else _term(ndim, dims, "1" if len(shape) == ndim else "")

    left = _term(ndim) if summed else ",".join(map(term, operands))
    return Rule(f"{left}->{','.join(map(term, results))}", summed, **more)


def _moves(node: fx.Node, dims: Sequence[int] | None = None) -> Rule:
    """An op that only moves or adds up elements across `dims`, and so is linear."""
    return _across(node, dims, linear=(tuple(range(len(operands_of(node)))),))


# Matrix products and embeddings.


def _local_layer(local: LocalCall, **changes: Any) -> fx.Node:
    """Leaves out a bias that another rank adds, and describes this rank's packed weight."""
    if "bias" in local.zeros:
        changes["bias"] = None
    if "layout" in local.arguments:
        whole = Layout.parse(local.arguments["layout"])
        rows = len(local.spans.get("n", range(whole.rows)))
        cols = len(local.spans.get("k", range(whole.cols)))
        changes["layout"] = str(dataclasses.replace(whole, rows=rows, cols=cols))
    return local.same(**changes)


def _local_lookup(local: LocalCall) -> fx.Node:
    """Each rank looks up the ids in its own rows, and gives zeros for the others."""
    if "n" not in local.spans:
        return _local_layer(local)
    if "layout" in local.arguments:
        name, count = "ids", Layout.parse(local.arguments["layout"]).rows
    else:
        name, count = "indices", _shape(local.node)[0]
    rows, ids, call = local.spans["n"], local.arguments[name], local.call
    shifted = call(aten.sub.Tensor, ids, rows.start)
    valid = call(aten.eq.Tensor, ids, call(aten.clamp.default, ids, 0, count - 1))
    foreign = call(aten.ne.Tensor, shifted, call(aten.clamp.default, shifted, 0, len(rows) - 1))
    # An id that no rank has stays out of range, so that all of them raise.
    own = call(aten.masked_fill.Scalar, shifted, call(aten.logical_and.default, valid, foreign), 0)
    changes = {name: own} | ({"padding_idx": -1} if "padding_idx" in local.arguments else {})
    found = _local_layer(local, **changes)
    return call(aten.masked_fill.Scalar, found, call(aten.unsqueeze.default, foreign, -1), 0)


def _packed(node: fx.Node, equation: str, local: Any = _local_layer, **more: Any) -> Rule:
    """A packed weight "nk" is cut between panels, groups and blocks."""
    units = {"n": PANEL_ROWS, "k": column_step(Layout.parse(argument(node, "layout")))}
    return Rule(equation, units=units, local=local, **more)


def _linear(node: fx.Node) -> Rule:
    n = "n" if _ndim(node, 1) > 1 else ""
    return Rule(f"...k,{n}k,...{n}->...{n}", "k", linear=_EITHER, added=(2,), local=_local_layer)


def _matmul(node: fx.Node) -> Rule:
    m, n = ("m" if _ndim(node) > 1 else ""), ("n" if _ndim(node, 1) > 1 else "")
    return Rule(f"...{m}k,...k{n}->...{m}{n}", summed="k", linear=_EITHER)


def _einsum(node: fx.Node) -> Rule | None:
    left, arrow, right = argument(node, "equation").replace(" ", "").partition("->")
    letters = [letter for letter in left if letter.isalpha()]
    if not arrow:
        right = "..." + "".join(sorted(each for each in letters if letters.count(each) == 1))
    terms = left.split(",")
    if any("..." in term[1:] for term in (*terms, right)):
        return None
    summed = "".join(sorted(set(letters) - set(right)))
    return Rule(f"{left}->{right}", summed, linear=tuple((at,) for at in range(len(terms))))


def _hadamard(node: fx.Node) -> Rule:
    width, block = _shape(node)[-1], argument(node, "block")
    # Where the block does not divide the width, the last two blocks overlap.
    whole = "k" if not isinstance(width, int) or width % block else ""
    return Rule("...k->...k", whole=whole, linear=_FIRST, units={"k": block})


# Pointwise ops and reductions.


def _pointwise(node: fx.Node, **more: Any) -> Rule | None:
    return None if is_random(node) else _alike(node, "...", **more)


def _local_add(local: LocalCall) -> Any:
    """Leaves out a term that another rank adds."""
    plain = local.node.target is aten.add.Tensor and local.arguments.get("alpha", 1) == 1
    if local.zeros != {"other"} and not (local.zeros == {"self"} and plain):
        return local.same()
    (kept,) = {"self", "other"} - local.zeros
    old, new = argument(local.node, kept).meta["val"], local.node.meta["val"]
    alike = (shape_of(old), old.dtype) == (shape_of(new), new.dtype)
    return local.arguments[kept] if alike else local.same()


def _local_mean(local: LocalCall) -> fx.Node:
    """Shards may be uneven, so each rank weighs its mean by its share of the elements."""
    shape = _shape(local.node)
    cut = [
        dim for dim in _dims(local.node, len(shape)) if _LETTERS[dim] in local.spans and shape[dim]
    ]
    weight = math.prod(len(local.spans[_LETTERS[dim]]) / shape[dim] for dim in cut)
    return local.call(aten.mul.Tensor, local.same(), weight) if cut else local.same()


# Views, and ops that rearrange, join and divide tensors.


def _local_reshape(local: LocalCall) -> fx.Node:
    return local.call(aten.reshape.default, local.arguments["self"], local.shape())


def _local_expand(local: LocalCall) -> fx.Node:
    return local.call(aten.expand.default, local.arguments["self"], local.shape())


def _reshape(node: fx.Node) -> Rule:
    """Two dimensions share their major factor if as many elements come before each."""
    shapes = _shape(node), shape_of(node.meta["val"])
    before, after = (
        {math.prod(shape[:dim]): dim for dim, size in enumerate(shape) if size != 1}
        for shape in shapes
    )
    old, new = (["1"] * len(shape) for shape in shapes)
    for count in before.keys() & after.keys() if 0 not in shapes[0] else ():
        old[before[count]] = new[after[count]] = _LETTERS[before[count]]
    unread = ",_" * (len(operands_of(node)) - 1)
    return Rule(f"{''.join(old)}{unread}->{''.join(new)}", linear=_FIRST, local=_local_reshape)


def _repeat(node: fx.Node) -> Rule:
    counts = argument(node, "repeats")
    repeated = [dim for dim, count in enumerate(counts) if count != 1]
    return _alike(node, _term(len(counts), repeated), linear=_FIRST)


def _repeat_interleave(node: fx.Node) -> Rule | None:
    if (dim := argument(node, "dim")) is None or argument(node, "output_size") is not None:
        return None
    # One element is not cut along with its copies, as if it were broadcast to them.
    return _moves(node, [dim] if _shape(node)[dim] == 1 else [])


def _permutation(node: fx.Node) -> Rule:
    """The op itself tells the order, on a tensor whose size along each dimension is its number."""
    ndim = _ndim(node)
    numbered = torch.empty(tuple(range(ndim)), device="meta")
    order = node.target(numbered, *node.args[1:], **node.kwargs).shape  # type: ignore[operator]
    return Rule(f"{_term(ndim)}->{''.join(_LETTERS[dim] for dim in order)}", linear=_FIRST)


def _slice(node: fx.Node) -> Rule:
    dim, start, end, step = (argument(node, name) for name in ("dim", "start", "end", "step"))
    size = _shape(node)[dim]
    to_the_end = end is None or (type(end) is int and end >= (size if type(size) is int else 2**62))
    return _moves(node, [] if to_the_end and not start and step == 1 else [dim])


def _indexed(node: fx.Node, equation: str, **more: Any) -> Rule:
    """`{0}` in the equation is a tensor whose `dim` is indexed."""
    return Rule(equation.format(_term(_ndim(node), [argument(node, "dim")])), **more)


def _index_put(node: fx.Node) -> Rule | None:
    """`cache[:, :, positions] = entries`: one dimension, indexed by one vector of integers."""
    indices = argument(node, "indices")
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    if len(dims) != 1 or _ndim(node, 1 + dims[0]) != 1 or _ndim(node, -1) > _ndim(node):
        return None
    term = _term(_ndim(node), dims)
    return Rule(f"{term},{'1,' * len(indices)}{term}->{term}")


# Norms, convolutions and attention.


def _by_sample(node: fx.Node, batched_ndim: int = 0) -> Rule | None:
    """An op that treats the samples of a batch alike, and reads its other operands whole."""
    if _ndim(node) < batched_ndim or (name_of(node) == "batch_norm" and argument(node, "training")):
        return None
    term = "b" + "1" * (_ndim(node) - 1)
    rest = ["1" * len(shape) for shape in _shapes(node)[0][1:]]
    return Rule(f"{','.join([term, *rest])}->{term}")


def _local_attention(local: LocalCall) -> fx.Node:
    changes: dict[str, Any] = {}
    if "q" in local.spans and (diagonal := local.arguments.get("diagonal")) is not None:
        add = partial(local.call, operator.add) if isinstance(diagonal, fx.Node) else operator.add
        changes["diagonal"] = add(diagonal, local.spans["q"].start)
    if "a" in local.spans:
        group = _shape(local.node)[1] // _shape(local.node, 1)[1]
        served = [head // group for head in local.spans["a"]]
        for name in ("k", "v", "k_scales", "v_scales", "key", "value"):
            if local.arguments.get(name) is not None:
                changes[name] = _kv_heads(local, local.arguments[name], served)
    return local.same(**changes)


def _kv_heads(local: LocalCall, x: fx.Node, served: list[int]) -> fx.Node:
    """The KV heads that serve some query heads: a view, if each of them serves as many."""
    if len({served.count(head) for head in served}) == 1:
        return local.call(aten.slice.Tensor, x, 1, served[0], served[-1] + 1)
    heads = [local.call(aten.slice.Tensor, x, 1, at, at + 1) for at in served]
    return local.call(aten.cat.default, heads, 1)


def _attention(node: fx.Node, equation: str, whole: str = "sde") -> list[Rule]:
    """Heads go with their KV head. Where those are too few, every rank can keep them all."""
    heads, kv_heads, equations = _shape(node)[1], _shape(node, 1)[1], [equation]
    if isinstance(kv_heads, int) and isinstance(heads, int) and 1 < kv_heads < heads:
        equations.append(equation.replace("(hg)", "a").replace("h", "1"))
    products = "bhgaqsd,bhgaqse"
    return [Rule(x, whole=whole, products=products, local=_local_attention) for x in equations]


def _scaled_dot_product(node: fx.Node) -> Rule | list[Rule] | None:
    if is_random(node):
        return None
    whole = "sdeq" if argument(node, "is_causal") else "sde"
    q, k, v = (_shape(node, slot) for slot in range(3))
    if not argument(node, "enable_gqa") or q[-3:-2] == k[-3:-2] == v[-3:-2]:
        return Rule("...qd,...sd,...se,...qs->...qe", whole=whole, products="qsd,qse")
    if len(q) == len(k) == len(v) == 4 and k[1] == v[1]:
        return _attention(node, "b(hg)qd,bhsd,bhse,b(hg)qs->b(hg)qe", whole)
    return None


def _add(names: str, rule: Any) -> None:
    """A name without an overload stands for all that have no `out`."""
    for name, _, overload in (each.partition(".") for each in names.split()):
        packet = getattr(aten, name)
        for op in (getattr(packet, each) for each in overload.split() or packet.overloads()):
            if not any(each.is_out for each in schema_of(op).arguments):
                RULES[op] = rule


# Activations are rounded before a packed product, so it is not linear in them.
RULES[packed_linear] = partial(_packed, equation="...k,nk,...n->...n", summed="k", added=(2,))
RULES[packed_embedding] = lambda node: _packed(node, "...,nk->...k", _local_lookup, summed="n")
RULES[unpack] = partial(_packed, equation="nk->nk")
RULES[hadamard] = _hadamard
RULES[windows] = _by_sample
RULES[attention] = partial(
    _attention, equation="b(hg)qd,bhsd,bhse,b(hg)qs,b(hg)qs,bhs,bhs,b(hg)q1->b(hg)qe"
)
RULES[extend_cache] = Rule("bh11,bh1,bh11->bh11")

_add("mm.default", Rule("mk,kn->mn", summed="k", linear=_EITHER))
_add("bmm.default", Rule("bmk,bkn->bmn", summed="k", linear=_EITHER))
_add("mv", Rule("mk,k->m", summed="k", linear=_EITHER))
_add("dot", Rule("k,k->", summed="k", linear=_EITHER))
_add("addmm.default", Rule("mn,mk,kn->mn", summed="k", linear=_AFTER_BIAS, added=(0,)))
_add("baddbmm.default", Rule("bmn,bmk,bkn->bmn", summed="k", linear=_AFTER_BIAS, added=(0,)))
_add("t.default", lambda node: Rule("ij->ji" if _ndim(node) == 2 else "i->i", linear=_FIRST))
_add("linear", _linear)
_add("matmul", _matmul)
_add("einsum.default", _einsum)
_add("embedding", Rule("nk,...->...k", summed="n", linear=_FIRST, local=_local_lookup))

_add("add.Tensor sub.Tensor", Rule("...,...->...", linear=((0, 1),), local=_local_add))
_add("mul.Tensor", Rule("...,...->...", linear=_EITHER))
_add("mul.Scalar div.Tensor div.Scalar neg.default", partial(_pointwise, linear=_FIRST))
_add(
    "to.dtype to.dtype_layout to.device _to_copy contiguous clone detach alias lift_fresh_copy "
    "dropout",
    partial(_pointwise, linear=_FIRST),
)
_add("type_as to.other", Rule("...,_->...", linear=_FIRST))
_add(
    "where.self where.ScalarSelf where.ScalarOther where.Scalar masked_fill masked_fill_ __and__ "
    "__or__ __xor__ rsub floor_divide gelu gelu_ silu silu_ hardswish hardswish_ hardtanh_ "
    "leaky_relu leaky_relu_ relu6 relu6_ elu_ log_sigmoid softplus max.other min.other zeros_like "
    "ones_like full_like fill_ zero_ detach_ copy_.default copy.default",
    _pointwise,
)
_add("sum.default sum.dim_IntList", partial(_across, reduction="sum", linear=_FIRST))
_add("mean.default mean.dim", partial(_across, reduction="sum", linear=_FIRST, local=_local_mean))
_add("amax", partial(_across, reduction="max"))
_add("amin", partial(_across, reduction="min"))
_add("var std var_mean logsumexp prod linalg_vector_norm", _across)
_add("any.dim all.dim argmax argmin max.dim min.dim topk sort.default", _across)
_add("softmax.int log_softmax.int _softmax _log_softmax _safe_softmax glu", _across)
_add("tril triu", Rule("...11->...11", linear=_FIRST))

_add("view.default reshape _unsafe_view view_as reshape_as flatten.using_ints", _reshape)
_add("unflatten.int squeeze.default squeeze.dim squeeze.dims unsqueeze", _reshape)
_add("expand broadcast_to", Rule("...->...", linear=_FIRST, local=_local_expand))
_add("expand_as", Rule("...,_->...", linear=_FIRST, local=_local_expand))
_add("repeat", _repeat)
_add("repeat_interleave.self_int", _repeat_interleave)
_add("permute numpy_T.default transpose.int swapdims mT.default movedim", _permutation)
_add("slice.Tensor", _slice)
_add("narrow.default split.Tensor split.sizes split_with_sizes chunk select.int unbind.int", _moves)
_add("cat.default concat.default stack slice_scatter flip roll cumsum.default", _moves)
_add("pad constant_pad_nd", lambda node: _across(node, range(-len(argument(node, "pad")) // 2, 0)))
_add("index_select.default", partial(_indexed, equation="{0},1->{0}", linear=_FIRST))
_add("index_copy.default index_copy_.default", partial(_indexed, equation="{0},1,{0}->{0}"))
_add("index_put.default index_put_.default", _index_put)
_add(
    "new_zeros new_ones new_full new_empty",
    lambda node: Rule(f"_->{'1' * node.meta['val'].dim()}"),
)

_add(
    "layer_norm native_layer_norm rms_norm",
    lambda node: _alike(node, "..." + "1" * len(argument(node, "normalized_shape"))),
)
_add("group_norm batch_norm", _by_sample)
_add("conv1d", partial(_by_sample, batched_ndim=3))
_add("conv2d", partial(_by_sample, batched_ndim=4))
_add("scaled_dot_product_attention", _scaled_dot_product)
