"""Compiles an unmodified Hugging Face model to 4 bits, and streams its answer to a question."""

import argparse
import itertools
import statistics
import sys
import time

import torch
from huggingface_hub import get_hf_file_metadata, hf_hub_url
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import fxlathe


class TimedStreamer(TextStreamer):
    """Prints the answer as it comes, and notes when each token did."""

    def __init__(self, tokenizer):
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times = []

    def put(self, value):
        self.times.append(time.perf_counter())
        super().put(value)


def load(name, **options):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)
    return model, AutoTokenizer.from_pretrained(name, **options)


def load_cached_first(name):
    try:
        return load(name, local_files_only=True)
    except OSError:
        # Without a network this fails at once, where loading would try each file six times.
        get_hf_file_metadata(hf_hub_url(name, "config.json"))
        return load(name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", default="int4")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--max-new-tokens", type=int, default=96)
    arguments = parser.parse_args()

    try:
        model, tokenizer = load_cached_first(arguments.model)
    except Exception as error:  # Which ones depends on the hub's HTTP library.
        sys.exit(f"cannot load {arguments.model}: {error}")
    messages = [{"role": "user", "content": arguments.prompt}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )

    options = {"weights": arguments.weights}
    model.compile(backend="fxlathe", options=options)

    print("Compiling: torch traces the model for the prompt and for decoding.", file=sys.stderr)
    start = time.perf_counter()
    model.generate(**inputs, min_new_tokens=3, max_new_tokens=3, do_sample=False)
    compile_seconds = time.perf_counter() - start

    print(f"\n> {arguments.prompt}\n")
    streamer = TimedStreamer(tokenizer)
    length = {"min_new_tokens": 2, "max_new_tokens": max(arguments.max_new_tokens, 2)}
    model.generate(**inputs, **length, do_sample=False, streamer=streamer)

    # The first interval is the prompt's. Each later step reads every packed weight once.
    step = statistics.mean(
        after - before for before, after in itertools.pairwise(streamer.times[1:])
    )
    report = fxlathe.explain(model, inputs.input_ids[:, :1], options=options).to_dict()
    dense, packed = report["dense_bytes"], report["stored_bytes"]
    print(f"\ndecode           {1 / step:.1f} tokens/s, {packed / step / 1e9:.1f} GB/s")
    print(f"model size       {dense / 1e6:.0f} MB before, {packed / 1e6:.0f} MB after")
    print("                 (the option keeps the dense copy too; fxlathe.compress frees it)")
    print(f"instruction set  {report['instruction_set']}, {torch.get_num_threads()} threads")
    print(f"compile time     {compile_seconds:.0f} s")


if __name__ == "__main__":
    main()
