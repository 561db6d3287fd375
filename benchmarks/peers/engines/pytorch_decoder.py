"""`fxlathe.stream` for the engine "fxlathe", and stock `model.generate` for the others."""

import random
import time
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from engines.pytorch import prepare


class Clock:
    """A streamer, which `generate` gives the prompt and then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Engine:
    def __init__(self, name: str, source: str, threads: int, **settings: str) -> None:
        self.is_stock = name != "fxlathe"
        self.model = prepare(name, source, threads, AutoModelForCausalLM)
        self.model.generation_config.eos_token_id = None
        self.model.generation_config.speculate = False  # A random prompt makes a model loop.
        self.settings, self.cache, self.text = settings, None, []

    @torch.compiler.set_stance("force_eager")  # The same arithmetic, and no minutes of compiling.
    def save_logits(self, ids: list[int], path: str) -> None:
        np.save(path, self.model(torch.tensor([ids])).logits[0].float().numpy())

    def generate(self, prompts: list[list[int]], count: int, **more: Any) -> tuple[float, float]:
        ids, clock = torch.tensor(prompts), Clock()
        settings = {"max_new_tokens": count, "do_sample": False, **self.settings, **more}
        start = time.perf_counter()
        if self.is_stock:
            self.model.generate(
                ids, attention_mask=torch.ones_like(ids), streamer=clock, **settings
            )
            times = clock.times[1:]
        else:
            import fxlathe

            times = [time.perf_counter() for _ in fxlathe.stream(self.model, ids, **settings)]
        assert len(times) == count, f"{len(times)} tokens came, of {count}"
        return times[0] - start, times[-1] - times[0]

    def resume(self, held: int, prompt: list[int], count: int) -> tuple[float, float]:
        """As `generate`, after `held` positions that are not timed."""
        if self.cache is None:
            import fxlathe

            self.cache = fxlathe.KVCache()
        if len(self.text) < held:
            self.text += random.choices(range(100, 20000), k=held - len(self.text))
            self.generate([self.text], 1, cache=self.cache)
        self.text[held:] = prompt
        return self.generate([self.text], count, cache=self.cache)
