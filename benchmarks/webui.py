"""Seconds per picture and peak VRAM of a running WebUI, with the extension off and on.

usage: python -m benchmarks.webui CHECKPOINT --size 1024 [--hires 1.5] [--leave-gib 7] [--job FILE.json] [--url URL]
Start the WebUI with --api, on this machine's first GPU and with nothing else on it. Prints one line of JSON.
"""

from __future__ import annotations

import argparse
import base64
import io
import json
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.error import HTTPError, URLError

import numpy as np
from PIL import Image

_USED_MIB = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]


def ask(url: str, body: dict[str, Any] | None = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    try:
        with urllib.request.urlopen(urllib.request.Request(url, data, {"Content-Type": "application/json"})) as answer:
            return json.load(answer)
    except URLError as error:
        said = error.read().decode() if isinstance(error, HTTPError) else error.reason
        raise SystemExit(f"{url}: {said}\nSee the WebUI's console. It needs --api and the extension.") from None


def require_files(url: str, checkpoint: str, loras: Sequence[str] = ()) -> None:
    """A WebUI passes over a checkpoint or a LoRA that it does not have, and makes the picture without."""
    for kind, route, key, names in (
        ("checkpoint", "sd-models", "model_name", [checkpoint]),
        ("LoRA", "loras", "name", loras),
    ):
        if missing := set(names) - {each[key] for each in ask(f"{url}/sdapi/v1/{route}")}:
            raise SystemExit(f"The WebUI has no {kind} {min(missing)}. Give the file's name without its extension.")


def job_for(checkpoint: str, width: int, height: int, steps: int) -> dict[str, Any]:
    job = {"prompt": "a cat", "seed": 1, "sampler_name": "Euler", "steps": steps, "width": width, "height": height}
    return job | {
        "override_settings": {"sd_model_checkpoint": checkpoint},
        "override_settings_restore_afterwards": False,
    }


def hires_job(scale: float, steps: int) -> dict[str, Any]:
    """What a job of `steps` needs besides, for a hires pass of half as many."""
    job = {"enable_hr": True, "hr_scale": scale, "hr_upscaler": "None", "denoising_strength": 0.5}
    return job | {"hr_second_pass_steps": steps // 2, "hr_cfg": 7, "hr_additional_modules": []}


def runners(answer: dict[str, Any]) -> list[str]:
    return [part for part in json.loads(answer["info"])["infotexts"][0].split(", ") if " runner: " in part]


def failure(url: str, answer: dict[str, Any]) -> str:
    """What the extension says of the latest picture, if an engine failed in it."""
    return ask(f"{url}/tensorrt/v1/status")["detail"] if any("(failed)" in part for part in runners(answer)) else ""


def first_picture(answer: dict[str, Any]) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(answer["images"][0]))).convert("RGB")


def is_building(url: str) -> bool:
    queue = ask(f"{url}/tensorrt/v1/builds")
    return not queue["waiting_for_memory"] and any(build["state"] in ("queued", "running") for build in queue["builds"])


def take_all_but(gib: float) -> tuple[object, int]:
    """Makes the card look like a smaller one. Returns what holds the memory, and how many MiB that is."""
    import torch

    before = int(subprocess.check_output(_USED_MIB))
    free = torch.cuda.mem_get_info()[0]
    ballast = torch.empty(free + before * 2**20 - int(gib * 2**30), dtype=torch.uint8, device="cuda")
    return ballast, int(subprocess.check_output(_USED_MIB)) - before


def measure(args: argparse.Namespace, job: dict[str, Any], on: bool, taken: int) -> tuple[dict[str, Any], np.ndarray]:
    url = args.url
    ask(f"{url}/sdapi/v1/options", {"trt_ext_enabled": on})
    for _ in range(args.warm_up if on else 1):
        ask(f"{url}/sdapi/v1/txt2img", job)
        while is_building(url):
            time.sleep(0.5)
    seconds, ran = [], list[str]()
    with subprocess.Popen([*_USED_MIB, "--loop-ms=20"], stdout=subprocess.PIPE) as watcher:
        try:
            for _ in range(args.pictures):
                started = time.perf_counter()
                answer = ask(f"{url}/sdapi/v1/txt2img", job)
                seconds.append(round(time.perf_counter() - started, 3))
                ran += filter(None, [*runners(answer), failure(url, answer)])
        finally:
            watcher.terminate()
        peak = max(map(int, watcher.communicate()[0].split())) - taken
    pixels = np.asarray(first_picture(answer), dtype=float)
    return {
        "seconds": statistics.median(seconds),
        "all": seconds,
        "peak_mib": peak,
        "ran": list(dict.fromkeys(ran)),
    }, pixels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--url", default="http://127.0.0.1:7860")
    parser.add_argument("--size", type=int, required=True)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--hires", type=float)
    parser.add_argument("--pictures", type=int, default=5)
    # The first picture has the engines built, and the second has them loaded and checked.
    parser.add_argument("--warm-up", type=int, default=2, help="pictures; 1 is enough where the engines are built")
    parser.add_argument("--leave-gib", type=float, help="take all of the card's memory but this")
    parser.add_argument("--job", type=Path, help="more keys for the request, such as an extension's arguments")
    args = parser.parse_args()
    require_files(args.url, args.checkpoint)
    job = job_for(args.checkpoint, args.size, args.size, args.steps)
    if args.hires:
        job |= hires_job(args.hires, args.steps)
    if args.job:
        job |= json.loads(args.job.read_bytes())
    _ballast, taken = None, 0
    if args.leave_gib:
        ask(f"{args.url}/sdapi/v1/unload-checkpoint", {})
        _ballast, taken = take_all_but(args.leave_gib)
    off, plain = measure(args, job, False, taken)
    on, swapped = measure(args, job, True, taken)
    case = {name: value for name, value in vars(args).items() if name not in ("url", "job")}
    print(json.dumps({**case, "off": off, "on": on, "mean_pixel_difference": round(np.abs(plain - swapped).mean(), 2)}))


if __name__ == "__main__":
    main()
