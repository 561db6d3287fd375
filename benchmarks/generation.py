"""Checks that `fxlathe.generate` gives `model.generate`'s answer or an error, for every class in
transformers that has `generate`, and writes the table of docs/models.md.

Results are kept as they come, so a second run does only what is missing or has failed.

Each model is its default config made small, in float32, with random weights, and with its buffers
and scaling factors moved off their defaults. Windows are 4 tokens, and a LongRoPE switch is at 12.
The prompts are a padded batch, texts of 1, 8 and 17 tokens, and a picture, as far as
`model.generate` takes them. They are read in chunks, with one `KVCache`.
"""

import argparse
import collections
import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import transformers

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support.zoo.generation import compare, generating_classes  # noqa: E402

RESULTS, PAGE = ROOT / "build/generation.jsonl", ROOT / "docs/models.md"
SECONDS = 600
ROUTES = {
    "plan": "The same answer, on the plan",
    "plan, then plain": "The same answer, on the plan up to a switch or a window",
    "plain": "The same answer, in the plain loop",
    "refused": "An error that says to use `model.generate`",
    "not built": "Not compared: no small model and input were found that `model.generate` runs",
}


def check(name, pipe):
    start = time.process_time()
    try:
        result = compare(name)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        result = {"route": "failed", "reason": reason, "trace": traceback.format_exc()[-3000:]}
    pipe.send(result | {"seconds": round(time.process_time() - start, 1)})


def run(name):
    """In a process of its own, which gives its memory back, and may crash."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=check, args=(name, writer))
    child.start()
    child.join(SECONDS)
    child.kill()
    return reader.recv() if reader.poll() else {"route": "failed", "reason": "it died or hung"}


def table(results):
    counts = collections.Counter(result["route"] for result in results)
    pictures = sum(result.get("picture", False) for result in results)
    return "\n".join(
        [
            f"transformers {transformers.__version__} has {len(results)} such classes. None gives "
            f"another answer. {pictures} were given a picture too.",
            "",
            "| Outcome | Classes |",
            "| --- | --- |",
            *(f"| {meaning} | {counts[route]} |" for route, meaning in ROUTES.items()),
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="classes to repeat, such as LlamaForCausalLM")
    parser.add_argument("--again", nargs="+", choices=ROUTES, default=[], help="repeat these too")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    compare("LlamaForCausalLM")  # So that no child has to import what a trace needs.

    RESULTS.parent.mkdir(exist_ok=True)
    lines = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    results, names = dict(map(json.loads, lines)), arguments.names or generating_classes()
    for name in names:
        route = results.get(name, {}).get("route", "failed")
        if arguments.names or route in ("failed", *arguments.again):
            result = results[name] = run(name)
            with RESULTS.open("a") as file:
                print(json.dumps([name, result]), file=file)
            print(f"{name:50} {result['route']:10} {result['reason']!r:.200}", flush=True)

    failed = [name for name in names if results[name]["route"] == "failed"]
    if failed:
        print(f"These fail, see {RESULTS}: {', '.join(failed)}")
    elif not arguments.names:
        text = table([results[name] for name in names]) + "\n"
        marked = re.compile(r"(?<=<!-- generation -->\n).*(?=<!-- /generation -->)", re.DOTALL)
        PAGE.write_text(marked.sub(lambda _: text, PAGE.read_text()))
        print(f"None fails. The table is in {PAGE}.")
    return bool(failed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["FXLATHE_CACHE"]:
        sys.exit(main())
