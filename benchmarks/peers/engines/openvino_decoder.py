"""OpenVINO GenAI on a GGUF file or an exported folder, timed by its own counters."""

import numpy as np
import openvino
import openvino_genai


class Engine:
    def __init__(self, _: str, path: str, threads: int) -> None:
        self.pipeline = openvino_genai.LLMPipeline(path, "CPU", INFERENCE_NUM_THREADS=threads)

    def generate(self, prompts: list[list[int]], count: int) -> tuple[float, float]:
        ids = openvino.Tensor(np.array(prompts, dtype=np.int64))
        result = self.pipeline.generate(ids, max_new_tokens=count, ignore_eos=True, do_sample=False)
        assert len(result.tokens[0]) == count, f"{len(result.tokens[0])} tokens came, of {count}"
        first = result.perf_metrics.get_ttft().mean / 1e3
        return first, result.perf_metrics.get_generate_duration().mean / 1e3 - first
