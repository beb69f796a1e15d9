"""What goes wrong on a user's machine, and a WebUI to watch it in."""

import ctypes
import sys
import time
from contextlib import contextmanager

import pytest
from webui.stand_in import StandIn

from trt_ext.engines.profile import Profile
from trt_ext.runtime.diagnosis import Diagnosis
from trt_ext.webui import settings
from trt_ext.webui.extension import JOB_ENABLED
from trt_ext.webui.infotext import UNET_KEY

JOB = {"width": 64, "height": 64, "steps": 1}
USUAL = Profile.default("unet")  # what a WebUI builds for that job
_OVERRIDES = 0b110  # CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH


def until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)
    return result


def contents(folder):
    """Everything in a cache but its locks, which are empty, and its verdicts, which each check adds to."""
    kept = (path for path in folder.iterdir() if path.suffix not in (".lock", ".verdicts"))
    return {path.name: path.is_file() and path.read_bytes() for path in kept}


def flipped(data, position, bit=0):
    changed = bytearray(data)
    changed[position] ^= 1 << bit
    return bytes(changed)


@contextmanager
def room_for(size):
    """The kernel refuses to write past `size` in any file, here and in child processes, as on a full disk."""
    resource = pytest.importorskip("resource", reason="needs a limit on the size of files")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def permissions(folder, mode):
    """They bind root too: this thread, and those that it starts, give up the right to override them."""
    if sys.platform != "linux":
        pytest.skip("needs Linux's permissions and capabilities")
    libc, header, sets = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    libc.capget(header, sets)
    effective, before = sets[0], folder.stat().st_mode
    folder.chmod(mode)
    sets[0] &= ~_OVERRIDES
    libc.capset(header, sets)
    try:
        try:
            (folder / "probe").touch()
        except PermissionError:
            pass
        else:
            pytest.skip("this file system ignores permissions")
        yield
    finally:
        sets[0] = effective
        libc.capset(header, sets)
        folder.chmod(before)


class WebUi(StandIn):
    def __init__(self, models, cache, diagnosis: Diagnosis, preparation=settings.MANUAL, **options):
        super().__init__(models, cache, **options)
        self.extension._diagnosis = diagnosis  # the real one, made once
        self.options[settings.PREPARATION] = preparation

    @property
    def queue(self):
        return self.extension.controller().preparer.queue

    def runner(self):
        """Makes a picture, which must be PyTorch's own to a level in 255, and says what ran it."""
        plain, _ = self.generate(JOB, {JOB_ENABLED: False})  # first, since the status goes by the latest job
        picture, infotext = self.generate(JOB, {})
        assert max(abs(ours - theirs) for ours, theirs in zip(picture.tobytes(), plain.tobytes(), strict=True)) <= 1
        return infotext[UNET_KEY]

    def finished_builds(self):
        until(lambda: not any(build.open for build in self.queue.builds()))
        return self.queue.builds()
