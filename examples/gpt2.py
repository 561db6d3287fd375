"""GPT-2 in int8, with the lean decode loop."""

import copy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fxlathe

NAME = "openai-community/gpt2"
tokenizer = AutoTokenizer.from_pretrained(NAME)
dense = AutoModelForCausalLM.from_pretrained(NAME)

model = fxlathe.compress(copy.deepcopy(dense))
prompt = tokenizer("A lathe is a machine tool that", return_tensors="pt")
ids = fxlathe.generate(model, prompt, max_new_tokens=24)
print(tokenizer.decode(ids[0]))

# Two greedy texts part for good at the first near tie, so the dense model scores this one.
start = prompt.input_ids.shape[1]
with torch.no_grad():
    expected = dense(ids).logits[0, start - 1 : -1].log_softmax(-1)
chosen = expected.gather(1, ids[0, start:, None]).flatten()
shortfall = (expected.amax(1) - chosen).max()
print(f"no token is more than {shortfall:.2f} nats behind the dense model's first choice")
assert shortfall < 0.5
