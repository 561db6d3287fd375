"""Makes transformers know fxlathe's quantizer, without importing transformers to do so."""

import importlib
import sys
import threading
import warnings
from collections.abc import Sequence
from typing import Any

_REGISTRY = "transformers.quantizers.auto"
# The second is for when the first was already being imported as fxlathe was.
_WATCHED = (_REGISTRY, "transformers.modeling_utils")


class _Watcher(threading.local):
    """An import hook that finds nothing itself."""

    _is_asking = False  # Another hook may ask all the others, as this one does.

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if name not in _WATCHED or self._is_asking:
            return None
        self._is_asking = True
        try:
            finders = (each for each in sys.meta_path if hasattr(each, "find_spec"))
            spec = next(filter(None, (each.find_spec(name, path) for each in finders)), None)
        finally:
            self._is_asking = False
        if spec is not None and (loader := spec.loader) is not None:

            def execute(module: Any) -> None:
                del loader.exec_module
                loader.exec_module(module)
                register()

            vars(loader)["exec_module"] = execute
        return spec


_WATCHER = _Watcher()


def register() -> None:
    """At once if transformers has its registry, and else as soon as it has."""
    if not hasattr(sys.modules.get(_REGISTRY), "get_hf_quantizer"):
        if _WATCHER not in sys.meta_path:
            sys.meta_path.insert(0, _WATCHER)
        return
    try:
        importlib.import_module(f"{__name__}.quantizer")
    except Exception as error:  # Programs that never use fxlathe get here too, and must go on.
        warnings.warn(f"this transformers cannot use fxlathe's checkpoints: {error}", stacklevel=1)
