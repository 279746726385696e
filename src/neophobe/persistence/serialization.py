"""Converts dataclasses to nested dicts and lists, and back by their type annotations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from neophobe.detectors.protocol import Detector, Method
from neophobe.detectors.registry import get_detector_class
from neophobe.inference.network import Network

State = dict[str, Any]  # nested dicts and lists of JSON values, NumPy arrays and bytes


def serialize_dataclass(value: Any) -> Any:
    """Return `value` with dataclasses as dicts, and mappings as lists of pairs. Detectors gain "kind"."""
    if is_dataclass(value):
        state = {f.name: serialize_dataclass(getattr(value, f.name)) for f in fields(value) if f.init}
        return {"kind": value.kind, **state} if isinstance(value, Detector) else state
    if isinstance(value, Mapping):  # pairs, so that a user's stream name cannot collide with a reserved key
        return [[key, serialize_dataclass(item)] for key, item in value.items()]
    return [serialize_dataclass(item) for item in value] if isinstance(value, list | tuple) else value


class Deserializer:
    """Inverts `serialize_dataclass`. It never uses a field's default, which a later release may change."""

    def __init__(self, methods: Sequence[Method] = ()) -> None:
        self._methods = methods
        self._networks: dict[Network, Network] = {}  # interned, so that detectors load a shared network once

    def __call__(self, hint: Any, state: Any) -> Any:
        """Return the value of type `hint` that `state` encodes."""
        origin, arguments = get_origin(hint), get_args(hint)
        if state is None:
            return None
        if origin in (Union, UnionType):
            members = (member for member in arguments if member is not NoneType)
            matches = (m for m in members if not is_dataclass(m) or _has_fields(state, m))
            return self(next(matches), state)
        if origin in (Mapping, dict):
            return {key: self(arguments[1], item) for key, item in dict(state).items()}
        if origin is tuple and arguments[-1] is not ...:
            return tuple(self(*pair) for pair in zip(arguments, state, strict=True))
        if origin in (Sequence, list, tuple):
            return (tuple if origin is tuple else list)(self(arguments[0], item) for item in state)
        if hint is Detector:
            hint = get_detector_class(state["kind"], self._methods)
        if not (isinstance(hint, type) and is_dataclass(hint)):
            return state
        value = hint(
            **{name: self(field_hint, state[name]) for name, field_hint in _get_field_hints(hint).items()}
        )
        return self._networks.setdefault(value, value) if isinstance(value, Network) else value


def _has_fields(state: State, dataclass_type: Any) -> bool:
    return _get_field_hints(dataclass_type).keys() <= state.keys()


@cache
def _get_field_hints(dataclass_type: Any) -> dict[str, Any]:
    hints = get_type_hints(dataclass_type)
    return {field.name: hints[field.name] for field in fields(dataclass_type) if field.init}
