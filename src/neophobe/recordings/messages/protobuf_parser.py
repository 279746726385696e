"""Parses Protobuf messages by the FileDescriptorSet of an MCAP file or a Foxglove server."""

from __future__ import annotations

import base64
from collections.abc import Callable, Mapping
from functools import lru_cache
from graphlib import TopologicalSorter
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from neophobe.errors import NeophobeError
from neophobe.recordings.messages.tree_parser import (
    DEFINITION_MISMATCH,
    Tree,
    TreeParser,
    require_limit,
)
from neophobe.recordings.reader import Stream
from neophobe.support.limits import MAX_FIELD_COUNT, MAX_TREE_BYTES

_SCALAR_TYPES = (float, int, str, bytes)


class ProtobufParser(TreeParser):
    def __init__(self, stream: Stream, definition: str | bytes, on_error: Callable[[str], None]) -> None:
        super().__init__(stream, on_error)
        self._message_class = _build_message_class(stream.type, definition)
        fields = self._message_class.DESCRIPTOR.fields
        scalars = [field for field in fields if isinstance(field.default_value, _SCALAR_TYPES)]
        self._enums = {field.name: field.enum_type.values_by_number for field in scalars if field.enum_type}
        strings = [field.name for field in scalars if field.type == field.TYPE_STRING]
        self.string_fields = [*strings, *self._enums]

    def _parse_tree(self, message: bytes) -> Tree:
        try:
            return _TreeBuilder().convert_message(self._message_class.FromString(message))
        except (DecodeError, UnicodeDecodeError):
            raise NeophobeError(DEFINITION_MISMATCH) from None

    def parse_fields(self, message: bytes) -> Tree:
        """Return enums by name. Their numbers are channels, so `--when` accepts either."""
        tree = super().parse_fields(message)
        for field, members in self._enums.items():
            if (number := tree[field]) is not None:
                tree[field] = members[number].name if number in members else str(number)
        return tree


@lru_cache(maxsize=256)
def _build_message_class(type_name: str, definition: str | bytes) -> Any:
    try:
        data = base64.b64decode(definition) if isinstance(definition, str) else definition
        files = {file.name: file for file in FileDescriptorSet.FromString(data).file}
        pool = DescriptorPool()  # not the default pool, since recordings may define one name differently
        for path in TopologicalSorter({path: file.dependency for path, file in files.items()}).static_order():
            pool.Add(files[path])
        return GetMessageClass(pool.FindMessageTypeByName(type_name))
    except (DecodeError, KeyError, TypeError, ValueError) as error:
        raise NeophobeError(f"the protobuf definition of {type_name} is missing or not valid") from error


class _TreeBuilder:
    """Converts one message to dicts and lists. Two bytes can encode a nested message, so it counts them."""

    def __init__(self) -> None:
        self._field_count = self._value_count = 0

    def convert_message(self, message: Any) -> Tree:
        tree = _get_default_values(message.DESCRIPTOR).copy()
        self._field_count += len(tree) + 1
        require_limit(self._field_count, MAX_FIELD_COUNT, "fields")
        for field, value in message.ListFields():
            tree[field.name] = value if isinstance(value, _SCALAR_TYPES) else self._convert_value(value)
        return tree

    def _convert_value(self, value: Any) -> Any:
        if isinstance(value, _SCALAR_TYPES):
            return value
        if isinstance(value, Message):
            return self.convert_message(value)
        self._value_count += len(value)
        require_limit(self._value_count, MAX_TREE_BYTES, "values")
        if isinstance(value, Mapping):
            return {str(key): self._convert_value(value[key]) for key in sorted(value)}
        return [self._convert_value(item) for item in value]


@lru_cache(maxsize=1024)
def _get_default_values(descriptor: Any) -> Tree:
    """Return the value of each unset field: None if it tracks presence, and otherwise its default."""
    return {field.name: None if field.has_presence else field.default_value for field in descriptor.fields}
