"""The choice of step caching. It changes the picture. Imports nothing heavy."""

from __future__ import annotations

from dataclasses import dataclass

from ..errors import SettingError

LONGEST_INTERVAL = 10
_TIMESTEPS = 1000


@dataclass(frozen=True)
class StepCaching:
    """The whole UNet runs at one timestep of each `interval`, between two shares of the way from pure noise."""

    interval: int = 1
    start: float = 0
    end: float = 1

    def __post_init__(self) -> None:
        if self.interval not in range(1, LONGEST_INTERVAL + 1):
            raise SettingError(
                f"The interval of step caching is {self.interval!r}. "
                f"Give a whole number from 1, which is off, to {LONGEST_INTERVAL}."
            )
        is_numbers = all(isinstance(value, int | float) for value in (self.start, self.end))
        if not (is_numbers and 0 <= self.start <= self.end <= 1):
            raise SettingError(
                f"Step caching is to run from {self.start!r} to {self.end!r}. Give two rising numbers from 0 to 1."
            )

    def covers(self, timestep: float) -> bool:
        return self.start <= min(max(1 - timestep / _TIMESTEPS, 0), 1) <= self.end
