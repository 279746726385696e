"""Parses CDR and ROS 1 messages. Messages with the same layout are decoded together, as NumPy views."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from neophobe.data import Array, Samples
from neophobe.errors import NeophobeError
from neophobe.recordings.messages.definitions import STRUCT_CODES, Field
from neophobe.recordings.messages.tree_parser import (
    MAX_CACHE_ENTRIES,
    ChannelOrderCache,
    is_key_path,
    require_limit,
)
from neophobe.recordings.messages.wire_layout import (
    NumericField,
    Wire,
    WireLayout,
    decode_string,
    is_measurement,
)
from neophobe.support.limits import MAX_CHANNELS

_MAX_BYTE_CHANNELS = 64  # a longer list of bytes is a binary payload
_MAX_VECTORIZED_LAYOUTS = 8  # for each message size in a batch; further messages are decoded one by one


class _DecodePlan:
    """Extracts the channels of all messages that have the same layout as `message`."""

    def __init__(self, layout: WireLayout, message: bytes, topic: str, orders: ChannelOrderCache) -> None:
        self._byte_order = layout.byte_order
        self._fields = [
            field
            for field in layout.numeric_fields
            if field.length <= _MAX_BYTE_CHANNELS or field.struct_code not in "bB"
        ]
        self._value_count = sum(field.length for field in self._fields)
        require_limit(self._value_count, MAX_CHANNELS, "channels")
        names = [topic.rstrip("/") + path for field in self._fields for path in _list_channel_paths(field)]
        columns = {name: column for column, name in enumerate(names)}
        self.channels = orders.get_order(columns)
        self._columns = np.array([columns[name] for name in self.channels], np.intp)
        self._is_reordered = self.channels != tuple(names)
        self._value_struct = self._compile_struct(
            (field.offset, f"{field.length}{field.struct_code}") for field in self._fields
        )
        self._string_keys = {path[1:]: span for path, span in layout.strings.items() if is_key_path(path[1:])}
        self._integer_keys = {
            field.path[1:]: (self._byte_order + field.struct_code, field.offset)
            for field in self._fields
            if not field.is_list and field.struct_code not in "fd" and is_key_path(field.path[1:])
        }
        guards = sorted(layout.guards)
        self._guard_struct = self._compile_struct((offset, f"{size}s") for offset, size in guards)
        self._guard_values = self._guard_struct.unpack_from(message)
        self._guard_offsets = np.fromiter((start + i for start, size in guards for i in range(size)), np.intp)
        self._guard_bytes = np.frombuffer(message, np.uint8)[self._guard_offsets]

    def _compile_struct(self, items: Iterable[tuple[int, str]]) -> struct.Struct:
        """Return a Struct that unpacks each (offset, format) of `items` and skips the bytes between them."""
        parts, end = [self._byte_order], 0
        for offset, item_format in items:
            parts.append(f"{offset - end}x{item_format}")
            end = offset + struct.calcsize(self._byte_order + item_format)
        return struct.Struct("".join(parts))

    def match_message(self, message: bytes) -> bool:
        return self._guard_struct.unpack_from(message) == self._guard_values

    def match_messages(self, messages: Array) -> Array:
        """Return a mask of the rows of `messages`, uint8 (n, size), that have this layout."""
        is_equal = messages.take(self._guard_offsets, axis=1) == self._guard_bytes
        return np.ones(len(messages), bool) if is_equal.all() else is_equal.all(axis=1)

    def decode_keys(self, message: bytes) -> dict[str, str | int]:
        return {
            **{path: decode_string(message[span]) for path, span in self._string_keys.items()},
            **{
                path: int(struct.unpack_from(code, message, offset)[0])
                for path, (code, offset) in self._integer_keys.items()
            },
        }

    def decode_message(self, message: bytes) -> Array:
        """Return the values of `message`, float64 (1, channels)."""
        values = np.array([self._value_struct.unpack_from(message)], np.float64)
        return values[:, self._columns] if self._is_reordered else values

    def decode_messages(self, messages: Array) -> Array:
        """Convert contiguous uint8 (n, size) to float64 (n, channels)."""
        values, column = np.empty((len(messages), self._value_count)), 0
        for field in self._fields:
            dtype = np.dtype(self._byte_order + field.struct_code)
            shape, strides = (len(messages), field.length), (messages.shape[1], dtype.itemsize)
            view: Array = np.ndarray(shape, dtype, messages.data, field.offset, strides)
            with np.errstate(invalid="ignore"):  # a signaling NaN
                values[:, column : column + field.length] = view
            column += field.length
        return values[:, self._columns] if self._is_reordered else values


def _list_channel_paths(field: NumericField) -> list[str]:
    if field.name_list:
        parent, names = field.name_list
        suffix = field.path[len(parent) :]
        return [f"{parent}/{name}{'' if suffix == '/values' else suffix}" for name in names]
    return [f"{field.path}/{index}" for index in range(field.length)] if field.is_list else [field.path]


class RosParser:
    """Implements `decoder.Parser`. `on_error` receives the reason for each message that is skipped."""

    def __init__(
        self, topic: str, fields: Sequence[Field], wire: Wire, on_error: Callable[[str], None]
    ) -> None:
        self._topic, self._fields, self._wire, self._on_error = topic, fields, wire, on_error
        self._plans: dict[int, list[_DecodePlan]] = {}  # by message size
        self._orders = ChannelOrderCache()
        self.string_fields: Sequence[str] | None = [
            field.name for field in fields if field.type == "string" and not field.is_list
        ]
        self.has_numbers = _has_numbers(fields, set())

    def parse_fields(self, message: bytes) -> dict[str, Any]:
        layout = WireLayout(self._fields, message, self._wire)
        fields: dict[str, Any] = {
            path[1:]: decode_string(message[span]) for path, span in layout.strings.items()
        }
        for path, offset, code, length, is_list, _ in layout.numeric_fields:
            if not is_list:
                fields[path[1:]] = struct.unpack_from(layout.byte_order + code, message, offset)[0]
            elif code in "bB":
                fields[path[1:]] = message[offset : offset + length]
            else:
                fields[path[1:]] = np.frombuffer(message, layout.byte_order + code, length, offset)
        return fields

    def parse_keys(self, message: bytes) -> dict[str, str | int]:
        return plan.decode_keys(message) if (plan := self._get_plan(message)) else {}

    def parse_sample(self, time: float, message: bytes) -> list[Samples]:
        plan = self._get_plan(message)
        if plan is None or not plan.channels:
            return []
        return [
            self._create_samples(plan.channels, np.array([time], np.float64), plan.decode_message(message))
        ]

    def parse_samples(self, times: Array, data: bytes, offsets: Array, sizes: Array) -> list[Samples]:
        groups: dict[tuple[str, ...], list[tuple[Array, Array]]] = defaultdict(list)
        for size in np.unique(sizes).tolist():
            rows = np.flatnonzero(sizes == size)
            messages = sliding_window_view(np.frombuffer(data, np.uint8), size)[offsets[rows]]
            for plan, plan_rows, values in self._decode_equal_sized(messages, rows):
                groups[plan.channels].append((plan_rows, values))
        groups.pop((), None)
        samples = []
        for channels, parts in groups.items():
            rows, values = parts[0]
            if len(parts) > 1:
                rows, values = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
                rows, values = np.sort(rows), values[np.argsort(rows)]
            samples.append(self._create_samples(channels, times[rows], values))
        return samples

    def _decode_equal_sized(self, messages: Array, rows: Array) -> Iterator[tuple[_DecodePlan, Array, Array]]:
        """Group `messages`, uint8 (n, size), by layout. Yield each group's plan, `rows` and values."""
        for _ in range(_MAX_VECTORIZED_LAYOUTS):
            if not len(rows):
                return
            is_done = np.arange(len(rows)) == 0
            if plan := self._get_plan(messages[0].tobytes()):
                is_done = plan.match_messages(messages)
                matching = np.ascontiguousarray(messages if is_done.all() else messages[is_done])
                yield plan, rows[is_done], plan.decode_messages(matching)
            rows, messages = rows[~is_done], messages[~is_done]
        for index, message in enumerate(map(bytes, messages)):
            if plan := self._get_plan(message):
                yield plan, rows[index : index + 1], plan.decode_message(message)

    def _get_plan(self, message: bytes) -> _DecodePlan | None:
        """Return a cached or new plan for `message`, or None if it is corrupt."""
        cached_plans = self._plans.get(len(message), ())
        for plan in cached_plans:
            if plan.match_message(message):
                return plan
        try:
            plan = _DecodePlan(
                WireLayout(self._fields, message, self._wire), message, self._topic, self._orders
            )
        except NeophobeError as error:
            self._on_error(str(error))
            return None
        if len(self._plans) >= MAX_CACHE_ENTRIES:
            self._plans.clear()
        self._plans[len(message)] = [plan, *cached_plans][: 4 * _MAX_VECTORIZED_LAYOUTS]
        return plan

    def _create_samples(self, channels: tuple[str, ...], times: Array, values: Array) -> Samples:
        values[np.isinf(values)] = np.nan
        return Samples(self._topic, channels, times, values)


def _has_numbers(fields: Sequence[Field], visited_types: set[str]) -> bool:
    for field in filter(is_measurement, fields):
        if field.type not in visited_types:
            visited_types.add(field.type)
            if field.type in STRUCT_CODES or _has_numbers(field.children, visited_types):
                return True
    return False
