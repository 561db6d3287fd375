"""Takes apart and compares the variables that stand for values in Dynamo's trace.

`isinstance` would make Dynamo read a variable that is still lazy, and guard it. So `type` is used.
"""

import dataclasses
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxlathe.kernels.torch_private import dynamo
from fxlathe.passes.values import expression

Variable = Any
Source = Any
"""Dynamo's path to a value, as `L['self'].layers[0].weight`."""

kinds = dynamo().variables
_Source = dynamo().source.Source


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def is_tensor(variable: Variable) -> bool:
    return type(variable) is kinds.TensorVariable


def is_module(variable: Variable) -> bool:
    return issubclass(type(variable), kinds.UnspecializedNNModuleVariable)


def is_iterator(variable: Variable) -> bool:
    iterators = kinds.iter.IteratorVariable, kinds.functions.LocalGeneratorObjectVariable
    return issubclass(type(variable), iterators)


def identities(nodes: Iterable[fx.Node]) -> list[int]:
    """Which of them `is` which, as `x.contiguous()` may be `x`. Dynamo asks their fake values."""
    seen: dict[int, int] = {}
    return [seen.setdefault(id(example_of(node)), len(seen)) for node in nodes]


def object_of(variable: Variable) -> Any:
    """The module, tensor or other object for which an unwrapped variable stands, if it knows."""
    if is_tensor(variable):
        argument = variable.proxy.node.meta.get("grapharg")
        return argument and argument.example
    is_lazy = type(variable) is kinds.LazyVariableTracker
    value = variable.peek_value() if is_lazy else vars(variable).get("value")
    return value() if isinstance(value, weakref.ref) else value


def same(one: Variable, other: Variable) -> bool:
    """Whether two variables surely have one value. Either may be None, for no variable."""
    if one is None or other is None:
        return False
    one, other = one.unwrap(), other.unwrap()
    are_constants = type(one) is type(other) is kinds.ConstantVariable
    return one is other or (are_constants and repr(one.value) == repr(other.value))


class Form(NamedTuple):
    """All that a trace knows of a fake tensor."""

    kind: object
    numbers: tuple[Any, ...]

    @classmethod
    def of(cls, value: Any) -> "Form":
        if not isinstance(value, Tensor):
            return cls(id(value), ())
        # Dynamo computes with the values of a fake that has a constant.
        if value.layout != torch.strided or getattr(value, "constant", True) is not None:
            return cls(object(), ())
        flags = value.requires_grad, value.is_conj(), value.is_neg()
        kind = value.dtype, value.device, value.dim(), flags
        return cls(kind, (*value.shape, *value.stride(), value.storage_offset()))

    def matches(self, other: "Form", *, guard: bool = False) -> bool:
        """With `guard`, two symbolic sizes that are equal now are required to stay so."""
        return self.kind == other.kind and all(
            expression(a) == expression(b) or (guard and _equate(a, b))
            for a, b in zip(self.numbers, other.numbers, strict=True)
        )


def _equate(a: Any, b: Any) -> bool:
    hints = [x.node.hint if isinstance(x, torch.SymInt) else None for x in (a, b)]
    return hints[0] is not None and hints[0] == hints[1] and bool(a == b)


@dataclasses.dataclass(frozen=True)
class Leaf:
    """Any other variable in a nest. It equals one for the same value."""

    identity: object
    variable: Variable = dataclasses.field(compare=False)


class Nest:
    """A nest of variables, as a `shape` of plain data in which each tensor is a number."""

    def __init__(self, variables: Any, tensors: Iterable[Variable] = ()) -> None:
        self.tensors = list(tensors)
        self.leaves: list[Variable] = []
        self.containers: list[Variable] = []
        """The lists and dicts, of which a copy is not the same as the original."""
        self.shape = self._shape(variables)

    def _shape(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple):
            return kind, tuple(map(self._shape, value))
        if kind is dict:
            return kind, tuple(map(self._shape, value.values())), tuple(value)
        value = value.unwrap()
        kind = type(value)
        if kind is kinds.TensorVariable:
            nodes = [each.proxy.node for each in self.tensors]
            if value.proxy.node in nodes:
                return nodes.index(value.proxy.node)
            self.tensors.append(value)
            return len(nodes)
        # A container with a source has guards of its own, so no other can stand for it.
        if value.source is None and kind in (kinds.ListVariable, kinds.TupleVariable):
            self.containers += [value] * (kind is kinds.ListVariable)
            return kind, self._shape(value.items)
        if value.source is None and kind is kinds.ConstDictVariable and value.user_cls is dict:
            self.containers.append(value)
            return kind, self._shape([(key.vt, item) for key, item in value.items.items()])
        self.leaves.append(value)
        if kind is kinds.ConstantVariable:
            return Leaf(repr(value.value), value)
        return Leaf(value.source or id(value), value)


def build(shape: Any, tensor: Callable[[int], Variable], leaf: Callable[[Variable], Any]) -> Any:
    """A new nest of a `Nest`'s shape."""
    if isinstance(shape, int):
        return tensor(shape)
    if isinstance(shape, Leaf):
        return leaf(shape.variable)
    kind = shape[0]
    if kind in (list, tuple, dict):
        items = [build(each, tensor, leaf) for each in shape[1]]
        return dict(zip(shape[2], items, strict=True)) if kind is dict else kind(items)
    items = build(shape[1], tensor, leaf)
    new = kinds.base.ValueMutationNew()
    return kind(dict(items) if kind is kinds.ConstDictVariable else items, mutation_type=new)


def reachable(roots: Iterable[Variable], side_effects: Any = None) -> dict[int, Variable]:
    """By `id`, all that `roots` hold. With `side_effects`, attributes that the trace set too."""
    found: dict[int, Variable] = {}
    pending, visited = list(roots), dict[int, Any]()

    def note(variable: Variable) -> None:
        found[id(variable)] = variable
        pending.append(vars(variable).get("_base_vt"))  # The items of a container's subclass.
        if isinstance(items := vars(variable).get("items"), dict):
            pending.extend(getattr(key, "vt", None) for key in items)

    while pending:
        kinds.base.VariableTracker.visit(note, pending.pop(), visited, side_effects)
    return found


class Rebase:
    """Moves the sources below one module to another."""

    def __init__(self, old: Source, new: Source) -> None:
        self._old, self._new, self._done = old, new, dict[int, Source]()

    def __call__(self, source: Source) -> Source:
        if id(source) not in self._done:
            self._done[id(source)] = self._moved(source)
        return self._done[id(source)]

    def _moved(self, source: Source) -> Source:
        if not is_below(source, self._old):
            return source
        if source.name == self._old.name:
            # A module's source is a wrapper with the name of what it wraps.
            is_wrapped = type(source) is not type(self._old) and self._old.base.name == source.name
            return self._new.base if is_wrapped else self._new
        fields = {field.name: getattr(source, field.name) for field in dataclasses.fields(source)}
        moved = {name: self(x) for name, x in fields.items() if isinstance(x, _Source)}
        return dataclasses.replace(source, **moved)


def is_below(source: Source, root: Source) -> bool:
    """Whether `source` is `root`, or a path through it."""
    name = root.name
    while source is not None and name in source.name:
        if source.name == name:
            return True
        source = getattr(source, "base", None)
    return False
