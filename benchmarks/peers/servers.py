"""`fxlathe serve` beside llama-server, under the public load generator GuideLLM.

    benchmarks/peers/setup.sh llama.cpp guidellm
    python benchmarks/peers/servers.py fxlathe:CHECKPOINT llama.cpp:FILE.gguf,fa=off

An option becomes a flag of its server. Each client sends its next chat as soon as the last is
answered, and all start at once. The texts are GuideLLM's made-up ones, the same for each server and
new in each round. Answers are greedy and ignore the end token, and no server drafts. The rate is
the tokens of all prompts and answers, over the time from the first request to the last token.
"""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from workers import Spec, installed, print_table

TITLES = ("Tokens/s", "First token at the 95th percentile, s", "Between tokens, median, ms")

GUIDELLM = {
    "GUIDELLM__MAX_WORKER_PROCESSES": "1",  # It shares the cores with the server.
    "GUIDELLM__MP_POLL_INTERVAL": "2",  # A poll that ends as the last answer comes in loses it.
    "GUIDELLM__LOGGING__CONSOLE_LOG_LEVEL": "WARNING",
}


@contextlib.contextmanager
def started(words: list[str]) -> Iterator[str]:
    """A server on a free port of the loopback address, and its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, address = f"http://127.0.0.1:{port}", ["--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen([*words, *address], stdout=log, stderr=log)
        try:
            while not _is_up(url):
                if server.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{words[0]} stopped:\n{log.read()[-2000:]}")
                time.sleep(0.5)
            yield url
        finally:
            server.kill()
            server.wait()


def _is_up(url: str) -> bool:
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False


def ours(model: str, *flags: str) -> list[str]:
    return [sys.executable, "-m", "fxlathe", "serve", model, "--name", "m", *flags]


def command(spec: Spec, arguments: argparse.Namespace) -> list[str]:
    if spec.engine == "fxlathe":
        flags = (f"--{name}={value}" for name, value in spec.options.items())
        return ours(spec.model, "--no-speculation", *flags)
    room = arguments.clients * (arguments.prompt + arguments.new + 128)
    flags = {"m": spec.model, "t": spec.threads or arguments.threads, "np": arguments.clients}
    flags |= {"c": room, "fa": "on", "a": "m", **spec.options}
    words = [word for name, value in flags.items() for word in (f"-{name}", value) if word != ""]
    return [
        str(installed("llama.cpp/bin/llama-server", "llama.cpp")),
        "--offline",
        *map(str, words),
    ]


def measure(url: str, arguments: argparse.Namespace, seed: int) -> tuple[float, float, float]:
    backend = {"kind": "openai_http", "target": url, "model": "m", "timeout": 3600}
    sizes = f"prompt_tokens={arguments.prompt},output_tokens={arguments.new}"
    with tempfile.TemporaryDirectory() as folder:
        flags = {
            "backend": json.dumps(backend | {"extras": {"body": {"temperature": 0}}}),
            "profile": f"kind=concurrent,streams={arguments.clients}",
            "constraint": f"kind=max_requests,count={arguments.requests}",
            "tokenizer": f"kind=hf_auto,model={arguments.tokenizer}",
            "data": f"kind=synthetic_text,{sizes}",
            "seed": f"kind=static,value={seed}",
            "output": f"kind=json,path={folder}/report.json",
        }
        words = [word for name, value in flags.items() for word in (f"--{name}", value)]
        subprocess.run(
            [installed("guidellm/bin/guidellm", "guidellm"), "run", "--disable-console", *words],
            env=os.environ | GUIDELLM,
            cwd=folder,
            check=True,
        )
        [report] = json.loads(Path(folder, "report.json").read_text())["benchmarks"]
    done = report["requests"]["successful"]
    if [each["output_tokens"] for each in done] != [arguments.new] * arguments.requests:
        sys.exit(f"Only {len(done)} requests succeeded, or some answers were short.")
    start, end = (
        f(x[f"request_{n}_time"] for x in done) for f, n in ((min, "start"), (max, "end"))
    )
    return (
        sum(each["total_tokens"] for each in done) / (end - start),
        np.percentile([each["time_to_first_token_ms"] for each in done], 95) / 1000,
        np.median([each["inter_token_latency_ms"] for each in done]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("specs", nargs="+", metavar="ENGINE:MODEL[,FLAG=VALUE...]")
    parser.add_argument("--tokenizer", help="(default: the first model)")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--requests", type=int, default=16, help="of all clients, in each round")
    parser.add_argument("--prompt", type=int, default=512, help="tokens in each request")
    parser.add_argument("--new", type=int, default=128, help="tokens in each answer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    specs = list(map(Spec.of, arguments.specs))
    arguments.tokenizer = arguments.tokenizer or specs[0].model
    os.environ["OMP_NUM_THREADS"] = str(arguments.threads)
    samples: dict[str, list[tuple[float, ...]]] = {spec.label: [] for spec in specs}
    for round_ in range(arguments.rounds):
        for spec in reversed(specs) if round_ % 2 else specs:
            with started(command(spec, arguments)) as url:
                samples[spec.label].append(measure(url, arguments, round_))
            print(spec.label, *(f"{x:.1f}" for x in samples[spec.label][-1]), file=sys.stderr)
    for at, title in enumerate(TITLES):
        rounds = {label: [each[at] for each in figures] for label, figures in samples.items()}
        print_table(title, rounds, is_rate=at == 0)


if __name__ == "__main__":
    main()
