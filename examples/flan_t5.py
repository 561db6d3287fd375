"""An encoder-decoder in int8. Its encoder runs once, and its decoder on a native plan."""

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

expected = tokenizer.decode(model.generate(**inputs, max_new_tokens=16), skip_special_tokens=True)
fxlathe.compress(model)
actual = tokenizer.decode(fxlathe.generate(model, inputs, 16), skip_special_tokens=True)
print(f"dense: {expected}\nint8:  {actual}")
assert actual == expected
