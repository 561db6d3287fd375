"""llama.cpp's own `llama-speculative-simple`, timed by its own clock, once for each prompt.

It drafts with the code that `llama-server` uses. It loads and warms the model before it starts.
"""

import re
import subprocess
from typing import Any

from workers import installed

# The program refuses to run with no drafter, so this one looks for a match that cannot exist.
NO_DRAFTS = {"spec-type": "ngram-simple", "spec-ngram-simple-size-n": "1024"}
DEFAULTS = {"ctx-size": "1024", "flash-attn": "on", "fit": "off", "temp": "0", "top-k": "1"}


class Engine:
    def __init__(self, _: str, path: str, threads: int, **flags: str) -> None:
        program = installed("llama.cpp/bin/llama-speculative-simple", "llama.cpp")
        self.command = [program, "--model", path, "--threads", str(threads), "--no-escape"]
        for name, value in (DEFAULTS | ({} if "spec-type" in flags else NO_DRAFTS) | flags).items():
            self.command += [f"--{name}", value.replace("+", ",")]

    def answer(self, text: str, ids: list[int], count: int) -> dict[str, Any]:
        command = [*self.command, "--predict", str(count), "--prompt", text]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        rates = re.findall(r"(?:en|de)coded +(\d+) tokens in .* speed: +([\d.]+) t/s", done.stderr)
        if done.returncode or len(rates) != 2:
            raise RuntimeError(f"llama-speculative-simple failed:\n{done.stderr[-2000:]}")
        (read, _), (_, rate) = rates
        if int(read) != len(ids):
            raise ValueError(f"llama.cpp cut the prompt into {read} tokens, and we into {len(ids)}")
        return {"rate": float(rate), "text": done.stdout.replace(text, "", 1).strip()}
