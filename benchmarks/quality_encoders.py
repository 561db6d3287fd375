"""Quality beyond decoders: sentence embeddings, and speech recognition (needs espeak-ng).

python benchmarks/quality_encoders.py calibration.txt eval.txt
"""

import argparse
import copy
import subprocess
import tempfile
import wave
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers

import fxlathe
from fxlathe.compression.modules import bits_per_weight
from fxlathe.compression.text import read_text

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RECOGNISER = "openai/whisper-tiny"
SPOKEN = (
    "The quick brown fox jumps over the lazy dog, and then it runs back into the forest.",
    "Please remember to close the window before you leave the house.",
    "The train to London leaves at seven in the morning.",
    "A small model can run on almost any computer.",
    "She bought three apples and a bottle of water.",
    "What is the weather going to be like tomorrow?",
)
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


@torch.no_grad()
def speech(calibration_text: str) -> None:
    processor = transformers.AutoProcessor.from_pretrained(RECOGNISER)
    dense = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(RECOGNISER).eval()
    processor.tokenizer.set_prefix_tokens(language="en", task="transcribe")

    def heard(texts: Iterable[str], noise: float = 0.0) -> torch.Tensor:
        sounds = [(s + noise * torch.randn_like(s)).numpy() for s in map(speak, texts)]
        return processor(sounds, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features

    def transcribe(model: Any, features: torch.Tensor) -> torch.Tensor:
        options = {"language": "en", "max_new_tokens": 40, "return_dict_in_generate": True}
        return model.generate(features, **options).sequences

    def predict(model: Any, features: torch.Tensor) -> torch.Tensor:
        return model(features, decoder_input_ids=expected[:, :-1]).logits.log_softmax(-1)

    def report(label: str, model: Any, features: torch.Tensor) -> None:
        scored = expected[:, :-1] != dense.config.eos_token_id
        scored[:, : len(processor.tokenizer.prefix_tokens) - 1] = False
        kl = (reference.exp() * (reference - predict(model, features))).sum(-1)[scored].mean()
        lines = []
        for right, near, chances in zip(
            expected, transcribe(model, features), reference, strict=True
        ):
            pairs = enumerate(zip(right, near, strict=False))
            if at := next((at for at, (a, b) in pairs if a != b), None):
                mine, other = chances[at - 1, [right[at], near[at]]].exp()
                texts = [processor.decode(ids, skip_special_tokens=True) for ids in (right, near)]
                lines.append(
                    f"  {texts[0]} ({mine:.1%} where they part)\n  {texts[1]} ({other:.1%})"
                )
        same = f"{len(SPOKEN) - len(lines)} of {len(SPOKEN)} transcripts are the dense model's"
        print(f"{label}: {bits_per_weight(model):.2f} bits, KL {kl:.5f}, {same}", *lines, sep="\n")

    words = [word for word in read_text(calibration_text).split() if word.isalpha()]
    passages = [" ".join(words[at : at + 50]) for at in range(0, len(words), len(words) // 4)][:4]
    calibration = [
        {"input_features": heard([text]), "decoder_input_ids": torch.tensor([ids])}
        for text, ids in zip(passages, processor.tokenizer(passages).input_ids, strict=True)
    ]
    torch.manual_seed(0)
    features = heard(SPOKEN)
    expected = transcribe(dense, features)
    reference = predict(dense, features)
    report("dense, with noise of one 16-bit step", dense, heard(SPOKEN, noise=1 / 32768))
    for label, given, overrides in (
        ("int8, position tables too", None, {"*.embed_positions.weight": "int8"}),
        ("int8", None, {}),
        ("int8, calibrated", calibration, {}),
    ):
        report(label, fxlathe.compress(copy.deepcopy(dense), given, overrides=overrides), features)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration")
    parser.add_argument("text")
    arguments = parser.parse_args()
    embeddings(arguments.calibration, arguments.text)
    speech(arguments.calibration)


if __name__ == "__main__":
    main()
