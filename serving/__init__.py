"""`fxlathe serve`: HTTP in, the scheduler's jobs out. docs/serving.md describes the API."""

import importlib.util

_EXTRA = ("transformers", "PIL", "fastapi", "uvicorn", "llguidance", "jsonschema_rs")
if not all(map(importlib.util.find_spec, (*_EXTRA, "prometheus_client"))):
    raise ImportError('this needs the serve extra: pip install ".[serve]" in fxlathe\'s folder')
