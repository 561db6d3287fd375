"""A worker: each line of input is a call, as JSON, and each line of output its result."""

import importlib
import json
import os
import sys

replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Libraries print too.

module, name, model, threads, options = sys.argv[1:]
engine_class = importlib.import_module(f"engines.{module}").Engine
engine = engine_class(name, model, int(threads), **json.loads(options))
for line in sys.stdin:
    method, *arguments = json.loads(line)
    result = True if method == "ready" else getattr(engine, method)(*arguments)
    print(json.dumps(result), file=replies, flush=True)
