"""`fxlathe serve`."""

import contextlib
import dataclasses
import functools
import gc
import json
import logging
import os
import signal
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from fxlathe._cli import ranks
from fxlathe._cli.arguments import device_from, options_from
from fxlathe._cli.decoding import open_model, prepare_as_asked
from fxlathe._compile import compile
from fxlathe.checkpoints.manifest import is_checkpoint
from fxlathe.checkpoints.opening import (
    file_of,
    load_model,
    load_to_compress,
    load_tokenizer,
    locate,
    model_type_of,
)
from fxlathe.generation.media import Processor
from fxlathe.generation.scheduling.footprint import Footprint
from fxlathe.generation.scheduling.scheduler import Limits
from fxlathe.kernels import gpu, native
from fxlathe.kernels.quota import memory_limit
from fxlathe.serving.app import Writer
from fxlathe.serving.dialogue import Dialogue, response_template
from fxlathe.serving.embeddings import Embedder
from fxlathe.serving.errors import log
from fxlathe.serving.guard import Policy
from fxlathe.serving.language_model import LanguageModel, limits_for
from fxlathe.serving.prompts import Prompts
from fxlathe.serving.server import listen, server_for, url_of
from fxlathe.serving.worker import Worker, from_first_rank

_SWITCH_SECONDS = 0.0005  # How long a step may wait for the GIL.


def _processor(source: str) -> Processor | str:
    """Or why there is none."""
    if not any(file_of(source, f"{kind}processor_config.json") for kind in ("pre", "")):
        return "this model takes only text"
    try:
        return Processor(source)
    except OSError as error:  # It may need a library that text does not.
        print(f"Only text will be served: {error}", file=sys.stderr)
        return "the model's processor did not load"


def _limits(arguments: Namespace, opened: Any) -> Limits:
    on_this_machine = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if opened.mesh else 1
    memory = arguments.memory or memory_limit() // 4 // on_this_machine
    if opened.device.type != "cpu":  # A state that grows is copied, which takes the other half.
        memory = arguments.memory or gpu.runtime(opened.device).mem_get_info(opened.device)[0] // 2
    limits = limits_for(opened, arguments.parallel, memory, arguments.context)
    if opened.mesh is None:
        return limits
    # Their schedulers have to decide alike, whatever each one's share and machine.
    *numbers, footprint = from_first_rank(opened.mesh, dataclasses.astuple(limits))
    return Limits(*numbers, footprint=Footprint(*footprint))  # type: ignore[misc]


def open_writer(arguments: Namespace, mesh: Any = None) -> Writer:
    source = arguments.model
    read = functools.cache(lambda: load_tokenizer(source))
    opened = open_model(arguments, mesh, read)
    tokenizer, processor, limits = read(), _processor(source), _limits(arguments, opened)
    if isinstance(processor, Processor) and mesh is None:
        opened.model()  # Building changes torch's default type for a while.
    model = LanguageModel(opened, tokenizer, limits, not arguments.no_speculation)
    prompts = Prompts(tokenizer, processor, limits.context, takes_files=mesh is None)
    dialogue = Dialogue(model, prompts, response_template(tokenizer, model_type_of(source)))
    return Writer(model, prompts, dialogue, Worker(model))


def open_embedder(arguments: Namespace, mesh: Any = None) -> Embedder:
    if mesh is not None:
        raise ValueError("an embedding model is not sharded. Serve it without torchrun.")
    if flags := [name for name in ("context", "memory", "kv_dtype") if vars(arguments)[name]]:
        raise ValueError(f"--{flags[0].replace('_', '-')} is for a language model. Leave it out.")
    source = arguments.model
    model = (
        load_model(source) if is_checkpoint(locate(source)) else load_to_compress(source, keep=True)
    )
    prepare_as_asked(model, arguments)
    print("Preparing the model.", file=sys.stderr)
    return Embedder(compile(model, dynamic=True))


def run(arguments: Namespace) -> None:
    options_from(arguments)  # Refuses bad flags before the slow part.
    origins = tuple(origin.rstrip("/") for origin in arguments.allow_origin)
    key = os.environ.get("FXLATHE_API_KEY", "").strip() or None
    policy = Policy(arguments.parallel + arguments.queue, key, origins)
    with ranks.joined(device_from(arguments)) as mesh, contextlib.ExitStack() as stack:
        if is_first := ranks.is_first(mesh):
            listener = stack.enter_context(listen(arguments.host, arguments.port, policy))
        embeds = file_of(arguments.model, "modules.json")
        served = (open_embedder if embeds else open_writer)(arguments, mesh)
        native.release_threads()  # Another thread runs the model from here on.
        gc.freeze()  # A full collection would walk all that torch has imported, and stall a step.
        sys.setswitchinterval(_SWITCH_SECONDS)
        if not is_first:
            assert isinstance(served, Writer)
            return _follow(served.worker)
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)
        names = list(dict.fromkeys(arguments.name or (arguments.model, Path(arguments.model).name)))
        with server_for(served, list(filter(None, names)), policy) as server:
            # uvicorn raises the signal again once it has stopped, which must not end the process.
            signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
            _announce(url_of(listener), names[0], served.context, arguments.json)
            server.run([listener])


def _follow(worker: Worker) -> None:
    for each in (signal.SIGTERM, signal.SIGINT):  # The first rank says when all answers have ended.
        signal.signal(each, signal.SIG_IGN)
    worker.run()
    if worker.failure is not None:
        raise worker.failure


def _announce(url: str, name: str, context: int, as_json: bool) -> None:
    if as_json:
        return print(
            json.dumps({"url": f"{url}/v1", "model": name, "context": context}), flush=True
        )
    print(f"Serving {name} at {url}/v1, with a context of {context} tokens.", flush=True)
