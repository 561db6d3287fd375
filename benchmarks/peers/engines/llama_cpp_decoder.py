"""libllama, called as `llama-bench -fa 1` calls it: one `llama_decode` a step, and no sampler."""

import functools
import random
import time
from typing import Any

import llama_cpp as llama

BATCH_TOKENS = 2048
CONTEXT_UNIT = 256


class Engine:
    def __init__(self, _: str, path: str, threads: int) -> None:
        llama._logger.set_verbose(False)
        llama.llama_backend_init()
        self.model = llama.llama_model_load_from_file(
            path.encode(), llama.llama_model_default_params()
        )
        if not self.model:
            raise ValueError(f"llama.cpp cannot load {path}")
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))
        self.threads = threads
        self.batch = llama.llama_batch_init(BATCH_TOKENS, 0, 1)
        self.context = functools.cache(self._new_context)

    def _new_context(self, sequences: int, length: int) -> Any:
        params = llama.llama_context_default_params()
        params.n_ctx, params.n_seq_max = sequences * length, sequences
        params.n_threads = params.n_threads_batch = self.threads
        params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
        return llama.llama_init_from_model(self.model, params)

    def _step(self, context: Any, rows: list[list[int]], past: int) -> None:
        batch, width = self.batch, len(rows[0])
        batch.n_tokens = len(rows) * width
        if batch.n_tokens > BATCH_TOKENS:
            raise ValueError(f"a step takes at most {BATCH_TOKENS} tokens")
        for at in range(batch.n_tokens):
            sequence, position = divmod(at, width)
            batch.token[at], batch.pos[at] = rows[sequence][position], past + position
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
            batch.logits[at] = position == width - 1
        if status := llama.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        llama.llama_synchronize(context)

    def generate(self, prompts: list[list[int]], count: int) -> tuple[float, float]:
        length = len(prompts[0])
        context = self.context(len(prompts), -(-(length + count) // CONTEXT_UNIT) * CONTEXT_UNIT)
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        start = time.perf_counter()
        self._step(context, prompts, 0)
        first = time.perf_counter()
        for past in range(length, length + count - 1):
            self._step(context, [[random.randrange(self.vocabulary)] for _ in prompts], past)
        return first - start, time.perf_counter() - first
