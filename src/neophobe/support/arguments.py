"""Checks the Python API's arguments against their annotations, so that a wrong type gets a clear error."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import wraps
from inspect import signature
from numbers import Integral, Real
from pathlib import Path
from types import UnionType
from typing import Any, ParamSpec, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np

from neophobe.errors import NeophobeError

_Parameters = ParamSpec("_Parameters")
_Return = TypeVar("_Return")
_ACCEPTED_TYPES = {float: Real, int: Integral, bool: (Integral, np.bool_), Path: os.PathLike}


def check_argument_types(function: Callable[_Parameters, _Return]) -> Callable[_Parameters, _Return]:
    @wraps(function)
    def call_checked(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Return:
        require_types(function, signature(function).bind(*arguments, **keywords).arguments)
        return function(*arguments, **keywords)

    return call_checked


def require_types(annotated: Any, values: Mapping[str, object]) -> None:
    """Raise unless `values` match the annotations of the function or class `annotated`."""
    for name, hint in get_type_hints(annotated).items():
        if name in values and not _is_instance(values[name], hint):
            expected = annotated.__annotations__[name]
            raise NeophobeError(f"`{name}` must be {expected}, not {values[name]!r:.60}.")


def _is_instance(value: Any, hint: Any) -> bool:
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if origin in (Union, UnionType):
        return any(_is_instance(value, member) for member in arguments)
    if origin is Mapping:
        return isinstance(value, Mapping) and all(
            _is_instance(k, arguments[0]) and _is_instance(v, arguments[1]) for k, v in value.items()
        )
    if origin in (Sequence, tuple):
        items = value if isinstance(value, Collection) else ()  # a generator can be read only once
        return (
            isinstance(value, Iterable)
            and not isinstance(value, str)
            and all(_is_instance(item, arguments[0]) for item in items)
        )
    is_testable = (
        isinstance(origin, type) and origin is not Any and not getattr(origin, "_is_protocol", False)
    )
    return not is_testable or isinstance(value, _ACCEPTED_TYPES.get(origin, origin))  # type: ignore[arg-type]
