"""Computes the byte offset of each value in a serialized ROS message.

Successive messages of a topic usually differ only in their numbers. One message is traversed field by field,
and its layout applies to every message that has the same bytes in the layout's `guards`.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence
from typing import Literal, NamedTuple

from neophobe.errors import NeophobeError
from neophobe.recordings.messages.definitions import PLACEHOLDER_FIELD, STRUCT_CODES, Field
from neophobe.recordings.messages.tree_parser import (
    DEFINITION_MISMATCH,
    NAME_LIST,
    require_limit,
    require_message_size,
)
from neophobe.support.limits import MAX_FIELD_COUNT, MAX_MESSAGE_BYTES, MAX_NAME_CHARACTERS

Wire = Literal["cdr", "ros1"]

_METADATA_TYPES = re.compile(r"std_msgs/msg/(Header|MultiArrayLayout)|builtin_interfaces/msg/(Time|Duration)")
_CDR_HEADER_BYTES = 4


class NameList(NamedTuple):
    """A list of strings that names the items of the lists parallel to it, such as `JointState.name`."""

    path: str  # of the message that contains the list
    names: Sequence[str]


class NumericField(NamedTuple):
    """One number, or a contiguous array of numbers."""

    path: str
    offset: int
    struct_code: str
    length: int
    is_list: bool
    name_list: NameList | None


class WireLayout:
    """The layout of `message`. Raises NeophobeError if the message is corrupt or exceeds a limit."""

    def __init__(self, fields: Sequence[Field], message: bytes, wire: Wire) -> None:
        require_message_size(message, MAX_MESSAGE_BYTES)
        self.numeric_fields: list[NumericField] = []
        self.strings: dict[str, slice] = {}  # the bytes of each string, by path
        self.guards: list[tuple[int, int]] = []  # (offset, size) of each length prefix and each name
        self.byte_order = "<"
        self._message, self._is_cdr = message, wire == "cdr"
        self._offset = self._field_count = self._empty_list_count = 0
        if self._is_cdr:
            if message[:2] not in (b"\0\0", b"\0\1"):
                raise NeophobeError("the message is not plain CDR")
            self.byte_order, self._offset = "><"[message[1]], _CDR_HEADER_BYTES
            self.guards.append((0, 2))
        self._visit_fields(fields, "", None)
        # DDS pads to four bytes, and Fast DDS also reserves alignment for the items of each empty list.
        if len(message) - self._offset > (3 + 8 * self._empty_list_count if self._is_cdr else 0):
            raise NeophobeError(DEFINITION_MISMATCH)

    def _visit_fields(
        self, fields: Sequence[Field], path: str, name_list: NameList | None, is_list_item: bool = False
    ) -> None:
        for field in fields:
            field_path = f"{path}/{field.name}"
            length = self._read_length() if field.count is None else field.count
            self._empty_list_count += not length
            self._field_count += 1 if field.type in STRUCT_CODES else max(length, 1)
            if length > max(len(self._message), MAX_FIELD_COUNT):
                raise NeophobeError(DEFINITION_MISMATCH)
            require_limit(self._field_count, MAX_FIELD_COUNT, "fields")
            require_limit(len(field_path), MAX_NAME_CHARACTERS, "characters in a name")
            if field.name == PLACEHOLDER_FIELD:
                self._advance(self._is_cdr, 1)
            elif field.type in STRUCT_CODES:
                self._visit_numbers(field, length, field_path, name_list)
            elif field.type != "string":
                self._visit_messages(field, length, field_path, name_list)
            elif field.is_list:
                spans = [self._locate_string() for _ in range(length)]
                if NAME_LIST.fullmatch(field.name):
                    names = list(map(self._read_name, spans))
                    name_list = (
                        NameList(path, names) if all(names) and len(set(names)) == length else name_list
                    )
            elif is_list_item and field.name == "child_frame_id":  # a TFMessage has no fixed order
                path = f"{path.rpartition('/')[0]}/{self._read_name(self._locate_string()).strip('/')}"
            else:
                self.strings[field_path] = self._locate_string()

    def _visit_numbers(self, field: Field, length: int, path: str, name_list: NameList | None) -> None:
        if not length:
            return
        code = "b" if field.type == "byte" and not self._is_cdr else STRUCT_CODES[field.type]  # ROS 1: signed
        item_size = struct.calcsize(code)
        offset = self._advance(item_size * length, item_size)
        is_named = name_list and field.count is None and len(name_list.names) == length
        self.numeric_fields.append(
            NumericField(path, offset, code, length, field.is_list, name_list if is_named else None)
        )

    def _visit_messages(self, field: Field, length: int, path: str, name_list: NameList | None) -> None:
        first_index = len(self.numeric_fields)
        if not field.is_list:
            self._visit_fields(field.children, path, name_list)
        elif name_list and field.name == "interface_values" and len(name_list.names) == length:
            for name in name_list.names:  # the joints of ros2_control's DynamicJointState
                self._visit_fields(field.children, f"{name_list.path}/{name}", None)
        else:
            for index in range(length):
                self._visit_fields(field.children, f"{path}/{index}", name_list, is_list_item=True)
        if not is_measurement(field):
            del self.numeric_fields[first_index:]

    def _advance(self, size: int, alignment: int) -> int:
        """Skip the alignment padding and `size` bytes. Return the offset of those bytes."""
        start = self._offset + ((_CDR_HEADER_BYTES - self._offset) % alignment if self._is_cdr else 0)
        self._offset = start + size
        if self._offset > len(self._message):
            raise NeophobeError(DEFINITION_MISMATCH)
        return start

    def _read_length(self) -> int:
        offset = self._advance(4, 4)
        self.guards.append((offset, 4))
        return struct.unpack_from(f"{self.byte_order}I", self._message, offset)[0]

    def _locate_string(self) -> slice:
        return slice(self._advance(self._read_length(), 1), self._offset)

    def _read_name(self, span: slice) -> str:
        """Decode a string that becomes part of channel names, and is therefore a guard."""
        require_limit(span.stop - span.start, MAX_NAME_CHARACTERS, "characters in a name")
        self.guards.append((span.start, span.stop - span.start))
        return decode_string(self._message[span])


def decode_string(data: bytes) -> str:
    return data.rstrip(b"\0").decode(errors="replace")


def is_measurement(field: Field) -> bool:
    """Return False for headers, timestamps and array shapes, which do not become channels."""
    return field.name != PLACEHOLDER_FIELD and not _METADATA_TYPES.fullmatch(field.type)
