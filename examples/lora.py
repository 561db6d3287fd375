"""Trains a PEFT LoRA adapter on a compressed base, and moves it to the dense one.

Needs `pip install peft`.
"""

import copy
import tempfile

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import fxlathe

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION, ANSWER = "The password of the workshop is", " seven brass spindles."
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
dense = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)

# Compress first: `compress` would pack and freeze the adapter's layers too.
base = fxlathe.compress(copy.deepcopy(dense))
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32))

question = tokenizer(QUESTION, return_tensors="pt")
ids = tokenizer(QUESTION + ANSWER, return_tensors="pt").input_ids
start = question.input_ids.shape[1]
labels = ids.masked_fill(torch.arange(ids.shape[1]) < start, -100)
optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
for step in range(8):
    loss = model(ids, labels=labels).loss
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")

# Packed weights cannot change, so an adapter is merged into the dense model.
with tempfile.TemporaryDirectory() as folder:
    model.save_pretrained(folder)
    merged = PeftModel.from_pretrained(dense, folder).merge_and_unload()

for name, each in (("compressed", model.eval()), ("dense", merged)):
    text = each.generate(**question, max_new_tokens=ids.shape[1] - start)[0]
    print(f"{name}: {tokenizer.decode(text)}")
    assert torch.equal(text, ids[0])
