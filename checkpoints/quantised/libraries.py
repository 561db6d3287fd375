"""The libraries that belong to other quantisers' formats, all optional."""

import importlib
import importlib.util
from typing import Any


def library(name: str) -> Any:
    if importlib.util.find_spec(top := name.partition(".")[0]) is None:
        package = top.replace("_", "-")
        raise ImportError(f"this needs {package}, of the quantised extra: pip install {package}")
    return importlib.import_module(name)
