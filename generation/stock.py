"""Gives a compressed model of transformers a `generate` that runs on plans, and `save_pretrained`.

The model gets a subclass of its own class. An attribute would tie it into a cycle, and a copy of
the model would call the original.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from fxlathe.checkpoints import hugging_face, sentence_models
from fxlathe.compression.modules import packed_weights
from fxlathe.generation.own_class import OWN_CLASS, own_class


def speed_up(model: nn.Module) -> None:
    inner = hugging_face.outermost_models(model).values()
    for module in {*_generating(model), *inner}:
        if packed_weights(module):
            module.__class__ = _planned(own_class(module))
            vars(module).pop("save_pretrained", None)
    # It saves each of its parts by that part's own method.
    held = sum(len(packed_weights(module)) for module in inner)
    if sentence_models.is_one(model) and (refusal := vars(model).pop("save_pretrained", None)):
        refused = ("save", "save_pretrained") if held < len(packed_weights(model)) else ()
        vars(model).update(dict.fromkeys(refused, refusal))


@contextlib.contextmanager
def suspended(model: nn.Module) -> Iterator[None]:
    """For code that derives classes from those of the modules, as compression does."""
    changed = [module for module in model.modules() if own_class(module) is not type(module)]
    for module in changed:
        module.__class__ = own_class(module)
    try:
        yield
    finally:
        for module in changed:
            module.__class__ = _planned(own_class(module))


def _generating(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost, since a wrapper such as PEFT's hands `generate` on to the model inside."""
    utils = sys.modules.get("transformers.generation.utils")
    if isinstance(module, getattr(utils, "GenerationMixin", ())):
        yield module
    else:
        for child in module.children():
            yield from _generating(child)


def _generating_methods(kind: Any) -> dict[str, Any]:
    @functools.wraps(kind.generate)
    def generate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        from fxlathe.generation import stock_calls  # Slow to import.

        return stock_calls.generate(self, kind.generate, args, kwargs)

    @functools.wraps(kind._sample)
    def sample(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        from fxlathe.generation import stock_calls

        output = stock_calls.sample(self, *args, **kwargs)
        return kind._sample(self, *args, **kwargs) if output is None else output

    return {"generate": generate, "_sample": sample}


@functools.cache
def _planned(kind: Any) -> Any:
    def save_pretrained(self: Any, save_directory: Any, **given: Any) -> None:
        from fxlathe.checkpoints import writing

        # With an adapter, transformers saves only that.
        adapted = getattr(self, "_hf_peft_config_loaded", False)
        (kind.save_pretrained if adapted else writing.save_pretrained)(
            self, save_directory, **given
        )

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (object.__new__(kind),), self.__getstate__()

    # transformers looks a class up by its name.
    members = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, OWN_CLASS: kind}
    methods = {"__reduce_ex__": reduce, "save_pretrained": save_pretrained}
    methods |= _generating_methods(kind) if hasattr(kind, "_sample") else {}
    return type(kind.__name__, (kind,), members | methods | {"__doc__": kind.__doc__})


def _blank(example: object) -> Any:
    """From an instance, since the class of a compressed module cannot be pickled either."""
    kind: Any = type(example)
    return object.__new__(_planned(kind))
