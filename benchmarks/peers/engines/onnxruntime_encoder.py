"""A text encoder in ONNX Runtime, with its default optimisations."""

from typing import Any

import onnxruntime

from engines.encoding import Encoder


class Engine(Encoder):
    def __init__(self, _: str, path: str, threads: int) -> None:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(path, options)

    def run(self, inputs: dict[str, Any]) -> None:
        self.session.run(None, inputs)
