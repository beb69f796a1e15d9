"""What is wrong with a request's fields, in sentences that the page can translate and fill in."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any

from ..errors import SettingError
from ..swap.step_caching import LONGEST_INTERVAL
from .schemas import Fault, MeasureRequest


class Rule(Enum):
    WHOLE = "Give a whole number."
    NUMBER = "Give a number."
    WHOLE_WITHIN = "Give a whole number from {least} to {most}."
    SHARE = "Give a number from 0 to 1."
    MULTIPLE = "{given} is not a multiple of {step}. Try {nearest}."
    RISING = "Give the minimum, optimum and maximum in rising order."
    RISING_SHARES = "The start, {start}, lies after the end, {end}. Give two rising numbers from 0 to 1."
    YES_OR_NO = "Give true or false."
    MISSING = "This field is missing. Give it a value."
    UNKNOWN = "This route has no such field. Check its spelling."


# These match the types of error of pydantic 1, and then those of pydantic 2.
_RULES = {
    r"type_error\.integer|int_\w+|finite_number": Rule.WHOLE,
    r"type_error\.float|float_\w+": Rule.NUMBER,
    r"type_error\.bool|bool_\w+": Rule.YES_OR_NO,
    r"value_error\.missing|missing": Rule.MISSING,
    r"value_error\.extra|extra_forbidden": Rule.UNKNOWN,
}


class WrongInput(SettingError):
    def __init__(self, faults: list[Fault]) -> None:
        self.faults = faults
        super().__init__("\n".join(f"{fault.field}: {_filled(fault)}" for fault in faults))


def refuse(faults: Iterable[Fault]) -> None:
    """Raises `WrongInput` if there are any."""
    if found := list(faults):
        raise WrongInput(found)


def fault(field: str, rule: Rule, **values: object) -> Fault:
    return Fault(field=field, sentence=rule.value, values={name: str(value) for name, value in values.items()})


def from_validator(error: Mapping[str, Any]) -> Fault:
    """Takes one of pydantic's errors. Its own words stay where the page could not have caused it."""
    field = ".".join(map(str, error["loc"][1:])).encode(errors="replace").decode() or "body"
    rule = next((rule for kind, rule in _RULES.items() if re.fullmatch(kind, error["type"])), None)
    return fault(field, rule) if rule else Fault(field=field, sentence=error["msg"])


def in_whole(field: str, value: object, least: int, most: int, step: int = 1) -> Iterator[Fault]:
    """`least` and `most` are multiples of `step`."""
    if not (isinstance(value, int | float) and least <= value <= most and value % 1 == 0):
        yield fault(field, Rule.WHOLE_WITHIN, least=least, most=most)
    elif value % step:
        yield fault(field, Rule.MULTIPLE, given=value, step=step, nearest=(value + step // 2) // step * step)


def in_measure(request: MeasureRequest) -> Iterator[Fault]:
    yield from in_whole("width", request.width, 64, 4096, 8)
    yield from in_whole("height", request.height, 64, 4096, 8)
    yield from in_whole("steps", request.steps, 1, 150)


def in_step_caching(interval: Any, start: Any, end: Any) -> Iterator[Fault]:
    """The values may be anything, since the host stores its settings unchecked."""
    yield from in_whole("interval", interval, 1, LONGEST_INTERVAL)
    shares = {"start": start, "end": end}
    wrong = [name for name, share in shares.items() if not (isinstance(share, int | float) and 0 <= share <= 1)]
    yield from (fault(name, Rule.SHARE) for name in wrong)
    if not wrong and start > end:
        yield fault("start", Rule.RISING_SHARES, **shares)


def _filled(fault: Fault) -> str:
    return fault.sentence.format_map(fault.values) if fault.values else fault.sentence
