"""Show what the backend does with each layer of a model, and why.

The model runs once, on a made-up input. A compressed checkpoint is shown as it is.
"""

import argparse
import json
import sys
from typing import Any

from fxlathe._cli.arguments import add_model, add_options, options_from, positive_int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_options(parser, weights="int8")
    parser.add_argument(
        "--tokens", type=positive_int, default=16, help="the input's length (default: 16)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--html", metavar="FILE", help="also write a page that draws one block")


def run(arguments: argparse.Namespace) -> None:
    if arguments.html is not None and not arguments.html.lower().endswith(".html"):
        raise ValueError(f"--html takes a name that ends in .html, not {arguments.html!r}.")
    options = options_from(arguments)

    from fxlathe._explain import explain
    from fxlathe.checkpoints.opening import load_model
    from fxlathe.compression.modules import packed_weights

    model = load_model(arguments.model)
    if arguments.weights is None and packed_weights(model):
        options["weights"] = None
    print(f"Tracing {type(model).__name__}", file=sys.stderr)
    report = explain(model, options=options, **_example_inputs(model, arguments.tokens))
    print(json.dumps(report.to_dict(), indent=2) if arguments.json else report)
    if arguments.html is not None:
        report.save(arguments.html)
        print(f"Wrote {arguments.html}", file=sys.stderr)


def _example_inputs(model: Any, tokens: int) -> dict[str, Any]:
    import inspect

    import torch

    from fxlathe.compression.language_models import context_of

    config, main = model.config, model.main_input_name
    accepted = inspect.signature(model.forward).parameters
    if (longest := context_of(model)) and tokens > longest:
        raise ValueError(f"--tokens is {tokens}, and this model takes at most {longest}.")
    ids = torch.ones(1, tokens, dtype=torch.long)
    inputs: dict[str, Any] = {}
    if main == "input_ids":
        inputs[main] = ids
    elif main == "input_values":
        inputs[main] = torch.zeros(1, 16000)
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        inputs[main] = torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions)
    elif main != "pixel_values":
        raise ValueError(
            f"cannot make up this model's input, {main}. In Python, give one to fxlathe.explain."
        )
    # Models of both text and images, such as CLIP, need the two together.
    if main == "pixel_values" or (hasattr(model, "vision_model") and hasattr(model, "text_model")):
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        inputs["pixel_values"] = torch.zeros(1, getattr(vision, "num_channels", 3), *sides)
    if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = ids
    return inputs
