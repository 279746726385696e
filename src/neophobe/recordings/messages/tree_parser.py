"""Flattens messages that parse to nested dicts and lists, such as JSON, into channels named as for ROS."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from neophobe.data import Array, Samples
from neophobe.errors import NeophobeError
from neophobe.recordings.reader import Stream
from neophobe.recordings.sources import is_source_name
from neophobe.support.limits import (
    MAX_CHANNELS,
    MAX_MESSAGE_BYTES,
    MAX_NAME_CHARACTERS,
    MAX_NESTING_DEPTH,
    MAX_TREE_BYTES,
)

Tree = dict[str, Any]

DEFINITION_MISMATCH = "the message does not match its type's definition"
MAX_CACHE_ENTRIES = 512
NAME_LIST = re.compile(r"(\w+_)?names?")  # a list of strings that names the items of parallel lists
_ITEM_NAME_FIELDS = ("name", "child_frame_id")
_TIMESTAMP_FIELDS = frozenset(("sec", "secs", "seconds", "nsec", "nsecs", "nanosec", "nanos"))
_JSON_DECODER = json.JSONDecoder(parse_int=float)  # an integer that overflows a float becomes infinity


class ChannelOrderCache:
    """Gives each set of channels one order, so that messages which permute it share one `Samples`."""

    def __init__(self) -> None:
        self._orders: dict[frozenset[str], tuple[str, ...]] = {}

    def get_order(self, channels: Collection[str]) -> tuple[str, ...]:
        if len(self._orders) >= MAX_CACHE_ENTRIES:
            self._orders.clear()
        return self._orders.setdefault(frozenset(channels), tuple(channels))


class TreeParser(ABC):
    """Implements `decoder.Parser`. `on_error` receives the reason for each message that is skipped."""

    string_fields: Sequence[str] | None = None
    has_numbers = True

    def __init__(self, stream: Stream, on_error: Callable[[str], None]) -> None:
        self._stream, self._on_error, self._orders = stream, on_error, ChannelOrderCache()

    @abstractmethod
    def _parse_tree(self, message: bytes) -> Tree:
        """Raise NeophobeError if `message` is corrupt."""

    def parse_fields(self, message: bytes) -> Tree:
        require_message_size(message, MAX_MESSAGE_BYTES)
        return self._parse_tree(message)

    def parse_keys(self, message: bytes) -> dict[str, str | int]:
        try:
            require_message_size(message, MAX_TREE_BYTES)
            tree = self._parse_tree(message)
        except NeophobeError:
            return {}
        parents = {"": tree} | {f"{name}/": value for name, value in tree.items() if isinstance(value, dict)}
        return {
            prefix + name: value if isinstance(value, str) else int(value)
            for prefix, parent in parents.items()
            for name, value in parent.items()
            if (isinstance(value, str) or (isinstance(value, (float, int)) and value % 1 == 0))
            and is_key_path(prefix + name)
        }

    def parse_sample(self, time: float, message: bytes) -> list[Samples]:
        return self._parse_messages([(time, message)])

    def parse_samples(self, times: Array, data: bytes, offsets: Array, sizes: Array) -> list[Samples]:
        ranges = zip(times.tolist(), offsets.tolist(), (offsets + sizes).tolist(), strict=True)
        return self._parse_messages((time, data[start:end]) for time, start, end in ranges)

    def _parse_messages(self, messages: Iterable[tuple[float, bytes]]) -> list[Samples]:
        rows_by_channels: dict[tuple[str, ...], list[list[float]]] = defaultdict(list)
        for time, message in messages:
            try:
                values = self._parse_values(message)
            except NeophobeError as error:
                self._on_error(str(error))
                continue
            channels = self._orders.get_order(values)
            rows_by_channels[channels].append([time, *map(values.__getitem__, channels)])
        samples = []
        for channels, rows in rows_by_channels.items():
            table = np.array(rows, np.float64)
            table[np.isinf(table)] = np.nan
            samples.append(Samples(self._stream.name, channels, table[:, 0], table[:, 1:]))
        return samples

    def _parse_values(self, message: bytes) -> dict[str, float]:
        require_message_size(message, MAX_TREE_BYTES)
        tree, path = self._parse_tree(message), self._stream.name.rstrip("/")
        if self._stream.type == "foxglove.JointState" and tree.get("name"):  # one joint in each message
            path = f"{path}/{tree['name']}"
        values: dict[str, float] = {}
        _flatten_tree(tree, path, values, 1)
        require_limit(len(values), MAX_CHANNELS, "channels")
        return values


class JsonParser(TreeParser):
    """JSON is self-describing, so no schema is required."""

    def _parse_tree(self, message: bytes) -> Tree:
        if len(message) > MAX_TREE_BYTES:  # an image in base64 is one value, and other data is millions
            require_limit(message.count(b","), MAX_TREE_BYTES, "values")
        try:
            value = _JSON_DECODER.decode(message.decode())
        except (ValueError, RecursionError):
            raise NeophobeError("the message is not JSON") from None
        return value if isinstance(value, dict) else {"data": value}  # as in std_msgs


def require_message_size(message: bytes, max_bytes: int) -> None:
    if len(message) > max_bytes:
        raise NeophobeError(f"the message exceeds the limit of {max_bytes >> 20} MiB")


def require_limit(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise NeophobeError(f"the message exceeds the limit of {limit:,} {unit}")


@lru_cache(maxsize=MAX_CHANNELS)
def is_key_path(path: str) -> bool:
    """Return whether the field at `path`, such as `header/frame_id`, can identify a message's sensor."""
    return path.count("/") <= 1 and is_source_name(path.rpartition("/")[2])


def _flatten_tree(tree: Tree, path: str, values: dict[str, float], depth: int) -> None:
    """Add each number in `tree` to `values` under its path, except headers and timestamps."""
    if depth > MAX_NESTING_DEPTH:
        raise NeophobeError(f"the message's nesting depth exceeds the limit of {MAX_NESTING_DEPTH}")
    require_limit(max(len(tree), len(values)), MAX_CHANNELS, "channels")
    require_limit(len(path) + max(map(len, tree), default=0), MAX_NAME_CHARACTERS, "characters in a name")
    name_lists = None
    for name, value in tree.items():
        if isinstance(value, (float, int)):
            values[f"{path}/{name}"] = value
        elif isinstance(value, dict):
            if name != "header" and not (len(value) == 2 and _TIMESTAMP_FIELDS.issuperset(value)):
                _flatten_tree(value, f"{path}/{name}", values, depth + 1)
        elif isinstance(value, list) and value:
            require_limit(len(value), MAX_CHANNELS, "channels")
            name_lists = _find_name_lists(tree) if name_lists is None else name_lists
            items = dict(zip(_list_item_paths(name, value, name_lists), value, strict=True))
            _flatten_tree(items, path, values, depth + 1)


def _find_name_lists(tree: Tree) -> dict[int, list[str]]:
    """Return the first list of distinct names in `tree` of each length."""
    return {
        len(names): names
        for field, names in reversed(tree.items())
        if isinstance(names, list) and NAME_LIST.fullmatch(field) and _is_name_list(names)
    }


def _list_item_paths(field: str, items: list[Any], name_lists: dict[int, list[str]]) -> list[str]:
    """Name each of `items`: by its own name field, by a parallel list of names, or by its index."""
    for key in _ITEM_NAME_FIELDS if isinstance(items[0], dict) else ():
        if _is_name_list(item_names := [item.get(key) if isinstance(item, dict) else None for item in items]):
            prefix = (
                "" if field == "joints" else f"{field}/"
            )  # as in ROS, joints are directly under the topic
            return [prefix + str(name).strip("/") for name in item_names]
    if names := name_lists.get(len(items)):
        require_limit(max(map(len, names)), MAX_NAME_CHARACTERS, "characters in a name")
        return [name if field == "values" else f"{name}/{field}" for name in names]
    return [f"{field}/{index}" for index in range(len(items))]


def _is_name_list(values: list[Any]) -> bool:
    return all(isinstance(value, str) and value for value in values) and len(set(values)) == len(values)
