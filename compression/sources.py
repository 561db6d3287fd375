"""What answers when a model's code multiplies by a weight, looks up its rows or reads it."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class View:
    """A part of a weight: one matrix of a stack, a range of its rows, perhaps transposed."""

    index: int | None = None
    rows: range | None = None
    transposed: bool = False
    width: int | None = None
    """The columns of a weight with three axes that is read as one matrix."""

    def of(self, weight: Tensor) -> Tensor:
        if self.width is not None:
            weight = weight.reshape(-1, self.width)
        if self.index is not None:
            weight = weight[self.index]
        if self.rows is not None:
            weight = weight[..., self.rows.start : self.rows.stop, :]
        return weight.mT if self.transposed else weight


class Source:
    """Answers for one weight. A subclass gives its dense values, and may have quicker ways."""

    name: str
    form: View
    """The view of the parameter that is, or will be, packed: `[outputs, inputs]`, or a stack."""

    def is_packed(self, view: View) -> bool:
        """Whether each row of a view is a whole row of the packed weight."""
        same = (view.transposed, view.width) == (self.form.transposed, self.form.width)
        return same and not (view.rows and view.transposed)

    def dense(self, view: View, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def linear(self, x: Tensor, view: View, bias: Tensor | None) -> Tensor:
        return F.linear(x, self.dense(view, x.dtype), bias)

    def lookup(self, ids: Tensor, view: View, dtype: torch.dtype) -> Tensor:
        return F.embedding(ids, self.dense(view, dtype))

    def routed(self, x: Tensor, view: View, experts: Tensor, outputs: int) -> Tensor:
        """Each row times the matrix of its own expert; zeros for -1. Rows and experts broadcast."""
        rows = torch.broadcast_shapes(x.shape[:-1], experts.shape)
        while experts.dim() > 1 and experts.shape[-1] == 1:
            experts = experts.squeeze(-1)  # Rows that go together keep their shape.
        x, experts = x.expand(*rows, -1), experts.expand(rows[: experts.dim()])
        y = x.new_zeros(*rows, outputs)
        for index in experts[experts >= 0].unique().tolist():
            chosen, matrix = experts == index, dataclasses.replace(view, index=index)
            y[chosen] = self.linear(x[chosen], matrix, None).to(y.dtype)
        return y
