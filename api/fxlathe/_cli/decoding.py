"""Opens the MODEL of a command for decoding. Import this inside `run`: it imports torch."""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from fxlathe import _generate
from fxlathe._checkpoint import load
from fxlathe._cli.arguments import options_from
from fxlathe._cli.loading import load_model
from fxlathe.checkpoints.files import read_json
from fxlathe.checkpoints.manifest import is_checkpoint
from fxlathe.checkpoints.reading import Checkpoint
from fxlathe.checkpoints.skeleton import import_transformers
from fxlathe.compression.modules import packed_weights
from fxlathe.generation import decoder as decoders
from fxlathe.generation import stored
from fxlathe.generation.cache import KVCache
from fxlathe.generation.request import Request
from fxlathe.generation.sampling import Settings
from fxlathe.kernels.torch_private import address_of


@dataclasses.dataclass(frozen=True)
class Opened:
    decoder: decoders.PlannedDecoder | str
    """The plan, or why there is none."""
    model: Callable[[], Any]
    """Builds the model, for a text that the plan cannot finish."""
    config: dict[str, Any]
    """The generation config."""
    nbytes: int
    """Of all the model's tensors."""
    mesh: Any = None

    def stream(
        self, ids: Tensor, cache: KVCache | None = None, seed: int | None = None, **given: Any
    ) -> Iterator[Tensor]:
        inputs = {"input_ids": ids, "attention_mask": ids.new_ones(ids.shape)}
        request = Request(inputs, Settings.of(self.config, given), None, seed, self.mesh)
        return _generate.decode(self.decoder, self.model, request, cache)


def _nbytes(tensors: Any) -> int:
    return sum({address_of(tensor): tensor.nbytes for tensor in tensors}.values())


def _stored_config(folder: Path) -> dict[str, Any]:
    if (folder / "generation_config.json").exists():
        return dict(read_json(folder / "generation_config.json"))
    config = read_json(folder / "config.json")
    return {name: config.get(name) for name in ("eos_token_id", "pad_token_id")}


def _build(arguments: argparse.Namespace, asked: bool, mesh: Any) -> Any:
    mapped, options = (
        mesh is not None and is_checkpoint(Path(arguments.model)),
        options_from(arguments),
    )
    model = load(arguments.model, mmap=True) if mapped else load_model(arguments.model, "auto")
    _generate.generation_config(model)  # Refuses another kind of model before the slow part.
    if packed_weights(model) and asked:
        raise ValueError(f"{arguments.model} is compressed already. Leave out the format's flags.")
    if not packed_weights(model) and (options["weights"] or options["overrides"]):
        from fxlathe._compress import compress

        compress(model, **options)
    if mesh is not None:
        from fxlathe._compile import compile

        compile(model, mesh=mesh)
    return model


def open_model(
    arguments: argparse.Namespace, mesh: Any = None, meanwhile: Callable[[], object] = lambda: None
) -> Opened:
    """A checkpoint that has been run before needs neither a model class nor a trace.

    `meanwhile` runs before the slow part, while a checkpoint is read in the background.
    """
    options_from(arguments)  # Refuses bad flags before the slow part.
    folder, key = Path(arguments.model), None
    asked = bool(arguments.weights or arguments.override or arguments.hadamard != "auto")
    build = functools.cache(lambda: _build(arguments, asked, mesh))
    if is_checkpoint(folder) and not asked:
        # A rank copies only its share, so that a model that is too large for one of them fits.
        checkpoint = Checkpoint(folder, mmap=mesh is not None)
        import_transformers()
        meanwhile()
        key = stored.checkpoint_key(checkpoint, arguments.kv_dtype, mesh)
        if (found := stored.stored_decoder(checkpoint, key)) is not None:
            nbytes = _nbytes(checkpoint.tensors.values())
            return Opened(found, build, _stored_config(folder), nbytes, mesh)
        del checkpoint  # The model reads its own copy.
    else:
        import_transformers()
        meanwhile()
    imported, model = set(sys.modules), build()
    print("Preparing the model, which takes longer the first time.", file=sys.stderr)
    decoder = _generate.decoder_of(model, arguments.kv_dtype)
    if key is not None and not isinstance(decoder, str):
        stored.keep(key, decoder.program, model, imported)
    nbytes = _nbytes([*model.parameters(), *model.buffers()])
    return Opened(decoder, build, _generate.generation_config(model), nbytes, mesh)
