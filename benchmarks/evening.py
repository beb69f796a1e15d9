"""A first evening: 40 seeded SDXL pictures of changing size, batch, prompt and LoRAs, in a WebUI that has just started.

usage: python -m benchmarks.evening {on,off} RESULT.json CHECKPOINT LORA LORA [LORA ...] [--url URL]
Start the WebUI anew for each run, with --api and with TRT_EXT_CACHE naming an empty folder. No picture waits for a
build, and the first includes whatever the host still has to load. `benchmarks.evening_report` compares two runs.
It changes the WebUI's settings: FP8, step caching and live previews go off, and builds to the background.
"""

from __future__ import annotations

import argparse
import json
import random
import time
from collections.abc import Sequence
from itertools import combinations, cycle, islice
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image

from .webui import ask, failure, first_picture, hires_job, job_for, runners

T = TypeVar("T")

PICTURES = 40
SIZES = ((1024, 1024), (832, 1216), (1216, 832), (896, 1152), (1152, 896), (768, 1344), (1344, 768))
_BATCHES = (1, 1, 1, 2)
_HIRES_SCALES = (None, None, 1.5, None, None, 1.25)
_PICTURES_WITH_THE_SAME_LORAS = 4
# Each word is one token, so a prompt takes one to three chunks of 75.
_WORDS, _FEWEST_WORDS, _MOST_WORDS = ("cat", "dog", "river", "forest", "city", "night", "rain", "light"), 20, 220
# With other values a job would wait for builds or never start them, or the pictures would not be the host's.
SETTINGS = {"trt_ext_preparation": "In the background", "trt_ext_fp8": False, "trt_ext_step_caching": 1}


def jobs(checkpoint: str, loras: Sequence[str], scale: float = 1, steps: int = 20) -> list[dict[str, Any]]:
    """The evening's requests to txt2img. `scale` multiplies each picture's sides."""
    chance = random.Random(0)

    def dealt(choices: Sequence[T]) -> list[T]:
        """One for each picture, with all choices equally often."""
        return chance.sample(list(islice(cycle(choices), PICTURES)), PICTURES)

    lora_sets = [chosen for count in (1, 2, 0) for chosen in combinations(loras, count)]
    evening = []
    for index, (size, batch, hires) in enumerate(zip(dealt(SIZES), dealt(_BATCHES), dealt(_HIRES_SCALES), strict=True)):
        width, height = (8 * round(side * scale / 8) for side in size)
        words = chance.choices(_WORDS, k=chance.randint(_FEWEST_WORDS, _MOST_WORDS))
        chosen = lora_sets[index // _PICTURES_WITH_THE_SAME_LORAS % len(lora_sets)]
        prompt = " ".join([*words, *(f"<lora:{name}:0.6>" for name in chosen)])
        job = job_for(checkpoint, width, height, steps) | (hires_job(hires, steps) if hires else {})
        evening.append(job | {"seed": 100 * index, "batch_size": batch, "prompt": prompt, "negative_prompt": "blurry"})
    return evening


def require_fresh_host(url: str, checkpoint: str, loras: Sequence[str]) -> None:
    """A WebUI passes over a checkpoint or a LoRA that it does not have, and makes the picture without."""
    if ask(f"{url}/sdapi/v1/progress?skip_current_image=true")["state"]["job_timestamp"] != "0":
        raise SystemExit("The WebUI has run a job already, so it is warm. Start it anew.")
    for kind, route, key, names in (
        ("checkpoint", "sd-models", "model_name", [checkpoint]),
        ("LoRA", "loras", "name", loras),
    ):
        if missing := set(names) - {each[key] for each in ask(f"{url}/sdapi/v1/{route}")}:
            raise SystemExit(f"The WebUI has no {kind} {min(missing)}. Give the file's name without its extension.")


def require_empty_cache(url: str) -> None:
    cache = ask(f"{url}/tensorrt/v1/engines")
    if cache["engines"] or cache["bytes"]:
        raise SystemExit(f"{cache['folder']} is not empty. Start the WebUI with TRT_EXT_CACHE naming an empty folder.")


def play(url: str, evening: list[dict[str, Any]], on: bool) -> dict[str, Any]:
    started = time.perf_counter()
    require_empty_cache(url)
    # That request makes the extension import its modules, which the first picture would otherwise have paid for.
    start_up = time.perf_counter() - started if on else 0
    # For SDXL's live previews Forge downloads a model within the first picture, and fails the job if it cannot.
    ask(f"{url}/sdapi/v1/options", SETTINGS | {"trt_ext_enabled": on, "live_previews_enable": False})
    pictures, answers, builds = [], [], []
    spent_before: dict[int, float] = {}
    for number, job in enumerate(evening, start=1):
        started = time.perf_counter()
        answers.append(ask(f"{url}/sdapi/v1/txt2img", job))
        seconds = round(time.perf_counter() - started + (start_up if number == 1 else 0), 3)
        # A build's seconds grow only while it runs, so they also show one that began and ended within the picture.
        builds = ask(f"{url}/tensorrt/v1/builds")["builds"]
        spent = {build["id"]: build["seconds"] for build in builds}
        building = any(spent[build] != spent_before.get(build, 0) for build in spent)
        spent_before, ran = spent, runners(answers[-1])
        pictures.append({"job": job, "seconds": seconds, "ran": ran, "building": building})
        notes = "during a build" * building, *ran, failure(url, answers[-1])
        print(f"{number:2} {seconds:7.2f} s", *filter(None, notes), sep=" | ", flush=True)
    # Decoding waits until now, since any pause between the pictures would be a gift to the builds.
    for picture, answer in zip(pictures, answers, strict=True):
        picture["pixels"] = first_picture(answer).resize((12, 12), Image.Resampling.NEAREST).tobytes().hex()
    return {"on": on, "builds": builds, "pictures": pictures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extension", choices=("on", "off"))
    parser.add_argument("result", type=Path)
    parser.add_argument("checkpoint")
    parser.add_argument("loras", nargs="+")
    parser.add_argument("--url", default="http://127.0.0.1:7860")
    parser.add_argument("--pictures", type=int, default=PICTURES, help="stop after so many")
    parser.add_argument("--scale", type=float, default=1, help="multiplies each picture's sides")
    parser.add_argument("--steps", type=int, default=20, help="a hires pass has half as many")
    args = parser.parse_args()
    if not (1 <= args.pictures <= PICTURES and args.steps >= 2 and args.scale >= 0.08):
        parser.error(f"give 1 to {PICTURES} pictures, at least 2 steps, and a scale of at least 0.08")
    if not args.result.parent.is_dir():
        parser.error(f"there is no folder {args.result.parent}")
    evening = jobs(args.checkpoint, args.loras, args.scale, args.steps)[: args.pictures]
    require_fresh_host(args.url, args.checkpoint, args.loras)
    args.result.write_text(json.dumps(play(args.url, evening, args.extension == "on")) + "\n")


if __name__ == "__main__":
    main()
