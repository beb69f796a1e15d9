"""Recipes that misbehave. A build's process imports this, so it imports nothing heavy."""

import ctypes
import os
import sys
import time
from dataclasses import dataclass


@dataclass
class Hangs:
    holding_the_gil: bool  # the heartbeat then stops too

    def write(self, path, progress):
        path.write_bytes(b"half")
        progress("build", 0)
        (ctypes.PyDLL(None).sleep if self.holding_the_gil else time.sleep)(60)


@dataclass
class Crawls:
    steps: int
    seconds: float

    def write(self, path, progress):
        for step in range(self.steps):
            progress("build", step / self.steps)
            time.sleep(self.seconds)
        path.write_bytes(b"whole")


class DiesInMidSentence:
    def write(self, path, progress):
        worker = sys._getframe(1).f_locals
        worker["lock"].acquire()  # As in a real message, no heartbeat may get into the line.
        os.write(worker["channel"], b'{"result": {"tens')
        os._exit(9)


class RunsOutOfMemory:
    def write(self, path, progress):
        bytearray(2**60)
