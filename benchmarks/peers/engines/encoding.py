"""What the encoders' engines share."""

import time
from typing import Any

import numpy as np


class Encoder:
    def inputs(self, lengths: list[int]) -> dict[str, Any]:
        """A batch of texts with these numbers of tokens, padded on the right."""
        mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
        ids = np.random.default_rng(0).integers(1000, 20000, mask.shape) * mask
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}

    def run(self, inputs: dict[str, Any]) -> None:
        raise NotImplementedError

    def encode(self, batches: list[list[int]]) -> list[float]:
        """The seconds that each batch takes."""
        seconds = []
        for inputs in [self.inputs(lengths) for lengths in batches]:
            start = time.perf_counter()
            self.run(inputs)
            seconds.append(time.perf_counter() - start)
        return seconds
