"""The class that a model had before `stock` gave it another `generate`."""

from typing import Any

OWN_CLASS = "_fxlathe_own_class"


def own_class(model: object) -> Any:
    return vars(type(model)).get(OWN_CLASS, type(model))
