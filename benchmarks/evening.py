"""A first evening: 40 seeded SDXL pictures of changing size, batch, prompt and LoRAs, in a WebUI that has just started.

usage: python -m benchmarks.evening FOLDER CHECKPOINT LORA LORA [LORA ...] [--on URL] [--off URL] [--pid PID]
It writes on.json for the WebUI that runs with the extension on, and off.json for the other, which
`benchmarks.evening_report` compares. Start each anew, with --api and with TRT_EXT_CACHE naming an empty folder. No
picture waits for a build, and the first includes whatever the host still has to load.

Where the card has room for both, give both. They then take turns, so that a change in the machine's speed meets both
alike. PID is the process of the one with the extension on: during the other's turn it is paused, with its builds.
It changes the WebUI's settings: FP8, step caching and live previews go off, and builds to the background.
"""

from __future__ import annotations

import argparse
import json
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from itertools import combinations, cycle, islice
from pathlib import Path
from typing import Any, TypeVar

import psutil
from PIL import Image

from .webui import ask, failure, first_picture, hires_job, job_for, require_files, runners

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
    if ask(f"{url}/sdapi/v1/progress?skip_current_image=true")["state"]["job_timestamp"] != "0":
        raise SystemExit("The WebUI has run a job already, so it is warm. Start it anew.")
    require_files(url, checkpoint, loras)


def require_empty_cache(url: str) -> None:
    cache = ask(f"{url}/tensorrt/v1/engines")
    if cache["engines"] or cache["bytes"]:
        raise SystemExit(f"{cache['folder']} is not empty. Start the WebUI with TRT_EXT_CACHE naming an empty folder.")


class Evening:
    """That of one WebUI."""

    def __init__(self, url: str, on: bool) -> None:
        started = time.perf_counter()
        require_empty_cache(url)
        # That request makes the extension import its modules, which the first picture would otherwise have paid for.
        self._start_up = time.perf_counter() - started if on else 0
        # For SDXL's live previews Forge downloads a model within the first picture, and fails the job if it cannot.
        ask(f"{url}/sdapi/v1/options", SETTINGS | {"trt_ext_enabled": on, "live_previews_enable": False})
        self._url, self.on = url, on
        self._pictures, self._answers, self._builds = list[dict[str, Any]](), list[Any](), list[Any]()

    def make(self, job: dict[str, Any]) -> None:
        url, started = self._url, time.perf_counter()
        answer = ask(f"{url}/sdapi/v1/txt2img", job)
        seconds = round(time.perf_counter() - started + (0 if self._pictures else self._start_up), 3)
        # A build's seconds grow only while it runs, so they also show one that began and ended within the picture.
        before = {build["id"]: build["seconds"] for build in self._builds}
        self._builds = ask(f"{url}/tensorrt/v1/builds")["builds"]
        building = any(build["seconds"] != before.get(build["id"], 0) for build in self._builds)
        self._answers.append(answer)
        self._pictures.append({"job": job, "seconds": seconds, "ran": runners(answer), "building": building})
        notes = "during a build" * building, *runners(answer), failure(url, answer)
        print(f"{len(self._pictures):2} {seconds:7.2f} s", *filter(None, notes), sep=" | ", flush=True)

    def result(self) -> dict[str, Any]:
        """Decoding waits until now, since any pause between the pictures would be a gift to the builds."""
        for picture, answer in zip(self._pictures, self._answers, strict=True):
            picture["pixels"] = first_picture(answer).resize((12, 12), Image.Resampling.NEAREST).tobytes().hex()
        return {"on": self.on, "builds": self._builds, "pictures": self._pictures}


@contextmanager
def paused(pid: int) -> Iterator[None]:
    """With all that it has started."""

    def signal(send: Callable[[], None]) -> None:
        with suppress(psutil.NoSuchProcess):  # A build's helper has just ended.
            send()

    parent = psutil.Process(pid)
    with ExitStack() as resuming:
        for process in (parent, *parent.children(recursive=True)):
            resuming.callback(signal, process.resume)
            signal(process.suspend)
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("checkpoint")
    parser.add_argument("loras", nargs="+")
    parser.add_argument("--on", metavar="URL")
    parser.add_argument("--off", metavar="URL")
    parser.add_argument("--pid", type=int)
    parser.add_argument("--pictures", type=int, default=PICTURES, help="stop after so many")
    parser.add_argument("--scale", type=float, default=1, help="multiplies each picture's sides")
    parser.add_argument("--steps", type=int, default=20, help="a hires pass has half as many")
    args = parser.parse_args()
    if not (1 <= args.pictures <= PICTURES and args.steps >= 2 and args.scale >= 0.08):
        parser.error(f"give 1 to {PICTURES} pictures, at least 2 steps, and a scale of at least 0.08")
    if not args.folder.is_dir():
        parser.error(f"there is no folder {args.folder}")
    urls = {name: url for name in ("on", "off") if (url := getattr(args, name))}
    if not urls or (len(urls) == 2) != (args.pid is not None):
        parser.error("give --on or --off, or both with --pid")
    for url in urls.values():
        require_fresh_host(url, args.checkpoint, args.loras)
    evenings = {name: Evening(url, name == "on") for name, url in urls.items()}
    for job in jobs(args.checkpoint, args.loras, args.scale, args.steps)[: args.pictures]:
        for evening in evenings.values():
            with paused(args.pid) if args.pid and not evening.on else nullcontext():
                evening.make(job)
    for name, evening in evenings.items():
        (args.folder / f"{name}.json").write_text(json.dumps(evening.result()) + "\n")


if __name__ == "__main__":
    main()
