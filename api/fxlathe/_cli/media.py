"""The pictures and sounds of a command, read from their files and put through the processor."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fxlathe.checkpoints.hugging_face import one_line_errors
from fxlathe.compression.language_models import context_of
from fxlathe.generation import media
from fxlathe.generation.media import START_TOKENS, Processor, in_type_of

_NEW_TOKENS = 512


def read_picture(path: str) -> Any:
    media.require("PIL")
    from PIL import Image

    with one_line_errors(f"cannot read the picture {path}"), Image.open(path) as file:
        return media.as_seen(file)


def read_sound(path: str, rate: int) -> Any:
    media.require("av")
    with one_line_errors(f"cannot read the sound {path}"), Path(path).open("rb") as file:
        return media.samples(file, rate)


def default_new_tokens(model: Any) -> int:
    """An encoder-decoder may refuse to start on more than its decoder has positions for."""
    context = context_of(model) if model is not None and model.config.is_encoder_decoder else None
    return min(_NEW_TOKENS, context - START_TOKENS) if context else _NEW_TOKENS


def check_takes_text(model: Any, source: str) -> None:
    if (name := getattr(model, "main_input_name", "input_ids")) != "input_ids":
        raise ValueError(f"{source} takes {name}, not text. Give --image FILE or --audio FILE.")


class Media:
    """The files of `--image` and `--audio`, for the model at `source`."""

    def __init__(self, arguments: Namespace, source: str) -> None:
        pictures = list(map(read_picture, arguments.image))
        self._processor = processor = Processor(source)
        if pictures and not processor.sees:
            raise ValueError(f"{source} has no processor of pictures. Leave out --image.")
        if arguments.audio and not processor.rate:
            raise ValueError(f"{source} has no processor of sound. Leave out --audio.")
        sounds = [read_sound(path, processor.rate) for path in arguments.audio]
        self._parts = [{"type": "image", "image": each} for each in pictures]
        self._parts += [{"type": "audio", "audio": each} for each in sounds]
        self.chats = bool(processor.chat_template)

    def in_chat(self, messages: list[dict[str, str]]) -> Any:
        """The model's inputs, with all the files in the user's first turn."""
        return self._templated(messages, self._parts)

    def _templated(self, messages: list[dict[str, str]], parts: list[dict[str, Any]]) -> Any:
        turns: list[dict[str, Any]] = [
            {"role": each["role"], "content": [{"type": "text", "text": each["content"]}]}
            for each in messages
        ]
        next(turn for turn in turns if turn["role"] == "user")["content"][:0] = parts
        return self._processor.templated(turns)

    def batches(self, model: Any) -> Iterator[dict[str, Any]]:
        """To calibrate on: one for each picture, and for each window of a sound."""
        asked, processor = [{"role": "user", "content": "Describe this."}], self._processor
        if hasattr(processor.eye, "do_image_splitting"):
            processor.eye.do_image_splitting = False  # Gradients for all tiles would take many GB.
        for part in (piece for each in self._parts for piece in self._windows(each)):
            inputs = self._templated(asked, [part]) if self.chats else processor.alone(part, None)
            yield in_type_of(model, inputs)

    def _windows(self, part: dict[str, Any]) -> list[dict[str, Any]]:
        if not self._processor.is_long(part):
            return [part]
        sound, step = part["audio"], self._processor.window
        return [part | {"audio": sound[at : at + step]} for at in range(0, len(sound), step)]

    def one_by_one(self, prompt: str | None) -> Iterator[tuple[Any, dict[str, Any]]]:
        """For each file, the model's inputs with no chat template, and what `generate` needs."""
        for part in self._parts:
            # Timestamps tell the model where in a long sound to go on from.
            yield (
                self._processor.alone(part, prompt),
                {"return_timestamps": True} if self._processor.is_long(part) else {},
            )
