"""A text or image encoder inside PyTorch."""

from typing import Any

import torch
from transformers import AutoModel

from engines.encoding import Encoder
from engines.pytorch import prepare


class Engine(Encoder):
    def __init__(self, name: str, source: str, threads: int) -> None:
        self.model = prepare(name, source, threads, AutoModel)

    def inputs(self, lengths: list[int]) -> dict[str, Any]:
        if self.model.main_input_name != "pixel_values":
            return {name: torch.from_numpy(x) for name, x in super().inputs(lengths).items()}
        config = self.model.config
        shape = (len(lengths), config.num_channels, config.image_size, config.image_size)
        return {"pixel_values": torch.randn(shape, dtype=self.model.dtype)}

    def run(self, inputs: dict[str, Any]) -> None:
        self.model(**inputs)
