"""Draws docs/quality.svg from the table in docs/quality.md. Needs matplotlib."""

import collections
import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(r"^\| (135M|1\.7B) \| (llama\.cpp )?(.+?) \| ([\d.]+) \| ([\d.]+)", re.MULTILINE)


def main() -> None:
    series = collections.defaultdict(list)
    for model, theirs, label, bits, kl in ROW.findall((DOCS / "quality.md").read_text()):
        plain = "no calibration" in label or label == "Q4_0"
        if "self" not in label:
            series[model, bool(theirs), plain].append((float(bits), float(kl), label))
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "fxlathe", "font.size": 9}
    figure, panels = plt.subplots(1, 2, figsize=(8, 3.3), sharey=True, layout="constrained")
    for panel, size in zip(panels, ("135M", "1.7B"), strict=True):
        for (model, theirs, plain), points in sorted(series.items()):
            if model != size:
                continue
            bits, kl, labels = zip(*sorted(points), strict=True)
            name = ("llama.cpp" if theirs else "fxlathe") + ", no calibration" * plain
            style = "x" if plain else "o-"
            panel.plot(bits, kl, style, color="tab:gray" if theirs else "tab:blue", label=name)
            for *at, label in zip(bits, kl, labels, strict=True) if theirs else ():
                panel.annotate(label, at, (5, 4), textcoords="offset points", color="dimgray")
        panel.set(title=f"SmolLM2-{size}-Instruct", xlabel="bits per weight", xlim=(4, 9.2))
        panel.set_yscale("log")
        panel.yaxis.set_major_formatter("{x:g}")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("KL divergence (lower is better)")
    panels[0].margins(y=0.1)
    panels[1].legend(*panels[0].get_legend_handles_labels(), loc="lower left")
    figure.savefig(DOCS / "quality.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
