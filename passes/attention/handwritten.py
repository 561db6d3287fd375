"""Turns a chain from product to softmax to product into the operator's arguments.

Each tensor is first laid out as [*leading, queries, keys] wants it. Models also reshape their
scores on the way, so the shape of the rows, [*leading, queries], can differ from step to step. One
of those frames is chosen, and every tensor is reshaped to it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxlathe.passes.attention.chain import PRODUCTS, Link, as_product, chain_to, path_to
from fxlathe.passes.attention.nodes import (
    Builder,
    is_copy,
    number,
    same,
    shape,
    value,
    without_copies,
)
from fxlathe.passes.attention.operands import fused
from fxlathe.passes.attention.scores import Fill, Scores
from fxlathe.passes.driver import Declined, rule
from fxlathe.passes.effects import op_of
from fxlathe.passes.products import Axes, Contraction
from fxlathe.passes.values import argument, expression, tensor_of
from fxlathe.passes.weights import swaps_last_axes

aten = torch.ops.aten

_ODD_AXES = "the axes of its two products are not those of an attention"


@rule(*(getattr(aten, name).default for name in PRODUCTS), name="fuse_attention")
def fuse_product(root: fx.Node) -> fx.Node | None:
    """The fused attention that ends in this product, or None if none does."""
    product = as_product(root)
    for mixing in (product, product.swapped()) if product else ():
        if links := chain_to(mixing.x, [root]):
            return _Fusion(root, links).replacement(mixing)
    return None


@rule(aten.mul.Tensor, name="fuse_attention")
def fuse_gated_product(root: fx.Node) -> fx.Node | None:
    """An attention times `sigmoid(logsumexp(scores) - sinks)`, which is one with those sinks."""
    result: Any
    for result, gate in (root.args, root.args[::-1]):
        alone = op_of(result) == "matmul" and len(result.users) == 1
        if not (alone and (mixing := as_product(result)) and (steps := _gate_steps(gate))):
            continue
        *_, difference, total = steps
        links = path_to(mixing.x, are_weights=True)
        sources = [total.args[0], *(link.source for link in links if link.kind == "softmax")]
        scores = {without_copies(source, casts=True) for source in sources}
        plain = not {link.kind for link in links} & {"reshape", "sink", "shift"}
        if links and len(scores) == 1 and plain and shape(result) == shape(root):
            fusion = _Fusion(result, chain_to(mixing.x, [result, total]))
            sinks = difference.args[1]
            if not argument(total, "keepdim"):
                sinks = fusion.build.call(aten.unsqueeze.default, sinks, -1)
            if fusion.axes == (-2, -1):
                return fusion.build.cast(fusion.replacement(mixing, sinks), value(root).dtype)
    return None


def _gate_steps(gate: Any) -> list[fx.Node]:
    """The nodes of `sigmoid(logsumexp(rows) - tensor)`, last first, if it has one value a row."""
    steps, node = [], gate
    while op_of(node) in ("sigmoid", "sub", "logsumexp", "unsqueeze") or is_copy(node):
        if not is_copy(node) and op_of(node) != "unsqueeze":
            steps.append(node)
        if len(node.users) != 1 or op_of(node) == "logsumexp":
            break
        node = node.args[0]
    if [*map(op_of, steps)] != ["sigmoid", "sub", "logsumexp"] or len(node.users) != 1:
        return []
    rows, difference = shape(node.args[0])[:-1], steps[1]
    fits = argument(node, "dim") in ([-1], [len(rows)]) and shape(gate) == (*rows, 1)
    fits &= shape(difference) == shape(difference.args[0]) == shape(node)
    subtracts = argument(difference, "alpha") == 1 and tensor_of(difference.args[1]) is not None
    return steps if fits and subtracts else []


class _Fusion:
    """`scoring` is the product of queries and keys, and `mixing` that of weights and values."""

    def __init__(self, root: fx.Node, links: list[Link]) -> None:
        self.root, self.links, self.build = root, links, Builder(root)
        self.reshapes = any(link.kind == "reshape" for link in links)
        self.softmax = next(link.node for link in links if link.kind == "softmax")
        scoring: Contraction = links[0].operand
        labels, rank = scoring.out_axes, value(self.softmax).dim()
        if not self.reshapes and len(labels) != rank:
            raise Declined("a mask or bias has more axes than the scores")
        key_axis = argument(self.softmax, "dim") % rank - rank
        key = labels[-1 if self.reshapes else key_axis]
        self.scoring = scoring.swapped() if key in scoring.x_axes else scoring
        # Queries and grouped heads both lack in the keys. The kernel is right either way round.
        own = [label for label in labels if label in self.scoring.roles[0] and label[0] != "."]
        self.axes = labels.index(own[-1]) - len(labels) if own else None, key_axis
        if key in self.scoring.x_axes or (self.reshapes and self.axes != (-2, -1)):
            raise Declined(_ODD_AXES)

    def replacement(self, mixing: Contraction, sinks: Any = None) -> fx.Node:
        scoring, build, product = self.scoring, self.build, self.links[0].node
        first, last = self._in_order(scoring.out_axes), self._in_order(mixing.x_axes)
        depth = [label for label in scoring.x_axes if label not in scoring.out_axes]
        width = mixing.roles[2]
        if len(width) != 1 or last[-1] in mixing.out_axes or last[-2] in mixing.weight_axes:
            raise Declined(_ODD_AXES)
        q = build.arrange(scoring.x, scoring.x_axes, [*first[:-1], *depth])
        k = build.arrange(scoring.weight, scoring.weight_axes, [*first[:-2], first[-1], *depth])
        v = build.arrange(mixing.weight, mixing.weight_axes, [*last[:-2], last[-1], *width])
        if shape(q)[-1] != shape(k)[-1] or shape(k)[-2] != shape(v)[-2]:
            raise Declined(_ODD_AXES)

        size = dict(zip(mixing.out_axes, value(self.root).shape, strict=True))
        self.frame = self._choose_frame(q, k, [size.get(label, 1) for label in last[:-1]])
        scores = Scores(build, self._reframed(q, product))
        k, v = self._reframed_cache(k, product), self._reframed_cache(v, mixing.x)
        self._follow_links(scores)
        sinks = sinks or self._sinks()
        if sinks and not value(sinks).is_floating_point():
            raise Declined("its sinks are not floating-point")
        result = fused(build, scores.q, k, v, self.frame[:-1], sinks=sinks, **scores.options())
        labels = [label for label in (*last[:-1], *width) if label in size]
        result = build.reshape(result, [size[label] for label in labels])
        return build.arrange(result, labels, mixing.out_axes)

    def _in_order(self, labels: Axes) -> Axes:
        """The labels of the scores' axes as [*leading, queries, keys]."""
        last = ["one query" if axis is None else labels[axis] for axis in self.axes]
        return [*(label for label in labels if label not in last), *last]

    def _choose_frame(self, q: fx.Node, k: fx.Node, last: Sequence[Any]) -> Sequence[Any]:
        """`last` is the frame of the product with the values."""
        links = self.links
        if not self.reshapes:
            keys = shape(links[-1].node)[self.axes[1]]
            if not same(shape(q)[-2:-1], last[-1:]) or keys != shape(k)[-2]:
                raise Declined("a mask or bias has more queries or keys than the scores")
            return last
        if not same(shape(links[-1].node)[:-1], last) or any(
            link.kind not in ("reshape", "sink", "drop") and shape(link.node) != shape(link.source)
            for link in links
        ):
            raise Declined("the scores are both reshaped and broadcast")
        # A mask would have to be copied to fit another frame, and the most axes keep heads apart.
        masked = [link for link in links if link.kind in ("add", "fill") and shape(link.node)[1:]]
        return max((value(link.node).shape[:-1] for link in masked or links), key=len)

    def _reframed(self, node: fx.Node, scores: fx.Node) -> fx.Node:
        """A tensor that broadcasts against `scores`, made to broadcast in the chosen frame."""
        own = value(scores).shape[:-1]
        if not self.reshapes or same(own, self.frame):
            return node
        node = self.build.expand(node, own, 1)
        return self.build.reshape(node, [*self.frame, value(node).shape[-1]])

    def _reframed_cache(self, node: fx.Node, scores: fx.Node) -> fx.Node:
        own, frame, build = value(scores).shape[:-1], self.frame, self.build
        if not self.reshapes or same(own, frame):
            return node
        node = build.expand(node, own[:-1], 2)
        *_, keys, width = value(node).shape
        if not same(own[-1:], frame[-1:]):
            # The queries of a KV head were stacked into one matrix, which is what the kernel does.
            same_batch = len(own) == len(frame) > 1 and same(own[:-2], frame[:-2])
            if same_batch and expression(frame[-2]) % expression(own[-2]) == 0:
                return node
            raise Declined("the scores are reshaped in a way that mixes heads and queries")
        if op_of(node) == "permute" and swaps_last_axes(node, value(node).dim()):
            # A decomposed matmul reshapes keys after transposing them, so undo it in that order.
            wide = build.reshape(node.all_input_nodes[0], [*frame[:-1], width, keys])
            return build.call(aten.transpose.int, wide, -2, -1)
        return build.reshape(node, [*frame[:-1], keys, width])

    def _beside(self, node: fx.Node, scores: fx.Node) -> fx.Node:
        """A mask, bias or factor of `scores`, laid out as [*leading, queries, keys]."""
        if any(node is link.node for link in self.links):
            raise Declined("the scores are combined with themselves")
        if value(node).device != value(scores).device:
            raise Declined("a mask or bias is on another device")
        if self.axes != (-2, -1):
            labels = [str(axis) for axis in range(value(scores).dim())]
            own = labels[len(labels) - value(node).dim() :]
            node = self.build.arrange(node, own, self._in_order(labels))
        return self._reframed(node, scores)

    def _sinks(self) -> fx.Node | None:
        """The scores that join each row for the softmax alone."""
        links = [link for link in self.links if link.kind not in ("copy", "reshape", "shift")]
        if not (found := [link for link in links if link.kind in ("sink", "drop")]):
            return None
        around = [link.kind for link in links[-3:]] == ["sink", "softmax", "drop"]
        if (
            not around
            or len(found) != 2
            or found[0].amount != found[1].amount
            or self.axes[1] != -1
        ):
            raise Declined("what joins the scores is not dropped right after the softmax")
        return self._beside(found[0].operand, found[0].node)

    def _follow_links(self, scores: Scores) -> None:
        scores.multiply("mul", float(self.scoring.alpha))
        # With beta = 0, baddbmm ignores its first argument, NaNs included.
        if self.scoring.added is not None and self.scoring.beta != 0:
            self._add(scores, self.scoring.added, self.scoring.beta, self.links[0].node)
        for index, (kind, node, _, operand, amount, true_hides) in enumerate(self.links):
            if kind in ("mul", "div") and (factor := number(operand)) is not None:
                scores.multiply(kind, factor)
            elif kind in ("mul", "div"):
                scores.multiply_rows(kind, self._beside(operand, node))
            elif kind == "tanh":
                scores.tanh()
            elif kind == "add" and number(operand) != 0:
                self._add(scores, operand, amount, node)
            elif kind == "fill":
                mask = self.build.cast(self._beside(operand, node), torch.bool)
                scores.overwrite(Fill(mask, true_hides, self.build.fill_value(amount)))
            elif kind == "shift":
                later = {link.kind for link in self.links[index + 1 :]}
                if self.axes[1] != -1 or later & {"tanh", "add", "fill", "sink", "shift"}:
                    raise Declined("a maximum is subtracted before the scores are final")

    def _add(self, scores: Scores, addend: Any, factor: float, node: fx.Node) -> None:
        if tensor_of(addend) is None:
            raise Declined("a number is added to the scores")
        addend = self._beside(addend, node)
        if not value(addend).is_floating_point():
            addend = self.build.cast(addend, value(node).dtype)
        scores.add(addend if factor == 1 else self.build.call(aten.mul.Tensor, addend, factor))
