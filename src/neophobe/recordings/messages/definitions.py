"""Parses `.msg` and `.idl` message definitions, and resolves a type to its tree of fields.

Only what determines the serialized bytes is parsed, so an unusual constant, default value, annotation or
comment cannot invalidate a definition.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, TypesysError, get_types_from_idl, get_typestore

from neophobe.errors import NeophobeError
from neophobe.support.limits import MAX_LINE_CHARACTERS, MAX_NESTING_DEPTH

if TYPE_CHECKING:
    from rosbags.typesys.store import Typestore

STRUCT_CODES = {
    "bool": "?", "byte": "B", "char": "B", "octet": "B", "int8": "b", "uint8": "B", "int16": "h",
    "uint16": "H", "int32": "i", "uint32": "I", "int64": "q", "uint64": "Q", "float32": "f", "float64": "d",
}  # fmt: skip
PLACEHOLDER_FIELD = "structure_needs_at_least_one_member"  # one byte in CDR, and none in ROS 1
PRE_IRON_ENCODING = "humble"  # the `encoding` of a bag that predates embedded definitions

_TYPESTORES = {PRE_IRON_ENCODING: Stores.ROS2_HUMBLE, "ros1msg": Stores.ROS1_NOETIC}
# Common video types that are not in the standard type stores.
_VIDEO_DEFINITIONS = {
    "foxglove_msgs/msg/CompressedVideo": "time timestamp\nstring frame_id\nuint8[] data\nstring format",
    "ffmpeg_image_transport_msgs/msg/FFMPEGPacket": (
        "Header header\nint32 width\nint32 height\nstring encoding\nuint64 pts\nuint8 flags\n"
        "bool is_bigendian\nuint8[] data"
    ),
}
_TYPE_ALIASES = {
    "Header": "std_msgs/msg/Header",
    "time": "builtin_interfaces/msg/Time",
    "duration": "builtin_interfaces/msg/Duration",
}
_SECTION_HEADER = re.compile(r"(?m)^={3,}[ \t]*\n\s*(MSG|IDL): *(\S+)[ \t]*$")
_MSG_LINE = re.compile(
    r"(?:@\w+\s+)?(?P<type>[A-Za-z][\w/]*)(?:<=\d+)?(?P<list>\[(?:(?P<count>\d{1,9})|<=\d+)?\])?\s+"
    r"(?P<name>[A-Za-z]\w*)(?:\s*(?P<constant>=).*|\s.*)?"
)
_PRIMITIVE_TYPE = re.compile(r"bool|byte|char|float(32|64)|u?int(8|16|32|64)|w?string")
# String and character literals, comments, and preprocessor directives.
_IDL_TRIVIA = re.compile(r""""(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])'|//.*|/\*[\s\S]*?(?:\*/|\Z)|#.*""")
_IDL_ANNOTATION = re.compile(r"@[\w:]+\s*(?:\((?:[^()]|\([^()]*\))*\))?")
_IDL_CONSTANT = re.compile(r"\bconst\s[^;=]{1,200}?\b(\w+)\s*=[^;]*;?")


@dataclass(frozen=True)
class Field:
    name: str
    type: str  # a primitive, or the normalized name of a message type
    count: int | None  # 1 for a scalar; None for a sequence, whose length is serialized
    is_list: bool
    children: tuple[Field, ...] = ()  # the fields of a message type, set by `resolve_fields`


Definitions = dict[str, tuple[Field, ...] | None]  # by type name; None for an invalid definition


def normalize_type_name(name: str) -> str:
    """Return the ROS 2 form of a type name: `sensor_msgs/msg/Imu` for `sensor_msgs/Imu`."""
    name = name.replace("::", "/")
    return name.replace("/", "/msg/") if name.count("/") == 1 else name


@cache
def load_standard_types(store: Stores = Stores.LATEST) -> Typestore:
    """Return the rosbags type store of the standard ROS messages."""
    return get_typestore(store)


def get_standard_definition(type_name: str) -> str:
    """Return the definition of a standard type and its dependencies, as a `ros2msg` schema for MCAP."""
    return load_standard_types().generate_msgdef(normalize_type_name(type_name), ros_version=2)[0]


@lru_cache(maxsize=1024)
def resolve_fields(
    type_name: str, text: str | None, encoding: str, message_paths: tuple[Path, ...]
) -> tuple[Field, ...]:
    """Return the fields of `type_name` with their children. `text` is the embedded definition, if any.

    Raise NeophobeError if a required type is undefined, invalid or unsupported.
    """
    embedded = parse_definitions(text, type_name, "idl" in encoding) if text else {}
    resolved: dict[str, tuple[Field, ...]] = {}

    def resolve_type(name: str, depth: int) -> tuple[Field, ...]:
        if name == "string" or name in STRUCT_CODES:
            return ()
        if depth > 1 and "/" not in name:
            raise NeophobeError(f"fields of the type {name} are not supported")
        if depth > MAX_NESTING_DEPTH:
            raise NeophobeError(f"the type's nesting depth exceeds the limit of {MAX_NESTING_DEPTH}")
        if name not in resolved:
            fields = _find_definition(name, embedded, _TYPESTORES.get(encoding, Stores.LATEST), message_paths)
            resolved[name] = tuple(
                replace(field, children=resolve_type(field.type, depth + 1))
                for field in fields or [Field(PLACEHOLDER_FIELD, "uint8", 1, False)]
            )
        return resolved[name]

    return resolve_type(type_name, 1)


def _find_definition(
    type_name: str, embedded: Definitions, store: Stores, message_paths: tuple[Path, ...]
) -> tuple[Field, ...]:
    """Return the first valid definition: embedded, the user's, standard, or the user's without a package."""

    def iter_candidates() -> Iterator[Definitions]:
        yield embedded
        files = _index_definition_files(message_paths)
        if type_name in files:
            yield _parse_file(files[type_name], type_name)
        if type_name in (standard := load_standard_types(store).fielddefs):
            yield {type_name: convert_members(standard[type_name])}
        if type_name in _VIDEO_DEFINITIONS:
            yield parse_definitions(_VIDEO_DEFINITIONS[type_name], type_name, False)
        if path := files.get(type_name.rpartition("/")[2]):
            yield _parse_file(path, type_name)

    problem = f"{type_name} is not defined"
    for definitions in iter_candidates():
        if (fields := definitions.get(type_name)) is not None:
            return fields
        if type_name in definitions:
            problem = f"the definition of {type_name} is not valid"
    raise NeophobeError(f"{problem}; give its .msg file with --msg")


@cache
def _index_definition_files(message_paths: tuple[Path, ...]) -> dict[str, Path]:
    """Map type names to files. A file outside a `msg` directory is also listed without a package name."""
    files = {}
    for root in message_paths:
        for path in [*sorted(root.rglob("*.idl")), *sorted(root.rglob("*.msg"))] if root.is_dir() else [root]:
            directory = path.absolute().parent
            package = directory.parent if directory.name == "msg" else directory
            files[f"{package.name}/msg/{path.stem}"] = path
            if directory.name != "msg":
                files[path.stem] = path
    return files


def _parse_file(path: Path, type_name: str) -> Definitions:
    text = path.read_text(encoding="utf-8", errors="replace")
    return parse_definitions(text, type_name, path.suffix == ".idl")


def parse_definitions(text: str, type_name: str, is_idl: bool) -> Definitions:
    """Parse the definition of `type_name`, and the `MSG:` or `IDL:` sections that a bag appends to it."""
    if len(text) > MAX_LINE_CHARACTERS:
        raise NeophobeError(f"the definition exceeds the limit of {MAX_LINE_CHARACTERS:,} characters")
    root, *parts = _SECTION_HEADER.split(re.sub(r"\r\n?", "\n", text).replace("\ufeff", ""))
    sections = list(zip(parts[::3], map(normalize_type_name, parts[1::3]), parts[2::3], strict=True))
    if root.strip() or not any(name == type_name for _, name, _ in sections):
        sections.insert(0, ("IDL" if is_idl else "MSG", normalize_type_name(type_name), root))
    definitions: Definitions = {}
    for syntax, name, body in reversed(sections):  # so that the first definition of a type wins
        try:
            definitions |= _parse_idl(body) if syntax == "IDL" else {name: tuple(_parse_msg(body, name))}
        except (TypesysError, ValueError, LookupError, AssertionError, RecursionError, SyntaxError):
            definitions[name] = None
    return definitions


def _parse_msg(text: str, type_name: str) -> Iterator[Field]:
    """Parse `.msg` text. rosbags rejects names that ROS 1 allows, and parses `uint8 idle = 0` as a field."""
    package = type_name.partition("/")[0]
    for line in filter(None, (line.partition("#")[0].strip() for line in text.split("\n"))):
        if not (match := _MSG_LINE.fullmatch(line)):
            raise ValueError(line)
        field_type = _TYPE_ALIASES.get(match["type"], match["type"])
        if not _PRIMITIVE_TYPE.fullmatch(field_type):
            field_type = normalize_type_name(field_type if "/" in field_type else f"{package}/{field_type}")
        count = int(match["count"]) if match["count"] else None if match["list"] else 1
        if not match["constant"]:
            yield Field(match["name"], field_type, count, bool(match["list"]))


def _parse_idl(text: str) -> Definitions:
    """Strip the IDL constructs that rosbags rejects, and let it parse the rest."""
    text = _IDL_ANNOTATION.sub(" ", _IDL_TRIVIA.sub(" ", text))
    word_counts = Counter(re.findall(r"\w+", text))  # a referenced constant may be an array's length
    text = _IDL_CONSTANT.sub(lambda constant: constant[0] if word_counts[constant[1]] > 1 else "", text)
    text = re.sub(r"\bmodule\s+\w+\s*\{\s*\}\s*;", "", text)
    text = re.sub(r"\benum\s+(\w+)\s*\{[^{}]*\}", r"typedef uint32 \1", text)
    if re.search(r"\(|<\s*sequence\b", text):  # ROS generates neither, and rosbags takes exponential time
        raise ValueError("parentheses and nested sequences are not supported")
    types = get_types_from_idl(text)
    return {normalize_type_name(name): convert_members(definition) for name, definition in types.items()}


def convert_members(definition: Any) -> tuple[Field, ...]:
    """Convert a rosbags type definition, a pair of constants and members, to fields."""
    fields = []
    for name, (node, detail) in definition[1]:
        is_list = node in (Nodetype.ARRAY, Nodetype.SEQUENCE)
        count = 1 if not is_list else detail[1] if node == Nodetype.ARRAY else None
        if not (count is None or (isinstance(count, int) and count >= 0)):
            raise ValueError(f"the array {name} has the length {count!r}")
        node, detail = detail[0] if is_list else (node, detail)
        field_type = normalize_type_name(detail) if node == Nodetype.NAME else detail[0]
        fields.append(Field(name, field_type, count, is_list))
    return tuple(fields)
