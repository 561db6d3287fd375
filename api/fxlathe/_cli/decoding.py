"""Opens the MODEL of a command for decoding."""

import functools
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fxlathe._cli.arguments import asks_for_a_format, device_from, options_from, rounds_anew
from fxlathe.checkpoints.files import read_json
from fxlathe.checkpoints.hugging_face import import_transformers
from fxlathe.checkpoints.loading import build
from fxlathe.checkpoints.manifest import is_checkpoint
from fxlathe.checkpoints.opening import load_model, locate
from fxlathe.checkpoints.quantised.importing import import_model, is_foreign
from fxlathe.checkpoints.reading import Checkpoint
from fxlathe.compression.lazy import read_all
from fxlathe.compression.modules import packed_weights
from fxlathe.generation import stored
from fxlathe.generation.engine import Engine
from fxlathe.generation.inputs import generation_config
from fxlathe.generation.opened import Opened
from fxlathe.generation.planning import checked_kv_dtype, engine_of
from fxlathe.kernels import gpu
from fxlathe.kernels.memory import distinct_bytes


def _stored_config(folder: Path) -> dict[str, Any]:
    if (folder / "generation_config.json").exists():
        return read_json(folder / "generation_config.json")
    config = read_json(folder / "config.json")
    return {name: config.get(name) for name in ("eos_token_id", "pad_token_id")}


def prepare_as_asked(model: Any, arguments: Namespace) -> None:
    """Compresses the model, or what another quantiser has left dense, and moves it."""
    options = options_from(arguments)
    is_done = packed_weights(model) and not is_foreign(locate(arguments.model))
    if is_done and asks_for_a_format(arguments):
        raise ValueError(f"{arguments.model} is compressed already. Leave out the format's flags.")
    if not is_done and (options["weights"] or options["overrides"]):
        from fxlathe._compress import compress_the_rest

        compress_the_rest(model, None, options)
    read_all(model)
    gpu.move(model, device_from(arguments))


def _build(arguments: Namespace, read: Checkpoint | None, mesh: Any) -> Any:
    if read is None and is_foreign(path := locate(arguments.model)):
        model = import_model(path, keep=not rounds_anew(arguments))
    else:
        model = load_model(arguments.model, "auto") if read is None else build(read)
    generation_config(model)  # Refuses another kind of model before the slow part.
    prepare_as_asked(model, arguments)
    if mesh is not None:
        from fxlathe._compile import compile

        compile(model, mesh=mesh)
    return model


def open_model(
    arguments: Namespace,
    mesh: Any = None,
    meanwhile: Callable[[], object] = lambda: None,
    text_only: bool = True,
) -> Opened:
    """A checkpoint that has been run before needs neither a model class nor a trace.

    `meanwhile` runs before the slow part, while a checkpoint is read in the background.
    """
    options_from(arguments)  # Refuses bad flags before the slow part.
    kv_dtype, device = checked_kv_dtype(arguments.kv_dtype), device_from(arguments)
    folder, checkpoint, key = locate(arguments.model), None, None
    if is_checkpoint(folder) and not asks_for_a_format(arguments):
        # A rank copies only its share, so that a model that is too large for one of them fits.
        checkpoint = Checkpoint(folder, mmap=mesh is not None)
    built = functools.cache(lambda: _build(arguments, checkpoint, mesh))
    import_transformers()
    meanwhile()
    if checkpoint is not None and text_only and device.type == "cpu":
        key = stored.checkpoint_key(checkpoint, arguments.kv_dtype, mesh)
        if (found := stored.stored_engine(checkpoint, key)) is not None:
            nbytes = distinct_bytes(checkpoint.tensors.values())
            return Opened(found, built, _stored_config(folder), nbytes, mesh, kv_dtype)
    imported, model = set(sys.modules), built()
    print("Preparing the model, which takes longer the first time.", file=sys.stderr)
    takes_text = text_only and model.main_input_name == "input_ids"
    is_causal = takes_text and not model.config.is_encoder_decoder
    engine = engine_of(model, arguments.kv_dtype) if is_causal else None
    if key is not None and isinstance(engine, Engine):
        stored.keep(key, engine.runner.plan, model, imported)
    nbytes = distinct_bytes([*model.parameters(), *model.buffers()])
    return Opened(engine, built, generation_config(model), nbytes, mesh, kv_dtype, device)


def with_draft(opened: Opened, arguments: Namespace) -> Opened:
    """The format's flags are for MODEL: a dense `--draft` is compressed as by default."""
    if opened.engine is not None:
        own = {"model": arguments.draft, "weights": None, "override": None, "hadamard": "auto"}
        if (engine := open_model(Namespace(**vars(arguments) | own)).engine) is not None:
            return opened._replace(draft=engine)
    raise ValueError("--draft takes causal language models, not an encoder-decoder. Leave it out.")
