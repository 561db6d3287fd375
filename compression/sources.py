"""What answers when a model's code multiplies by a weight, looks up its rows or reads it."""

import dataclasses
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fxlathe.formats.layout import Layout


@dataclasses.dataclass(frozen=True)
class View:
    """A part of a weight: one matrix of a stack, a range of its rows, perhaps transposed."""

    index: int | None = None
    rows: range | None = None
    transposed: bool = False
    width: int | None = None
    """The columns of a weight with three or more axes that is read as one matrix."""

    def of(self, weight: Tensor) -> Tensor:
        if self.width is not None:
            weight = weight.reshape(-1, self.width)
        if self.index is not None:
            weight = weight[self.index]
        if self.rows is not None:
            weight = weight[..., self.rows.start : self.rows.stop, :]
        return weight.mT if self.transposed else weight

    def holds(self, view: "View") -> bool:
        """Whether each row of `view` is a whole row of a weight that is packed in this form."""
        same = (view.transposed, view.width) == (self.transposed, self.width)
        return same and not (view.rows and view.transposed)


class Source:
    """Answers for one weight. A subclass gives its dense values, and may have quicker ways."""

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


@dataclasses.dataclass(eq=False)
class Weight(Source):
    """A parameter and what is known of its use. As a `Source` it notes uses and stays dense."""

    names: list[str]
    parameter: Tensor
    form: View = dataclasses.field(default_factory=View)
    """The view of the parameter that is to be packed: `[outputs, inputs]`, or a stack."""
    multiplied: bool = False
    looked_up: bool = False

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def indices(self) -> list[int | None]:
        """`View.index` for each of its matrices: one, or several for stacked experts."""
        is_stack = self.parameter.dim() == 3 and not self.form.width
        return [*range(len(self.parameter))] if is_stack else [None]

    @property
    def as_stored(self) -> View:
        """The form that moves no element. Beyond three axes there is no stack, but one matrix."""
        return View(width=self.parameter[0].numel()) if self.parameter.dim() > 3 else View()

    def values(self, view: View | None = None) -> Tensor:
        """A part of it; by default all, as it is packed."""
        return (view or self.form).of(self.parameter.detach())

    def stacked(self, parts: list[Tensor]) -> Tensor:
        """Joins what there is one of for each of `indices`."""
        return parts[0] if self.indices == [None] else torch.stack(parts)

    def layout(self, format: str, rotate: bool = True) -> Layout:
        *_, rows, cols = self.values().shape
        return Layout.choose(format, rows, cols, rotate)

    def note_product(self, view: View) -> None:
        # Used in several ways, it is packed as it is stored, which is how lookups read it too.
        form = View(transposed=view.transposed, width=view.width)
        mixed = self.looked_up or (self.multiplied and form != self.form)
        self.form = self.as_stored if mixed else form
        self.multiplied = True

    def linear(self, x: Tensor, view: View, bias: Tensor | None) -> Tensor:
        self.note_product(view)
        return super().linear(x, view, bias)

    def lookup(self, ids: Tensor, view: View, dtype: torch.dtype) -> Tensor:
        self.looked_up, self.form = True, self.as_stored
        return F.embedding(ids, self.values(view)).to(dtype)

    def dense(self, view: View, dtype: torch.dtype) -> Tensor:
        return self.values(view).to(dtype).contiguous()


@dataclasses.dataclass
class Tap(Source):
    """Hands each product with a dense weight to a listener, which also computes it."""

    weight: Weight
    listener: Callable[[Weight, Tensor, View, Tensor | None], Tensor]

    def linear(self, x: Tensor, view: View, bias: Tensor | None) -> Tensor:
        return self.listener(self.weight, x, view, bias)

    def lookup(self, ids: Tensor, view: View, dtype: torch.dtype) -> Tensor:
        return F.embedding(ids, self.weight.values(view)).to(dtype)

    def dense(self, view: View, dtype: torch.dtype) -> Tensor:
        return self.weight.dense(view, dtype)
