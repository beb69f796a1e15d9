"""Compares two runs of `benchmarks.evening`: prints the figures as JSON, and draws both running totals.

usage: python -m benchmarks.evening_report ON.json OFF.json [--chart CHART.png] [--title TEXT]
The chart needs matplotlib.
"""

from __future__ import annotations

import argparse
import json
import statistics
from itertools import accumulate
from pathlib import Path
from typing import Any

Run = dict[str, Any]
PEER, OURS = "#9aa0a6", "#2e7d32"


def totals(run: Run) -> list[float]:
    """The seconds spent before the first picture, which are none, and after each."""
    return list(accumulate((picture["seconds"] for picture in run["pictures"]), initial=0))


def figures(on: Run, off: Run) -> dict[str, Any]:
    """Pictures count from 1. A loss is a share of the host's time for the same pictures, and None if there are none."""
    if not on["on"] or off["on"]:
        raise SystemExit("Give the run with the extension on first, and then the one with it off.")
    if [picture["job"] for picture in on["pictures"]] != [picture["job"] for picture in off["pictures"]]:
        raise SystemExit("The two runs made different pictures. Give both the same checkpoint, LoRAs and options.")
    ours, theirs = (dict(enumerate(run["pictures"], start=1)) for run in (on, off))
    behind = [round(spent - usual, 3) for spent, usual in zip(totals(on), totals(off), strict=True)]
    last_not_ahead = max(number for number, seconds in enumerate(behind) if seconds >= 0)
    during_builds = [number for number in ours if ours[number]["building"]]
    on_pytorch = [number for number in ours if all("runner: PyTorch" in part for part in ours[number]["ran"])]

    def loss(numbers: list[int]) -> float | None:
        spent, usual = (sum(run[number]["seconds"] for number in numbers) for run in (ours, theirs))
        return round(spent / usual - 1, 4) if numbers else None

    return {
        "seconds_on": round(totals(on)[-1], 1),
        "seconds_off": round(totals(off)[-1], 1),
        "ratio": round(totals(on)[-1] / totals(off)[-1], 3),
        "furthest_behind_seconds": max(behind),
        "ahead_for_good_from": last_not_ahead + 1 if last_not_ahead < len(ours) else None,
        "during_builds": during_builds,
        "loss_during_builds": loss(during_builds),
        # What one engine saves can hide what the build of the next one costs.
        "loss_during_builds_on_pytorch": loss([number for number in during_builds if number in on_pytorch]),
        "partly_on_pytorch": [number for number in ours if any("PyTorch" in part for part in ours[number]["ran"])],
        "failed_builds": [build["error"] for build in on["builds"] if build["state"] == "failed"],
        "worst_pixel_difference": round(max(_difference(ours[number], theirs[number]) for number in ours), 2),
    }


def _difference(one: dict[str, Any], other: dict[str, Any]) -> float:
    """The mean difference of two pictures' sampled pixels, from 0 to 255."""
    pairs = zip(bytes.fromhex(one["pixels"]), bytes.fromhex(other["pixels"]), strict=True)
    return statistics.fmean(abs(left - right) for left, right in pairs)


def draw(on: Run, off: Run, title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for run, name, colour in ((off, "The WebUI alone", PEER), (on, "With the extension, from an empty cache", OURS)):
        axes.plot(totals(run), color=colour, linewidth=2, label=f"{name}: {totals(run)[-1]:.0f} s")
    label = "An engine is being built"
    for number, picture in enumerate(on["pictures"], start=1):
        if picture["building"]:
            axes.axvspan(number - 1, number, color=OURS, alpha=0.1, linewidth=0, label=label)
            label = ""
    axes.set(title=title, xlabel="pictures made", ylabel="seconds in all", xlim=(0, len(on["pictures"])))
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False, loc="upper left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("on", type=Path)
    parser.add_argument("off", type=Path)
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--title", default="A first evening", help="name the model, the host and the card here")
    args = parser.parse_args()
    on, off = json.loads(args.on.read_bytes()), json.loads(args.off.read_bytes())
    print(json.dumps(figures(on, off)))
    if args.chart:
        draw(on, off, args.title, args.chart)


if __name__ == "__main__":
    main()
