"""Checks that `fxlathe.generate` gives `model.generate`'s answer or an error, for every class in
transformers that has `generate`, and writes the table of docs/models.md.

Results are kept as they come, so a second run does only what is missing or has failed.

Each model is its default config made small, in float32, with random weights, and with its buffers
and scaling factors moved off their defaults. Windows are 4 tokens, and a LongRoPE switch is at 12.
The prompts are a padded batch, texts of 1, 8 and 17 tokens, a picture and a sound, as far as
`model.generate` takes them. They are read in chunks, with one `KVCache`. fxlathe gets the model in
bf16, which holds its weights exactly, so that its linear layers count as they do in real use.

The sizes and inputs that suit each class are kept in tests/support/zoo/recipes.json. After a change
of transformers or of the sizes, `--search` finds them again.
"""

import argparse
import collections
import functools
import gc
import json
import multiprocessing
import os
import re
import resource
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import transformers

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support.zoo.generation import RECIPES, USUAL, compare, generating_classes, search  # noqa: E402

RESULTS, PAGE = ROOT / "build/generation.jsonl", ROOT / "docs/models.md"
CPU_SECONDS, SEARCH_SECONDS, IDLE_SECONDS = 180, 10, 900
ROUTES = {
    "plan": "The same answer, with every decode step on the plan",
    "plan, then plain": "The same answer, on the plan for some prompts or up to a length",
    "plain": "The same answer, in the plain loop",
    "refused": "An error that says to use `model.generate`",
    "not built": "Not compared: no small model and input were found that `model.generate` runs",
    "no tokens": "Not compared: `generate` is no loop over tokens, as in a forecast",
}


def check(weights, name):
    start = time.process_time()
    try:
        result = compare(name, weights)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        result = {"route": "failed", "reason": reason, "trace": traceback.format_exc()[-3000:]}
    return result | {"seconds": round(time.process_time() - start, 1)}


def each_apart(function, names, jobs, seconds):
    """Each in a process of its own, which gives its memory back. One that dies gives None."""

    def work(name, pipe):
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
        gc.disable()
        pipe.send(function(name))

    context, waiting, running = multiprocessing.get_context("fork"), list(names), {}
    while waiting or running:
        while waiting and len(running) < jobs:
            (reader, writer), name = context.Pipe(duplex=False), waiting.pop(0)
            running[reader] = name, context.Process(target=work, args=(name, writer))
            running[reader][1].start()
            writer.close()
        ready = wait(running, IDLE_SECONDS)
        for reader in ready or list(running):
            name, child = running.pop(reader)
            try:
                result = reader.recv() if ready else None
            except EOFError:
                result = None
            child.kill()
            child.join()
            yield name, result


def find_recipes(names, jobs):
    recipes = json.loads(RECIPES.read_text())
    found = each_apart(lambda x: search(getattr(transformers, x)), names, jobs, SEARCH_SECONDS)
    for name, recipe in found:
        recipes[name] = recipe or {"reason": "the search ran out of time"}
        print(f"{name:50} {recipes[name]}", flush=True)
    lines = (f'"{name}": {json.dumps(x)}' for name, x in sorted(recipes.items()) if x != USUAL)
    RECIPES.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def table(results):
    counts = collections.Counter(result["route"] for result in results)
    media = {
        medium: [result[medium] == "plan" for result in results if medium in result]
        for medium in ("picture", "sound")
    }
    given = " ".join(
        f"{len(each)} were given a {medium}, and {sum(each)} of them decoded from it on the plan."
        for medium, each in media.items()
    )
    calls = [(x["native_calls"], x["torch_ops"]) for x in results if x["route"] == "plan"]
    return "\n".join(
        [
            f"transformers {transformers.__version__} has {len(results)} such classes. None gives "
            f"another answer. In {calls.count((1, 0))}, a step is one native call and no torch op.",
            given,
            "",
            "| Outcome | Classes |",
            "| --- | --- |",
            *(f"| {meaning} | {counts[route]} |" for route, meaning in ROUTES.items()),
        ]
    )


def line(name, result):
    calls = (
        "{native_calls} native, {torch_ops} torch".format_map(result)
        if "torch_ops" in result
        else ""
    )
    media = [f"{medium}: {result[medium]}" for medium in ("picture", "sound") if medium in result]
    rest = ", ".join(filter(None, [calls, *media, " ".join(result["reason"].split())[:200]]))
    return f"{name:50} {result['route']:10} {rest}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="classes to repeat, such as LlamaForCausalLM")
    parser.add_argument("--again", nargs="+", choices=ROUTES, default=[], help="repeat these too")
    parser.add_argument("--jobs", type=int, default=1, help="how many classes to run at a time")
    parser.add_argument("--dense", action="store_true", help="leave the models uncompressed")
    parser.add_argument("--search", action="store_true", help="only find the recipes again")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    # Apart too, since each child would otherwise carry a thousand modules.
    names = arguments.names or next(each_apart(lambda _: generating_classes(), [""], 1, 600))[1]
    work = functools.partial(check, None if arguments.dense else "bf16")
    for name in ("LlamaForCausalLM", "BartForConditionalGeneration"):
        work(name)  # So that no child has to import what a trace needs.
    gc.freeze()
    if arguments.search:
        return find_recipes(names, arguments.jobs)

    RESULTS.parent.mkdir(exist_ok=True)
    lines = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    results, again = dict(map(json.loads, lines)), ("failed", *arguments.again)
    due = arguments.names or [x for x in names if x not in results or results[x]["route"] in again]
    for name, result in each_apart(work, due, arguments.jobs, CPU_SECONDS):
        results[name] = result or {"route": "failed", "reason": "it died or hung"}
        with RESULTS.open("a") as file:
            print(json.dumps([name, results[name]]), file=file)
        print(line(name, results[name]), flush=True)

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
