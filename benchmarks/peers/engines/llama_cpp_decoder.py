"""libllama, called as `llama-bench -fa 1` calls it: one `llama_decode` a step, and no sampler."""

import ctypes
import functools
import random
import sys
import time
from typing import Any

import llama_cpp as llama

BATCH_TOKENS = 2048
CONTEXT_UNIT = 256
LONG_CONTEXT = 8192


class Engine:
    def __init__(self, _: str, path: str, threads: int, kv: str = "f16", flash: str = "on") -> None:
        llama._logger.set_verbose(False)
        llama.llama_backend_init()
        print(llama.llama_print_system_info().decode(), file=sys.stderr)
        self.kv_type = getattr(llama, f"GGML_TYPE_{kv.upper()}")
        self.is_flash = {"on": True, "off": False}[flash]
        self.model = llama.llama_model_load_from_file(
            path.encode(), llama.llama_model_default_params()
        )
        if not self.model:
            raise ValueError(f"llama.cpp cannot load {path}")
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))
        self.threads = threads
        self.batch = llama.llama_batch_init(BATCH_TOKENS, 0, 1)
        self.context = functools.cache(self._new_context)

    def _new_context(self, sequences: int, length: int, is_unified: bool = False) -> Any:
        params = llama.llama_context_default_params()
        params.n_ctx, params.n_seq_max = sequences * length, sequences
        params.n_threads = params.n_threads_batch = self.threads
        params.flash_attn_type, params.kv_unified = int(self.is_flash), is_unified
        params.type_k = self.kv_type
        if self.is_flash:  # Nothing else reads quantized values.
            params.type_v = self.kv_type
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

    def _timed(
        self, context: Any, prompts: list[list[int]], held: int, count: int
    ) -> tuple[float, float]:
        length = held + len(prompts[0])
        start = time.perf_counter()
        self._step(context, prompts, held)
        first = time.perf_counter()
        for past in range(length, length + count - 1):
            self._step(context, [[random.randrange(self.vocabulary)] for _ in prompts], past)
        return first - start, time.perf_counter() - first

    def generate(self, prompts: list[list[int]], count: int) -> tuple[float, float]:
        length = -(-(len(prompts[0]) + count) // CONTEXT_UNIT) * CONTEXT_UNIT
        context = self.context(len(prompts), length)
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        return self._timed(context, prompts, 0, count)

    def resume(self, held: int, prompt: list[int], count: int) -> tuple[float, float]:
        """As `generate`, after `held` positions that are not timed."""
        context = self.context(1, LONG_CONTEXT)
        memory = llama.llama_get_memory(context)
        if llama.llama_memory_seq_pos_max(memory, 0) + 1 < held:
            _restore(context, self._repeated_state(held), 0)
        llama.llama_memory_seq_rm(memory, 0, held, -1)
        if (found := llama.llama_memory_seq_pos_max(memory, 0) + 1) != held:
            raise RuntimeError(f"the cache holds {found} positions, not {held}")
        return self._timed(context, [prompt], held, count)

    def _repeated_state(self, length: int) -> Any:
        """The keys and values of a short text, over and over: to read a long one takes minutes.

        Only a unified cache joins sequences. It has slower attention, so it is never timed.
        """
        context = self._new_context(2, LONG_CONTEXT // 2, is_unified=True)
        memory = llama.llama_get_memory(context)
        self._step(context, [random.sample(range(self.vocabulary), CONTEXT_UNIT)], 0)
        unit = _state(context)
        for start in range(CONTEXT_UNIT, length, CONTEXT_UNIT):
            _restore(context, unit, 1)
            llama.llama_memory_seq_add(memory, 1, -1, -1, start)
            llama.llama_memory_seq_cp(memory, 1, 0, -1, -1)
            llama.llama_memory_seq_rm(memory, 1, -1, -1)
        state = _state(context)
        llama.llama_free(context)
        return state


def _state(context: Any) -> Any:
    state = (ctypes.c_uint8 * llama.llama_state_seq_get_size(context, 0))()
    llama.llama_state_seq_get_data(context, state, len(state), 0)
    return state


def _restore(context: Any, state: Any, sequence: int) -> None:
    if not llama.llama_state_seq_set_data(context, state, len(state), sequence):
        raise RuntimeError("llama.cpp refused the saved keys and values")
