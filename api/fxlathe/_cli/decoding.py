"""Opens the MODEL of a command for decoding. Import this inside `run`: it imports torch."""

import argparse
import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from fxlathe import _generate
from fxlathe._cli.arguments import options_from
from fxlathe._cli.loading import load_model
from fxlathe._sampling import Sampler, Settings
from fxlathe.backends.decoding import decoder as decoders
from fxlathe.backends.decoding import shelf
from fxlathe.backends.decoding.cache import KVCache
from fxlathe.compression.checkpoint.manifest import is_checkpoint
from fxlathe.compression.checkpoint.reading import Checkpoint
from fxlathe.compression.files import read_json
from fxlathe.compression.modules import packed_weights
from fxlathe.compression.skeleton import import_transformers


@dataclasses.dataclass(frozen=True)
class Opened:
    decoder: decoders.Decoder
    config: dict[str, Any]
    """The generation config."""
    nbytes: int
    """Of all the model's tensors."""
    mesh: Any = None

    def stream(
        self, ids: Tensor, cache: KVCache | None = None, seed: int | None = None, **given: Any
    ) -> Iterator[Tensor]:
        mask, settings = ids.new_ones(ids.shape), Settings.of(self.config, given)
        sampler = Sampler(settings, mask, (), decoders.seed_on(self.mesh, seed))
        return _generate.decode(self.decoder, ids, mask, settings, sampler, cache)


def _nbytes(tensors: Any) -> int:
    return sum({tensor.const_data_ptr(): tensor.nbytes for tensor in tensors}.values())


def _stored_config(folder: Path) -> dict[str, Any]:
    if (folder / "generation_config.json").exists():
        return dict(read_json(folder / "generation_config.json"))
    config = read_json(folder / "config.json")
    return {name: config.get(name) for name in ("eos_token_id", "pad_token_id")}


def open_model(arguments: argparse.Namespace, mesh: Any = None) -> Opened:
    """A checkpoint that has been run before needs neither a model class nor a trace."""
    import_transformers()
    options, folder, key = options_from(arguments), Path(arguments.model), None
    asked = arguments.weights or arguments.override or arguments.hadamard != "auto"
    if is_checkpoint(folder) and not asked:
        checkpoint = Checkpoint(folder)
        key = decoders.checkpoint_key(checkpoint, arguments.kv_dtype, mesh)
        if (stored := decoders.stored_decoder(checkpoint, key)) is not None:
            return Opened(
                stored, _stored_config(folder), _nbytes(checkpoint.tensors.values()), mesh
            )
    model = load_model(arguments.model, "auto")
    config = _generate.generation_config(model)
    if packed_weights(model) and asked:
        raise ValueError(f"{arguments.model} is compressed already. Leave out the format's flags.")
    if not packed_weights(model) and (options["weights"] or options["overrides"]):
        from fxlathe._compress import compress

        compress(model, **options)
    if mesh is not None:
        from fxlathe._compile import compile

        compile(model, mesh=mesh)
    print("Preparing the model, which takes longer the first time.", file=sys.stderr)
    decoder = _generate.decoder_of(model, arguments.kv_dtype)
    if key is not None and isinstance(decoder, decoders.PlannedDecoder):
        shelf.keep(key, decoder.program)
    return Opened(decoder, config, _nbytes([*model.parameters(), *model.buffers()]), mesh)
