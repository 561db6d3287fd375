"""Checks small random models of many architectures, and writes the list in docs/models.md.

tests/support/zoo/architectures.py has a line for each model, and checks.py there says what must
hold. A model has one or two layers of width 64, with random weights, biases and norms, and a batch
of two, of which one is padded if they are text. An error is the norm of the difference from eager's
output, over that output's norm; weights this narrow say nothing of a real model's quality.

Results are kept in build/zoo.json, so a second run does only what is missing or has failed. Once
all pass, build/zoo.md has a row for each model: the weights that the backend packs, of all that an
eager call multiplies by; their share of the bytes, with that of `compress` in brackets where it
differs; and the loops that generate.

timm_vit needs timm, and a torchvision that was built for your torch, such as conda-forge's CPU
build of 0.28 beside torch 2.13. Without it the rest still runs, and the list stays as it is.
"""

import argparse
import itertools
import json
import os
import re
import sys
import tempfile
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support.zoo.architectures import OTHERS, ZOO  # noqa: E402
from support.zoo.checks import CHECKS  # noqa: E402

RESULTS, TABLE, PAGE = ROOT / "build/zoo.json", ROOT / "build/zoo.md", ROOT / "docs/models.md"
WELL_COVERED = 0.95
HEADINGS = ("Model", "What it has", "Linears", "Stacks", "FFNs", "Attentions", "Bytes")
HEADINGS += ("int8 error", "Generates")


def run(name, check):
    start = time.process_time()
    try:
        result = CHECKS[check](*ZOO[name].build())
    except ModuleNotFoundError as error:
        result = {"missing": error.name}
    except Exception as error:
        result = {"failure": f"{type(error).__name__}: {error}", "trace": traceback.format_exc()}
    return result | {"seconds": round(time.process_time() - start, 1)}


def passed(result):
    return result is not None and not result.keys() & {"failure", "missing"}


def some_of(done, total):
    return "-" if not total else str(done) if done == total else f"{done} of {total}"


def percent(share):
    return f"{share:.1%}".replace(".0%", "%")


def row(name, results):
    lowered, compressed = results["lowered"], results["compress"]
    shares = percent(lowered["share"])
    if compressed["share"] != lowered["share"]:
        shares += f" ({percent(compressed['share'])})"
    loops = ["stock"] * results["stock"].get("generates", 0) + [results["lean"].get("loop")]
    cells = [
        f"`{name}`",
        ZOO[name].trait,
        some_of(*lowered["linears"]),
        str(lowered["stacks"] or "-"),
        str(lowered["ffns"] or "-"),
        some_of(*lowered["attentions"]),
        shares,
        f"{max(results['int8']['error'], compressed['error']):.1%}",
        ", ".join(filter(None, loops)) or "-",
    ]
    return f"| {' | '.join(cells)} |"


def table(results):
    header = [f"| {' | '.join(HEADINGS)} |", "| --- " * len(HEADINGS) + "|"]
    return "\n".join([*header, *(row(name, results[name]) for name in ZOO)])


def summary(results):
    stock = [name for name in ZOO if ZOO[name].family != OTHERS]
    covered = [name for name in stock if results[name]["lowered"]["share"] >= WELL_COVERED]
    lines = [
        f"All {len(ZOO)} pass. Of the {len(stock)} from transformers, {len(covered)} have at least "
        f"{WELL_COVERED:.0%} of their linear weight bytes on fxlathe's kernels.",
        "",
    ]
    for family, names in itertools.groupby(ZOO, lambda name: ZOO[name].family):
        marked = (name + "†" * (results[name]["lean"].get("loop") == "plain") for name in names)
        lines.append(f"- **{family}:** {', '.join(marked)}")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(ZOO)}")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--again", action="store_true", help="also repeat what has passed")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in ZOO]:
        parser.error(f"the zoo has no {', '.join(unknown)}. --help lists its models.")

    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    RESULTS.parent.mkdir(exist_ok=True)
    failed = False
    for name, check in itertools.product(arguments.names or ZOO, arguments.checks):
        if arguments.again or not passed(results.get(name, {}).get(check)):
            result = results.setdefault(name, {})[check] = run(name, check)
            RESULTS.with_suffix(".new").write_text(json.dumps(results, indent=1))
            RESULTS.with_suffix(".new").replace(RESULTS)
            failed |= "failure" in result
            figures = {key: result[key] for key in result if key not in ("trace", "reasons")}
            print(f"{name:20} {check:9} {json.dumps(figures):.300}", flush=True)

    left = [n for n in ZOO if not all(passed(results.get(n, {}).get(each)) for each in CHECKS)]
    if left:
        print(f"{PAGE.name} stays as it is until these pass, see {RESULTS}: {', '.join(left)}")
    else:
        marked = re.compile(r"(?<=<!-- zoo -->\n).*(?=<!-- end -->)", re.DOTALL)
        PAGE.write_text(marked.sub(lambda _: summary(results) + "\n", PAGE.read_text()))
        TABLE.write_text(table(results) + "\n")
        print(f"All pass. The list is in {PAGE}, and the table in {TABLE}.")
    return failed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["FXLATHE_CACHE"]:
        sys.exit(main())
