"""Whisper in CTranslate2's int8, through faster-whisper."""

import tempfile
from typing import Any

from ctranslate2.converters import TransformersConverter
from faster_whisper import WhisperModel

from engines.transcribing import Transcriber


class Engine(Transcriber):
    def __init__(self, name: str, source: str, threads: int) -> None:
        converter = TransformersConverter(source, copy_files=["tokenizer.json"])
        with tempfile.TemporaryDirectory() as scratch:
            folder = converter.convert(f"{scratch}/model", quantization="int8")
            self.model = WhisperModel(folder, "cpu", compute_type="int8", cpu_threads=threads)

    def text_of(self, sound: Any) -> str:
        greedy = {"beam_size": 1, "best_of": 1, "temperature": 0.0}
        segments, _ = self.model.transcribe(sound, "en", without_timestamps=True, **greedy)
        return "".join(segment.text for segment in segments)
