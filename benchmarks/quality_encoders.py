"""Quality beyond decoders: sentence embeddings, and speech recognition (needs espeak-ng).

python benchmarks/quality_encoders.py calibration.txt eval.txt
"""

import argparse
import copy
import subprocess
import tempfile
import wave
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers

import fxlathe
from fxlathe._cli.text import read_text
from fxlathe.compression.modules import bits_per_weight

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RECOGNISER = "openai/whisper-tiny"
SPOKEN = "The quick brown fox jumps over the lazy dog, and then it runs back into the forest."
SAMPLE_RATE = 16000


def sentence_batches(path: str, tokenizer: Any, count: int) -> list[Any]:
    found = [part.strip() for line in read_text(path).splitlines() for part in line.split(" . ")]
    found = [sentence for sentence in dict.fromkeys(found) if len(sentence.split()) >= 6]
    picked = sorted(found[:: max(len(found) // count, 1)][:count], key=len)
    options = {"padding": True, "truncation": True, "max_length": 128, "return_tensors": "pt"}
    return [tokenizer(picked[at : at + 16], **options) for at in range(0, len(picked), 16)]


@torch.no_grad()
def embed(model: Any, batches: list[Any]) -> torch.Tensor:
    sums = [(model(**b).last_hidden_state * b["attention_mask"][..., None]).sum(1) for b in batches]
    return F.normalize(torch.cat(sums))


def neighbours(vectors: torch.Tensor) -> torch.Tensor:
    return (vectors @ vectors.T).fill_diagonal_(-1).topk(10).indices


def embeddings(calibration_text: str, text: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDER)
    dense = transformers.AutoModel.from_pretrained(EMBEDDER).eval()
    batches = sentence_batches(text, tokenizer, 1000)
    calibration = sentence_batches(calibration_text, tokenizer, 512)
    expected = embed(dense, batches)
    for weights, given in (("int8", None), ("int4", None), ("int4", calibration)):
        model = fxlathe.compress(copy.deepcopy(dense), given, weights=weights)
        actual = embed(model, batches)
        kept = (neighbours(actual)[:, :, None] == neighbours(expected)[:, None]).any(-1)
        print(
            f"{weights}, {'calibrated' if given else 'not calibrated'}: "
            f"{bits_per_weight(model):.2f} bits, cosine {(actual * expected).sum(1).mean():.5f}, "
            f"{kept.float().mean():.1%} of the neighbours of {len(actual)} sentences kept"
        )
    print(fxlathe.compare(dense, model, batches[::16]))


def speak(text: str) -> torch.Tensor:
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "speech.wav")
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", path, text], check=True)
        with wave.open(path) as file:
            rate, frames = file.getframerate(), bytearray(file.readframes(file.getnframes()))
    samples = torch.frombuffer(frames, dtype=torch.int16) / 32768
    length = len(samples) * SAMPLE_RATE // rate
    return torch.fft.irfft(torch.fft.rfft(samples, norm="forward"), length, norm="forward")


def speech() -> None:
    processor = transformers.AutoProcessor.from_pretrained(RECOGNISER)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(RECOGNISER).eval()
    heard = processor(speak(SPOKEN).numpy(), sampling_rate=SAMPLE_RATE, return_tensors="pt")

    def transcript() -> str:
        ids = model.generate(heard.input_features, language="en", max_new_tokens=40)
        return processor.batch_decode(ids, skip_special_tokens=True)[0]

    expected = transcript()
    fxlathe.compress(model, weights="int8")
    actual = transcript()
    print(f"dense:{expected}\nint8: {actual}\n{'the same' if actual == expected else 'different'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration")
    parser.add_argument("text")
    arguments = parser.parse_args()
    embeddings(arguments.calibration, arguments.text)
    speech()


if __name__ == "__main__":
    main()
