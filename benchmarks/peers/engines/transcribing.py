"""What the engines for speech share: the same samples, and the same clock."""

import time
from typing import Any

from fxlathe._cli.media import read_sound

RATE, SECONDS = 16000, 30


class Transcriber:
    def transcribe(self, path: str, repeats: int) -> dict[str, Any]:
        sound, seconds = read_sound(path, RATE)[: SECONDS * RATE], []
        for _ in range(repeats):
            start = time.perf_counter()
            text = self.text_of(sound)
            seconds.append(time.perf_counter() - start)
        return {"text": text, "seconds": seconds, "duration": len(sound) / RATE}

    def text_of(self, sound: Any) -> str:
        raise NotImplementedError
