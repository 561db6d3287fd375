"""Pictures and sounds, decoded and put through a model's processor."""

import contextlib
import importlib.util
import math
import sys
from typing import IO, Any

import numpy as np
import torch

from fxlathe.checkpoints.hugging_face import import_transformers, one_line_errors
from fxlathe.checkpoints.opening import locate

START_TOKENS = 8
"""More than any decoder puts before its text, such as a language and a task."""

Part = dict[str, Any]
"""Of a message, as a processor's chat template takes it."""


def require(library: str) -> None:
    if importlib.util.find_spec(library) is None:
        raise ImportError("this needs the media extra: pip install pillow av")


def as_seen(file: Any) -> Any:
    """An open picture, upright and in RGB, as a viewer shows it on a white page."""
    from PIL import Image, ImageOps

    picture = ImageOps.exif_transpose(file)
    if picture.mode.startswith("I"):  # Greys of 16 bits, which `convert` would clip.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    page = Image.new("RGBA", picture.size, "white")
    return Image.alpha_composite(page, picture.convert("RGBA")).convert("RGB")


def samples(file: IO[bytes], rate: int, format: str | None = None, most: float = math.inf) -> Any:
    """The first sound track of any file that FFmpeg reads, as one channel of float32 samples.

    It may last `most` seconds.
    """
    import av

    # Only into integers does FFmpeg mix channels without making them louder.
    mix, parts, seconds = av.AudioResampler("s16", "mono", rate), [], 0.0
    with av.open(file, "r", format) as container:
        for frame in container.decode(audio=0) if container.streams.audio else ():
            if (seconds := seconds + frame.samples / frame.sample_rate) > most:
                raise ValueError(f"it lasts over {most:g} s.")
            parts += mix.resample(frame)
    if not (parts := parts + mix.resample(None)):
        raise ValueError("it holds none.")
    return np.concatenate([part.to_ndarray()[0] for part in parts]).astype(np.float32) / 32768


def in_type_of(model: Any, inputs: Any) -> dict[str, Any]:
    return {
        name: x.to(model.dtype) if torch.is_tensor(x) and x.is_floating_point() else x
        for name, x in inputs.items()
    }


class Processor:
    """That of the model at `source`."""

    def __init__(self, source: str) -> None:
        transformers, place = import_transformers(), locate(source)
        with one_line_errors(f"cannot load a processor from {source!r}"):
            self._own = transformers.AutoProcessor.from_pretrained(place, trust_remote_code=False)
        self.eye = getattr(self._own, "image_processor", self._own)
        self.sees = isinstance(self.eye, transformers.ImageProcessingMixin)
        ear = getattr(self._own, "feature_extractor", self._own)
        self.rate: int = getattr(ear, "sampling_rate", 0)
        """Of the sounds that it takes, or 0."""
        self.window: int = getattr(ear, "n_samples", sys.maxsize)
        self.chat_template = getattr(self._own, "chat_template", None)

    def tokens_for(self, picture: Any) -> int:
        """At least so many, without the work of preparing it. Most processors can tell."""
        with contextlib.suppress(Exception):
            sizes = [(picture.height, picture.width)]
            return int(self._own._get_num_multimodal_tokens(sizes).num_image_tokens[0])
        return 0

    def is_long(self, part: Part) -> bool:
        """Whether it is a sound that the feature extractor, left to itself, would cut short."""
        return len(part.get("audio", ())) > self.window

    def templated(self, turns: list[dict[str, Any]], **options: Any) -> Any:
        """The model's inputs for a chat in which each content is a list of parts."""
        inputs = self._templated(turns, options)
        for long in [part for turn in turns for part in turn["content"] if self.is_long(part)]:
            short = long | {"audio": long["audio"][: self.window]}
            cut = [
                turn | {"content": [short if x is long else x for x in turn["content"]]}
                for turn in turns
            ]
            if torch.equal(self._templated(cut, options)["input_ids"], inputs["input_ids"]):
                raise ValueError(
                    f"this model hears only the first {self.window / self.rate:g} s of a sound. "
                    "Cut the file into parts, and give each by itself."
                )
        return inputs

    def _templated(self, turns: list[dict[str, Any]], options: dict[str, Any]) -> Any:
        with one_line_errors("the model's processor refuses this"):
            return self._own.apply_chat_template(
                turns,
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                **options,
            )

    def alone(self, part: Part, prompt: str | None) -> Any:
        """The model's inputs for one file, with no chat template."""
        given: dict[str, Any] = {} if prompt is None else {"text": prompt}
        if "image" in part:
            given["images"] = part["image"]
        else:
            given |= {"audio": part["audio"], "sampling_rate": self.rate}
        if self.is_long(part):
            given |= {"truncation": False, "padding": "longest", "return_attention_mask": True}
        with one_line_errors("the model's processor refuses this"):
            inputs = self._own(**given, return_tensors="pt")
        if "labels" in inputs:
            raise ValueError("this model takes no text with its files. Leave out the prompt.")
        return inputs
