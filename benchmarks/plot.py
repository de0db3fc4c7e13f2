"""KL against bits per weight, as an SVG file, from the results of benchmarks/calibration.py.

python benchmarks/plot.py docs/calibration.svg NAME=SCRATCH...

It needs matplotlib.
"""

import argparse
import json
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt

COLOURS = {"quantkit": "#1f6fb2", "llama.cpp": "#c2571a"}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("models", nargs="+", metavar="NAME=SCRATCH")
    given = parser.parse_args()
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "quantkit", "font.size": 9}
    figure, panels = plt.subplots(
        1, len(given.models), figsize=(4.2 * len(given.models), 3.6), squeeze=False, layout="constrained"
    )
    for panel, (name, scratch) in zip(panels[0], (each.split("=") for each in given.models), strict=True):
        results = sorted(json.loads(Path(scratch, "results.json").read_text()), key=lambda row: row["bits"])
        for tool, colour in COLOURS.items():
            rows = [row for row in results if row["tool"] == tool]
            for text, style in zip(rows[0]["kl"], ("o-", "s--", "^:"), strict=False):
                points = [row["bits"] for row in rows], [row["kl"][text] for row in rows]
                panel.plot(*points, style, color=colour, markersize=4, linewidth=1.2, label=f"{tool}, {text}")
        panel.set(title=name, xlabel="bits per weight", ylabel="KL from bf16, nats", yscale="log")
        panel.set_xticks([row["bits"] for row in rows], [f"{row['bits']:.2f}\n{row['mix']}" for row in rows])
        panel.yaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 5)))
        panel.yaxis.set_major_formatter("{x:g}")
        panel.yaxis.set_minor_formatter(matplotlib.ticker.NullFormatter())
        panel.grid(alpha=0.25)
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(given.out, metadata={"Date": None} if given.out.suffix == ".svg" else None)
