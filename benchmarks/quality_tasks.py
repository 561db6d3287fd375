"""Accuracy on two public labelled sets in NLTK's corpora, for `quality.py --tasks`.

TREC (Li and Roth, 2002) asks what kind of answer a question wants, and sentence polarity (Pang and
Lee, 2005) whether a review praises its film. A prompt is an instruction and a list of examples with
their right labels. Each but the first few is scored by which label the model finds likeliest there.
"""

import dataclasses
import random
from pathlib import Path
from typing import Any

import torch

SHOTS, SCORED_IN_A_PROMPT, REVIEWS = 6, 25, 300
ANSWERS = {
    "ABBR": "abbreviation",
    "DESC": "description",
    "ENTY": "thing",
    "HUM": "person",
    "LOC": "place",
    "NUM": "number",
}
Example = tuple[str, str]


@dataclasses.dataclass(frozen=True)
class Task:
    instruction: str
    form: str
    shots: list[Example]
    scored: list[Example]


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8", errors="replace").splitlines()


def _questions(path: Path) -> list[Example]:
    pairs = (line.split(" ", 1) for line in _lines(path))
    return [(text, ANSWERS[label.partition(":")[0]]) for label, text in pairs]


def read_tasks(corpora: Path) -> dict[str, Task]:
    one_of_each = {label: (text, label) for text, label in _questions(corpora / "qc/train.txt")}
    reviews = [
        (text.strip(), label)
        for label in ("positive", "negative")
        for text in _lines(corpora / f"sentence_polarity/rt-polarity.{label[:3]}")
    ]
    reviews = random.Random(0).sample(reviews, SHOTS + REVIEWS)
    return {
        "trec": Task(
            f"Each question asks for one of these: {', '.join(ANSWERS.values())}.",
            "\n\nQuestion: {}\nAsks for:",
            list(one_of_each.values()),
            _questions(corpora / "qc/test.txt"),
        ),
        "polarity": Task(
            "Each review of a film is positive or negative.",
            "\n\nReview: {}\nVerdict:",
            reviews[:SHOTS],
            reviews[SHOTS:],
        ),
    }


@torch.no_grad()
def accuracy(model: Any, tokenizer: Any, task: Task) -> float:
    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False).input_ids

    labels = sorted({label for _, label in task.scored})
    first_tokens, right = [encode(f" {label}")[0] for label in labels], 0
    if len(set(first_tokens)) < len(labels):
        raise ValueError(f"this tokenizer starts two of {labels} with the same token.")
    for start in range(0, len(task.scored), SCORED_IN_A_PROMPT):
        scored = task.scored[start : start + SCORED_IN_A_PROMPT]
        ids, ends = encode(task.instruction), []
        for text, label in (*task.shots, *scored):
            ids += encode(task.form.format(text))
            ends.append(len(ids) - 1)
            ids += encode(f" {label}")
        asked = torch.tensor(ends[len(task.shots) :])
        logits = model(torch.tensor([ids]), logits_to_keep=asked, use_cache=False).logits
        chosen = logits[0, :, first_tokens].argmax(-1).tolist()
        right += sum(labels[at] == label for at, (_, label) in zip(chosen, scored, strict=True))
    return right / len(task.scored)
