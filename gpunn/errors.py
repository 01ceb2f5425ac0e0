"""The errors that gpunn raises, and the checks of single arguments."""

import math
from collections.abc import Collection
from numbers import Integral, Real


class DivergenceError(ValueError):
    """Training sent the loss out of range. The network keeps its last good weights."""


class BackendUnavailableError(RuntimeError):
    """A device cannot be used: `cause` says why, and `remedy` what mends it.

    `hardware_present` is true when the machine has the device and only software is in the way.
    """

    def __init__(self, device: str, cause: str, remedy: str, hardware_present: bool = False) -> None:
        super().__init__(device, cause, remedy, hardware_present)
        self.device = device
        self.cause = cause
        self.remedy = remedy
        self.hardware_present = hardware_present

    def __str__(self) -> str:
        return f"device {self.device!r} is not usable: {self.cause}. {self.remedy}"


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(repr, choices))}")
    return value


def check_integer(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} is {value!r}; use a whole number of at least {least}")
    return int(value)


def check_number(name: str, value: object, *, positive: bool = False, below: float = math.inf) -> float:
    """Return `value` as a float in [0, below), or in (0, below) if `positive`."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not 0 <= number < below or (positive and number == 0):
        lower = "above 0" if positive else "of at least 0"
        upper = f" and below {below:g}" if below < math.inf else ""
        raise ValueError(f"{name} is {value!r}; use a finite number {lower}{upper}")
    return number
