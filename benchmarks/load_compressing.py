"""Time and peak memory of `from_pretrained` with `fxlathe.Config`, imports included."""

import argparse
import time

from timing import machine
from transformers import AutoModelForCausalLM

import fxlathe
from fxlathe.compression.modules import stored_size
from fxlathe.kernels.machine import peak_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--weights", default="int4")
    parser.add_argument("--dtype", default="auto")
    arguments, start = parser.parse_args(), time.process_time()
    config = fxlathe.Config(weights=arguments.weights)
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=arguments.dtype, quantization_config=config
    )
    used, packed = time.process_time() - start, stored_size(model)[0]
    print(f"{machine()}: {used:.0f} s of CPU")
    print(f"{packed / 1e6:,.0f} MB packed, and a peak of {peak_bytes() / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
