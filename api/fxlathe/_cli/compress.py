"""`fxlathe compress`: a Hugging Face model's files in, and a checkpoint out."""

import collections
import dataclasses
import json
import math
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxlathe._cli.arguments import calibration_from, device_from, options_from, rounds_anew
from fxlathe._cli.media import Media, check_takes_text
from fxlathe._cli.resuming import resume_key, workspace_beside
from fxlathe._cli.scoring import Scoring
from fxlathe._compress import compress_the_rest
from fxlathe.checkpoints import hub, sentence_models
from fxlathe.checkpoints.card import card_files
from fxlathe.checkpoints.opening import load_to_compress, locate, tokenizer_in
from fxlathe.checkpoints.writing import check_replaceable, write_checkpoint
from fxlathe.compression.compress import checked_options
from fxlathe.compression.language_models import context_of, is_causal
from fxlathe.compression.lazy import LazyWriteError, loaded, move_to, rows_of
from fxlathe.compression.modules import bits_per_weight, packed_weights, stored_size
from fxlathe.compression.packed import PackedWeight
from fxlathe.compression.text import CHUNK_TOKENS, read_calibration
from fxlathe.formats.linear import packed_embedding
from fxlathe.formats.table import INTEGER_FORMATS

_CHUNK_WEIGHTS = 1 << 20


def run(arguments: Namespace) -> None:
    try:
        _run(arguments, lazily=True)
    except LazyWriteError:
        print("this model changes its own weights, so it is loaded whole", file=sys.stderr)
        _run(arguments, lazily=False)


def _run(arguments: Namespace, *, lazily: bool) -> None:
    options, sources = options_from(arguments), calibration_from(arguments)
    if not checked_options(options, calibrated=True).compresses:
        raise ValueError("these options compress nothing. Give --weights a format, such as int8.")
    check_replaceable(folder := Path(arguments.output))
    device = device_from(arguments)
    model = load_to_compress(arguments.model, keep=not rounds_anew(arguments), lazily=lazily)
    origin, kept = locate(arguments.model), packed_weights(model).keys()
    if kept and (sources or arguments.text or arguments.image or arguments.audio):
        raise ValueError(
            f"the weights of {arguments.model} are kept, so there is nothing to calibrate or "
            "score. Give --weights or --bits to round them anew."
        )
    batches: list[Any] = []
    if arguments.image or arguments.audio:
        if sources == []:
            raise ValueError("--calibration none cannot go with --image or --audio.")
        batches += Media(arguments, str(origin)).batches(model)
        sources = sources or (
            ["self"] if is_causal(model) else []
        )  # A few questions are little text.
    elif sources is None and not kept:
        sources = _default_calibration(model, options)
    if sources:
        check_takes_text(model, arguments.model)
        batches += _batches(model, origin, sources)
    move_to(model, device)
    dense = {name: parameter.detach() for name, parameter in model.named_parameters()}
    scoring = None if kept else Scoring(model, origin, arguments)
    key = resume_key(model, origin, batches, options, device) if batches else None
    with workspace_beside(folder, key) as workspace:
        compress_the_rest(model, batches or None, options, workspace)
        layers = [
            _layer_figures(name, dense.pop(name).reshape(packed.shape), packed)
            for name, packed in packed_weights(model).items()
            if name in dense
        ]
        scored, bits = scoring.of(model) if scoring else None, bits_per_weight(model)
        library = "sentence-transformers" if sentence_models.is_one(model) else "transformers"
        facts = _facts(model, scored, bool(batches), bool(kept))
        card = card_files(origin, hub.repository_of(arguments.model), library, facts)
        manifest = write_checkpoint(model, folder, origin=origin, other_files=card)
    size = sum(manifest.files[name]["bytes"] for name in manifest.tensor_files)
    report = {"folder": arguments.output, "bytes": size, "bits_per_weight": bits, "layers": layers}
    report["divergence"] = scored and dataclasses.asdict(scored[0])
    if arguments.json:
        return print(json.dumps(report))
    width = max((len(layer["name"]) for layer in layers), default=5)
    if layers:
        print(f"{'layer':<{width}}  format  {'shape':>14}  {'MB':>8}   bits   error")
    for layer in layers:
        shape = "x".join(map(str, layer["shape"]))
        print(
            f"{layer['name']:<{width}}  {layer['format']:<6}  {shape:>14}  "
            f"{layer['bytes'] / 1e6:8.2f}  {layer['bits']:5.2f}  {layer['error']:6.2%}"
        )
    if scored:
        print(f"KL divergence {scored[0].kl:.3g} +- {scored[0].kl_error:.2g}, {scored[1]}")
    print(f"wrote {arguments.output}: {size / 1e6:,.1f} MB, {bits:.2f} bits per weight")


def _facts(model: Any, scored: Any, calibrated: bool, kept: bool) -> dict[str, str]:
    """For the model card."""
    distinct = {id(each.data): each.layout.format for each in packed_weights(model).values()}
    counts = collections.Counter(distinct.values()).most_common()
    facts = {
        "Size": f"{stored_size(model)[0] / 1e6:,.1f} MB",
        "Bits per weight": f"{bits_per_weight(model):.2f}",
        "Matrices": ", ".join(f"{count} in {format}" for format, count in counts),
        "Rounding": "the source's own" if kept else "calibrated" if calibrated else "with no data",
    }
    if scored:
        found, method = scored
        facts["KL divergence from the source"] = f"{found.kl:.3g} ± {found.kl_error:.2g}, {method}"
        facts["Same most likely token"] = f"{found.top1_agreement:.1%}"
    return facts


def _default_calibration(model: Any, options: dict[str, Any]) -> list[str]:
    # The name leaves out models that take pictures too, and `is_causal` leaves out XLNet.
    causal = type(model).__name__.endswith(("ForCausalLM", "LMHeadModel")) and is_causal(model)
    if causal and (options["bits"] or options["weights"] in INTEGER_FORMATS):
        print("calibrating on the model's own text (--calibration none skips it)", file=sys.stderr)
        return ["self"]
    if options["bits"]:
        raise ValueError(
            "--bits measures each layer, so it needs --calibration FILE, --image or --audio."
        )
    return []


def _batches(model: Any, origin: Path, sources: list[str]) -> Iterator[Any]:
    tokenizer = tokenizer_in(origin) if set(sources) - {"self"} else None
    sentences = sentence_models.is_one(model)
    length = (model.max_seq_length if sentences else context_of(model)) or CHUNK_TOKENS
    for batch in read_calibration(sources, tokenizer) or ():
        for ids in [batch] if isinstance(batch, str) else batch.split(min(length, CHUNK_TOKENS), 1):
            if isinstance(ids, str) or not (sentences or model.config.is_encoder_decoder):
                yield ids
            elif sentences:
                yield ({"input_ids": ids, "attention_mask": torch.ones_like(ids)},)
            else:
                yield {"input_ids": ids, "decoder_input_ids": ids}


def _layer_figures(name: str, dense: Tensor, packed: PackedWeight) -> dict[str, Any]:
    layout, changed, total = packed.layout, 0.0, 0.0
    matrices = (dense.mT if packed.transposed else dense).reshape(-1, layout.rows, layout.cols)
    buffers = map(loaded, packed.data.cpu().view(-1, layout.nbytes))
    for matrix, data in zip(matrices.cpu(), buffers, strict=True):
        start = 0
        for rows in map(Tensor.float, rows_of(matrix, _CHUNK_WEIGHTS)):
            ids = torch.arange(start, start := start + len(rows))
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
