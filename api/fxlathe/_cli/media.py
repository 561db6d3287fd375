"""The pictures and sounds of a command, read from their files and put through the processor."""

import importlib.util
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fxlathe.checkpoints.hugging_face import import_transformers, one_line_errors
from fxlathe.checkpoints.opening import locate
from fxlathe.compression.language_models import context_of

_NEW_TOKENS = 512
_START_TOKENS = 8  # More than any decoder puts before its text, such as a language and a task.


def read_picture(path: str) -> Any:
    """Upright and in RGB, as a viewer shows it on a white page."""
    from PIL import Image, ImageOps

    with one_line_errors(f"cannot read the picture {path}"), Image.open(path) as file:
        picture = ImageOps.exif_transpose(file)
        if picture.mode.startswith("I"):  # Greys of 16 bits, which `convert` would clip.
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        page = Image.new("RGBA", picture.size, "white")
        return Image.alpha_composite(page, picture.convert("RGBA")).convert("RGB")


def read_sound(path: str, rate: int) -> Any:
    """The first sound track of any file that FFmpeg reads, as one channel of float32 samples."""
    import av

    with one_line_errors(f"cannot read the sound {path}"), Path(path).open("rb") as file:
        # Only into integers does FFmpeg mix channels without making them louder.
        mix, container = av.AudioResampler("s16", "mono", rate), av.open(file, "r")
        frames = container.decode(audio=0) if container.streams.audio else ()
        parts = [part for frame in frames for part in mix.resample(frame)] + mix.resample(None)
        if not parts:
            raise ValueError("it holds none.")
        return np.concatenate([part.to_ndarray()[0] for part in parts]).astype(np.float32) / 32768


def default_new_tokens(model: Any) -> int:
    """An encoder-decoder may refuse to start on more than its decoder has positions for."""
    context = context_of(model) if model is not None and model.config.is_encoder_decoder else None
    return min(_NEW_TOKENS, context - _START_TOKENS) if context else _NEW_TOKENS


def in_type_of(model: Any, inputs: Any) -> dict[str, Any]:
    return {
        name: x.to(model.dtype) if torch.is_tensor(x) and x.is_floating_point() else x
        for name, x in inputs.items()
    }


def check_takes_text(model: Any, source: str) -> None:
    if (name := getattr(model, "main_input_name", "input_ids")) != "input_ids":
        raise ValueError(f"{source} takes {name}, not text. Give --image FILE or --audio FILE.")


class Media:
    """The files of `--image` and `--audio`, for the model at `source`."""

    def __init__(self, arguments: Namespace, source: str) -> None:
        transformers = import_transformers()
        for library, files in (("PIL", arguments.image), ("av", arguments.audio)):
            if files and importlib.util.find_spec(library) is None:
                raise ImportError("this needs the media extra: pip install pillow av")
        pictures, place = list(map(read_picture, arguments.image)), locate(source)
        with one_line_errors(f"cannot load a processor from {source!r}"):
            processor = transformers.AutoProcessor.from_pretrained(place, trust_remote_code=False)
        self._eye = getattr(processor, "image_processor", processor)
        if pictures and not isinstance(self._eye, transformers.ImageProcessingMixin):
            raise ValueError(f"{source} has no processor of pictures. Leave out --image.")
        self.processor, self._ear = processor, getattr(processor, "feature_extractor", processor)
        if arguments.audio and not hasattr(self._ear, "sampling_rate"):
            raise ValueError(f"{source} has no processor of sound. Leave out --audio.")
        sounds = [read_sound(path, self._ear.sampling_rate) for path in arguments.audio]
        self._parts = [{"type": "image", "image": each} for each in pictures]
        self._parts += [{"type": "audio", "audio": each} for each in sounds]
        self.chats = bool(getattr(processor, "chat_template", None))

    def _is_long(self, part: dict[str, Any]) -> bool:
        """Whether it is a sound that the feature extractor, left to itself, would cut short."""
        return bool(len(part.get("audio", ())) > getattr(self._ear, "n_samples", np.inf))

    def in_chat(self, messages: list[dict[str, str]]) -> Any:
        """The model's inputs, with all the files in the user's first turn."""
        inputs = self._templated(messages, self._parts)
        for long in filter(self._is_long, self._parts):
            limit = self._ear.n_samples
            cut = [x | {"audio": x["audio"][:limit]} if x is long else x for x in self._parts]
            if torch.equal(self._templated(messages, cut)["input_ids"], inputs["input_ids"]):
                raise ValueError(
                    f"this model hears only the first {limit / self._ear.sampling_rate:g} s of a "
                    "sound. Cut the file into parts, and give each with --audio."
                )
        return inputs

    def _templated(self, messages: list[dict[str, str]], parts: list[dict[str, Any]]) -> Any:
        turns: list[dict[str, Any]] = [
            {"role": each["role"], "content": [{"type": "text", "text": each["content"]}]}
            for each in messages
        ]
        next(turn for turn in turns if turn["role"] == "user")["content"][:0] = parts
        with one_line_errors("the model's processor refuses this"):
            return self.processor.apply_chat_template(
                turns,
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )

    def batches(self, model: Any) -> Iterator[dict[str, Any]]:
        """To calibrate on: one for each picture, and for each window of a sound."""
        asked = [{"role": "user", "content": "Describe this."}]
        if hasattr(self._eye, "do_image_splitting"):  # Gradients for all tiles would take many GB.
            self._eye.do_image_splitting = False
        for part in (piece for each in self._parts for piece in self._windows(each)):
            inputs = self._templated(asked, [part]) if self.chats else self._alone(part, None)
            yield in_type_of(model, inputs)

    def _windows(self, part: dict[str, Any]) -> list[dict[str, Any]]:
        if not self._is_long(part):
            return [part]
        sound, step = part["audio"], self._ear.n_samples
        return [part | {"audio": sound[at : at + step]} for at in range(0, len(sound), step)]

    def one_by_one(self, prompt: str | None) -> Iterator[tuple[Any, dict[str, Any]]]:
        """For each file, the model's inputs with no chat template, and what `generate` needs."""
        for part in self._parts:
            # Timestamps tell the model where in a long sound to go on from.
            yield (
                self._alone(part, prompt),
                {"return_timestamps": True} if self._is_long(part) else {},
            )

    def _alone(self, part: dict[str, Any], prompt: str | None) -> Any:
        given: dict[str, Any] = {} if prompt is None else {"text": prompt}
        if "image" in part:
            given["images"] = part["image"]
        else:
            given |= {"audio": part["audio"], "sampling_rate": self._ear.sampling_rate}
        if self._is_long(part):
            given |= {"truncation": False, "padding": "longest", "return_attention_mask": True}
        with one_line_errors("the model's processor refuses this"):
            inputs = self.processor(**given, return_tensors="pt")
        if "labels" in inputs:
            raise ValueError("this model takes no text with its files. Leave out --prompt.")
        return inputs
