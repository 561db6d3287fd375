"""OpenVINO GenAI on a GGUF file or an exported folder, timed by its own counters."""

import functools

import numpy as np
import openvino
import openvino_genai


class Engine:
    def __init__(self, _: str, path: str, threads: int) -> None:
        self.path, self.settings = path, {"INFERENCE_NUM_THREADS": threads}

    @functools.cached_property
    def pipeline(self) -> openvino_genai.LLMPipeline:
        return openvino_genai.LLMPipeline(self.path, "CPU", **self.settings)

    @functools.cached_property
    def model(self) -> openvino.CompiledModel:
        """The pipeline gives no logits, so these come from the saved model that it would run."""
        return openvino.compile_model(f"{self.path}/openvino_model.xml", "CPU", self.settings)

    def save_logits(self, ids: list[int], path: str) -> None:
        inputs = {
            "input_ids": np.array([ids]),
            "attention_mask": np.ones((1, len(ids)), np.int64),
            "position_ids": np.arange(len(ids))[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        np.save(path, self.model.create_infer_request().infer(inputs)[0][0])

    def generate(self, prompts: list[list[int]], count: int) -> tuple[float, float]:
        ids = openvino.Tensor(np.array(prompts, dtype=np.int64))
        result = self.pipeline.generate(ids, max_new_tokens=count, ignore_eos=True, do_sample=False)
        assert len(result.tokens[0]) == count, f"{len(result.tokens[0])} tokens came, of {count}"
        first = result.perf_metrics.get_ttft().mean / 1e3
        return first, result.perf_metrics.get_generate_duration().mean / 1e3 - first
