"""KL divergence of the timed engines from the dense model, by the protocol of `fxlathe eval`.

    python benchmarks/peers/divergence.py HUB_NAME eval.txt torchao:HUB_NAME openvino:FOLDER

OpenVINO takes a folder from openvino_export.py. For llama.cpp see ../llama_cpp_quality.sh.
"""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
import workers
from decoders import MODULES

from fxlathe.checkpoints.opening import load_model, load_tokenizer
from fxlathe.compression.divergence import divergence, predictions
from fxlathe.compression.text import read_chunks


def predicted(worker: workers.Worker, chunk: torch.Tensor) -> torch.Tensor:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "logits.npy")
        worker.call("save_logits", chunk.tolist(), str(path))
        return torch.from_numpy(np.load(path))[len(chunk) // 2 : -1].log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("dense")
    parser.add_argument("text")
    parser.add_argument("specs", nargs="+", metavar="ENGINE:MODEL")
    parser.add_argument("--chunks", type=int, default=4)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    chunks = read_chunks(arguments.text, load_tokenizer(arguments.dense), arguments.chunks)
    dense = load_model(arguments.dense)
    expected = [predictions(dense, chunk) for chunk in chunks]
    del dense
    for spec in arguments.specs:
        with contextlib.closing(workers.Worker(MODULES, spec, arguments.threads)) as worker:
            actual = (predicted(worker, chunk) for chunk in chunks)
            found = divergence(zip(chunks, expected, actual, strict=True))
        print(f"{worker.label}: KL {found.kl:.4f} ± {found.kl_error:.4f}", flush=True)


if __name__ == "__main__":
    main()
