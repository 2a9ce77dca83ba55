"""Draws memory against loss from sft.py's results, each method at its best rate.

python benchmarks/sft_chart.py results.jsonl docs/memory.svg
"""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

LABELS = {
    "adamw": "AdamW",
    "lora": "LoRA",
    "slim": "Slim",
    "slim-int8": "Slim, int8 weights",
}


def main() -> None:
    results, out = sys.argv[1:]
    rows = [json.loads(line) for line in Path(results).read_text().splitlines()]
    figure = Figure(figsize=(6, 2.6), layout="constrained")
    axes = figure.subplots()
    for method, label in LABELS.items():
        own = (row for row in rows if row["method"] == method)
        best = min(own, key=lambda row: row["validation_loss"])
        point = best["peak_bytes"] / 1e9, best["validation_loss"]
        is_ours, is_leftmost = method.startswith("slim"), method == "slim-int8"
        axes.scatter(*point, s=50, color="tab:blue" if is_ours else "dimgray")
        axes.annotate(
            label,
            point,
            xytext=(-7 if is_leftmost else 7, 0),
            textcoords="offset points",
            ha="right" if is_leftmost else "left",
            va="center",
        )
    axes.margins(0.25)
    axes.set(xlim=(0, None), xlabel="peak memory (GB)", ylabel="validation loss")
    axes.set_title("SmolLM2-135M after 10 steps of fine-tuning, on a CPU", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    main()
