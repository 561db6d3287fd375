"""An encoder-decoder in int8, through transformers' own `generate`."""

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import fxlathe

NAME = "google/flan-t5-small"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSeq2SeqLM.from_pretrained(NAME)
prompts = [
    "Translate to German: The house is small.",
    "Is this review positive or negative? I loved every minute of it.",
]
inputs = tokenizer(prompts, padding=True, return_tensors="pt")


def answers():
    ids = model.generate(**inputs, max_new_tokens=16)
    return tokenizer.batch_decode(ids, skip_special_tokens=True)


expected = answers()
# To fuse its attention too, add `fxlathe.compile(model)`. `model.compile` would skip the encoder.
fxlathe.compress(model)
actual = answers()
print(f"dense: {expected}\nint8:  {actual}")
assert actual == expected
