"""Peak memory and CPU time of `fxlathe compress`, on random Llamas that differ only in depth.

python benchmarks/calibration_memory.py --layers 2 20 --bits 4.7
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path


def build(folder: Path, layers: int, width: int) -> None:
    import torch
    import transformers

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": 8 * width}
    config = transformers.LlamaConfig(
        num_hidden_layers=layers, num_attention_heads=width // 64, tie_word_embeddings=True, **sizes
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 20])
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--bits", default="4.7")
    arguments = parser.parse_args()
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            # In a process of its own, since a child's peak starts from its parent's.
            dense, output = Path(folder, "dense").resolve(), Path(folder, "out")
            builder = multiprocessing.Process(target=build, args=(dense, layers, arguments.width))
            builder.start()
            builder.join()
            command = [sys.executable, "-m", "fxlathe", "compress", dense, "-o", output]
            quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
            child = os.posix_spawn(
                sys.executable, [*command, "--bits", arguments.bits], os.environ, file_actions=quiet
            )
            _, status, usage = os.wait4(child, 0)
            if status:
                sys.exit("fxlathe compress failed.")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        seconds = usage.ru_utime + usage.ru_stime
        print(
            f"{layers} layers: {peak / 1e6:.0f} MB at most, {seconds:.0f} CPU seconds", flush=True
        )


if __name__ == "__main__":
    main()
