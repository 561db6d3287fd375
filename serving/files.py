"""The pictures and sounds in one request. They come in its body, and from nowhere else."""

import base64
import io
import re
from typing import Any

from PIL import Image, UnidentifiedImageError

from fxlathe.generation import media
from fxlathe.serving.errors import RefusalError
from fxlathe.serving.messages import Audio, AudioPart, ImagePart, ImageUrl

_MOST_FILES, _MOST_PIXELS, _MOST_SECONDS = 32, 1 << 26, 600
_LOW_DETAIL = 512, 512
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow hands some others to another program.
_DATA_URL = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)


class Files:
    def __init__(self, processor: media.Processor | str, context: int) -> None:
        """`processor` may be why there is none."""
        self._processor, self.count, self._pixels, self._seconds = processor, 0, 0, 0.0
        self._room = context

    def read(self, part: ImagePart | AudioPart, param: str) -> media.Part:
        processor, self.count = self._processor, self.count + 1
        if isinstance(processor, str):
            raise RefusalError(f"{param} is a picture or a sound, and {processor}.", param)
        if self.count > _MOST_FILES:
            raise RefusalError(f"a request takes at most {_MOST_FILES} files.", param)
        try:
            if isinstance(part, ImagePart) and processor.sees:
                return {"type": "image", "image": self._picture(part.image_url, processor)}
            if isinstance(part, AudioPart) and processor.rate:
                return {"type": "audio", "audio": self._sound(part.input_audio, processor.rate)}
        except UnidentifiedImageError:
            raise RefusalError(f"{param} is no PNG, JPEG, WebP or GIF file.", param) from None
        except Exception as error:  # Each decoder has errors of its own.
            raise RefusalError(f"cannot read {param}: {error}", param) from None
        raise RefusalError(f"{param} is of the type {part.type}, which this model lacks.", param)

    def _picture(self, given: ImageUrl, processor: media.Processor) -> Any:
        if not (start := _DATA_URL.match(given.url)):
            raise ValueError("the server fetches nothing. Send it as data:image/png;base64,...")
        data = io.BytesIO(base64.b64decode(given.url[start.end() :]))
        with Image.open(data, formats=_FORMATS) as file:
            self._pixels += file.width * file.height
            if self._pixels > _MOST_PIXELS:
                raise ValueError(f"the pictures have over {_MOST_PIXELS} pixels. Scale them down.")
            picture = media.as_seen(file)
        if given.detail == "low":
            picture.thumbnail(_LOW_DETAIL)
        self._room -= processor.tokens_for(picture)  # A tiny one may be scaled up to many tiles.
        if self._room < 0:
            raise ValueError("the pictures alone exceed the maximum context length. Send fewer.")
        return picture

    def _sound(self, given: Audio, rate: int) -> Any:
        # With its format named, it cannot pass for a playlist, whose files FFmpeg would open.
        data = io.BytesIO(base64.b64decode(given.data))
        sound = media.samples(data, rate, given.format, _MOST_SECONDS - self._seconds)
        self._seconds += len(sound) / rate
        return sound
