"""Each file's KL as a share of llama.cpp's with an importance matrix, as an SVG file, from benchmarks/calibration.py.

python benchmarks/plot.py docs/calibration.svg NAME=SCRATCH...

It needs matplotlib.
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

PEER = "llama-imatrix"
SERIES = {
    "same-text": ("quantkit --calibrate, same mix and text", "#b3cfea"),
    "auto": ("quantkit --calibrate auto, same mix", "#5590c4"),
    "size": ("quantkit --size, same bytes and text", "#14558f"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("models", nargs="+", metavar="NAME=SCRATCH")
    given = parser.parse_args()
    groups = {}
    for name, scratch in (each.split("=") for each in given.models):
        for result in (json.loads(file.read_text()) for file in sorted(Path(scratch).glob("*.json"), reverse=True)):
            groups.setdefault(f"{name}\n{result['mix']}", {})[result["tool"]] = result["kl"]

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "quantkit", "font.size": 9}
    figure, panels = plt.subplots(1, len(groups), figsize=(10, 3.2), squeeze=False, sharey=True, layout="constrained")
    bars = {}
    for panel, (title, kls) in zip(panels[0], groups.items(), strict=True):
        texts, tools = list(kls[PEER]), [tool for tool in SERIES if tool in kls]
        for number, tool in enumerate(tools):
            places = [index + 0.28 * (number - (len(tools) - 1) / 2) for index in range(len(texts))]
            bars[tool] = panel.bar(
                places, [kls[tool][text] / kls[PEER][text] for text in texts], 0.26, color=SERIES[tool][1]
            )
        peer_line = panel.axhline(1, color="#c2571a")
        panel.set(title=title, xticks=range(len(texts)), xticklabels=texts, xlim=(-0.5, len(texts) - 0.5))
    panels[0, 0].set_ylabel("KL, as a share of llama.cpp's")
    labels = ["llama.cpp with an importance matrix", *(SERIES[tool][0] for tool in bars)]
    figure.legend([peer_line, *bars.values()], labels, loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(given.out, metadata={"Date": None} if given.out.suffix == ".svg" else None)
