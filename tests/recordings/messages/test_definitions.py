import struct

import pytest
from rosbags.typesys import Stores, get_typestore

from neophobe.recordings.messages.definitions import convert_members, parse_definitions
from neophobe.recordings.ros import MessageDecoder

SEPARATOR, CDR, STATE = "=" * 80, b"\0\1\0\0", "acme/msg/State"


def decode_channels(definition, body, **options):
    decoder = MessageDecoder("/t", STATE, definition, **options)
    assert not decoder.stream.reason
    (samples,) = decoder.samples([(0.0, body if options.get("wire") == "ros1" else CDR + body)])
    return dict(zip((name[3:] for name in samples.channels), samples.values[0].tolist(), strict=True))


@pytest.mark.parametrize(("store", "version"), [(Stores.LATEST, 2), (Stores.ROS1_NOETIC, 1)])
def test_standard_types_parse_as_in_rosbags(store, version):
    types = get_typestore(store)
    for name, definition in types.fielddefs.items():
        expected = [member for member in convert_members(definition) if "structure_needs" not in member.name]
        assert (
            list(parse_definitions(types.generate_msgdef(name, version)[0], name, False)[name]) == expected
        ), name


@pytest.mark.parametrize("inner", ["uint8 IDLE=0\n", "# nothing\n", ""])
def test_empty_type_occupies_one_byte_in_cdr_and_none_in_ros1(inner):
    text = f"Modes modes\nModes[2] more\nuint8 load\n{SEPARATOR}\nMSG: acme/Modes\n{inner}"
    assert (
        decode_channels(text, bytes([0, 0, 0, 7]))
        == decode_channels(text, bytes([7]), wire="ros1")
        == {"load": 7}
    )


def test_byte_is_signed_only_in_ros1():
    assert decode_channels("byte a\nchar b", bytes([200, 200])) == {"a": 200, "b": 200}
    assert decode_channels("byte a\nchar b", bytes([200, 200]), wire="ros1") == {"a": -56, "b": 200}


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
def test_line_endings_constants_and_defaults_are_ignored(line_ending):
    lines = [
        "\ufeff# motor", "uint8 idle = 0", "string URL=http://a#b", "float32 LOW=-.5",
        "float32 \t load  -1e3 # N", 'string<=8[<=2] tags ["a=b"]',
        "Big_Package/Part part", SEPARATOR, "MSG: Big_Package/Part", "int16[2] heat",
    ]  # fmt: skip
    body = struct.pack("<fI2h", 2.5, 0, 40, -3)
    assert decode_channels(line_ending.join(lines), body) == {
        "load": 2.5,
        "part/heat/0": 40,
        "part/heat/1": -3,
    }


IDL = f"""{SEPARATOR}
IDL: acme/msg/State
// generated; see "http://example.org"
#include "acme/msg/Part.idl"
#pragma once

module acme {{
  module msg {{
    typedef float float__2[2];
    enum Gear {{ LOW, HIGH }};
    module State_Constants {{
      /** Don't use; it is "old". */
      const boolean STRICT = True;
      const string NOTE = "a; // b";
    }};
    const uint32 SIZE = 2;
    @verbatim (language="comment", text=
      "A state (of a \\"motor\\")." "\\n"
      "# not an include")
    struct State {{
      @range (min=-1.0, max=1.0) @default (value=(0.5))
      float__2 load;
      sequence<acme::msg::Part, SIZE> parts;
      Gear gear;
      @key octet level;
    }};
  }};
}};
{SEPARATOR}
IDL: acme/msg/Part
module acme {{ module msg {{ struct Part {{ unsigned long count; }}; }}; }};
"""
IDL_BODY = struct.pack("<2fIIIB", 1, 2, 1, 9, 1, 200)
IDL_VALUES = {"load/0": 1, "load/1": 2, "parts/0/count": 9, "gear": 1, "level": 200}


@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
def test_idl_includes_comments_and_annotations_are_ignored(line_ending):
    assert decode_channels(IDL.replace("\n", line_ending), IDL_BODY, encoding="ros2idl") == IDL_VALUES


@pytest.mark.parametrize("file", ["acme/msg/State.msg", "downloads/State.msg"])
@pytest.mark.parametrize(
    ("embedded", "name"), [("float64 [ x", "custom"), (None, "custom"), ("int8 embedded", "embedded")]
)
def test_msg_file_is_used_unless_the_embedded_definition_is_valid(tmp_path, file, embedded, name):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_bytes(b"int8 custom\r\n")
    (tmp_path / file).with_name("Other.msg").write_text("not valid [ at all")
    assert decode_channels(embedded, b"\5", message_paths=(tmp_path,)) == {name: 5}


def test_idl_files_are_loaded_from_message_paths(tmp_path):
    (tmp_path / "acme" / "msg").mkdir(parents=True)
    for section in IDL.split(f"{SEPARATOR}\nIDL: ")[1:]:
        name, _, text = section.partition("\n")
        (tmp_path / f"{name}.idl").write_text(text)
    assert decode_channels(None, IDL_BODY, message_paths=(tmp_path,)) == IDL_VALUES


@pytest.mark.parametrize("length", ["-1", "1.5", "UNDEFINED"])
def test_idl_array_length_must_be_a_natural_number(length):
    definition = f"module acme {{ module msg {{ struct State {{ double a[{length}]; string b; }}; }}; }};"
    assert "not valid" in MessageDecoder("/t", STATE, definition, "ros2idl").stream.reason


def test_invalid_dependency_is_named_with_the_msg_option():
    decoder = MessageDecoder("/t", STATE, f"Part part\n{SEPARATOR}\nMSG: acme/Part\nfloat64 [ x")
    assert "acme/msg/Part is not valid; give its .msg file with --msg" in decoder.stream.reason
