"""Formats counts, durations, lists and URLs for messages, and chooses round ticks for charts."""

import math
import re
from collections.abc import Collection

_TICK_TOLERANCE = 1e-9  # in steps, so that a rounding error adds no tick


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def format_list(names: Collection[str], max_count: int = 8) -> str:
    text = ", ".join(name if len(name) <= 200 else f"{name[:200]}..." for name in list(names)[:max_count])
    return f"{text} and {len(names) - max_count} more" if len(names) > max_count else text or "none"


def format_detector_title(detector: str, stream: str) -> str:
    return detector if stream in ("", detector) else f"{detector} on {stream}"


def redact_url(address: str) -> str:
    """Return only the scheme, host and port, since the path and the query may hold passwords too."""
    match = re.fullmatch(r"(\w+://)(?:[^/?#]*@)?((?:[\w.-]+|\[[\w:.%]+\])(?::\d+)?)(?:[/?#][^@]*)?", address)
    return match[1] + match[2] if match else "the address"


def compute_ticks(low: float, high: float, max_intervals: int = 6, min_step: float = 0.0) -> list[float]:
    """Return two or more ticks that cover [low, high], spaced by 1, 2 or 5 times a power of ten.

    The step is the smallest that divides `high - low` into `max_intervals` or fewer intervals. The first
    and last tick may lie outside the range: use them as the axis limits, or discard them.
    """
    extent = high - low if high - low > abs(high) * 1e-12 else abs(high) or 1.0
    exact_step = max(extent / max_intervals, min_step, 1e-300)
    exponent = math.floor(math.log10(exact_step))
    factor = next(f for f in (1, 2, 5, 10) if f * 10.0**exponent >= exact_step * (1 - _TICK_TOLERANCE))
    step = factor * 10.0**exponent
    first = math.floor(low / step + _TICK_TOLERANCE)
    last = max(math.ceil(high / step - _TICK_TOLERANCE), first + 1)
    return [float(f"{index * factor}e{exponent}") for index in range(first, last + 1)]
