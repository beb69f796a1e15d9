"""Draws the step times that `trt-ext bench --json` has saved.

usage: python -m benchmarks.chart CHART.png RESULT.json [RESULT.json ...]        (needs matplotlib)
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

_LABELS = {"eager": "PyTorch eager", "cuda-graph": "eager as a CUDA graph", "compile": "torch.compile"}
PEER, OURS = "#9aa0a6", "#2e7d32"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", type=Path)
    parser.add_argument("results", type=Path, nargs="+")
    args = parser.parse_args()
    figure = Figure(figsize=(5 * len(args.results), 2.4), layout="constrained")
    for axes, path in zip(figure.subplots(1, len(args.results), squeeze=False)[0], args.results, strict=True):
        result = json.loads(path.read_bytes())
        rows = sorted((row for row in result["rows"] if "step_ms" in row), key=lambda row: row["step_ms"])
        bars = axes.barh(
            [_LABELS.get(row["name"], f"engine, {row['name']}") for row in rows],
            [row["step_ms"] for row in rows],
            color=[PEER if row["name"] in _LABELS else OURS for row in rows],
        )
        axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.set(title=f"{result['family']} at {result['shape']}", xlabel=f"ms a step on {result['gpu']}", xmargin=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.chart, dpi=110)


if __name__ == "__main__":
    main()
