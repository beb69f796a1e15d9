"""Pictures as users make them, in a running WebUI: LoRAs, prompts of changing length and a hires pass.

usage: python -m benchmarks.daily_job CHECKPOINT LORA [LORA ...] [--pictures 30] [--url URL]
Start the WebUI with --api, its fastest attention and an empty cache of engines. The pictures are made with no pause
for builds. Beforehand, the extension off, three of each length of prompt are made, each with a new prompt so that the
host has to encode it, and their median stands for all. Prints one line of JSON.
"""

from __future__ import annotations

import argparse
import json
import math
import random
import statistics
import time
from itertools import accumulate
from typing import Any

from .webui import ask, hires_job, job_for, runners

_CHUNK = 75
_WORDS = (20, 220)  # of one token each, so one to three chunks


def break_even(off: list[float], on: list[float]) -> int | None:
    """The picture from which on the extension has saved time in all; None if it has not by the last."""
    savings = list(accumulate(before - after for before, after in zip(off, on, strict=True)))
    behind = max((number for number, saved in enumerate(savings, start=1) if saved <= 0), default=0)
    return behind + 1 if behind < len(savings) else None


def make(url: str, jobs: list[dict[str, Any]], on: bool) -> dict[str, Any]:
    ask(f"{url}/sdapi/v1/options", {"trt_ext_enabled": on})
    seconds, ran = [], []
    for job in jobs:
        started = time.perf_counter()
        answer = ask(f"{url}/sdapi/v1/txt2img", job)
        seconds.append(round(time.perf_counter() - started, 3))
        ran.append(runners(answer))
    return {"seconds": seconds, "ran": ran}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("loras", nargs="+")
    parser.add_argument("--url", default="http://127.0.0.1:7860")
    for name, default in (("--width", 832), ("--height", 1216), ("--steps", 20), ("--pictures", 30)):
        parser.add_argument(name, type=int, default=default)
    args = parser.parse_args()
    if ask(f"{args.url}/tensorrt/v1/engines")["engines"]:
        raise SystemExit("The WebUI has engines already. Start it with TRT_EXT_CACHE naming an empty folder.")
    if missing := set(args.loras) - {lora["name"] for lora in ask(f"{args.url}/sdapi/v1/loras")}:
        raise SystemExit(f"The WebUI has no LoRA {min(missing)}. Give the file's name without its extension.")
    job = job_for(args.checkpoint, args.width, args.height, args.steps) | hires_job(1.5, args.steps)
    loras, lengths = "".join(f"<lora:{name}:0.6>" for name in args.loras), random.Random(0)
    words = [lengths.randint(*_WORDS) for _ in range(args.pictures)]
    jobs = [job | {"seed": seed, "prompt": "cat " * count + loras} for seed, count in enumerate(words)]
    chunks = [math.ceil(count / _CHUNK) for count in words]
    usual = {}
    for count in set(chunks):
        examples = [job | {"prompt": "dog " * (count * _CHUNK - less) + loras} for less in (5, 6, 7)]
        usual[count] = statistics.median(make(args.url, examples, False)["seconds"])
    off, on = [usual[count] for count in chunks], make(args.url, jobs, True)
    case = {name: value for name, value in vars(args).items() if name != "url"}
    print(json.dumps({**case, "off": off, "on": on, "break_even": break_even(off, on["seconds"])}))


if __name__ == "__main__":
    main()
