"""`fxlathe.stream` on real text, with its default drafts, with none, or with a draft model."""

import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fxlathe
from engines.pytorch import prepare


class Engine:
    def __init__(
        self,
        name: str,
        source: str,
        threads: int,
        speculate: str = "on",
        draft: str = "",
        tokenizer: str = "",
    ) -> None:
        self.model = prepare(name, source, threads, AutoModelForCausalLM)
        self.settings = {"do_sample": False, "speculate": {"on": True, "off": False}[speculate]}
        if tokenizer:  # As `stream_text` and the command pass it.
            self.settings["tokenizer"] = AutoTokenizer.from_pretrained(tokenizer)
        if draft:
            self.settings["assistant_model"] = prepare(name, draft, threads, AutoModelForCausalLM)

    def answer(self, _: str, ids: list[int], count: int) -> dict[str, Any]:
        prompt = torch.tensor([ids])
        mask = torch.ones_like(prompt)  # A chat's end of turn may also be the pad token.
        steps = fxlathe.stream(self.model, prompt, count, attention_mask=mask, **self.settings)
        tokens, times = zip(*[(token, time.perf_counter()) for token in steps], strict=True)
        if len(tokens) < 2:
            raise ValueError("the answer ended at its first token, so it has no rate")
        rate = (len(times) - 1) / (times[-1] - times[0])
        return {"rate": rate, "ids": [int(token) for token in tokens]}
