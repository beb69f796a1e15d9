"""The swap in a real WebUI, by default on the CPU with the reference runner. Random weights will do.

TRT_EXT_WEBUI           The WebUI's folder. Its Python needs onnx and onnxruntime.
TRT_EXT_WEBUI_COMMAND   What starts it there; by default `python launch.py`.
TRT_EXT_WEBUI_RUNNER    `tensorrt`, where that command starts it on a GPU.
TRT_EXT_WEBUI_MODELS    Two SD 1.5 checkpoints and an inpainting one that it can find, with commas between them.
                        `benchmarks.random_checkpoint sd15 --whole --small` writes them.
TRT_EXT_WEBUI_LORAS     Likewise two LoRAs, a LoHa (in fp32, or A1111 on a CPU may skip it) and a DoRA.
TRT_EXT_WEBUI_DATA      A folder whose `extensions` and `models` it gets too: ADetailer with a detector that finds two
                        faces, Mikubill's ControlNet for A1111, and in models/ControlNet files for SD 1.5 whose names
                        start with control, union, t2iadapter, ip-adapter and lllite. Without its own, a test skips.
                        Forge Couple and NegPiP keep their repositories' folder names.
                        Regional Prompter is for a run of its own file: it switches Forge's online LoRAs and A1111's
                        `lora_functional` off.

Random weights need a middle gain. With too little, a feature does not show in the picture; with too much, a second
pass blows up the first one's rounding, on PyTorch alone too.
"""

import json
import os
import shlex
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
from client import MODELS, RUNNER, WebUI

from trt_ext.webui import settings

FOLDER, DATA = os.environ.get("TRT_EXT_WEBUI"), os.environ.get("TRT_EXT_WEBUI_DATA")
_NO_DOWNLOAD = {"live_previews_enable": False}  # reForge would fetch a model for them
# Any multiple of 8, a refiner that goes by steps as in Forge, and no prompt at the start.
_FOR_NEO = {"res_step": 8, "refiner_use_steps": True, "VERSION_UID": "PY313"}


@pytest.fixture(scope="session")
def started(tmp_path_factory):
    if not FOLDER:
        pytest.skip("TRT_EXT_WEBUI names no WebUI")
    data = tmp_path_factory.mktemp("data")
    (data / "extensions" / "probe" / "scripts").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("probe.py"), data / "extensions" / "probe" / "scripts")
    (data / "extensions" / "trt").symlink_to(Path(__file__).parents[2], target_is_directory=True)
    for item in (*Path(DATA).glob("extensions/*"), *Path(DATA).glob("models/*")) if DATA else ():
        (data / item.parent.name).mkdir(exist_ok=True)
        (data / item.parent.name / item.name).symlink_to(item.resolve(), target_is_directory=True)
    options = {"sd_model_checkpoint": f"{MODELS[0]}.safetensors", **_NO_DOWNLOAD, **_FOR_NEO}
    (data / "config.json").write_text(json.dumps(options))
    (data / "ui-config.json").write_text("{}")  # NegPiP does not load without it.
    (data / "tmp").mkdir()  # Neo does not start without it, where an extension's page holds a picture.
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = shlex.split(os.environ.get("TRT_EXT_WEBUI_COMMAND", "python launch.py"))
    command += ["--api", "--port", str(port), "--data-dir", str(data)]
    environment = os.environ | {"TRT_EXT_RUNNER": RUNNER, "TRT_EXT_CACHE": str(data / "engines")}
    environment["PYTHONUNBUFFERED"] = "1"
    with (data / "log").open("wb") as log:
        host = subprocess.Popen(command, cwd=FOLDER, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    deadline = time.monotonic() + 600  # a Forge lives on when its server's thread has died
    try:
        while b"Startup time" not in (data / "log").read_bytes():  # an earlier request can break the start
            assert host.poll() is None and time.monotonic() < deadline, (data / "log").read_text()
            time.sleep(0.5)
        time.sleep(2)  # under --nowebui the port opens after that line
        yield WebUI(port, data / "engines", is_a1111=not Path(FOLDER, "modules_forge").exists())
    finally:
        host.kill()
        host.wait()
    assert "trt_ext/" not in (data / "log").read_text().replace("\\", "/"), f"there is a traceback in {data / 'log'}"


@pytest.fixture(scope="session")
def webui(started):
    """With the default engine in place, and no builds after it."""
    started.set(**{settings.VAE: False, settings.UPSCALERS: False})
    _, text = started.pictures()[0]
    assert "UNet runner: PyTorch (no engine)" in text
    started.await_engines(1)
    started.set(**{settings.PREPARATION: settings.MANUAL})
    return started


@pytest.fixture(scope="session")
def plain(webui):
    pixels, _ = webui.compare()
    webui.assert_plain(pixels)
    return pixels
