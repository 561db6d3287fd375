"""A model that takes pictures, in int8 through `fxlathe.generate`, against eager `model.generate`.

First both answer questions about drawn pictures, and the script counts the answers that are the
same to the token. Then they take turns at one picture. The time to the first token starts at the
processor's output, and decode is the 64 tokens after it. Eager runs in float32 and in bfloat16.
"""

import argparse
import copy
import statistics
import time

import torch
from PIL import Image, ImageDraw, ImageFont
from timing import machine
from transformers import AutoModelForImageTextToText, AutoProcessor

import fxlathe

NEW_TOKENS = 64


def drawn():
    """Pictures, each with a question."""

    def picture(*strokes):
        page = Image.new("RGB", (512, 512), "white")
        for method, *arguments, keywords in strokes:
            getattr(ImageDraw.Draw(page), method)(*arguments, **keywords)
        return page

    def disc(x, y, radius, colour):
        return "circle", (x, y), radius, {"fill": colour}

    def text(words):
        style = {"fill": "black", "font": ImageFont.load_default(110), "anchor": "mm"}
        return "text", (256, 256), words, style

    square = "rectangle", (60, 180, 220, 340), {"fill": "blue"}
    triangle = "polygon", [(256, 80), (80, 420), (432, 420)], {"fill": "green"}
    return [
        (picture(square, disc(380, 260, 80, "orange")), "What color is the square?"),
        (picture(disc(256, 256, 150, "red")), "What color is the circle?"),
        (picture(triangle), "What shape is this?"),
        (picture(*(disc(x, 256, 55, "black") for x in (106, 256, 406))), "How many circles?"),
        (picture(text("LATHE")), "What word is written here?"),
        (picture(text("4096")), "What number is written here?"),
        (picture(text("7 + 5")), "What is written here?"),
        (picture(square), "Is there a circle in the picture?"),
    ]


class Clock:
    """A streamer. Its first entry is for the prompt."""

    def __init__(self):
        self.start, self.times = time.perf_counter(), []

    def put(self, _):
        self.times.append(time.perf_counter() - self.start)

    def end(self):
        pass


def spread(values, digits):
    middle, low, high = (f"{f(values):.{digits}f}" for f in (statistics.median, min, max))
    return f"{middle} ({low} to {high})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--edge", type=int, default=2048, help="of the timed picture: 17 tiles")
    parser.add_argument("--answers-edge", type=int, default=512, help="of the others; 0 skips them")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    processor = AutoProcessor.from_pretrained(arguments.model)
    dense = AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=torch.float32)
    half = AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=torch.bfloat16)
    small = fxlathe.compress(copy.deepcopy(dense))
    small.generation_config.speculate = False
    engines = {
        "fxlathe int8": lambda inputs, **settings: fxlathe.generate(small, inputs, **settings),
        "eager f32": lambda inputs, **settings: dense.generate(**inputs, **settings),
        "eager bf16": lambda inputs, **settings: half.generate(**inputs, **settings),
    }

    def inputs_for(picture, question, edge):
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
        text = processor.apply_chat_template([turn], add_generation_prompt=True)
        size = {"longest_edge": edge}
        return processor(text=text, images=[picture], size=size, return_tensors="pt")

    same = []
    for picture, question in drawn() if arguments.answers_edge else ():
        inputs = inputs_for(picture, question, arguments.answers_edge)
        ours, theirs = (
            engines[name](inputs, max_new_tokens=24)[0, inputs.input_ids.shape[1] :].tolist()
            for name in ("fxlathe int8", "eager f32")
        )
        same.append(ours == theirs)
        print(question, *processor.batch_decode([ours, theirs], skip_special_tokens=True), sep=" |")
    print(f"{sum(same)} of {len(same)} answers are the dense model's.")
    if not arguments.rounds:
        return

    inputs, samples = inputs_for(*drawn()[0], arguments.edge), {name: [] for name in engines}
    for run in engines.values():
        run(inputs_for(*drawn()[0], 512), max_new_tokens=2)
    engines["fxlathe int8"](inputs, max_new_tokens=2)  # Several tiles have a plan of their own.
    for _ in range(arguments.rounds):
        for name, run in engines.items():
            count, clock = NEW_TOKENS + 1, Clock()
            run(inputs, min_new_tokens=count, max_new_tokens=count, streamer=clock)
            _, first, *rest = clock.times
            samples[name].append((first, (rest[-1] - first) / len(rest) * 1e3))
    print(
        f"\n{machine()}. Tiles: {inputs.pixel_values.shape[1]}, tokens: {inputs.input_ids.numel()}"
    )
    print("\n| | First token, s | Speed-up | Decode, ms | Speed-up |\n" + "| --- " * 5 + "|")
    for name, rounds in samples.items():
        cells = []
        for times, ours in zip(
            zip(*rounds, strict=True), zip(*samples["fxlathe int8"], strict=True), strict=True
        ):
            cells += [
                spread(times, 2),
                spread([a / b for a, b in zip(times, ours, strict=True)], 1),
            ]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
