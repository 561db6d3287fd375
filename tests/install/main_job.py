"""The README's three lines, on an installed fxlathe that nothing has imported."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
inputs = tokenizer("The capital of Italy is Rome. The capital of France is", return_tensors="pt")
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
model.compile(backend="fxlathe", options={"weights": "int4"})
text = tokenizer.decode(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0])
print(text)

store = sys.modules["fxlathe.backends.store"]
assert store.__file__.startswith(sys.prefix), f"{store.__file__} is not the installed copy"
assert store.folded.values(model.parameters()), "no weight was packed"
assert "Paris" in text
