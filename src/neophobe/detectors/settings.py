"""Validates a method's settings before training starts."""

from __future__ import annotations

from neophobe.errors import NeophobeError


def check_ranges(settings: object, **ranges: tuple[float, float]) -> None:
    """Raise NeophobeError unless each named attribute of `settings` is in its inclusive range."""
    for key, (low, high) in ranges.items():
        if not low <= (value := getattr(settings, key)) <= high:
            raise NeophobeError(f"The setting {key} must be from {low:,} to {high:,}, not {value}.")


def check_choices(settings: object, **choices: tuple[object, ...]) -> None:
    """Raise NeophobeError unless each named attribute of `settings` is one of its choices."""
    for key, allowed in choices.items():
        if (value := getattr(settings, key)) not in allowed:
            raise NeophobeError(
                f"The setting {key} must be one of {', '.join(map(str, allowed))}, not {value}."
            )
