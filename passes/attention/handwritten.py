"""Turns a chain from product to softmax to product into the operator's arguments.

Each tensor is first laid out as [*leading, queries, keys] wants it. Models also reshape their
scores on the way, so the shape of the rows, [*leading, queries], can differ from step to step. One
of those frames is chosen, and every tensor is reshaped to it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxlathe.passes.attention.chain import Link, chain_to
from fxlathe.passes.attention.nodes import (
    Builder,
    constant,
    is_ordinary,
    number,
    same,
    shape,
    value,
)
from fxlathe.passes.attention.operands import fused
from fxlathe.passes.attention.products import Labelled, Product, as_product
from fxlathe.passes.attention.scores import Fill, Scores
from fxlathe.passes.driver import Declined, rule
from fxlathe.passes.effects import op_of
from fxlathe.passes.values import argument, expression, tensor_of
from fxlathe.passes.weights import swaps_last_axes

aten = torch.ops.aten

_ODD_AXES = "the axes of its two products are not those of an attention"
_NO_QUERIES = "no queries"


@rule(
    *(aten.matmul.default, aten.linalg_matmul.default, aten.einsum.default),
    *(aten.mm.default, aten.bmm.default),
    name="fuse_attention",
)
def fuse_product(root: fx.Node) -> fx.Node | None:
    """The fused attention that ends in this product, or None if none does."""
    mixing = as_product(root)
    if mixing is None:
        return None
    for weights, values in (mixing.operands, mixing.operands[::-1]):
        links = chain_to(weights.node, root)
        if links is not None and (scoring := as_product(links[0].source)) is not None:
            return _Fusion(root, links).replacement(scoring, mixing, weights, values)
    return None


class _Fusion:
    def __init__(self, root: fx.Node, links: list[Link]) -> None:
        self.root, self.links, self.build = root, links, Builder(root)
        self.scores = Scores(self.build)
        self.reshapes = any(link.kind == "reshape" for link in links)
        self.softmax = next(link.node for link in links if link.kind == "softmax")
        self.axes: list[int | None] = []
        self.frame: Sequence[Any] = ()

    def replacement(
        self, scoring: Product, mixing: Product, weights: Labelled, values: Labelled
    ) -> fx.Node:
        queries, keys = self._find_axes(scoring)
        width = [label for label in values.labels if label not in weights.labels]
        first, last = (self._in_order(labels) for labels in (scoring.labels, weights.labels))
        if len(width) != 1 or last[-1] != mixing.summed or last[-2] in values.labels:
            raise Declined(_ODD_AXES)
        q = self._arranged(queries, [*first[:-1], scoring.summed])
        k = self._arranged(keys, [*first[:-2], first[-1], scoring.summed])
        v = self._arranged(values, [*last[:-2], last[-1], *width])
        if shape(q)[-1] != shape(k)[-1] or shape(k)[-2] != shape(v)[-2]:
            raise Declined(_ODD_AXES)

        result_labels = [*last[:-1], *width]
        size = {_NO_QUERIES: 1} | dict(zip(mixing.labels, value(self.root).shape, strict=True))
        result_shape = [size[label] for label in result_labels]
        product = self.links[0].source
        self._choose_frame(product, q, k, result_shape[:-1])
        q = self._reframed(q, product)
        k, v = self._reframed_cache(k, product), self._reframed_cache(v, weights.node)
        q = self._follow_links(product, q)

        result = fused(self.build, q, k, v, self.frame[:-1], **self.scores.options())
        result = self.build.reshape(result, result_shape)
        if _NO_QUERIES in result_labels:
            result_labels.remove(_NO_QUERIES)
            result = self.build.call(aten.squeeze.dim, result, -2)
        return self.build.permute(result, [result_labels.index(axis) for axis in mixing.labels])

    def _find_axes(self, scoring: Product) -> tuple[Labelled, Labelled]:
        """Sets which axes of the scores are leading, queries and keys. Returns q and k."""
        rank = value(self.softmax).dim()
        key_axis = argument(self.softmax, "dim") % rank - rank
        if self.reshapes and key_axis != -1:
            raise Declined(_ODD_AXES)
        if not self.reshapes and len(scoring.labels) != rank:
            raise Declined("a mask or bias has more axes than the scores")
        key = scoring.labels[key_axis]
        queries, keys = sorted(scoring.operands, key=lambda operand: key in operand.labels)
        own = [label for label in scoring.labels if label not in keys.labels]
        if key in queries.labels:
            raise Declined(_ODD_AXES)
        # Queries and grouped heads both lack in the keys. The kernel is right either way round.
        in_both = [label for label in own if label in queries.labels and label[0] != "."]
        query_axis = scoring.labels.index(in_both[-1]) - len(scoring.labels) if in_both else None
        self.axes = [query_axis, key_axis]
        if self.reshapes and self.axes != [-2, -1]:
            raise Declined(_ODD_AXES)
        return queries, keys

    def _in_order(self, labels: Sequence[str]) -> list[str]:
        """The labels of the scores' axes as [*leading, queries, keys]."""
        if len(labels) < 2 and self.axes[0] is not None:
            raise Declined(_ODD_AXES)
        last = [_NO_QUERIES if axis is None else labels[axis] for axis in self.axes]
        return [*(label for label in labels if label not in last), *last]

    def _arranged(self, labelled: Labelled, order: Sequence[str]) -> fx.Node:
        """A view with the given axes: of size one where it lacks them, unless they come first."""
        labels = labelled.labels
        present = [labels.index(label) for label in order if label in labels]
        node = self.build.permute(labelled.node, present)
        while len(order) > 2 and order[0] not in labels:
            order = order[1:]
        for axis, label in enumerate(order):
            if label not in labels:
                node = self.build.call(aten.unsqueeze.default, node, axis)
        return node

    def _choose_frame(self, product: fx.Node, q: fx.Node, k: fx.Node, last: Sequence[Any]) -> None:
        self.frame = last
        if not self.reshapes:
            keys = shape(self.softmax)[argument(self.softmax, "dim")]
            if not same(shape(q)[-2:-1], last[-1:]) or keys != shape(k)[-2]:
                raise Declined("a mask or bias has more queries or keys than the scores")
            return
        if not same(shape(self.links[-1].node)[:-1], last) or any(
            link.kind != "reshape" and shape(link.node) != shape(link.source) for link in self.links
        ):
            raise Declined("the scores are both reshaped and broadcast")
        # A mask would have to be copied to fit another frame, and the most axes keep heads apart.
        masked = [link.node for link in self.links if link.kind in ("add", "fill")]
        candidates = masked or [product, *(link.node for link in self.links)]
        unfolded = [node for node in candidates if value(node).dim() > 1] or [product]
        self.frame = max((value(node).shape[:-1] for node in unfolded), key=len)

    def _reframed(self, node: fx.Node, scores: fx.Node) -> fx.Node:
        """A tensor that broadcasts against `scores`, made to broadcast in the chosen frame."""
        own = value(scores).shape[:-1]
        if not self.reshapes or same(own, self.frame):
            return node
        node = self.build.expand(node, own, 1)
        return self.build.reshape(node, [*self.frame, value(node).shape[-1]])

    def _reframed_cache(self, node: fx.Node, scores: fx.Node) -> fx.Node:
        own, frame = value(scores).shape[:-1], self.frame
        if not self.reshapes or same(own, frame):
            return node
        node = self.build.expand(node, own[:-1], 2)
        if same(own[-1:], frame[-1:]):
            return self._reshaped_cache(node, frame[:-1])
        # The queries of a KV head were stacked into one matrix, which is what the kernel does.
        same_batch = len(own) == len(frame) > 1 and same(own[:-2], frame[:-2])
        if same_batch and expression(frame[-2]) % expression(own[-2]) == 0:
            return node
        raise Declined("the scores are reshaped in a way that mixes heads and queries")

    def _reshaped_cache(self, node: fx.Node, leading: Sequence[Any]) -> fx.Node:
        """A decomposed matmul reshapes keys after transposing them, so undo it in that order."""
        *_, keys, width = value(node).shape
        if op_of(node) == "permute" and swaps_last_axes(node, value(node).dim()):
            wide = self.build.reshape(node.all_input_nodes[0], [*leading, width, keys])
            return self.build.permute(wide, [*range(len(leading)), len(leading) + 1, len(leading)])
        return self.build.reshape(node, [*leading, keys, width])

    def _beside(self, node: fx.Node, scores: fx.Node) -> fx.Node:
        """A mask, bias or factor of `scores`, laid out as [*leading, queries, keys]."""
        if node in {link.node for link in self.links} or node is self.links[0].source:
            raise Declined("the scores are combined with themselves")
        if value(node).device != value(scores).device:
            raise Declined("a mask or bias is on another device")
        if self.axes != [-2, -1]:
            labels = [str(axis) for axis in range(value(scores).dim())]
            whole = Labelled(self.build.with_rank(node, len(labels)), labels)
            node = self._arranged(whole, self._in_order(labels))
        return self._reframed(node, scores)

    def _follow_links(self, product: fx.Node, q: fx.Node) -> fx.Node:
        """Gathers what happens to the scores. Returns q, times any factor that is a tensor."""
        if op_of(product) == "baddbmm":
            self.scores.multiply(float(argument(product, "alpha")))
            # With beta = 0, baddbmm ignores its first argument, NaNs included.
            if (beta := argument(product, "beta")) != 0:
                self._add(argument(product, "self"), beta, product)
        for index, link in enumerate(self.links):
            if link.kind in ("mul", "div"):
                q = self._multiply(link, q)
            elif link.kind == "tanh":
                self.scores.tanh()
            elif link.kind == "add":
                self._add(link.operand, link.amount, link.node)
            elif link.kind == "fill":
                mask = self.build.cast(self._beside(link.operand, link.node), torch.bool)
                self.scores.overwrite(Fill(mask, link.true_hides, self._fill_amount(link)))
            elif link.kind == "shift":
                later = {each.kind for each in self.links[index + 1 :]}
                if self.axes[1] != -1 or not later <= {"copy", "reshape", "softmax", "mul", "div"}:
                    raise Declined("a maximum is subtracted before the scores are final")
        return q

    def _multiply(self, link: Link, q: fx.Node) -> fx.Node:
        factor = number(link.operand)
        if isinstance(factor, fx.Node) or is_ordinary(factor):
            self.scores.multiply(factor, link.kind == "div")  # type: ignore[arg-type]
            return q
        if factor is None and self.scores.is_bare:
            tensor = self._beside(link.operand, link.node)
            if shape(tensor)[-1:] in ((), (1,)):
                op = aten.div.Tensor if link.kind == "div" else aten.mul.Tensor
                return self.build.call(op, q, tensor)
        raise Declined("the scores are multiplied by something other than a scale")

    def _add(self, addend: Any, factor: float, scores: fx.Node) -> None:
        if constant(addend) == 0:
            return
        if tensor_of(addend) is None:
            raise Declined("a number is added to the scores")
        addend = self._beside(addend, scores)
        if not value(addend).is_floating_point():
            addend = self.build.cast(addend, value(scores).dtype)
        self.scores.add(addend if factor == 1 else self.build.call(aten.mul.Tensor, addend, factor))

    def _fill_amount(self, link: Link) -> Any:
        amount = number(link.amount)
        if amount is None and shape(link.amount) == () and not link.amount.meta.get("is_parameter"):
            return self.build.item(link.amount)
        if amount is None:
            raise Declined("masked scores are replaced by a tensor, not by one number")
        return amount
