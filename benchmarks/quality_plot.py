"""Draws docs/quality.svg from the first table in docs/quality.md. Needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(r"^\| (llama\.cpp )?([^|]+) \| ([\d.]+) \| ([\d.]+) \|", re.MULTILINE)


def main() -> None:
    rows = ROW.findall((DOCS / "quality.md").read_text().split("\n## ")[1])
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "fxlathe", "font.size": 9}
    figure, panel = plt.subplots(figsize=(6.5, 3.6), layout="constrained")
    for name, prefix, color in (("fxlathe", "", "tab:blue"), ("llama.cpp", "llama.cpp ", "gray")):
        points = [(float(bits), float(kl), label) for by, label, bits, kl in rows if by == prefix]
        bits, kl, labels = zip(*sorted(points), strict=True)
        panel.plot(bits, kl, "o-", color=color, label=name)
        for *at, label in zip(bits, kl, labels, strict=True) if prefix else ():
            panel.annotate(label, at, (5, 4), textcoords="offset points", color="dimgray")
    panel.set(title="SmolLM2-1.7B-Instruct on WikiText", xlabel="bits per weight", xlim=(2, 9))
    panel.set(ylabel="KL divergence (lower is better)", yscale="log")
    panel.yaxis.set_major_formatter("{x:g}")
    panel.margins(y=0.1)
    panel.grid(alpha=0.3)
    panel.legend()
    figure.savefig(DOCS / "quality.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
