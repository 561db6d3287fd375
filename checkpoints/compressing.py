"""`fxlathe compress`: a Hugging Face model's files in, and a checkpoint out."""

import contextlib
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxlathe.checkpoints import sentence_models
from fxlathe.checkpoints.hf_folder import dense_config, safetensors_of, weights_in
from fxlathe.checkpoints.hugging_face import is_one, one_line_errors
from fxlathe.checkpoints.manifest import TENSORS
from fxlathe.checkpoints.opening import load_checked, load_model, load_tokenizer, locate
from fxlathe.checkpoints.skeleton import import_transformers
from fxlathe.checkpoints.tokenizers import PROCESSOR_FILES, TOKENIZER_SIGNS, has_tokenizer
from fxlathe.checkpoints.writing import check_replaceable, write_checkpoint
from fxlathe.compression.compress import checked_options
from fxlathe.compression.language_models import context_of, is_causal
from fxlathe.compression.modules import bits_per_weight, packed_weights
from fxlathe.compression.packed import PackedWeight
from fxlathe.compression.text import read_calibration
from fxlathe.formats.linear import packed_embedding
from fxlathe.formats.table import INTEGER_FORMATS

_MODEL_FILES = ("*config*.json", "modules.json", "model*.safetensors*", "*/model.safetensors")
_CHUNK_WEIGHTS = 1 << 20


def compress_to_folder(
    model: str,
    output: str,
    options: dict[str, Any],
    calibration: list[str] | None,
    compress: Callable[..., object],
) -> dict[str, Any]:
    """Writes the checkpoint and returns its figures. `calibration` is None for the default.

    `compress` is `fxlathe.compress`, which generates text, and so lies above this folder.
    """
    folder = Path(output)
    check_replaceable(folder)
    path = _local_folder(model)
    config = dense_config(path)
    if (weights := safetensors_of(path, config)) and weights.exists():
        weights_in(path, config)  # Names a damaged or quantised file, and early.
    if calibration is None:
        calibration = _default_calibration(config, options)
    if not checked_options(options, calibrated=bool(calibration)).compresses:
        raise ValueError("these options compress nothing. Give --weights a format, such as int8.")
    # transformers leaves the weights mapped from their files, so the system can drop their pages.
    written = _load(model, path)
    dense = {name: parameter.detach() for name, parameter in written.named_parameters()}
    compress(written, _batches(written, path, calibration), **options)
    layers = [
        _layer_figures(name, dense.pop(name).reshape(packed.shape), packed)
        for name, packed in packed_weights(written).items()
        if name in dense
    ]
    write_checkpoint(written, folder, origin=path)
    size = (folder / TENSORS).stat().st_size
    bits = bits_per_weight(written)
    return {"folder": output, "bytes": size, "bits_per_weight": bits, "layers": layers}


def _local_folder(source: str) -> Path:
    """The folder itself, or the hub's files in the local cache."""
    if (path := Path(locate(source))).is_dir():
        return path
    from huggingface_hub import snapshot_download

    with one_line_errors(f"cannot load the model {source!r}"):
        patterns = [*_MODEL_FILES, *TOKENIZER_SIGNS, *PROCESSOR_FILES]
        path = Path(snapshot_download(source, allow_patterns=patterns))
    if has_tokenizer(path):
        with contextlib.suppress(OSError):  # Saving says why there is none.
            load_tokenizer(source)  # It fetches whichever other files it has.
    return path


def _default_calibration(config: dict[str, Any], options: dict[str, Any]) -> list[str]:
    causal = any(map(_continues_text, map(str, config.get("architectures") or ())))
    if causal and (options["bits"] or options["weights"] in INTEGER_FORMATS):
        print("calibrating on the model's own text (--calibration none skips it)", file=sys.stderr)
        return ["self"]
    if options["bits"]:
        raise ValueError("--bits measures each layer, so it needs --calibration FILE.")
    return []


def _continues_text(architecture: str) -> bool:
    """The name alone would include XLNet, which predicts masked words."""
    if not architecture.endswith(("ForCausalLM", "LMHeadModel")):
        return False
    model_class = getattr(import_transformers(), architecture, None)
    return model_class is None or is_causal(model_class)


def _load(source: str, path: Path) -> Any:
    if not (path / "modules.json").exists():
        return load_model(source, "auto")
    library = sentence_models.import_library()
    with one_line_errors(f"cannot load the model {source!r}"):
        model = library.SentenceTransformer(locate(source), device="cpu").eval()
    # The library does not say which tensors were missing or left over.
    inner: Any = getattr(model[0], "auto_model", None)
    if is_one(inner):
        load_checked(type(inner), locate(source), inner.config, "auto")
    return model


def _batches(model: Any, path: Path, calibration: list[str]) -> list[Any] | None:
    texts = any(name != "self" for name in calibration)
    batches = read_calibration(calibration, load_tokenizer(str(path)) if texts else None)
    if batches is None or not texts:
        return batches
    sentences = sentence_models.is_one(model)
    length = (model.max_seq_length if sentences else context_of(model)) or sys.maxsize

    def shaped(ids: Tensor) -> Any:
        if sentences:
            return ({"input_ids": ids, "attention_mask": torch.ones_like(ids)},)
        return (
            {"input_ids": ids, "decoder_input_ids": ids} if model.config.is_encoder_decoder else ids
        )

    pieces = (
        b.split(min(length, b.shape[1]), 1) if isinstance(b, Tensor) else [b] for b in batches
    )
    return [shaped(p) if isinstance(p, Tensor) else p for split in pieces for p in split]


def _layer_figures(name: str, dense: Tensor, packed: PackedWeight) -> dict[str, Any]:
    layout, changed, total = packed.layout, 0.0, 0.0
    matrices = (dense.mT if packed.transposed else dense).reshape(-1, layout.rows, layout.cols)
    for matrix, data in zip(matrices, packed.data.view(-1, layout.nbytes), strict=True):
        for ids in torch.arange(layout.rows).split(max(_CHUNK_WEIGHTS // layout.cols, 1)):
            rows = matrix[ids].float()
            change = packed_embedding(ids, data, str(layout), torch.float32).sub_(rows)
            changed += change.norm().item() ** 2
            total += rows.norm().item() ** 2
    return {
        "name": name,
        "format": layout.format,
        "shape": list(packed.shape),
        "bytes": packed.data.numel(),
        "bits": layout.bits_per_weight,
        "error": math.sqrt(changed / total) if total else 0.0,
    }
