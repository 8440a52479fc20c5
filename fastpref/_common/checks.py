"""Checks on plain options, with errors that name them."""

import math
import numbers
from collections.abc import Collection
from typing import Any


def check_number(
    name: str,
    value: object,
    *,
    above: float = -math.inf,
    least: float = -math.inf,
    below: float = math.inf,
    most: float = math.inf,
    mend: str = "",
) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float | numbers.Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}.")
    number: Any = value
    if not (above < number < below and least <= number <= most):
        limits = {"greater than": above, "at least": least, "less than": below, "at most": most}
        wanted = " and ".join(f"{words} {limit:g}" for words, limit in limits.items() if math.isfinite(limit))
        raise ValueError(f"{name} must be a finite number{wanted and ' '}{wanted}, got {value}. {mend}".rstrip())


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. Choose one of: {', '.join(choices)}.")


def check_integer(name: str, value: object, *, least: float = -math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    check_number(name, value, least=least)
