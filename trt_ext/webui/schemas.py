"""What the routes take and give. Valid under pydantic 1 and 2.

A `reason`, `summary` or `fix` is a whole sentence without values, so that the page can translate it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, Field

State = Literal["queued", "running", "done", "failed", "cancelled"]
Activity = Literal["off", "unavailable", "unsupported", "pytorch", "ready", "mixed", "engine"]
TaskKind = Literal["repair", "export", "measure"]


class IntegerError(TypeError):
    """pydantic 1 names the type of an error after its class."""


class _Whole(int):
    """An int that refuses 512.5 under pydantic 1 too, which would cut it to 512."""

    @classmethod
    def __get_validators__(cls) -> Iterator[Callable[[Any], int]]:
        yield cls._validate

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Callable[[type], Any]) -> Any:
        return handler(int)

    @classmethod
    def _validate(cls, value: Any) -> int:
        with suppress(TypeError, ValueError, OverflowError):
            if int(value) == float(value):
                return int(value)
        raise IntegerError


if TYPE_CHECKING:
    Whole = int
else:
    Whole = _Whole


class Body(BaseModel, extra="forbid"):
    """What a request may hold. A misspelt field would otherwise leave its default in force."""


class Fault(BaseModel):
    """What is wrong with one field."""

    field: str  # such as "ranges.width.opt"
    sentence: str  # with {name} in the place of each value
    values: dict[str, str] = {}


class Span(Body):
    min: Whole
    opt: Whole
    max: Whole


class Ranges(Body):
    """In users' units: pixels, images of a batch, and tokens of a prompt as typed."""

    width: Span
    height: Span
    images: Span
    tokens: Span


class CheckpointName(BaseModel):
    id: str
    name: str


class Speed(BaseModel):
    """One UNet call at one size, timed on this machine."""

    ranges: Ranges
    conditions: str
    passed: bool
    engine_ms: float
    pytorch_ms: float


class EngineInfo(BaseModel):
    id: str
    runner: str
    kind: str
    family: str
    network: str  # "unet", "controlnet", "vae-decoder", "vae-encoder", "upscaler", or a transformer's family
    purpose: list[str]  # beyond a plain UNet, such as "ControlNet"
    baked_from: str | None
    ranges: Ranges
    any_size: bool = False  # It is a transformer's, for which the ranges mean nothing.
    profile: str
    bytes: int
    last_used: float
    stale: str | None
    outdated: bool  # An earlier release built it.
    damaged: bool
    speeds: list[Speed]


class UnreadableEngine(BaseModel):
    """An engine whose metadata cannot be read. It never runs."""

    id: str
    bytes: int
    reason: str


class Engines(BaseModel):
    folder: str
    bytes: int
    budget_bytes: int | None
    engines: list[EngineInfo]
    unreadable: list[UnreadableEngine]


class CheckpointInfo(CheckpointName):
    unsupported: str | None = None
    family: str | None = None
    engines: list[str] = []
    presets: list[Ranges] = []  # The first is the default. A transformer has none.
    baked_bytes: int = 0  # about what a baked engine takes on disk, and again in VRAM


class BuildRequest(Body):
    checkpoint: str | None = Field(None, description="An id from /checkpoints. By default the selected one.")
    ranges: Ranges | None = None
    baked: bool = False
    fp8: bool = False


class CheckpointRequest(Body):
    checkpoint: str | None = Field(None, description="An id from /checkpoints. By default the selected one.")


class OutdatedRequest(Body):
    engines: list[str] | None = Field(None, description="Ids of outdated engines. By default all of them.")


class PauseRequest(Body):
    paused: bool


class MeasureRequest(Body):
    """The sides are multiples of 8 from 64 to 4096, and there are 1 to 150 steps."""

    width: Whole = 512
    height: Whole = 512
    steps: Whole = 20


class StepCachingChoice(Body):
    """The whole UNet runs at one step of each interval, between two shares of the way from pure noise. 1 is off."""

    interval: Whole = 1
    start: float = 0
    end: float = 1


class Fp8Choice(Body):
    """FP8 changes the picture."""

    enabled: bool


class Fp8Info(BaseModel):
    enabled: bool = False
    refusal: str = ""  # why this card cannot have it
    used: bool = False  # by the latest job or, in the state "ready", by the engine that is ready
    reason: str = ""  # why it is not, where it is wanted
    detail: str = ""


class BuildInfo(BaseModel):
    id: int
    state: State
    family: str
    purpose: list[str]
    baked_from: str | None
    ranges: Ranges
    any_size: bool = False  # It is a transformer's, for which the ranges mean nothing.
    phase: str
    done: float  # the fraction of the phase
    seconds: float
    engine: str | None
    replaces: str | None  # the engine that goes once this one is there
    error: str


class Left(BaseModel):
    engine: str
    reason: str


class Rebuilds(BaseModel):
    builds: list[BuildInfo]
    left: list[Left]  # the engines that are not rebuilt


class Builds(BaseModel):
    paused: bool = False
    waiting_for_memory: bool = False
    builds: list[BuildInfo] = []


class TaskInfo(BaseModel):
    kind: TaskKind
    id: int
    state: State
    checkpoint: str | None  # the id of the one that is exported
    phase: str
    done: float
    lines: list[str]  # pip's output, or the files that an export wrote
    error: str


class GainInfo(BaseModel):
    """Of the UNet's calls alone, by the times of one call on PyTorch and on the engine at the very same shape."""

    speedup: float | None = None  # of the latest job; None unless every one of its calls has such times
    saved_seconds: float | None = None  # by the calls since the start that have them; None where none has


class Status(BaseModel):
    state: Activity
    runner: str = "PyTorch"
    reason: str = ""
    detail: str = ""
    culprits: list[str] = []  # the features and extensions that kept some of the latest job on PyTorch
    share: float | None = None  # of the work in the latest job's UNet calls that engines did, from 0 to 1
    engines: list[str] = []  # that ran in the latest job
    missed: Ranges | None = None  # a size of the latest job that no engine covers
    checkpoint: CheckpointName | None = None
    calls: dict[str, int] = {}  # since the start, by engine id or "pytorch"
    revision: str = ""  # changes with the cache and the checkpoints
    queue: Builds = Builds()
    tasks: list[TaskInfo] = []
    gain: GainInfo = Field(default_factory=GainInfo)
    step_caching: StepCachingChoice = StepCachingChoice()
    step_caching_faults: list[Fault] = []  # in the stored settings, which then count as off
    fp8: Fp8Info = Field(default_factory=Fp8Info)


class Run(BaseModel):
    runner: str  # what really ran, as in the infotext
    cached_calls: int  # by step caching
    seconds: float
    picture: str  # a data URL


class Measurement(BaseModel):
    checkpoint: str
    request: MeasureRequest
    pytorch: Run
    engine: Run
    speedup: float | None  # It is None after a fallback, a build or a check in the timed jobs; `reason` says which.
    reason: str
    detail: str
    fp8_reason: str  # why the second picture did without FP8, where that is on
    fp8_detail: str
    difference: float  # the pictures' mean difference, from 0 to 255
    psnr: float | None  # in dB; None where the pictures are equal


class ProblemInfo(BaseModel):
    code: str
    summary: str
    fix: str
    detail: str
    command: str


class DiagnosisInfo(BaseModel):
    ok: bool
    problems: list[ProblemInfo]
    warnings: list[ProblemInfo]  # engines run in spite of these
    facts: list[list[str]]
    bug_report: str
    command: str
    may_install: bool


class OfferInfo(BaseModel):
    """A shared engine in place of one or more of NVIDIA's."""

    family: str
    ranges: Ranges
    checkpoints: list[str]
    engine: str | None  # its id, once it is built


class MigrationInfo(BaseModel):
    folder: str
    offers: list[OfferInfo]
    unmatched: list[str]  # its engines for which there is no offer
    missing: list[str]  # in its index, but not on the disk
    files: list[str]
    bytes: int


class Error(BaseModel):
    detail: str = Field(description="The cause, and the next step.")
    faults: list[Fault] = Field([], description="The same by field, where fields are wrong.")


class Removed(BaseModel):
    removed: list[str]
