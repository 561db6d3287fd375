"""A copy of a model to trace and try things on, while other threads may be calling the model."""

import collections
import copy
import functools
import types
from typing import Any, TypeVar

from torch import nn

from fxlathe.compression.modules import packed_weights
from fxlathe.kernels.torch_private import COMPILED_CALL

Model = TypeVar("Model", bound=nn.Module)
_TABLES = frozenset({dict, collections.OrderedDict, set})
_CONTAINERS = (dict, list, set)
_PLAIN = frozenset({type(None), bool, int, float, str})


def twin_of(model: Model) -> Model:
    """Uncompiled, with modules and buffers of its own. It shares the weights, dense or packed."""
    modules = [*model.modules()]
    twins: dict[int, Any] = {id(module): object.__new__(type(module)) for module in modules}
    twins |= {id(weight.data): weight.data for weight in packed_weights(model).values()}
    twins |= {id(t): t.detach().clone() for t in model.buffers() if id(t) not in twins}

    def mapped(value: Any) -> Any:
        if id(value) in twins:
            return twins[id(value)]
        if type(value) in _TABLES and not value:  # A module has a dozen, and a call makes a twin.
            return twins.setdefault(id(value), type(value)())
        if isinstance(value, _CONTAINERS):
            new = twins[id(value)] = copy.copy(value)
            if isinstance(new, dict):
                new.update({key: mapped(item) for key, item in new.items()})
            elif isinstance(new, list):
                new[:] = map(mapped, new)
            return new
        if type(value) is tuple:
            return tuple(map(mapped, value))
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, mapped(value.__self__))
        if type(value) is functools.partial:
            call = functools.partial(*mapped((value.func, *value.args)), **mapped(value.keywords))
            vars(call).update(vars(value))
            return call
        return value

    for module in modules:
        own = vars(module).copy()
        own.pop(COMPILED_CALL, None)
        own |= {name: mapped(value) for name, value in own.items() if type(value) not in _PLAIN}
        vars(twins[id(module)]).update(own)
    twin: Model = twins[id(model)]
    return twin
