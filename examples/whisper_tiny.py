"""Speech recognition in int8. The encoder and the decoder both run on native plans.

Needs the program espeak-ng, which speaks the input.
"""

import io
import subprocess
import wave

import numpy as np
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

import fxlathe

NAME = "openai/whisper-tiny"
SAMPLE_RATE = 16000


def speak(text):
    command = ["espeak-ng", "-v", "en-us", "-s", "150", "--stdout", text]
    with wave.open(io.BytesIO(subprocess.check_output(command))) as file:
        rate, frames = file.getframerate(), file.readframes(file.getnframes())
    spectrum = np.fft.rfft(np.frombuffer(frames, np.int16) / 32768, norm="forward")
    return np.fft.irfft(spectrum, len(frames) // 2 * SAMPLE_RATE // rate, norm="forward")


processor = AutoProcessor.from_pretrained(NAME)
model = AutoModelForSpeechSeq2Seq.from_pretrained(NAME)
sound = speak("What is the weather going to be like tomorrow?")
inputs = processor(sound, sampling_rate=SAMPLE_RATE, return_tensors="pt")
settings = {"language": "en", "max_new_tokens": 32}

expected = processor.decode(model.generate(**inputs, **settings)[0], skip_special_tokens=True)
fxlathe.compress(model)
actual = processor.decode(fxlathe.generate(model, inputs, **settings)[0], skip_special_tokens=True)
print(f"dense:{expected}\nint8: {actual}")
assert actual == expected
