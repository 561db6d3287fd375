"""Compressed modules: a subclass of the original's class that keeps each weight in one buffer.

For a weight `w` the module holds the uint8 buffer `w_packed`, the string `w_layout` and the float
type `w_dtype`. Plain buffers keep Dynamo's guards cheap. `w` itself becomes a property, for code
that reads it.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import torch
from torch import Tensor, nn

from fxlathe.compression.discover import owned_parameters
from fxlathe.compression.encoders import Encoder, EncoderLayer
from fxlathe.compression.lazy import LazyWeight
from fxlathe.compression.packed import Axes, PackedWeight, linear, unpacked
from fxlathe.compression.plain_linear import LinearForm, plain_linear_form
from fxlathe.compression.proxy import WeightProxy
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_embedding
from fxlathe.kernels.torch_private import parameters_of


class _Slot(NamedTuple):
    """What a module's class knows of one packed weight."""

    name: str
    transposed: bool = False
    axes: Axes = None

    def packed(self, module: nn.Module) -> PackedWeight:
        layout = Layout.parse(getattr(module, f"{self.name}_layout"))
        data = getattr(module, f"{self.name}_packed")
        return PackedWeight(layout, data, self.transposed, self.axes)


class _Compressed(nn.Module):
    _original: ClassVar[type[nn.Module]]
    _slots: ClassVar[dict[str, _Slot]]
    _form: ClassVar[LinearForm | None]

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._slots:
            return super().__setattr__(name, value)
        # Tying again what is tied already, as transformers does, changes nothing.
        source = value.source if isinstance(value, WeightProxy) else None
        if getattr(source, "data", None) is not getattr(self, f"{name}_packed"):
            raise AttributeError(
                f"{type(self).__name__}.{name} is compressed and cannot be replaced. "
                "Change the weights before calling fxlathe.compress."
            )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        return _blank, (self._original, self._form, *self._slots.values()), state

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for name in self._slots:
            data = getattr(self, f"{name}_packed")
            if fn(data[:0]).dtype != torch.uint8:
                raise TypeError(
                    "Module.type would convert a compressed module's packed bytes. "
                    "Use .to(dtype), which changes float tensors only."
                )
            sample = data.new_empty(0, dtype=getattr(self, f"{name}_dtype"))
            setattr(self, f"{name}_dtype", fn(sample).dtype)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def extra_repr(self) -> str:
        layouts = (f"{name}={getattr(self, f'{name}_layout')}" for name in self._slots)
        return ", ".join(filter(None, (super().extra_repr(), *layouts)))

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        for name in self._slots:
            text = list(getattr(self, f"{name}_layout").encode())
            state[f"{prefix}{name}_layout"] = torch.tensor(text, dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        errors: list[str] = rest[-1]
        known = len(errors)
        for name in self._slots:
            key, layout = prefix + name, getattr(self, f"{name}_layout")
            stored = state_dict.pop(f"{key}_layout", None)
            stored = layout if stored is None else bytes(stored.tolist()).decode(errors="replace")
            if key in state_dict:
                errors.append(
                    f"{key} is dense in the state dict, and compressed in the model. "
                    "Load dense weights before calling fxlathe.compress."
                )
            elif stored != layout:
                errors.append(
                    f"{key} is {stored} in the state dict, and {layout} in the model. "
                    "Use fxlathe.save and fxlathe.load, which restore each weight's format."
                )
        if len(errors) == known:
            super()._load_from_state_dict(state_dict, prefix, *rest)


# These two come after the original class in the order of bases, so that a subclass's own forward
# still runs, and reaches them through `super().forward`.
class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight_packed, self.bias, self.weight_layout)  # type: ignore[arg-type]


class _Embedding(nn.Embedding):
    def forward(self, input: Tensor) -> Any:
        return packed_embedding(input, self.weight_packed, self.weight_layout, self.weight_dtype)


_LAYERS: dict[type, type] = {nn.Linear: _Linear, nn.Embedding: _Embedding}
_ENCODERS = {nn.TransformerEncoderLayer: EncoderLayer, nn.TransformerEncoder: Encoder}


def _reader(slot: _Slot) -> property:
    name, transposed, axes = slot
    keys = (f"{name}_packed", f"{name}_layout", f"{name}_dtype")

    def read(self: nn.Module) -> Tensor:
        data, layout, dtype = getattr(self, keys[0]), getattr(self, keys[1]), getattr(self, keys[2])
        # In a graph, a linear of an unpacked weight is plain to see, and the backend joins them.
        if torch.compiler.is_compiling() or type(data) not in (Tensor, LazyWeight):
            return unpacked(data, layout, transposed, axes, dtype)
        weight = PackedWeight(Layout.parse(layout), data, transposed, axes)
        return WeightProxy(name, weight, axes or weight.shape, dtype, data.device)

    return property(read)


def _of_first_weight(name: str) -> property:
    """transformers asks a model's parameters for these, and all may be packed."""

    def read(self: nn.Module) -> Any:
        dense = (each for each in self.parameters() if each.is_floating_point())
        packed = (operator.attrgetter(path)(self) for path in packed_weights(self))
        return getattr(next(itertools.chain(dense, packed)), name)

    return property(read)


def _forward(form: LinearForm, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    data, layout, bias = f"{form.weight}_packed", f"{form.weight}_layout", form.bias

    def forward(self: nn.Module, *args: Tensor, **kwargs: Tensor) -> Tensor:
        if len(args) != 1 or kwargs:
            return original(self, *args, **kwargs)
        added = None if bias is None else getattr(self, bias)
        return linear(args[0], getattr(self, data), added, getattr(self, layout))

    return forward


@functools.cache
def _subclass(original: Any, form: LinearForm | None, *slots: _Slot) -> type[Any]:
    bases = [original]
    for stock, packed in (_ENCODERS | (_LAYERS if _Slot("weight") in slots else {})).items():
        if issubclass(original, stock):
            bases = [packed] if original is stock else [original, packed]
    # Libraries recognise modules by their class's name, so it stays.
    members: dict[str, Any] = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "_original": original,
        "_slots": {slot.name: slot for slot in slots},
        "_form": form,
        **{slot.name: _reader(slot) for slot in slots},
    }
    if hasattr(original, "save_pretrained"):
        members |= {name: _of_first_weight(name) for name in ("dtype", "device")}
    if form is not None and slots == (_Slot(form.weight, form.transposed),):
        members["forward"] = _forward(form, original.forward)
    return type(original.__name__, (_Compressed, *bases), members)


def _blank(*recipe: Any) -> Any:
    return object.__new__(_subclass(*recipe))


def _install(module: nn.Module, name: str, weight: PackedWeight) -> None:
    old = getattr(module, name)
    original: Any
    if isinstance(module, _Compressed):
        original, form, slots = module._original, module._form, dict(module._slots)
    else:
        original, slots = type(module), {}
        form = None if isinstance(module, nn.Linear | nn.Embedding) else plain_linear_form(module)
    axes = None if old.shape == weight.shape else tuple(old.shape)
    slots[name] = _Slot(name, weight.transposed, axes)
    module.__class__ = _subclass(original, form, *sorted(slots.values()))
    parameters_of(module).pop(name, None)
    module.register_buffer(f"{name}_packed", weight.data)
    setattr(module, f"{name}_layout", str(weight.layout))
    setattr(module, f"{name}_dtype", old.dtype)


def packed_weights(model: nn.Module) -> dict[str, PackedWeight]:
    """The packed weights by parameter name. Tied names share one `data`."""
    return {
        f"{prefix}.{name}" if prefix else name: slot.packed(module)
        for prefix, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, _Compressed)
        for name, slot in module._slots.items()
    }


def weight_names(model: nn.Module) -> dict[str, Tensor]:
    """The names of the parameters and the packed weights, each with the tensor that holds it."""
    dense = {name: parameter for name, _, _, parameter in owned_parameters(model)}
    return dense | {name: weight.data for name, weight in packed_weights(model).items()}


def install_all(model: nn.Module, weights: Mapping[str, PackedWeight]) -> None:
    """Replaces the named weights, dense, packed or on the meta device, and those tied to them."""
    held = weight_names(model)
    for name, weight in weights.items():
        if name not in held:
            raise ValueError(f"the model has no parameter {name}. Is it the same architecture?")
        if not weight.fits(shape := tuple(operator.attrgetter(name)(model).shape)):
            raise ValueError(
                f"{name} has the shape {shape} in the model, and {weight.shape} packed. "
                "Is it the same architecture?"
            )
    tied = {id(held[name]): weight for name, weight in weights.items()}
    for name, tensor in held.items():
        if id(tensor) in tied:
            path, _, local = name.rpartition(".")
            _install(model.get_submodule(path), local, weights.get(name, tied[id(tensor)]))
    for module in model.modules():
        adapts = isinstance(module, tuple(_ENCODERS))
        if hasattr(module, "save_pretrained") and packed_weights(module):
            vars(module)["save_pretrained"] = _refuse_save_pretrained
            adapts = not any(each.is_floating_point() for each in module.parameters())
        if adapts and not isinstance(module, _Compressed) and packed_weights(module):
            module.__class__ = _subclass(type(module), None)  # type: ignore[arg-type]


def _refuse_save_pretrained(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise TypeError(
        "this module's own way of saving would write packed weights that nothing reads. Save "
        "the whole compressed model, with fxlathe.save(model, folder)."
    )


def stored_size(model: nn.Module) -> tuple[int, int]:
    """The bytes of the model's stored tensors, and its parameter count. Ties count once."""
    weights = packed_weights(model)
    state = model.state_dict(keep_vars=True)
    for name in weights:
        state.pop(f"{name}_layout", None)
    stored = {id(value): value.nbytes for value in state.values() if isinstance(value, Tensor)}
    counts = {id(weight.data): math.prod(weight.shape) for weight in weights.values()}
    return sum(stored.values()), sum(counts.values()) + sum(p.numel() for p in model.parameters())


def bits_per_weight(model: nn.Module) -> float:
    nbytes, count = stored_size(model)
    return 8 * nbytes / max(count, 1)
