"""`fxlathe serve`: HTTP in, the scheduler's jobs out. docs/serving.md describes the API."""

import importlib.util

_EXTRA = "transformers PIL fastapi uvicorn llguidance jsonschema_rs prometheus_client"
if _missing := [name for name in _EXTRA.split() if importlib.util.find_spec(name) is None]:
    raise ImportError(
        f"this needs {_missing[0]}, of the serve extra. In fxlathe's folder: pip install '.[serve]'"
    )
