"""`fxlathe explain`."""

import inspect
import json
import sys
from argparse import Namespace
from typing import Any

import torch

from fxlathe._cli.arguments import device_from, options_from
from fxlathe._explain import explain
from fxlathe.checkpoints.opening import load_model
from fxlathe.compression.language_models import context_of
from fxlathe.compression.modules import packed_weights
from fxlathe.kernels import gpu


def run(arguments: Namespace) -> None:
    if arguments.html is not None and not arguments.html.lower().endswith(".html"):
        raise ValueError(f"--html takes a name that ends in .html, not {arguments.html!r}.")
    options, device = options_from(arguments), device_from(arguments)
    gpu.move(model := load_model(arguments.model), device)
    if arguments.weights is None and packed_weights(model):
        options["weights"] = None
    print(f"Tracing {type(model).__name__}", file=sys.stderr)
    inputs = {name: x.to(device) for name, x in _example_inputs(model, arguments.tokens).items()}
    report = explain(model, options=options, **inputs)
    print(json.dumps(report.to_dict(), indent=2) if arguments.json else report)
    if arguments.html is not None:
        report.save(arguments.html)
        print(f"Wrote {arguments.html}", file=sys.stderr)


def _example_inputs(model: Any, tokens: int) -> dict[str, Any]:
    config, main = model.config, model.main_input_name
    accepted = inspect.signature(model.forward).parameters
    if (longest := context_of(model)) and tokens > longest:
        raise ValueError(f"--tokens is {tokens}, and this model takes at most {longest}.")
    ids, inputs = torch.ones(1, tokens, dtype=torch.long), {}
    if main == "input_ids":
        inputs[main] = ids
    elif main == "input_values":
        inputs[main] = torch.zeros(1, 16000)
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        inputs[main] = torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions)
    elif main != "pixel_values":
        raise ValueError(f"cannot make up the input {main}. Give fxlathe.explain one in Python.")
    # Models of both text and images, such as CLIP, need the two together.
    if main == "pixel_values" or (hasattr(model, "vision_model") and hasattr(model, "text_model")):
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        inputs["pixel_values"] = torch.zeros(1, getattr(vision, "num_channels", 3), *sides)
    if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = ids
    return inputs
