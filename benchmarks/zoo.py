"""Checks small random models of many architectures, and writes the table of docs/models.md.

Results are kept as they come, so a second run does only what is missing or has failed.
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

RESULTS, PAGE = ROOT / "build/zoo.json", ROOT / "docs/models.md"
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
    loops = ["stock"] * results["planned"].get("generates", 0) + [results["lean"].get("loop")]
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
    stock = [name for name in ZOO if ZOO[name].family != OTHERS]
    covered = [name for name in stock if results[name]["lowered"]["share"] >= WELL_COVERED]
    lines = [
        f"All {len(ZOO)} pass. Of the {len(stock)} from transformers, {len(covered)} have at least "
        f"{WELL_COVERED:.0%} of their linear weight bytes on fxlathe's kernels.",
        "",
        f"| {' | '.join(HEADINGS)} |",
        "| --- " * len(HEADINGS) + "|",
    ]
    for family, names in itertools.groupby(ZOO, lambda name: ZOO[name].family):
        lines.append(f"| **{family}** " + "| " * (len(HEADINGS) - 1) + "|")
        lines += [row(name, results[name]) for name in names]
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
        PAGE.write_text(marked.sub(lambda _: table(results) + "\n", PAGE.read_text()))
        print(f"All pass. The table is in {PAGE}.")
    return failed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["FXLATHE_CACHE"]:
        sys.exit(main())
