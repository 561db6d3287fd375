"""Whisper inside PyTorch."""

import functools
from typing import Any

from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

import fxlathe
from engines.pytorch import prepare
from engines.transcribing import RATE, Transcriber


class Engine(Transcriber):
    def __init__(self, name: str, source: str, threads: int) -> None:
        self.processor = AutoProcessor.from_pretrained(source)
        self.model = prepare(name, source, threads, AutoModelForSpeechSeq2Seq)
        ours = functools.partial(fxlathe.generate, self.model)
        self.generate = ours if name == "fxlathe" else lambda x, **y: self.model.generate(**x, **y)

    def text_of(self, sound: Any) -> str:
        inputs = self.processor(sound, sampling_rate=RATE, return_tensors="pt")
        ids = self.generate(inputs.to(self.model.dtype), language="en", max_new_tokens=224)
        return self.processor.decode(ids[0], skip_special_tokens=True)
