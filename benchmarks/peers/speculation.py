"""Decode with and without speculation, on the requests of prompts.py.

    python benchmarks/peers/speculation.py fxlathe:CHECKPOINT fxlathe:CHECKPOINT,speculate=off \\
        fxlathe:CHECKPOINT,draft=SMALL_CHECKPOINT llama.cpp:FILE.gguf \\
        llama.cpp:FILE.gguf,spec-type=ngram-simple,spec-ngram-simple-size-n=3 \\
        llama.cpp:FILE.gguf,spec-type=draft-simple,spec-draft-model=SMALL.gguf

fxlathe also takes tokenizer=FOLDER, which its drafts use.

Answers are greedy, and end at the end token. A rate leaves out the reading of the prompt, and
its range is over the prompts and rounds. Every fxlathe worker on one model has to give the same
tokens. llama.cpp has other weights and so other answers, which --show prints. Its settings are
the flags of `llama-speculative-simple`, with + for a comma, and with no spec-type it never drafts.
Its default n-gram of 12 drafts too seldom here: try size-n=3 with size-m=15, and 2 with 7.
"""

import argparse
import itertools
import sys
from collections import defaultdict
from typing import Any

import workers
from prompts import PROMPTS

MODULES = {"fxlathe": "fxlathe_speculator", "llama.cpp": "llama_cpp_speculator"}
WARMING = "Write this three times, then explain it: the spindle turns, and the chisel stays still."
WARMING_TOKENS = 96  # fxlathe measures what its steps cost in the first answer of a process.


def differences(team: list[workers.Worker], answers: dict[str, list[Any]]) -> list[str]:
    """The workers whose tokens are not those of the first with the same weights and kernels."""
    alike = defaultdict(list)
    for worker in team:
        if worker.engine == "fxlathe" and worker.label in answers:
            alike[worker.model, worker.isa].append(worker.label)
    return [
        f"{label} and {first} gave different tokens"
        for first, *others in alike.values()
        for label in others
        if [a["ids"] for a in answers[label]] != [a["ids"] for a in answers[first]]
    ]


def main() -> None:
    parser = workers.parser_for(__doc__, MODULES, list(PROMPTS))
    parser.add_argument("--tokens", type=int, default=128, help="the most in an answer")
    parser.add_argument("--tokenizer", help="by default that of the first fxlathe worker")
    parser.add_argument("--show", action="store_true", help="print each answer")
    parser.set_defaults(cases=list(PROMPTS), rounds=1)
    arguments = parser.parse_args()
    ours = [workers.Spec.of(spec).model for spec in arguments.specs if spec.startswith("fxlathe:")]
    if not (arguments.tokenizer or ours):
        parser.error("with no fxlathe worker, give a --tokenizer for the chat template")

    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer or ours[0])

    def ask(worker: workers.Worker, prompt: str, count: int) -> dict[str, Any]:
        turns = [{"role": "user", "content": prompt}]
        text = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        return worker.call("answer", text, tokenizer.encode(text, add_special_tokens=False), count)

    def warm(worker: workers.Worker, case: str) -> None:
        if worker.engine == "fxlathe" and case == next(filter(worker.takes, arguments.cases)):
            ask(worker, WARMING, WARMING_TOKENS)

    prompts = defaultdict(dict)

    def measure(worker: workers.Worker, case: str) -> dict[str, Any]:
        prompt = next(prompts[worker].setdefault(case, itertools.cycle(PROMPTS[case])))
        if worker.engine == "fxlathe":  # Brings back the weights that the system dropped.
            ask(worker, "Hello", 2)
        answer = ask(worker, prompt, arguments.tokens)
        if arguments.show:
            text = answer["text"] if "text" in answer else tokenizer.decode(answer["ids"])
            print(f"--- {worker.label}, {answer['rate']:.1f} tokens/s\n{text}", file=sys.stderr)
        return answer

    faults = []
    with workers.warmed(MODULES, arguments, warm) as team:
        for case in arguments.cases:
            turns = argparse.Namespace(cases=[case], rounds=arguments.rounds * len(PROMPTS[case]))
            for answers in workers.take_turns(team, turns, measure).values():
                rates = {label: [a["rate"] for a in each] for label, each in answers.items()}
                title = f"{case}, tokens/s"
                workers.print_table(title, rates, is_rate=True, leaders=arguments.leaders)
                faults += [f"{case}: {fault}" for fault in differences(team, answers)]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
