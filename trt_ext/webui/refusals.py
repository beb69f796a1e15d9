"""Why a request is not carried out."""

from __future__ import annotations

from enum import Enum

from ..errors import TrtExtError
from ..swap.reasons import Why


class Refusal(Enum):
    """An HTTP status and a sentence without values, so that it can be translated."""

    NO_SELECTION = 404, "No checkpoint is selected. Choose one at the top of the page."
    NO_CHECKPOINT = 404, "There is no such checkpoint. Refresh the list of checkpoints."
    NO_ENGINE = 404, "There is no such engine. It may have been deleted already."
    NO_BUILD = 404, "There is no such build, or it has ended."
    NO_FAILED_BUILD = 404, "There is no such failed build."
    NO_TASK = 404, "Nothing of this kind can be cancelled now."
    NO_MEASUREMENT = 404, "Nothing has been measured yet. Press Measure."
    NOTHING_MISSED = 409, "The latest job had no size that the engines miss."
    OTHER_CHECKPOINT = 409, "This engine does not serve this checkpoint. Choose the one that it was built for."
    NO_SOURCE = 409, "No checkpoint was found that this engine serves. Choose one and press Rebuild, or delete it."
    COMES_BY_ITSELF = (
        409,
        "Only a UNet's engine is built by hand. Delete this one: a job that needs it prepares a new one.",
    )
    OVER_BUDGET = 409, "A baked engine would exceed the disk budget. Delete engines, or raise the budget in Settings."
    NOT_REPLACED = 409, "Not all of its engines have a replacement yet. Build these first, or delete its files by hand."
    QUEUE_FULL = 409, "The queue of builds is full. Wait for some to end, or cancel them."
    BUSY = 409, "This is already running. Wait for it to end."
    OVERRIDDEN = 409, "The running job overrides this setting, and would undo the change. Try again when it has ended."
    NO_FP8 = 409, Why.NO_FP8.value
    BAKED_FP8 = 422, "A baked engine cannot use FP8. Leave out one of the two."
    ONE_ENGINE = 422, "A transformer has one engine for every size. It cannot be given ranges, baked or exported."
    NO_INSTALLING = 403, "This WebUI does not allow installing from the page. Close it and run the command shown."
    NOT_JSON = 415, "Send this request with the header Content-Type: application/json."


class Refused(TrtExtError):
    def __init__(self, refusal: Refusal, values: str = "") -> None:
        self.status, sentence = refusal.value
        super().__init__(f"{sentence}\n{values}".strip())
