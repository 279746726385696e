"""The public interface for decoding and encoding ROS messages."""

from collections.abc import Mapping
from typing import Any

from neophobe.recordings.messages.decoder import MessageDecoder
from neophobe.recordings.messages.definitions import get_standard_definition, load_standard_types

__all__ = ["MessageDecoder", "get_standard_definition", "load_standard_types", "serialize_message"]


def serialize_message(type_name: str, fields: Mapping[str, Any], stamp_ns: int) -> bytes:
    """Serialize a standard type as CDR. If it has a header, that is added to `fields` with `stamp_ns`."""
    store = load_standard_types()
    if "header" in dict(store.fielddefs[type_name][1]):
        stamp = store.types["builtin_interfaces/msg/Time"](*divmod(stamp_ns, 10**9))
        fields = {"header": store.types["std_msgs/msg/Header"](stamp, ""), **fields}
    return bytes(store.serialize_cdr(store.types[type_name](**fields), type_name))
